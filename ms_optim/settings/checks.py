"""Checks for arguments. Each takes a name and a value, and returns the value in its usual form.

A setting that comes back as a float, a `Schedule` or a Cell reaches the rule as a traced value,
and can differ between groups and steps at no cost. Anything else reaches it as it is.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TypeVar

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim.language.rule import nearest as nearest
from ms_optim.protocols import Cell, Tensor
from ms_optim.schedules.base import Listed, Schedule
from ms_optim.support import scalars

_Choice = TypeVar("_Choice")
Check = Callable[[str, object], object]
Scheduled = float | Schedule | Iterable[float] | Tensor | Cell  # A number, or one for each step.
_PROBED_STEPS = np.concatenate([np.arange(1024.0), np.geomspace(1024, 10**7, 1024).round()])
_TINY = float(np.finfo(np.float32).tiny)


class WrongKindError(TypeError, ValueError):
    """An argument of the wrong kind. Some stock classes raise one of these, some the other."""


def is_numeric(value: object) -> bool:
    return isinstance(value, (float, Schedule, nn.Cell))


@dataclass(frozen=True)
class Range:
    """The check of a number within bounds or, unless `fixed`, of a list or a schedule.

    Use it in an annotation: `Annotated[Scheduled, Range(0, 2)]`.

    Args:
        low: The lower bound.
        high: The upper bound.
        includes_low: Whether `low` is itself allowed.
        includes_high: Whether `high` is itself allowed.
        fixed: Refuse lists and schedules.

    Examples:
        >>> try:
        ...     ms_optim.arguments.Range(0, 2)("alpha", 3)
        ... except ValueError as error:
        ...     print(error)
        alpha must be in [0, 2), got 3
    """

    low: float = -math.inf
    high: float = math.inf
    includes_low: bool = True
    includes_high: bool = False
    fixed: bool = False

    def __call__(self, name: str, value: object) -> object:
        if isinstance(value, (ms.Tensor, np.ndarray)):
            array = value.asnumpy() if isinstance(value, ms.Tensor) else value
            value = array if array.ndim == 1 and not self.fixed else array.tolist()
        if self.fixed or isinstance(value, (Real, str, bytes, dict)) or value is None:
            return self.number(name, value)
        if isinstance(value, Schedule):
            self._check_schedule(name, value)
            return value
        if isinstance(value, nn.Cell):
            return value
        if not isinstance(value, Iterable):
            raise TypeError(f"{name} must be a number, a list or a schedule, got {value!r}")
        listed = value if isinstance(value, (np.ndarray, Sequence)) else list(value)
        if not len(listed):
            raise ValueError(f"{name} must hold at least one value, got {value!r}")
        values = self._all(name, listed)
        _refuse_another_librarys_pair(name, listed)
        return Listed(values)

    def _check_schedule(self, name: str, schedule: Schedule) -> None:
        """Refuse a bad first value, and a later one that no bound could stand in for."""
        self.number(f"{name} at step 0", schedule(0))
        if isinstance(schedule, Listed):
            self._all(name, schedule.values)
            return
        values = schedule(_PROBED_STEPS)
        is_beyond = (values >= self.high) & (not self.includes_high)
        is_beyond |= (values < self.low) & (not self.includes_low)
        if self.high == math.inf:  # Any growth overflows in the end.
            is_beyond &= values < math.inf
        if is_beyond.any():
            first = is_beyond.argmax()
            self.number(f"{name} at step {_PROBED_STEPS[first]:,.0f}", values[first].item())

    def closed(self) -> tuple[float, float]:
        """Return the least and the greatest value, with an open bound moved in as float32 would."""
        low, high = np.float32(self.low), np.float32(self.high)
        is_low_open = not self.includes_low and math.isfinite(low)
        is_high_open = not self.includes_high and math.isfinite(high)
        return (
            max(float(np.nextafter(low, high)), self.low + _TINY) if is_low_open else self.low,
            float(np.nextafter(high, low)) if is_high_open else self.high,
        )

    def _all(self, name: str, listed: np.ndarray | Sequence[object]) -> np.ndarray:
        """Lists have millions of values, so they are checked one by one only to name a fault."""
        kinds = {listed.dtype.type} if isinstance(listed, np.ndarray) else set(map(type, listed))
        if all(issubclass(kind, Real) and kind is not bool for kind in kinds):
            values = np.array(listed, np.float64)
            if self._holds(values.min()) and self._holds(values.max()):
                return values
        return np.array([self.number(f"{name}[{step}]", each) for step, each in enumerate(listed)])

    def _holds(self, number: float) -> bool:
        above = number >= self.low if self.includes_low else number > self.low
        return above and (number <= self.high if self.includes_high else number < self.high)

    def number(self, name: str, value: object) -> float:
        if isinstance(value, ms.Tensor) and value.size == 1:
            value = value.asnumpy().item()
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not self._holds(float(value)):
            raise ValueError(f"{name} must be in {self}, got {value!r}")
        return float(value)

    def __str__(self) -> str:
        return (
            f"{'[' if self.includes_low else '('}{self.low:g}, "
            f"{self.high:g}{']' if self.includes_high else ')'}"
        )


def _refuse_another_librarys_pair(name: str, listed: np.ndarray | Sequence[object]) -> None:
    """Refuse `betas` and AdaFactor's `eps`, which would pass for short schedules."""
    setting, is_pair = name.split()[0], len(listed) == 2
    if setting not in ("learning_rate", "lr") and len(listed) in (2, 3):
        first, *_, last = np.array(listed, np.float64)
        is_first_beta = setting in ("beta1", "momentum")
        looks_like_betas = is_first_beta and (is_pair or (first < last and last >= 0.95))
        if looks_like_betas or (is_pair and (isinstance(listed, tuple) or setting == "eps")):
            raise WrongKindError(
                f"{name} must be one number, or a list with a value for each step, got {listed!r}; "
                "for betas, pass beta1 and beta2, or use ms_optim.torch_style"
            )


