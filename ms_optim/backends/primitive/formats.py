"""The operations of the small storage formats, as MindSpore ops on matrices: a row for a tensor.

On CPU, Add and Mul of anything but float32 keep 16 bytes of indices for each element, for ever.
AddN and MulNoNan keep none.
"""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from ms_optim import devices
from ms_optim.backends.primitive.operations import (
    cast,
    depend,
    gather,
    join_columns,
    reshape,
    select,
    tile,
)
from ms_optim.language.nodes import BLOCK

_max_along, _add_all, _mul_no_nan = ops.ReduceMax(keep_dims=True), ops.AddN(), ops.MulNoNan()
_or, _unequal, _abs, _floor = ops.LogicalOr(), ops.NotEqual(), ops.Abs(), ops.Floor()
_xor, _and, _shift, _divide = ops.BitwiseXor(), ops.BitwiseAnd(), ops.RightShift(), ops.RealDiv()
_sign, _is_finite = ops.Sign(), ops.IsFinite()


def block_maximum(x: Tensor) -> Tensor:
    count, length = x.shape
    if length % BLOCK:
        x = join_columns((x, ops.zeros((count, BLOCK - length % BLOCK), ms.float32)))
    return per_element(reshape(_max_along(reshape(x, (-1, BLOCK)), 1), (count, -1)), length)


def per_element(blocks: Tensor, length: int) -> Tensor:
    return _cut(reshape(tile(reshape(blocks, (-1, 1)), (1, BLOCK)), (blocks.shape[0], -1)), length)


def _cut(rows: Tensor, length: int) -> Tensor:
    return rows if rows.shape[1] == length else rows[:, :length]


@ms.constexpr
def _on_host() -> bool:
    return devices.current().is_host


@ms.constexpr
def _integer(number: int) -> Tensor:
    return Tensor(np.full((1, 1), number, np.int32))


def _like(bits: Tensor, number: int) -> Tensor:
    """Made when `bits` is, or the graph would hold it as a constant."""
    return tile(depend(_integer(number), bits), bits.shape)


def _times(bits: Tensor, number: int) -> Tensor:
    return _mul_no_nan(bits, _like(bits, number)) if _on_host() else bits * _integer(number)


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """As of unsigned integers."""
    return _and(_shift(bits, _like(bits, shift)), _like(bits, (1 << 32 - shift) - 1))


def _mixed(bits: Tensor, shift: int) -> Tensor:
    return _xor(bits, _shifted(bits, shift))


@ms.constexpr
def _scattered(start: int, stop: int, step: int) -> Tensor:
    return Tensor((np.arange(start, stop, step, np.int64) * 0x2C1B3C6D).astype(np.int32)[None])


def noise(seeds: Tensor, start: int, stop: int) -> Tensor:
    """The same hash as the fused kernels', so that both backends round alike."""
    shape = (seeds.shape[0], stop - start)
    seeds = cast(cast(seeds, ms.int64), ms.int32)
    firsts, offsets = _scattered(start, stop, BLOCK), depend(_scattered(0, BLOCK, 1), seeds)
    within = _cut(tile(offsets, (shape[0], firsts.shape[1])), shape[1])
    bits = _mixed(_add_all((per_element(seeds + firsts, shape[1]), within)), 16)
    bits = _mixed(_times(_mixed(_times(bits, 0x7FEB352D), 15), 0x297A2D39), 16)
    return cast(_shifted(bits, 8), ms.float32) * 2.0**-24


def _power_of_two_below(size: Tensor) -> Tensor:
    """No op shows a float's bits, so this is Rump's "unit in the first place" (2009)."""
    shrink = cast(size > 1, ms.float32) * (2.0**-24 - 1) + 1  # Or the product might overflow.
    product = size * shrink * (2.0**23 + 1)
    return _divide(product - product * (1 - 2.0**-24), shrink)


def stochastic_bfloat16(x: Tensor, uniform: Tensor) -> Tensor:
    size = _abs(x)
    spacing = _power_of_two_below(size) * 2.0**-7
    steps = _floor(_divide(size, spacing) + _floor(uniform * 2.0**16) * 2.0**-16)
    rounded = steps * spacing * _sign(x)
    return select(_is_finite(rounded), rounded, x)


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
