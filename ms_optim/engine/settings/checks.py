"""Checks for arguments. Each takes a name and a value, and returns the value in its usual form.

A setting that comes back as a float, a `Schedule` or a Cell reaches the rule as a traced value,
and can differ between groups and steps at no cost. Anything else reaches it as it is.
"""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim.backends.memory import to_numpy
from ms_optim.schedules import arguments
from ms_optim.schedules.base import Schedule, from_values

Check = Callable[[str, Any], Any]


def is_numeric(value: Any) -> bool:
    return isinstance(value, (float, Schedule, nn.Cell))


@dataclass(frozen=True)
class Range:
    """A number within bounds or, unless `fixed`, anything that gives one for each step."""

    low: float = -math.inf
    high: float = math.inf
    includes_low: bool = True
    includes_high: bool = False
    fixed: bool = False

    def __call__(self, name: str, value: Any) -> Any:
        if isinstance(value, (ms.Tensor, np.ndarray)):
            value = to_numpy(value).tolist()
        if self.fixed or isinstance(value, (Real, str, bytes, dict)) or value is None:
            return self.number(name, value)
        if isinstance(value, Schedule):
            self.number(f"{name} at step 0", value(0))
            return value
        if isinstance(value, nn.Cell):
            return value
        if not isinstance(value, Iterable):
            raise TypeError(f"{name} must be a number, a list or a schedule, got {value!r}")
        values = [self.number(f"{name}[{step}]", each) for step, each in enumerate(value)]
        if not values:
            raise ValueError(f"{name} must hold at least one value, got {value!r}")
        return from_values(values)

    def number(self, name: str, value: Any) -> float:
        if isinstance(value, ms.Tensor) and value.size == 1:
            value = to_numpy(value).item()
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        number = float(value)
        above = number >= self.low if self.includes_low else number > self.low
        below = number <= self.high if self.includes_high else number < self.high
        if not (above and below):
            raise ValueError(f"{name} must be in {self}, got {value!r}")
        return number

    def __str__(self) -> str:
        return (
            f"{'[' if self.includes_low else '('}{self.low:g}, "
            f"{self.high:g}{']' if self.includes_high else ')'}"
        )


FINITE = Range(includes_low=False)
NON_NEGATIVE = Range(0)
POSITIVE = Range(0, includes_low=False)
BETA = Range(0, 1)
FRACTION = Range(0, 1, includes_high=True)
flag = arguments.flag


def integer(at_least: int) -> Check:
    def check(name: str, value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if int(value) < at_least:
            raise ValueError(f"{name} must be at least {at_least}, got {value!r}")
        return int(value)

    return check


def numbers(*ranges: Range) -> Check:
    """A tuple that holds one plain number for each range."""

    def check(name: str, value: Any) -> tuple[float, ...]:
        if not isinstance(value, Sequence):
            raise TypeError(f"{name} must be {len(ranges)} numbers, got {value!r}")
        if len(value) != len(ranges):
            raise ValueError(f"{name} must be {len(ranges)} numbers, got {value!r}")
        return tuple(each.number(f"{name}[{i}]", value[i]) for i, each in enumerate(ranges))

    return check


def one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if value not in choices:
            raise ValueError(
                f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}"
            )
        return value

    return check


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def patterns(name: str, value: Any) -> tuple[str, ...]:
    """Regular expressions: one, several or None."""
    listed = () if value is None else (value,) if isinstance(value, str) else value
    if not isinstance(listed, Iterable):
        raise TypeError(f"{name} must be a list of regular expressions, got {value!r}")
    listed = tuple(listed)
    for pattern in listed:
        try:
            re.compile(pattern)
        except (re.error, TypeError) as error:
            raise ValueError(f"{name}: {pattern!r} is no regular expression: {error}") from None
    return listed


def nearest(name: Any, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"the known ones are {', '.join(names)}"
