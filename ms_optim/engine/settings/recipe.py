"""What tells one optimizer from another: a rule, and the settings that it takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import mindspore as ms

from ms_optim.engine.settings.checks import Check
from ms_optim.language.rule import Rule, State
from ms_optim.schedules.base import Schedule

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Recipe:
    """
    Args:
        rule: The rule, or a function of a group's settings and a parameter that chooses it.
            Parameters with equal rules share a kernel.
        checks: One for each setting but the rate, which reaches the rule as `lr`.
        validate: Raises if a group's settings contradict each other.
        per_parameter: Settings that differ for one parameter, given the group's settings, the
            parameter and whether the user passed groups.
        live: Settings that, like the rate, are Parameters which the user can assign to.
    """

    rule: Rule | Callable[[Settings, ms.Parameter], Rule]
    checks: Mapping[str, Check]
    validate: Callable[[Settings], None] | None = None
    per_parameter: Callable[[Settings, ms.Parameter, bool], Settings] | None = None
    live: tuple[str, ...] = ()

    def rule_for(self, settings: Settings, parameter: ms.Parameter) -> Rule:
        return self.rule if isinstance(self.rule, Rule) else self.rule(settings, parameter)


def recipe_of(name: str, optimizer: Any) -> Recipe:
    """`name` is the argument that should hold an optimizer class."""
    if not isinstance(optimizer, type) or not hasattr(optimizer, "_recipe"):
        raise TypeError(
            f"{name} must be an optimizer class such as ms_optim.AdamW, got {optimizer!r}"
        )
    return optimizer._recipe


def signature_defaults(optimizer: Any) -> dict[str, Any]:
    """Of a class's rate and settings. One that must be given is `inspect.Parameter.empty`."""
    return {
        name: argument.default
        for name, argument in inspect.signature(optimizer.__init__).parameters.items()
        if name == "learning_rate" or name in optimizer._recipe.checks
    }


def first_value(state: State, settings: Settings) -> float:
    value = settings[state.init] if isinstance(state.init, str) else state.init
    if isinstance(value, ms.nn.Cell):
        raise TypeError(f"{state.init} sets the first value of state, so it cannot be a Cell")
    return value(0) if isinstance(value, Schedule) else value


def stock_decay_filter(settings: Settings, parameter: ms.Parameter, grouped: bool) -> Settings:
    """With a flat list, `mindspore.nn` leaves the norm layers' `beta` and `gamma` undecayed."""
    is_norm = "beta" in parameter.name or "gamma" in parameter.name
    return {"weight_decay": 0.0} if is_norm and not grouped else {}
