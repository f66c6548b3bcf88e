"""The language's operations as MindSpore ops. Values are 2-D: a row for each tensor of a bucket."""

from __future__ import annotations

from collections.abc import Callable

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from ms_optim.language.nodes import BLOCK

cast, reshape, select, gather = ops.Cast(), ops.Reshape(), ops.Select(), ops.Gather()
_map, _partial, _stack, _unstack = ops.Map(), ops.Partial(), ops.Stack(), ops.Unstack()
_assign, depend, stack_rows, join_columns = ops.Assign(), ops.Depend(), ops.Concat(0), ops.Concat(1)
sum_along, _max_along = ops.ReduceSum(keep_dims=True), ops.ReduceMax(keep_dims=True)
_or, _unequal, _abs, _floor = ops.LogicalOr(), ops.NotEqual(), ops.Abs(), ops.Floor()
_xor, _and, _shift = ops.BitwiseXor(), ops.BitwiseAnd(), ops.RightShift()


# MindSpore's Maximum and Minimum keep or drop a NaN depending on its side and the tensor's size.
def maximum(x: Tensor, y: Tensor) -> Tensor:
    return select(_or(x > y, _unequal(x, x)), x, y)


def minimum(x: Tensor, y: Tensor) -> Tensor:
    return select(_or(x < y, _unequal(x, x)), x, y)


ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": ops.Add(),
    "sub": ops.Sub(),
    "mul": ops.Mul(),
    "div": ops.RealDiv(),
    "pow": ops.Pow(),
    "neg": ops.Neg(),
    "abs": _abs,
    "sqrt": ops.Sqrt(),
    "exp": ops.Exp(),
    "log": ops.Log(),
    "cos": ops.Cos(),
    "sin": ops.Sin(),
    "tanh": ops.Tanh(),
    "floor": _floor,
    "max": maximum,
    "min": minimum,
    "where": select,
    "lt": ops.Less(),
    "le": ops.LessEqual(),
    "eq": ops.Equal(),
    "and": ops.LogicalAnd(),
    "or": _or,
    "not": ops.LogicalNot(),
}


def spread(x: Tensor, shape: tuple[int, int]) -> Tensor:
    return x if x.shape == shape else ops.tile(x, (shape[0] // x.shape[0], shape[1] // x.shape[1]))


def as_float32(x: Tensor) -> Tensor:
    return cast(x, ms.float32)


def _item(items: tuple[Tensor, ...], index: int) -> Tensor:
    return items[index]


def picked(items: tuple[Tensor, ...], indices: tuple[int, ...]) -> tuple[Tensor, ...]:
    return _map(_partial(_item, items), indices)


def as_rows(tensors: tuple[Tensor, ...]) -> Tensor:
    return reshape(_stack(_map(as_float32, tensors)), (len(tensors), -1))


def _write_shaped(target: Tensor, value: Tensor) -> Tensor:
    if target.dtype == ms.bfloat16:  # Assign has no such kernel.
        return target.copy_(cast(value, ms.bfloat16))
    return _assign(target, cast(value, target.dtype))


def write(target: Tensor, value: Tensor) -> Tensor:
    return _write_shaped(target, reshape(value, target.shape))


def write_rows(targets: tuple[Tensor, ...], rows: Tensor) -> tuple[Tensor, ...]:
    return _map(_write_shaped, targets, _unstack(reshape(rows, (len(targets), *targets[0].shape))))


@ms.constexpr
def presence(present: tuple[bool, ...], count: int) -> Tensor:
    return Tensor(np.array(present or [True] * count).reshape(count, 1))


def block_maximum(x: Tensor) -> Tensor:
    count, length = x.shape
    if length % BLOCK:
        x = join_columns((x, ops.zeros((count, BLOCK - length % BLOCK), ms.float32)))
    return per_element(reshape(_max_along(reshape(x, (-1, BLOCK)), 1), (count, -1)), length)


def per_element(blocks: Tensor, length: int) -> Tensor:
    repeated = ops.tile(reshape(blocks, (-1, 1)), (1, BLOCK))
    return reshape(repeated, (blocks.shape[0], -1))[:, :length]


def _shifted(bits: Tensor, shift: int) -> Tensor:
    return _shift(bits, ops.zeros_like(bits) + shift)  # On GPU, RightShift does not broadcast.


def _mixed(bits: Tensor, shift: int) -> Tensor:
    low = _and(bits, Tensor(0xFFFFFFFF, ms.int64))
    return _xor(low, _shifted(low, shift))


def noise(seed: Tensor, start: int, stop: int) -> Tensor:
    """The same hash as the fused kernels', so that both backends round alike."""
    index = reshape(ops.arange(start, stop, dtype=ms.int64), (1, -1))
    # MindSpore 2.7 would fold a constant times a Python int in float32.
    bits = _mixed(index * Tensor(0x2C1B3C6D, ms.int64) + cast(seed, ms.int64), 16)
    bits = _mixed(_mixed(bits * 0x7FEB352D, 15) * 0x297A2D39, 16)
    return cast(_shifted(bits, 8), ms.float32) / 16777216.0


def stochastic_bfloat16(x: Tensor, uniform: Tensor, wide: ms.dtype) -> Tensor:
    size = cast(_abs(x), wide)
    two = ops.ones_like(size) * 2
    # No op shows a float's bits. The nudge keeps a power of two's logarithm from falling short.
    spacing = ops.pow(two, _floor(ops.log(size) / ops.log(two) + 1e-11) - 7)
    rounded = cast(_floor(size / spacing + cast(uniform, wide)) * spacing, ms.float32)
    return select(ops.isfinite(rounded), select(x < 0, -rounded, rounded), x)


@ms.constexpr
def _bfloat16_values(count: int) -> Tensor:
    """The values of the first `count` bit patterns."""
    return Tensor((np.arange(count, dtype=np.uint32) << 16).view(np.float32))


def from_bfloat16_bits(bits: Tensor) -> Tensor:
    """Where ops lack bfloat16, state lies in int16. No op reads bits as a float; a table does."""
    signed = cast(bits, ms.int32)
    return gather(_bfloat16_values(0x10000), select(signed < 0, signed + 0x10000, signed), 0)


def to_bfloat16_bits(x: Tensor) -> Tensor:
    """Of values that bfloat16 holds exactly. The patterns up to 0x7F80, infinity, rise in value."""
    size = ops.searchsorted(_bfloat16_values(0x7F81), _abs(x), out_int32=True)
    size = select(_unequal(x, x), ops.zeros_like(size) + 0x7FC0, size)
    return cast(select(_or(x < 0, 1 / x < 0), size - 0x8000, size), ms.int16)
