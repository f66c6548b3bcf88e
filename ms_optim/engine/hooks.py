"""The methods that the stock classes call in a step, for subclasses to call or to override.

Our step does their work itself. It calls them only in a subclass that overrides one, or that sets
an attribute which they read; then it takes the rates, the decays or the gradients from them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import mindspore as ms
from mindspore import nn, ops

from ms_optim.protocols import Parameter
from ms_optim.rules.modifiers import without_row_means
from ms_optim.settings.checks import WrongKindError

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
    return {
        hook for name, hook in _METHODS.items() if getattr(cls, name) is not getattr(Hooks, name)
    }


def _centralized(applies: bool, gradient: ms.Tensor) -> ms.Tensor:
    return without_row_means(gradient.expand_dims(0))[0] if applies else gradient


def _times(factor: float, gradient: ms.Tensor) -> ms.Tensor:
    return gradient * factor


def _as_number(value: ms.Tensor | float) -> ms.Tensor:
    return ops.cast(value, ms.float32).reshape((1,))


def _as_vector(values: PerParameter, count: int) -> ms.Tensor:
    if isinstance(values, (tuple, list)):
        return ops.concat([_as_number(value) for value in values])
    return ops.tile(_as_number(values), (count,))


class Hooks(nn.Optimizer):
    # A graph that calls `nn.Optimizer.method(self)` takes the Parameters in it for constants.
    _stock_get_weight_decay = nn.Optimizer.get_weight_decay
    _stock_decay_weight = nn.Optimizer.decay_weight
    _stock_scale_grad = nn.Optimizer.scale_grad

    def get_lr(self) -> PerParameter:
        """The rate of the next update or, if groups have their own, one for each parameter."""
        if not self.dynamic_lr and (self._as_stock or not self.is_group_lr):
            return self.learning_rate
        rates = self._rates_at(self.global_step)
        return rates if self.is_group_lr else rates[0]

    def get_weight_decay(self) -> PerParameter:
        """The decay of the next update or, with groups, one for each parameter."""
        if self._decay_is_scaled:
            return self._stock_get_weight_decay()
        decays = self._decays_at(self.global_step)
        return decays if self.is_group else decays[0]

    def get_lr_parameter(self, param: Parameter | list[Parameter]) -> ms.Parameter:
        """The Parameter with the rate of `param`'s group, or its schedule; a list gives a list.

        A group's own Parameter lacks the factor from assigning to `learning_rate`; see `get_lr`.
        """
        if isinstance(param, list):
            return [self.get_lr_parameter(each) for each in param]
        if not isinstance(param, ms.Parameter):
            raise WrongKindError(f"param must be a Parameter or a list of them, got {param!r}")
        request = self._assembled.built.request
        for index, (parameter, group) in enumerate(zip(self.parameters, request.group_of_each)):
            if parameter is param:
                if not (self._as_stock or request.has_own_rate(group)):
                    return self.learning_rate
                held = self._view.held_rate(group)
                return self._view.group_lr[index] if held is None else held
        raise ValueError(f"{param!r} is not a parameter of this optimizer")

    def flatten_gradients(self, gradients: Gradients) -> Gradients:
        """The gradients as they are."""
        return gradients

    def decay_weight(self, gradients: Gradients) -> Gradients:
        """Gradients that still have the loss scale, with the weight decay added."""
        if self._decay_is_scaled or not self.need_scale:
            return self._stock_decay_weight(gradients)
        decayed = self._stock_decay_weight(self._stock_scale_grad(gradients))
        return self.map_(ops.partial(_times, self.loss_scale), decayed)

    def gradients_centralization(self, gradients: Gradients) -> Gradients:
        """The gradients, centralized in the groups that ask for it."""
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
            ops.assign(self.supplied_weight_decay, decays)
        if "lr" in self._hooks:
            ops.assign(self.supplied_lr, _as_vector(self.get_lr(), count))
