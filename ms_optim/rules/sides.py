"""Statistics of a matrix's rows (`left`) and columns (`right`), as Shampoo and SOAP keep them.

A side that is too long has none. The setting `axes` lists those that have, as axes of a stack.
"""

from __future__ import annotations

from collections.abc import Iterator

from ms_optim.language.rule import Described, Settings, State
from ms_optim.rules.stacks import is_matrix, matrix_shape

_SIDES = {1: "left", 2: "right"}


def with_axes(settings: Settings, parameter: Described) -> Settings:
    lengths = matrix_shape(parameter.shape) if is_matrix(parameter.shape) else ()
    longest = settings["max_precondition_dim"]
    return {"axes": tuple(axis for axis, length in enumerate(lengths, 1) if length <= longest)}


def side_names(axes: tuple[int, ...], derived: str) -> list[str]:
    """For each side its statistics, and the matrix that is derived from them."""
    return [name for axis in axes for name in (_SIDES[axis], f"{_SIDES[axis]}_{derived}")]


def side_states(axis: int, derived: str) -> Iterator[State]:
    for name in side_names((axis,), derived):
        yield State(
            name,
            shape=lambda shape: (matrix_shape(shape)[axis - 1],) * 2,
            when=lambda settings: axis in settings["axes"],
        )
