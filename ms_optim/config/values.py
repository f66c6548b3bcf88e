"""Settings as YAML and JSON give them: names, numbers that are strings, schedules as mappings."""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeGuard, TypeVar

from ms_optim import schedules
from ms_optim.settings import checks
from ms_optim.settings.loss_scale import DynamicLossScale

_Found = TypeVar("_Found")
_NUMBER = re.compile(r"[+-]?((\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d+)?|inf)", re.IGNORECASE)
_TUPLE = re.compile(r"\((.*,.*)\)")
_MAKERS: dict[str, Callable[..., object]] = {
    "DynamicLossScale": DynamicLossScale,
    **{
        name: getattr(schedules, name)
        for name in schedules.__all__
        if inspect.isfunction(getattr(schedules, name))
    },
}


def _folded(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).lower()


def look_up(what: str, name: object, known: Mapping[str, _Found]) -> _Found:
    if not isinstance(name, str):
        raise TypeError(f"the name of the {what} must be a str, got {name!r}")
    by_folded = {_folded(each): each for each in known}
    if _folded(name) not in by_folded:
        close = difflib.get_close_matches(_folded(name), by_folded, n=1)
        hint = checks.nearest(by_folded[close[0]] if close else "", known)
        raise ValueError(f"there is no {what} {name!r}; {hint}")
    return known[by_folded[_folded(name)]]


def is_list(value: object) -> TypeGuard[Sequence[object]]:
    """Tell whether it is a list of any kind, such as OmegaConf's."""
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def value_of(name: str, value: object, total_steps: int | None = None) -> object:
    """Return what a setting's text means. A schedule that lacks `total_steps` gets that."""
    if isinstance(value, str):
        if _NUMBER.fullmatch(value.strip()):
            number = float(value.replace("_", ""))
            return int(number) if number.is_integer() and abs(number) < 2**53 else number
        if found := _TUPLE.fullmatch(value.strip()):  # YAML takes Python's tuples for text.
            return tuple(value_of(name, each) for each in found[1].split(","))
        return None if value == "None" else value
    if is_list(value):
        listed = [value_of(name, each) for each in value]
        return tuple(listed) if isinstance(value, tuple) else listed
    return _made(name, value, total_steps) if isinstance(value, Mapping) else value


def _made(name: str, description: Mapping[str, object], total_steps: int | None) -> object:
    arguments = {key: value_of(key, value) for key, value in description.items() if key != "name"}
    if "name" not in description:
        raise ValueError(f"{name} needs the key 'name', to say which schedule, got {description!r}")
    maker = look_up("schedule", description["name"], _MAKERS)
    known = inspect.signature(maker).parameters
    for key in arguments.keys() - known.keys():
        raise TypeError(f"{name}: {maker.__name__} takes no {key!r}; {checks.nearest(key, known)}")
    if total_steps is not None and "total_steps" in known:
        arguments.setdefault("total_steps", total_steps)
    try:
        return maker(**arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
