"""Checks for numbers, flags and choices. Each returns the value in its usual form."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Real

import numpy as np


def number(
    name: str, value: object, at_least: float = -math.inf, at_most: float = math.inf
) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value!r}")
    if float(value) < at_least:
        raise ValueError(f"{name} must be at least {at_least:g}, got {value!r}")
    if float(value) > at_most:
        raise ValueError(f"{name} must be at most {at_most:g}, got {value!r}")
    return float(value)


def count(name: str, value: object, at_least: int = 0) -> int:
    """A whole number, which may be written as a float: 1e5."""
    if not (checked := number(name, value, at_least)).is_integer():
        raise ValueError(f"{name} must be a whole number, got {value!r}")
    return int(checked)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def listed(name: str, value: object) -> list[object]:
    if isinstance(value, (str, bytes, Mapping, set)) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list, got {value!r}")
    return list(value)


def boundaries_between(pieces: str, piece_count: int, boundaries: object) -> list[int]:
    """The rising steps at which each of `piece_count` pieces hands over to the next."""
    steps = [
        count(f"boundaries[{index}]", step)
        for index, step in enumerate(listed("boundaries", boundaries))
    ]
    for earlier, later in itertools.pairwise(steps):
        if later <= earlier:
            raise ValueError(f"boundaries must increase, got {later} after {earlier}")
    if piece_count != len(steps) + 1:
        raise ValueError(
            f"{len(steps)} boundaries need {len(steps) + 1} {pieces}, got {piece_count}"
        )
    return steps
