"""Linear algebra on stacks of matrices, for the functions that rules give to `F.matrix`.

Axis 0 counts the matrices, so axis 1 is a matrix's rows and axis 2 its columns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops
from mindspore.ops.operations.linalg_ops import Eigh

from ms_optim import devices
from ms_optim.language import Functions, X
from ms_optim.language.nodes import Shape
from ms_optim.language.rule import Described, Settings, State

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


product = ops.BatchMatMul()
first_transposed = ops.BatchMatMul(transpose_a=True)
second_transposed = ops.BatchMatMul(transpose_b=True)
_add_to_rows, _concat, _gather = ops.BiasAdd(), ops.Concat(0), ops.Gather()
_eigh, _map, _stack, _unstack = Eigh(), ops.Map(), ops.Stack(), ops.Unstack()
_eigh_on_host = Eigh().set_device(devices.CPU.name)


def squarable(F: Functions, g: X) -> X:
    """A finite gradient, limited so that sums of its squares stay finite in float32."""
    return F.where(F.isfinite(g), F.clip(g, -(2.0**50), 2.0**50), g)


def is_matrix(shape: Shape) -> bool:
    return len(shape) >= 2 and 0 not in shape


def matrix_shape(shape: Shape) -> tuple[int, int]:
    """A row for each output unit: a convolution's kernel is flattened."""
    return shape[0], math.prod(shape[1:])


def as_matrices(stack: Tensor) -> Tensor:
    return stack.reshape((stack.shape[0], stack.shape[1], -1))


def gram(x: Tensor, axis: int) -> Tensor:
    """`x x^T` for axis 1, `x^T x` for axis 2."""
    return second_transposed(x, x) if axis == 1 else first_transposed(x, x)


@ms.constexpr
def _flat_identity(side: int, scale: float, dtype: ms.dtype) -> Tensor:
    return Tensor(np.eye(side).reshape(-1) * scale, dtype)


def plus_identity(squares: Tensor, scale: float) -> Tensor:
    count, side, _ = squares.shape
    rows = _add_to_rows(
        squares.reshape((count, side * side)), _flat_identity(side, scale, squares.dtype)
    )
    return rows.reshape(squares.shape)


def for_each_row(rows: Tensor, values: Tensor) -> Tensor:
    """One of `values` all along each row.

    On CPU, an op that broadcasts keeps 16 or 24 bytes of indices for each element, for ever.
    """
    column = ops.depend(values, rows).reshape((-1, 1))  # Not before it is needed.
    return ops.tile(column, (1, rows.size // values.size)).reshape(rows.shape)


def each_scaled(stack: Tensor, factors: Tensor) -> Tensor:
    return stack * (factors.reshape(()) if factors.size == 1 else for_each_row(stack, factors))


def with_gram(statistics: Tensor, x: Tensor, axis: int, kept: Tensor, added: Tensor) -> Tensor:
    return each_scaled(statistics, kept) + each_scaled(gram(x, axis), added)


def times_along(x: Tensor, squares: Tensor, axis: int) -> Tensor:
    """`S^T x` for axis 1, `x S` for axis 2: `x` in the basis of the columns of `S`."""
    return first_transposed(squares, x) if axis == 1 else product(x, squares)


def times_transpose_along(x: Tensor, squares: Tensor, axis: int) -> Tensor:
    return product(squares, x) if axis == 1 else second_transposed(x, squares)


def sum_along(x: Tensor, axis: int) -> Tensor:
    """Keeps the axis. A product, since on CPU that is six times faster than a reduction."""
    return times_along(x, _columns_of_ones(x.shape[0], x.shape[axis], x.dtype), axis)


def mean_along(x: Tensor, axis: int) -> Tensor:
    return sum_along(x, axis) / x.shape[axis]


@ms.constexpr
def _columns_of_ones(count: int, length: int, dtype: ms.dtype) -> Tensor:
    return Tensor(np.ones((count, length, 1)), dtype)  # `ops.ones` would wait for a GPU.


def chosen(flags: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """For each matrix, `new` where its flag is 1 and `old` where it is 0."""
    if not _on_host():  # Concat would upload its inputs' addresses in each step.
        return ops.select(for_each_row(new, flags) > 0, new, old)
    # On CPU, gathering is several times faster than Select with a broadcast condition.
    count = flags.shape[0]
    rows = _positions(count) + ops.cast(flags, ms.int32) * count
    return _gather(_concat((old, new)), rows, 0)


@ms.constexpr
def _on_host() -> bool:
    return devices.current().is_host


@ms.constexpr
def _positions(count: int) -> Tensor:
    return Tensor(np.arange(count, dtype=np.int32))


@ms.constexpr
def _has_eigh() -> bool:
    return devices.current().has_eigh


def _values_above_vectors(square: Tensor) -> Tensor:
    values, vectors = _eigh(square) if _has_eigh() else _eigh_on_host(square)
    return _concat((values.reshape((1, -1)), vectors))


def _eigen_of_one(square: Tensor) -> Tensor:
    if _on_host():
        return _values_above_vectors(square)
    # On GPU, Eigh raises on what is not finite; on CPU the result is NaN, as it is here.
    finite = ops.select(ops.isfinite(square), square, ops.zeros_like(square))
    return _values_above_vectors(finite) - ops.abs((square * 0).sum())


def eigen(squares: Tensor) -> tuple[Tensor, Tensor]:
    """Rising eigenvalues, as one row for each symmetric matrix, and the eigenvectors as columns."""
    # Given a stack, Eigh returns wrong numbers and no error.
    both = _stack(_map(_eigen_of_one, _unstack(squares)))
    return both[:, :1], both[:, 1:]
