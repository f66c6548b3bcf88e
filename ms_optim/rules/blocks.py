"""A parameter as several matrices that lie in one tensor: experts, heads, fused projections.

The tensor is a stack of equal matrices. A *part* is some of their rows, or some of their columns,
and a *block* is where a part of the rows crosses a part of the columns.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from ms_optim.language.nodes import Shape
from ms_optim.rules.stacks import matrix_shape

Sizes = int | tuple[int, ...]  # A number of equal parts, or the size of each.
# Experts, rows, columns, and whether the sizes repeat. A graph takes only a plain tuple.
Split = tuple[int, Sizes, Sizes, bool]
ALONG_THE_FIRST_AXIS = 0  # As the number of experts.

_concat_rows, _concat_columns, _gather = ops.Concat(1), ops.Concat(2), ops.Gather()


class Part(NamedTuple):
    """`length` positions: `size` in a row from `start`, and again after each `period`."""

    start: int
    size: int
    period: int
    length: int

    @property
    def positions(self) -> np.ndarray:
        periods, within = np.divmod(np.arange(self.length), self.size)
        return self.start + periods * self.period + within


class Division(NamedTuple):
    count: int  # type: ignore[assignment]
    height: int
    width: int
    rows: list[Part]
    columns: list[Part]


def division(shape: Shape, split: Split) -> Division:
    """Return a parameter's matrices and their parts, or raise if the split does not fit it."""
    experts, rows, columns, interleaved = split
    if experts == 1:
        count, (height, width) = 1, matrix_shape(shape)
    elif len(shape) == 2 and shape[0] % experts == 0:
        count, height, width = experts, shape[0] // experts, shape[1]
    elif experts in (ALONG_THE_FIRST_AXIS, math.prod(shape[:-2])):
        count, (height, width) = math.prod(shape[:-2]), shape[-2:]
    else:
        raise ValueError(
            f"experts={experts} must divide the rows of a matrix, or be the number of matrices "
            "that the axes before the last two count"
        )
    return Division(
        count,
        height,
        width,
        _parts("rows", height, rows, interleaved),
        _parts("columns", width, columns, interleaved),
    )


def _parts(name: str, side: int, given: Sizes, interleaved: bool) -> list[Part]:
    if isinstance(given, int):
        if side % given:
            raise ValueError(f"split_{name}={given} must divide its {side} {name}")
        sizes = (1 if interleaved and given > 1 else side // given,) * given
    else:
        sizes = given
    repeats, rest = divmod(side, sum(sizes))
    if rest or (repeats != 1 and not interleaved):
        wanted = "a divisor of " if interleaved else ""
        raise ValueError(f"split_{name}={given} must add up to {wanted}its {side} {name}")
    starts = np.cumsum((0, *sizes)).tolist()
    return [Part(start, size, sum(sizes), size * repeats) for start, size in zip(starts, sizes)]


@dataclass(frozen=True)
class RowsOfBlocks:
    """The shape that has a number for each row of each block: rows by parts of the columns."""

    split: Split

    def __call__(self, shape: Shape) -> Shape:
        found = division(shape, self.split)
        rows, parts = found.count * found.height, len(found.columns)
        return (rows,) if parts == 1 else (rows, parts)


# Parts of one length: their number, that length, and their positions unless those are all in order.
_Kind = tuple[int, int, Tensor | None]
_Side = tuple[int, tuple[_Kind, ...], Tensor | None]  # Its length, kinds, and way back in order.


def _side(parts: list[Part], is_narrow: bool = False) -> _Side:
    """If it `is_narrow`, each part has become one position."""
    kinds: dict[int, list[np.ndarray]] = {}
    for number, part in enumerate(parts):
        kinds.setdefault(part.length, []).append(
            np.array([number]) if is_narrow else part.positions
        )
    order = np.concatenate([each for kind in kinds.values() for each in kind])

    def index(positions: np.ndarray) -> Tensor | None:
        is_plain = np.array_equal(positions, np.arange(len(order)))
        return None if is_plain else Tensor(positions.astype(np.int32))

    listed = tuple(
        (len(kind), len(kind[0]), index(np.concatenate(kind))) for kind in kinds.values()
    )
    return len(order), listed, index(np.argsort(order))


@ms.constexpr
def _sides(shape: Shape, split: Split, per_row: bool) -> tuple[_Side, _Side]:
    found = division(shape, split)
    return _side(found.rows), _side(found.columns, per_row)


def _taken(x: Tensor, positions: Tensor | None, axis: int) -> Tensor:
    return x if positions is None else _gather(x, positions, axis)


def cut(stack: Tensor, shape: Shape, split: Split, per_row: bool = False) -> tuple[Tensor, ...]:
    """Return a stack of blocks for each shape that they have, with each parameter's together.

    `shape` is one parameter's. With `per_row`, the tensors have the shape `RowsOfBlocks`.
    """
    rows, columns = _sides(shape, split, per_row)
    matrices = stack.reshape((-1, rows[0], columns[0]))
    blocks: tuple[Tensor, ...] = ()
    for _, height, row_positions in rows[1]:
        band = _taken(matrices, row_positions, 1)
        for count, width, column_positions in columns[1]:
            x = _taken(band, column_positions, 2)
            if count > 1:
                x = x.reshape((-1, height, count, width)).transpose((0, 2, 1, 3))
            blocks += (x.reshape((-1, height, width)),)
    return blocks


def joined(blocks: tuple[Tensor, ...], shape: Shape, split: Split, per_row: bool = False) -> Tensor:
    """Undo `cut`, but leave a stack of matrices."""
    rows, columns = _sides(shape, split, per_row)
    bands: tuple[Tensor, ...] = ()
    for parts, height, _ in rows[1]:
        pieces: tuple[Tensor, ...] = ()
        for count, width, _ in columns[1]:
            x = blocks[len(bands) * len(columns[1]) + len(pieces)]
            if count > 1:
                x = x.reshape((-1, count, height, width)).transpose((0, 2, 1, 3))
            pieces += (x.reshape((-1, parts * height, count * width)),)
        bands += (pieces[0] if len(pieces) == 1 else _concat_columns(pieces),)
    matrices = bands[0] if len(bands) == 1 else _concat_rows(bands)
    return _taken(_taken(matrices, rows[2], 1), columns[2], 2)
