"""Optimizers by name, with options as YAML and JSON give them."""

from __future__ import annotations

import difflib
import functools
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from ms_optim import optimizers, schedules
from ms_optim.arguments import Params
from ms_optim.cell.optimizer import Optimizer
from ms_optim.settings import checks
from ms_optim.settings.loss_scale import DynamicLossScale

_Found = TypeVar("_Found")
_NUMBER = re.compile(r"[+-]?((\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d+)?|inf)", re.IGNORECASE)
_MAKERS: dict[str, Callable[..., object]] = {
    "DynamicLossScale": DynamicLossScale,
    **{
        name: getattr(schedules, name)
        for name in schedules.__all__
        if inspect.isfunction(getattr(schedules, name))
    },
}


@functools.cache
def _classes() -> dict[str, type[Optimizer]]:
    modules = [
        importlib.import_module(found.name)
        for found in pkgutil.walk_packages(optimizers.__path__, f"{optimizers.__name__}.")
    ]
    return {
        name: member
        for module in modules
        for name, member in inspect.getmembers(module, inspect.isclass)
        if issubclass(member, Optimizer)
        and member.__module__ == module.__name__
        and not name.startswith("_")
        and hasattr(member, "_declaration")
        and "params" in inspect.signature(member.__init__).parameters
    }


def names() -> list[str]:
    """The names that `create` knows.

    Examples:
        >>> [name for name in ms_optim.names() if "SGD" in name]
        ['ASGD', 'ScheduleFreeSGD', 'SGD']
    """
    return sorted(_classes(), key=str.lower)


def create(name: str, params: Params, **options: object) -> Optimizer:
    """Build an optimizer from a name and settings, as a YAML or JSON file gives them.

    Args:
        name: One of `names()`. Case, underscores and hyphens do not matter.
        params: A list of Parameters, or of groups. A group's `"rule"` may be a name too.
        **options: The optimizer's arguments. Here and in groups, a string that spells a number is
            that number, and a mapping with a `"name"` is that schedule or a `DynamicLossScale`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> rate = {"name": "linear", "start": "5e-1", "end": 0, "steps": "1e4"}
        >>> opt = ms_optim.create("adamw", [w], learning_rate=rate)
        >>> type(opt).__name__, float(opt.get_lr())
        ('AdamW', 0.5)
    """
    optimizer = _look_up("optimizer", name, _classes())
    if isinstance(params, (list, tuple, Iterator)):
        params = [_group(each, optimizer) if isinstance(each, Mapping) else each for each in params]
    build: Callable[..., Optimizer] = optimizer
    return build(params, **_options(options, optimizer))


def _folded(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).lower()


def _look_up(what: str, name: object, known: Mapping[str, _Found]) -> _Found:
    if not isinstance(name, str):
        raise TypeError(f"the name of the {what} must be a str, got {name!r}")
    by_folded = {_folded(each): each for each in known}
    if _folded(name) not in by_folded:
        close = difflib.get_close_matches(_folded(name), by_folded, n=1)
        hint = checks.nearest(by_folded[close[0]] if close else "", known)
        raise ValueError(f"there is no {what} {name!r}; {hint}")
    return known[by_folded[_folded(name)]]


def _group(group: Mapping[str, object], optimizer: type[Optimizer]) -> dict[str, object]:
    rule = group.get("rule")
    if isinstance(rule, str):
        optimizer = _look_up("optimizer", rule, _classes())
        group = {**group, "rule": optimizer}
    return _options(group, optimizer)


def _options(given: Mapping[str, object], optimizer: type[Optimizer]) -> dict[str, object]:
    def is_literal(name: str) -> bool:
        return name in ("params", "order_params", "name") or _takes_text(optimizer, name)

    return {name: given[name] if is_literal(name) else _value(name, given[name]) for name in given}


def _takes_text(optimizer: type[Optimizer], name: str) -> bool:
    """Whether digits mean themselves to this setting, as they do in a pattern of names."""
    try:
        optimizer._declaration.arguments[name].check(name, "0")
    except (KeyError, TypeError, ValueError):
        return False
    return True


def _value(name: str, value: object) -> object:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        number = float(value.replace("_", ""))
        return int(number) if number.is_integer() and abs(number) < 2**53 else number
    if type(value) is list or type(value) is tuple:
        return type(value)(_value(name, each) for each in value)
    return _made(name, value) if isinstance(value, Mapping) else value


def _made(name: str, description: Mapping[str, object]) -> object:
    arguments = {key: _value(key, value) for key, value in description.items() if key != "name"}
    if "name" not in description:
        raise ValueError(f"{name} needs the key 'name', to say which schedule, got {description!r}")
    maker = _look_up("schedule", description["name"], _MAKERS)
    known = inspect.signature(maker).parameters
    for key in arguments.keys() - known.keys():
        raise TypeError(f"{name}: {maker.__name__} takes no {key!r}; {checks.nearest(key, known)}")
    try:
        return maker(**arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
