"""What `install()` puts under the names of `mindspore.nn`.

Each is the drop-in of that name, with the settings that give the stock results.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from mindspore import nn

from ms_optim.cell.optimizer import Optimizer
from ms_optim.language.rule import Described, Settings
from ms_optim.optimizers import adafactor, adagrad, adam, adam_family, layerwise, rmsprop, sgd, sign
from ms_optim.optimizers.drop_in import StandsIn
from ms_optim.schedules.base import Listed
from ms_optim.settings.checks import WrongKindError
from ms_optim.settings.declaration import Declaration
from ms_optim.settings.request import Request
from ms_optim.stock.attributes import stock_class


class _Installed(Optimizer):
    def _declared(self) -> Declaration:
        own = super()._declared()

        def settings_for(settings: Settings, parameter: Described) -> Settings:
            is_skipped = len(parameter.shape) > 1 and parameter.shape[1] % 16
            skipped = {"grad_centralization": False} if is_skipped else {}
            return {**own.settings_for(settings, parameter), **skipped}

        return replace(
            own, settings_for=settings_for, stock=replace(own.stock, loads_rate_lists=True)
        )

    def _read_request(self, params: object, given: Settings) -> Request:
        request = super()._read_request(params, given)
        for name, value in request.defaults.items():
            if name != "lr" and isinstance(value, Listed):
                raise WrongKindError(
                    f"{name} must be one number, got {given[name]!r}; "
                    "to schedule it, use ms_optim's class of this name"
                )
        return request

    def _refuse_assignment(self, name: str) -> None:
        """A script for the stock class knows none of our keywords, so the name is its own."""


def _in_place_of_stock(ours: type, **members: object) -> type:
    members.update(__module__=__name__, __doc__=ours.__doc__, _replaces=stock_class(ours))
    cls = StandsIn(ours.__name__, (_Installed, ours), members)
    globals()[cls.__name__] = cls  # Where pickle looks for it.
    return cls


def _new_lars(
    cls: type, optimizer: nn.Optimizer | None = None, *args: object, **kwargs: object
) -> nn.Cell:
    """A toolkit's own optimizer is no rule of ours, so only the stock class can wrap it."""
    if optimizer is None or isinstance(optimizer, Optimizer):
        return nn.Cell.__new__(cls)
    return layerwise.STOCK_LARS(optimizer, *args, **kwargs)


_STOCK_LAMB = functools.partialmethod(
    layerwise.Lamb.__init__, max_trust_ratio=10.0, eps_in_norm_root=True
)
_PLAIN = (
    *(adafactor.AdaFactor, adagrad.Adadelta, adagrad.Adagrad, adagrad.FTRL, sign.Rprop),
    *(adagrad.ProximalAdagrad, adam.Adam, adam.AdamWeightDecay, adam_family.AdaMax),
    *(adam.LazyAdam, rmsprop.RMSProp, sgd.ASGD, sgd.Momentum, sgd.SGD),
)
CLASSES = (
    *map(_in_place_of_stock, _PLAIN),
    _in_place_of_stock(layerwise.Lamb, __init__=_STOCK_LAMB),
    _in_place_of_stock(layerwise.LARS, __new__=_new_lars),
)
