"""Reads the `params` argument: parameters, or groups of them with settings of their own."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms

from ms_optim import schedules
from ms_optim.backends.gradients import FLOAT_DTYPES
from ms_optim.engine.settings import checks, modifiers
from ms_optim.engine.settings.options import OPTION_NAMES
from ms_optim.engine.settings.recipe import Recipe, Settings, recipe_of, signature_defaults

LR_SCALE = checks.Range(0, fixed=True)
_STRUCTURE = ("params", "rule", "lr_scale")  # The keys of a group that no rule sees.


class UnknownKeyError(KeyError, ValueError):
    """A KeyError, as in `mindspore.nn`, that is also the ValueError which other bad input gives."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass
class Group:
    number: int  # Its place in the user's list, which checkpoints name it by.
    parameters: list[ms.Parameter]
    recipe: Recipe
    rule_name: str
    settings: Settings
    own: frozenset[str]  # The settings that are not the optimizer's.
    explicit: bool  # False for the one group of a flat list.
    rule_class: type | None = None  # If the group has a rule of its own.

    def overrides_for(self, parameter: ms.Parameter) -> Settings:
        adjust = self.recipe.per_parameter
        return {
            **(adjust(self.settings, parameter, self.explicit) if adjust else {}),
            **modifiers.per_parameter(self.settings, parameter),
        }


def checks_of(recipe: Recipe) -> dict[str, checks.Check]:
    return {
        "lr": checks.NON_NEGATIVE,
        **recipe.checks,
        **{name: check for name, (check, _) in modifiers.SETTINGS.items()},
    }


def default_settings(recipe: Recipe, given: Settings) -> dict[str, Any]:
    """The optimizer's own settings, checked."""
    known = checks_of(recipe)
    settings = {name: default for name, (_, default) in modifiers.SETTINGS.items()}
    for name, value in given.items():
        key = "lr" if name == "learning_rate" else name
        if key not in known or name == "lr":
            names = {*known, *OPTION_NAMES, "learning_rate"} - {"lr"}
            hint = "did you mean 'learning_rate'?" if name == "lr" else checks.nearest(name, names)
            raise TypeError(f"unknown argument {name!r}; {hint}")
        settings[key] = known[key](name, value)
    modifiers.validate(settings, given)
    return settings


def as_dicts(params: Any) -> tuple[list[dict[str, Any]], list[ms.Parameter]]:
    """A dict for each group, and all parameters in the order that gradients will come in."""
    listed = as_list("params", params)
    if not any(isinstance(each, Mapping) for each in listed):
        groups, orders = [{"params": _parameters("params", listed)}], []
    elif not all(isinstance(each, Mapping) for each in listed):
        raise TypeError("params must be all parameters or all groups, got a mix of both")
    else:
        groups = [
            _as_dict(each, number)
            for number, each in enumerate(listed)
            if "order_params" not in each
        ]
        orders = [each for each in listed if "order_params" in each]
    parameters = [parameter for group in groups for parameter in group["params"]]
    if not parameters:
        raise ValueError(f"params must hold at least one parameter, got {listed!r}")
    refuse_repeats(parameters)
    if len(orders) > 1:
        raise ValueError(f"params may hold one 'order_params', got {len(orders)}")
    return groups, _ordered(parameters, orders[0]) if orders else parameters


def _as_dict(given: Any, number: int) -> dict[str, Any]:
    if not isinstance(given, Mapping) or "params" not in given:
        raise UnknownKeyError(f"group {number} must be a dict with the key 'params', got {given!r}")
    name = f"params of group {number}"
    return {**given, "params": _parameters(name, as_list(name, given["params"]))}


def read_groups(
    params: Any, recipe: Recipe, rule_name: str, defaults: Settings
) -> tuple[list[Group], list[ms.Parameter]]:
    """The groups, and all parameters in the order that gradients will come in."""
    listed = as_list("params", params)
    groups, parameters = as_dicts(listed)
    if not isinstance(listed[0], Mapping):
        flat = Group(0, parameters, recipe, rule_name, defaults, frozenset(), False)
        return [_validated(flat)], parameters
    numbers = [number for number, each in enumerate(listed) if "order_params" not in each]
    return [
        read_group(each, number, recipe, rule_name, defaults)
        for number, each in zip(numbers, groups)
    ], parameters


