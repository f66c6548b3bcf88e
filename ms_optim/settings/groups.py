"""Reads the `params` argument: parameters, or groups of them with settings of their own."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mindspore as ms

from ms_optim import schedules
from ms_optim.devices import FLOAT_DTYPES
from ms_optim.language.rule import Described, Settings
from ms_optim.protocols import Cell, Parameter
from ms_optim.schedules.base import Listed
from ms_optim.settings import checks
from ms_optim.settings.declaration import REQUIRED, Declaration, declaration_of, defaults_of
from ms_optim.settings.options import MODIFIERS, OPTIONS, validate_modifiers

LR_SCALE = checks.Range(0, fixed=True)
_STRUCTURE = ("params", "name", "rule", "lr_scale")  # The keys of a group that no rule sees.
_WHOLE_NUMBERS = (ms.bool_, ms.int8, ms.uint8, ms.int16, ms.int32, ms.int64)


class RepeatedError(ValueError, RuntimeError):
    """A parameter in two groups is a RuntimeError in `mindspore.nn`."""


class UnknownKeyError(KeyError, ValueError, TypeError):
    """A wrong keyword, or key of a group. `mindspore.nn` raises each of these, by the class."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Group:
    number: int  # Its place in the user's list, which checkpoints name it by.
    parameters: Sequence[Parameter]
    declaration: Declaration
    settings: Settings
    own: frozenset[str] = frozenset()  # The settings that are not the optimizer's.
    explicit: bool = True  # False for the one group of a flat list.
    rule_class: type | None = None  # If the group has a rule of its own.
    is_relative: bool = False  # Its own rate is a multiple of the optimizer's.
    name: str | None = None

    @property
    def label(self) -> str:
        """What tables and logs call it. Several groups may have one name."""
        return str(self.number) if self.name is None else f"{self.number} {self.name}"

    def __post_init__(self) -> None:
        if self.declaration.validate:
            self.declaration.validate(self.settings)

    def overrides_for(self, parameter: Described) -> Settings:
        overrides: dict[str, object] = {}
        is_norm = "beta" in parameter.name or "gamma" in parameter.name
        if self.declaration.stock.exempts_norm_layers and is_norm and not self.explicit:
            overrides["weight_decay"] = 0.0
        # A unit with one weight would be left with no gradient at all.
        if self.settings["grad_centralization"] and math.prod(parameter.shape[1:]) < 2:
            overrides["grad_centralization"] = False
        return {**overrides, **self.declaration.settings_for(self.settings, parameter)}


def default_settings(declaration: Declaration, given: Settings) -> Settings:
    """The optimizer's own settings, checked."""
    known = {**declaration.arguments, **MODIFIERS}
    settings = {}
    for name, value in given.items():
        key = "lr" if name == "learning_rate" else name
        if key not in known or name == "lr":
            names = {*known, *OPTIONS, "learning_rate"} - {"lr"}
            hint = "did you mean 'learning_rate'?" if name == "lr" else _hint(name, names)
            raise UnknownKeyError(f"unknown argument {name!r}; {hint}")
        settings[key] = known[key].check(name, value)
    for key in known:
        if key not in settings:
            name = "learning_rate" if key == "lr" else key
            if known[key].default is REQUIRED:
                raise TypeError(f"{declaration.name} needs the argument {name!r}")
            settings[key] = known[key].check(name, known[key].default)
    validate_modifiers(settings, given)
    return settings


def as_dicts(params: object) -> tuple[list[Settings], list[Parameter]]:
    """A dict for each group, and all parameters in the order that gradients will come in."""
    listed = as_list("params", params)
    if not any(isinstance(each, Mapping) for each in listed):
        groups, orders = [_as_dict({"params": _parameters("params", listed)}, 0)], []
    elif not all(isinstance(each, Mapping) for each in listed):
        raise TypeError(
            "params must be all parameters or all groups, got a mix of both; "
            "put the loose ones in a group, {'params': [...]}"
        )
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


def _as_dict(given: object, number: int) -> Settings:
    if not isinstance(given, Mapping) or "params" not in given:
        raise UnknownKeyError(f"group {number} must be a dict with the key 'params', got {given!r}")
    name = f"params of group {number}"
    return {**given, "params": _parameters(name, as_list(name, given["params"]))}


def read_groups(
    params: object, declaration: Declaration, defaults: Settings, shares_decay: bool
) -> tuple[list[Group], list[Parameter]]:
    """The groups, and all parameters in the order that gradients will come in."""
    listed = as_list("params", params)
    groups, parameters = as_dicts(listed)
    if not isinstance(listed[0], Mapping):
        return [Group(0, parameters, declaration, defaults, explicit=False)], parameters
    numbers = [number for number, each in enumerate(listed) if "order_params" not in each]
    return [
        read_group(each, number, declaration, defaults, shares_decay)
        for number, each in zip(numbers, groups)
    ], parameters


