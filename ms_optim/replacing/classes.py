"""What `install()` puts under MindSpore's names.

Each is our class of that name, with the settings that give the stock results. Its constructor
builds the stock class where `choice.py` says so.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import ModuleType

from mindspore import mint, nn
from mindspore.experimental import optim as experimental

from ms_optim import torch_style
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language.rule import Described, Settings
from ms_optim.optimizers import adafactor, adagrad, adam, adam_family, layerwise, rmsprop, sgd, sign
from ms_optim.optimizers.drop_in import StandsIn
from ms_optim.replacing import choice
from ms_optim.schedules.base import Listed
from ms_optim.settings.checks import WrongKindError
from ms_optim.settings.declaration import Declaration
from ms_optim.settings.request import Request

LOGGER = logging.getLogger("ms_optim")
LOGGED: set[str] = set()


class Installed(Optimizer):
    """The habits of MindSpore's base class, which every class that it replaces has."""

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


def log_once(level: int, line: str) -> None:
    if line not in LOGGED:
        LOGGED.add(line)
        LOGGER.log(level, line)


def listed(value: object) -> object:
    """Parameters may come as an iterator, which the choice must not use up."""
    if isinstance(value, Iterator):
        value = list(value)
    for group in value if isinstance(value, (list, tuple)) else ():
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    return value


def _in_place_of_stock(
    package: ModuleType,
    ours: type,
    build: Callable[..., None] | None = None,
    **members: object,
) -> type:
    """Make the class for `package`'s namesake of `ours`. `build` stands for our constructor."""
    name, stock = f"{package.__name__}.{ours.__name__}", getattr(package, ours.__name__)
    own_init = build or ours.__init__  # type: ignore[misc]

    @functools.wraps(own_init)
    def init(self: nn.Cell, *args: object, **kwargs: object) -> None:
        args, kwargs = tuple(map(listed, args)), {k: listed(v) for k, v in kwargs.items()}
        has_own_rule = getattr(self, "_declaration", None) is not getattr(cls, "_declaration", None)
        wants_ours = has_own_rule or choice.asks_for_ours(ours, stock, args, kwargs)
        if reason := None if wants_ours else choice.reason_for_stock(stock):
            object.__setattr__(self, "__class__", choice.stock_form(self.__class__, cls))
            stock.__init__(self, *args, **kwargs)
            log_once(logging.WARNING, f"ms_optim: left {name} as it is: {reason}")
        else:
            own_init(self, *args, **kwargs)
            log_once(logging.INFO, f"ms_optim: replaced {name}, on the {self.backend} backend")

    key = name.replace(".", "_")
    members.update(__module__=__name__, __qualname__=key, __doc__=ours.__doc__, __init__=init)
    bases = (Installed, ours) if package is nn else (ours,)
    cls = StandsIn(ours.__name__, bases, {**members, "_replaces": stock})
    globals()[key] = cls  # Where pickle looks for it.
    return cls


def _new_lars(
    cls: type, optimizer: nn.Optimizer | None = None, *args: object, **kwargs: object
) -> nn.Cell:
    """A toolkit's own optimizer is no rule of ours, so only the stock class can wrap it."""
    if optimizer is None or isinstance(optimizer, Optimizer):
        return nn.Cell.__new__(cls)
    return layerwise.STOCK_LARS(optimizer, *args, **kwargs)


@functools.wraps(layerwise.Lamb.__init__)
def _stock_lamb(self: layerwise.Lamb, *args: object, **kwargs: object) -> None:
    kwargs = {"max_trust_ratio": 10.0, "eps_in_norm_root": True, **kwargs}
    layerwise.Lamb.__init__(self, *args, **kwargs)  # type: ignore[arg-type]


_PLAIN = (
    *(adafactor.AdaFactor, adagrad.Adadelta, adagrad.Adagrad, adagrad.FTRL, sign.Rprop),
    *(adagrad.ProximalAdagrad, adam.Adam, adam.AdamWeightDecay, adam_family.AdaMax),
    *(adam.LazyAdam, rmsprop.RMSProp, sgd.ASGD, sgd.Momentum, sgd.SGD),
)
_TORCH_STYLE = [getattr(torch_style, name) for name in torch_style.__all__ if name[0].isupper()]
CLASSES = (
    *(_in_place_of_stock(nn, each) for each in _PLAIN),
    _in_place_of_stock(nn, layerwise.Lamb, _stock_lamb),
    _in_place_of_stock(nn, layerwise.LARS, __new__=_new_lars),
)
TORCH_STYLE_CLASSES = tuple(
    _in_place_of_stock(package, each)
    for package in (experimental, mint.optim)
    for each in _TORCH_STYLE
    if hasattr(package, each.__name__)
)