def read_group(
    given: Any, number: int, recipe: Recipe, rule_name: str, defaults: Settings
) -> Group:
    where, given = f"group {number}", _as_dict(given, number)
    own = {name: value for name, value in given.items() if name not in _STRUCTURE}
    if "learning_rate" in own:
        if "lr" in own:
            raise ValueError(f"{where} has both 'lr' and 'learning_rate'; they are one setting")
        own["lr"] = own.pop("learning_rate")
    other = given.get("rule")
    if other is not None and getattr(other, "_recipe", None) is not recipe:
        recipe, rule_name = recipe_of(f"{where}: 'rule'", other), other.__name__
        for name, default in signature_defaults(other).items():
            if name != "learning_rate" and default is not inspect.Parameter.empty:
                own.setdefault(name, default)
        defaults = {name: defaults[name] for name in ("lr", *modifiers.SETTINGS)}
    known = checks_of(recipe)
    for name in own:
        if name in OPTION_NAMES:
            raise UnknownKeyError(
                f"{where}: {name!r} applies to the whole optimizer; pass it there"
            )
        if name not in known:
            raise UnknownKeyError(
                f"{where} has the unknown key {name!r}; "
                f"{checks.nearest(name, [*known, *_STRUCTURE])}"
            )
    settings = {**defaults, **{name: known[name](f"{name} of {where}", own[name]) for name in own}}
    if missing := sorted(known.keys() - settings.keys()):
        raise UnknownKeyError(f"{where} needs {', '.join(missing)} for {rule_name}")
    modifiers.validate(settings, own)
    scale = LR_SCALE(f"lr_scale of {where}", given.get("lr_scale", 1))
    if scale != 1:
        own["lr"] = settings["lr"] = _scaled(settings["lr"], scale)
    return _validated(
        Group(number, given["params"], recipe, rule_name, settings, frozenset(own), True, other)
    )


def refuse_repeats(parameters: Sequence[ms.Parameter]) -> None:
    seen: dict[str, ms.Parameter] = {}
    for parameter in parameters:
        if parameter.name not in seen:
            seen[parameter.name] = parameter
        elif seen[parameter.name] is parameter:
            raise ValueError(f"parameter {parameter.name!r} is listed twice")
        else:
            raise ValueError(
                f"two parameters are named {parameter.name!r}; state is kept by name, "
                "so each needs its own"
            )


class _ScaledCell(ms.nn.Cell):
    def __init__(self, schedule: ms.nn.Cell, scale: float) -> None:
        super().__init__(auto_prefix=False)
        self.schedule, self.scale = schedule, scale

    def construct(self, global_step: ms.Tensor) -> ms.Tensor:
        return self.schedule(global_step) * self.scale


def _scaled(rate: Any, scale: float) -> Any:
    if isinstance(rate, schedules.Schedule):
        return schedules.scale(rate, scale)
    return _ScaledCell(rate, scale) if isinstance(rate, ms.nn.Cell) else rate * scale


def _validated(group: Group) -> Group:
    if group.recipe.validate:
        group.recipe.validate(group.settings)
    return group


def as_list(name: str, value: Any) -> list[Any]:
    if isinstance(value, (ms.Tensor, Mapping, str)) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, such as net.trainable_params(), got {value!r}")
    return list(value)


def _parameters(name: str, listed: list[Any]) -> list[ms.Parameter]:
    for position, parameter in enumerate(listed):
        if not isinstance(parameter, ms.Parameter):
            raise TypeError(
                f"{name} must hold Parameters, got {type(parameter).__name__} "
                f"at position {position}"
            )
        if parameter.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"parameter {parameter.name!r} must be float32, float16 or bfloat16, "
                f"got {parameter.dtype}"
            )
    return listed


def _ordered(parameters: list[ms.Parameter], entry: Mapping[str, Any]) -> list[ms.Parameter]:
    if len(entry) > 1:
        raise ValueError(f"'order_params' must be alone in its dict, got the keys {list(entry)}")
    order = _parameters("order_params", as_list("order_params", entry["order_params"]))
    refuse_repeats(order)
    by_name = {parameter.name: parameter for parameter in parameters}
    if odd := sorted(by_name.keys() ^ {parameter.name for parameter in order}):
        raise ValueError(
            f"order_params must list exactly the groups' parameters, but differs in {odd}"
        )
    return [by_name[parameter.name] for parameter in order]