FINITE = Range(includes_low=False)
NON_NEGATIVE = Range(0)
POSITIVE = Range(0, includes_low=False)
BETA = Range(0, 1)
FRACTION = Range(0, 1, includes_high=True)
POSITIVE_FRACTION = Range(0, 1, includes_low=False, includes_high=True)
flag = scalars.flag


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    return value


def like(default: object, number: Range = FINITE) -> Check:
    """Choose the check of a setting with no annotation, by its default's type."""
    if isinstance(default, (bool, str)):
        return flag if isinstance(default, bool) else text
    return optional(number) if default is None else number


def integer(at_least: int, at_most: float = math.inf) -> Callable[[str, object], int]:
    def check(name: str, value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        if int(value) < at_least:
            raise ValueError(f"{name} must be at least {at_least}, got {value!r}")
        if int(value) > at_most:
            raise ValueError(f"{name} must be at most {at_most}, got {value!r}")
        return int(value)

    return check


def numbers(*ranges: Range) -> Callable[[str, object], tuple[float, ...]]:
    """A tuple that holds one plain number for each range."""

    def check(name: str, value: object) -> tuple[float, ...]:
        if not isinstance(value, Sequence):
            raise TypeError(f"{name} must be {len(ranges)} numbers, got {value!r}")
        if len(value) != len(ranges):
            raise ValueError(f"{name} must be {len(ranges)} numbers, got {value!r}")
        return tuple(each.number(f"{name}[{i}]", value[i]) for i, each in enumerate(ranges))

    return check


def one_of(*choices: _Choice) -> Callable[[str, object], _Choice]:
    def check(name: str, value: object) -> _Choice:
        if value not in choices:
            raise ValueError(
                f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}"
            )
        return choices[choices.index(value)]

    return check


@dataclass(frozen=True)
class _Optional:
    check: Check

    def __call__(self, name: str, value: object) -> object:
        return None if value is None else self.check(name, value)


def optional(check: Check) -> Check:
    return _Optional(check)


def range_of(check: Check | None) -> Range | None:
    inner = check.check if isinstance(check, _Optional) else check
    return inner if isinstance(inner, Range) else None


def patterns(name: str, value: object) -> tuple[str, ...]:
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
