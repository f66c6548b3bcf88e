"""Muon's iteration `x = (a + b A + c A^2) x`, where `A` is `x x^T` on the smaller side.

These are MindSpore's ops. The CPU's fused kernel has the same two functions in
`backends/fused/native/newton_schulz.h`.
"""

from __future__ import annotations

import math

import mindspore as ms
from mindspore import Tensor, ops

from ms_optim import devices
from ms_optim.language.nodes import Shape
from ms_optim.rules.blocks import Split, cut, joined
from ms_optim.rules.coefficients import Coefficients, Steps, in_runs
from ms_optim.rules.stacks import each_scaled, for_each_row, gram, plus_identity, product

_TINY = 1e-30


def shape_factor(rows: int, columns: int, adjustment: str | None) -> float:
    if adjustment == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


_shape_factor = ms.constexpr(shape_factor)


def orthogonalized(
    stack: Tensor,
    eps: Tensor,
    steps: Steps,
    split: Split,
    adjustment: str | None,
    dtype: str | None,
) -> Tensor:
    """Normalize each block, iterate on it in `dtype`, and scale it by its shape."""
    shape = stack.shape[1:]
    results: tuple[Tensor, ...] = ()
    for x in cut(stack, shape, split):
        factor = _shape_factor(x.shape[1], x.shape[2], adjustment)
        results += (_iterated(x, eps, steps, dtype) * factor,)
    return joined(results, shape, split).reshape(stack.shape)


def with_even_rows(
    stack: Tensor,
    eps: Tensor,
    moments: Tensor,
    kept: Tensor,
    added: Tensor,
    row_eps: Tensor,
    steps: Steps,
    split: Split,
    adjustment: str | None,
    dtype: str | None,
) -> tuple[Tensor, Tensor]:
    """The same, with each row over the root of its second moment, and each block's norm kept."""
    shape = stack.shape[1:]
    blocks, old = cut(stack, shape, split), cut(moments, shape, split, True)
    results: tuple[Tensor, ...] = ()
    new: tuple[Tensor, ...] = ()
    for index in range(len(blocks)):
        x = _iterated(blocks[index], eps, steps, dtype)
        squares = ops.square(x).mean(2, True)
        moment = each_scaled(old[index], kept) + each_scaled(squares, added)
        factors = 1 / (ops.sqrt(moment) + for_each_row(moment, row_eps))
        after = ops.square(ops.sqrt(squares) * factors).sum(1) + _TINY
        whole = ops.sqrt(squares.sum(1) / after) * _shape_factor(x.shape[1], x.shape[2], adjustment)
        results += (each_scaled(x, each_scaled(factors, whole)),)
        new += (moment,)
    return (
        joined(results, shape, split).reshape(stack.shape),
        joined(new, shape, split, True).reshape(moments.shape),
    )


@ms.constexpr
def _runs(steps: Steps, shape: Shape) -> tuple[Steps, ...]:
    """A step costs two products of `x`'s size and one of `A`'s, or four of `A`'s size if it is
    taken on `A` alone. The second way is cheaper once one side is 1.5 times the other.

    It needs true float32 products. A device may round their factors to TF32 at any time.
    """
    if devices.current().is_host and 2 * max(shape[1:]) > 3 * min(shape[1:]):
        return in_runs(steps)
    return tuple((step,) for step in steps)


@ms.constexpr
def _dtype(name: str) -> ms.dtype:
    return getattr(ms, name)


def _iterated(blocks: Tensor, eps: Tensor, steps: Steps, dtype: str | None) -> Tensor:
    norms = ops.sqrt(ops.square(blocks).sum(2).sum(1))
    x = each_scaled(blocks, 1 / ops.maximum(norms, for_each_row(norms, eps)))
    x = x if dtype is None else ops.cast(x, _dtype(dtype))
    axis = 1 if x.shape[1] <= x.shape[2] else 2
    for run in _runs(steps, x.shape):
        if len(run) > 1:
            x = _times(_factor_of_steps(gram(x, axis), run), x, axis)
        else:  # Outside the product, `a x` is not rounded with its factors.
            x = x * run[0][0] + _times(_higher_terms(gram(x, axis), run[0]), x, axis)
    return ops.cast(x, blocks.dtype)


def _times(square: Tensor, x: Tensor, axis: int) -> Tensor:
    return product(square, x) if axis == 1 else product(x, square)


def _factor_of_steps(square: Tensor, steps: Steps) -> Tensor:
    """What the steps multiply `x` by, given its Gram matrix. All these matrices commute."""
    factor = plus_identity(_higher_terms(square, steps[0]), steps[0][0])
    total = factor
    for step in steps[1:]:
        square = product(product(factor, square), factor)
        factor = plus_identity(_higher_terms(square, step), step[0])
        total = product(total, factor)
    return total


def _higher_terms(square: Tensor, coefficients: Coefficients) -> Tensor:
    _, b, c = coefficients
    return square * b if c == 0 else square * b + product(square, square) * c
