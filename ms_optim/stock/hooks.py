"""The methods that the stock classes call in a step, for subclasses to call or to override.

Our step does their work itself. It calls them only in a subclass that overrides one, or that sets
an attribute which they read; then it takes the rates, the decays or the gradients from them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import mindspore as ms
from mindspore import nn, ops

from ms_optim._mindspore import set_user_parameters
from ms_optim.engine.engine import Engine
from ms_optim.protocols import Parameter
from ms_optim.rules.stacks import for_each_row
from ms_optim.settings.checks import WrongKindError
from ms_optim.stock.attributes import ABSENT, StockView

Gradients = Sequence[ms.Tensor]
PerParameter: TypeAlias = ms.Tensor | tuple[ms.Tensor, ...]

_METHODS = {
    "get_lr": "lr",
    "get_weight_decay": "weight_decay",
    "flatten_gradients": "flatten",
    **dict.fromkeys(("decay_weight", "gradients_centralization", "scale_grad"), "gradients"),
}
INPUTS = {
    **dict.fromkeys(("weight_decay", "decay_flags", "exec_weight_decay"), "weight_decay"),
    **dict.fromkeys(("dynamic_weight_decay", "dynamic_decay_flags"), "weight_decay"),
    **dict.fromkeys(("reciprocal_scale", "need_scale"), "gradients"),
}


def overridden(cls: type) -> set[str]:
    """Return what a subclass supplies by overriding methods."""
    return {
        hook
        for name, hook in _METHODS.items()
        if getattr(cls, name) is not getattr(StockOptimizer, name)
    }


def _centralized(applies: bool, gradient: ms.Tensor) -> ms.Tensor:
    if not applies:
        return gradient
    return gradient - for_each_row(gradient, gradient.mean(tuple(range(1, gradient.ndim))))


def _times(factor: float, gradient: ms.Tensor) -> ms.Tensor:
    return gradient * factor


def _as_number(value: ms.Tensor | float) -> ms.Tensor:
    return ops.cast(value, ms.float32).reshape((1,))


def _as_vector(values: PerParameter, count: int) -> ms.Tensor:
    if isinstance(values, (tuple, list)):
        return ops.concat([_as_number(value) for value in values])
    return ops.tile(_as_number(values), (count,))


class StockOptimizer(nn.Optimizer):
    """The attributes and methods of `nn.Optimizer`, for the Engine that `_show` is given."""

    # A graph that calls `nn.Optimizer.method(self)` takes the Parameters in it for constants.
    _stock_get_weight_decay = nn.Optimizer.get_weight_decay
    _stock_decay_weight = nn.Optimizer.decay_weight
    _stock_scale_grad = nn.Optimizer.scale_grad

    def _show(self, engine: Engine, view: StockView) -> None:
        request = engine.request
        self.__dict__.update(
            _view=view,
            _hooks=tuple(request.hooks),
            _decay_is_scaled=not request.all_live,
            _adds_decay=request.declaration.stock.adds_decay,
            parameters=view.parameters,
            _parameters=view.parameters,
            loss_scale=request.options["loss_scale"],
        )
        set_user_parameters(self, [name for name, _ in request.parameters])

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            view = None if name.startswith("__") else self.__dict__.get("_view")
            if view is None or (found := view.get(name)) is ABSENT:
                raise
            return found

    def get_lr(self) -> PerParameter:
        """Return the next update's rate or, if groups have their own, one for each parameter."""
        if not self.dynamic_lr:
            return self._scaled_rates(self.learning_rate)
        rates = self._rates_at(self.global_step)
        return rates if self.is_group_lr else rates[0]

    def get_weight_decay(self) -> PerParameter:
        """Return the next update's decay or, with groups, one for each parameter.

        As in `mindspore.nn`, it is multiplied by a fixed `loss_scale`.
        """
        if self._decay_is_scaled:
            return self._stock_get_weight_decay()
        decays = self._decays_at(self.global_step)
        return decays if self.is_group else decays[0]

    def get_lr_parameter(self, param: Parameter | list[Parameter]) -> ms.Parameter:
        """Return the Parameter with the rate of `param`'s group, or its schedule.

        A list gives a list. `rate_scale` is not part of the result; see `get_lr`.
        """
        if isinstance(param, list):
            return [self.get_lr_parameter(each) for each in param]
        if not isinstance(param, ms.common.Parameter):
            raise WrongKindError(f"param must be a Parameter or a list of them, got {param!r}")
        for position, parameter in enumerate(self.parameters):
            if parameter is param:
                return self._view.rate_parameter(position)
        raise ValueError(f"{param!r} is not a parameter of this optimizer")

    def flatten_gradients(self, gradients: Gradients) -> Gradients:
        """Return the gradients as they are."""
        return gradients

    def decay_weight(self, gradients: Gradients) -> Gradients:
        """Add the weight decay to gradients that still have the loss scale."""
        if self._decay_is_scaled or not self.need_scale:
            return self._stock_decay_weight(gradients)
        decayed = self._stock_decay_weight(self._stock_scale_grad(gradients))
        return self.map_(ops.partial(_times, self.loss_scale), decayed)

    def gradients_centralization(self, gradients: Gradients) -> Gradients:
        """Centralize the gradients of the groups that ask for it."""
        return self.map_(_centralized, self._centralized, gradients)

    def _through_hooks(self, gradients: Gradients) -> Gradients:
        gradients = self.flatten_gradients(gradients)
        if "gradients" not in self._hooks:
            return gradients
        if self._adds_decay:
            gradients = self.decay_weight(gradients)
        return self.scale_grad(self.gradients_centralization(gradients))

    def _supply_settings(self) -> None:
        count = self.param_length
        is_in_gradients = self._adds_decay and ("gradients" in self._hooks)
        if "weight_decay" in self._hooks and not is_in_gradients:
            decays = _as_vector(self.get_weight_decay(), count) * ms.Tensor(
                self.decay_flags, ms.float32
            )
            if self._adds_decay and not self.exec_weight_decay:
                decays = decays * 0
            if self._decay_is_scaled:
                decays = decays * self.reciprocal_scale
            ops.assign(self._supplied[1], decays)
        if "lr" in self._hooks:
            ops.assign(self._supplied[0], _as_vector(self.get_lr(), count))
