"""Axes of a parameter, for sums along them and for values that are the same all along them.

A value that is the same along some axes is *folded* there. It has one number for each *line*: each
position on the other axes. The mean of each row is folded along the last axis.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ms_optim.language.nodes import Axes, Shape
from ms_optim.language.symbols import TraceError

Axis = int | tuple[int, ...] | slice
Outline = tuple[bool, ...]  # For each axis, whether its side is other than 1.


def outline_of(shape: Shape) -> Outline:
    return tuple(side != 1 for side in shape)


def _numbered(axis: Axis, count: int) -> list[int]:
    """An axis that the parameter lacks counts as one of side 1."""
    if isinstance(axis, slice):
        return list(range(count)[axis])
    listed = axis if isinstance(axis, tuple) else (axis,)
    if not all(type(each) is int for each in listed):
        raise TraceError(f"axis must be a whole number, a tuple of them or a slice, got {axis!r}")
    return [each % count for each in listed if -count <= each < count]


def long_axes(axis: Axis, outline: Outline, beside: Axes = frozenset()) -> Axes:
    """Return those that `axis` names and whose sides are not 1. They must adjoin `beside`."""
    named = frozenset(each for each in _numbered(axis, len(outline)) if outline[each])
    both = named | beside
    between = range(min(both, default=0), max(both, default=0))
    if any(outline[each] and each not in both for each in between):
        raise TraceError(f"the axes to sum along must be neighbours, got {sorted(both)}")
    return named


@dataclass(frozen=True)
class Without:
    """The shape that is left of a parameter's without some axes."""

    axis: int | tuple[int, ...]

    def __call__(self, shape: Shape) -> Shape:
        gone = _numbered(self.axis, len(shape))
        return tuple(side for number, side in enumerate(shape) if number not in gone)


def folded_shape(shape: Shape, axes: Axes) -> Shape:
    return tuple(1 if number in axes else side for number, side in enumerate(shape))


def around(shape: Shape, axes: Axes) -> tuple[int, int, int]:
    """Return the number of positions before some neighbouring axes, along them, and after them."""
    first, stop = min(axes), max(axes) + 1
    return math.prod(shape[:first]), math.prod(shape[first:stop]), math.prod(shape[stop:])