def read_group(
    entry: object, number: int, declaration: Declaration, defaults: Settings, shares_decay: bool
) -> Group:
    where, given = f"group {number}", _as_dict(entry, number)
    if not isinstance(title := given.get("name"), str | None):
        raise checks.WrongKindError(f"the name of {where} must be text, got {title!r}")
    if title is not None:
        where += f" ({title})"
    own = {name: value for name, value in given.items() if name not in _STRUCTURE}
    if "learning_rate" in own:
        if "lr" in own:
            raise ValueError(
                f"{where} has both 'lr' and 'learning_rate'; they are one setting, so keep one"
            )
        own["lr"] = own.pop("learning_rate")
    other = given.get("rule")
    if other is not None and declaration_of(f"{where}: 'rule'", other) != declaration:
        main, declaration = declaration, declaration_for_group(other)
        if shares_decay and "weight_decay" in declaration.arguments.keys() - own.keys():
            own["weight_decay"] = decay = defaults["weight_decay"]
            if decay != 0 and _decouples(main, defaults) != _decouples(
                declaration, {**defaults_of(other), **own}
            ):
                raise ValueError(
                    f"{where} needs its own 'weight_decay': of {main.name} and {declaration.name}, "
                    f"one shrinks the weights and the other adds to the gradient, so {decay!r} "
                    "would mean something else there"
                )
        for name, default in defaults_of(other).items():
            if name != "learning_rate" and default is not REQUIRED:
                own.setdefault(name, default)
        defaults = {name: defaults[name] for name in ("lr", *MODIFIERS)}
    known = {name: each.check for name, each in {**declaration.arguments, **MODIFIERS}.items()}
    for name in own:
        if name in OPTIONS:
            raise UnknownKeyError(
                f"{where}: {name!r} applies to the whole optimizer; pass it there"
            )
        if name not in known:
            raise UnknownKeyError(
                f"{where} has the unknown key {name!r}; {_hint(name, [*known, *_STRUCTURE])}"
            )
    settings = {**defaults, **{name: known[name](f"{name} of {where}", own[name]) for name in own}}
    if missing := sorted(known.keys() - settings.keys()):
        raise UnknownKeyError(f"{where} needs {', '.join(missing)} for {declaration.name}")
    validate_modifiers(settings, own)
    scale = LR_SCALE.number(f"lr_scale of {where}", given.get("lr_scale", 1))
    is_relative = "lr" not in own
    if settings["corrected_decay"] is not None:
        if "corrected_decay" not in own and settings["lr"] != defaults["lr"]:
            raise ValueError(
                f"{where} has its own 'lr', so it needs its own 'corrected_decay': that rate's peak"
            )
        if scale not in (0, 1):
            own["corrected_decay"] = settings["corrected_decay"] = (
                settings["corrected_decay"] * scale
            )
    if scale != 1:
        own["lr"] = settings["lr"] = _scaled(settings["lr"], scale)
    facts = frozenset(own), True, other, is_relative, title
    return Group(number, given["params"], declaration, settings, *facts)


def _decouples(declaration: Declaration, settings: Settings) -> bool:
    return settings.get("decoupled_weight_decay", not declaration.stock.adds_decay)


def _hint(name: str, known: Iterable[str]) -> str:
    """Return the end of the message about an unknown keyword."""
    if name == "betas" and "beta2" in known:
        return "pass beta1 and beta2, or use ms_optim.torch_style"
    if name in ("fused", "foreach", "capturable"):
        return 'leave it out: the step is fused, unless backend="primitive"'
    return checks.nearest(name, known)


def declaration_for_group(rule: type) -> Declaration:
    return replace(declaration_of("rule", rule), name=rule.__name__)


def refuse_repeats(parameters: Sequence[Parameter]) -> None:
    seen: dict[str, Parameter] = {}
    for parameter in parameters:
        if parameter.name not in seen:
            seen[parameter.name] = parameter
        elif seen[parameter.name] is parameter:
            raise RepeatedError(
                f"parameter {parameter.name!r} is listed twice; keep it in one place"
            )
        else:
            raise RepeatedError(
                f"two parameters are named {parameter.name!r}; state is kept by name, "
                "so each needs its own"
            )


class _ScaledCell(ms.nn.Cell):
    def __init__(self, schedule: ms.nn.Cell, scale: float) -> None:
        super().__init__(auto_prefix=False)
        self.schedule, self.scale = schedule, scale

    def construct(self, global_step: ms.Tensor) -> ms.Tensor:
        return self.schedule(global_step) * self.scale


def _scaled(rate: float | schedules.Schedule | Cell, scale: float) -> object:
    if isinstance(rate, Listed):
        return Listed(rate.values * scale)
    if isinstance(rate, schedules.Schedule):
        return schedules.scale(rate, scale)
    return rate * scale if isinstance(rate, float) else _ScaledCell(rate, scale)


def as_list(name: str, value: object) -> list[Any]:
    if isinstance(value, (ms.Tensor, Mapping, str)) or not isinstance(value, Iterable):
        raise checks.WrongKindError(
            f"{name} must be a list, such as net.trainable_params(), got {value!r}"
        )
    return list(value)


def _parameters(name: str, listed: list[Parameter]) -> list[Parameter]:
    for position, parameter in enumerate(listed):
        if not isinstance(parameter, ms.common.Parameter):
            raise TypeError(
                f"{name} must hold Parameters, got {type(parameter).__name__} "
                f"at position {position}"
            )
        if parameter.dtype in _WHOLE_NUMBERS:
            warnings.warn(
                f"parameter {parameter.name!r} is {parameter.dtype}, so no step will change it; "
                "leave it out of params",
                stacklevel=2,
            )
        elif parameter.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"parameter {parameter.name!r} must be float32, float16, bfloat16 or float64, "
                f"got {parameter.dtype}"
            )
    return listed


def _ordered(parameters: list[Parameter], entry: Settings) -> list[Parameter]:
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
