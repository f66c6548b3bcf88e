"""The operations of the small storage formats, as MindSpore ops on matrices: a row for a tensor.

On CPU, Add and Mul of anything but float32 keep 16 bytes of indices for each element, for ever.
AddN keeps none.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from ms_optim.backends.primitive.operations import (
    cast,
    depend,
    gather,
    join_columns,
    reshape,
    select,
    tile,
)
from ms_optim.language.formats import CODES_PER_DOUBLING, OFFSETS, TOP
from ms_optim.language.host import values_of_codes
from ms_optim.language.nodes import BLOCK

_max_along, _add_all, _log = ops.ReduceMax(keep_dims=True), ops.AddN(), ops.Log()
_or, _unequal, _abs, _floor = ops.LogicalOr(), ops.NotEqual(), ops.Abs(), ops.Floor()
_xor, _and, _shift, _divide = ops.BitwiseXor(), ops.BitwiseAnd(), ops.RightShift(), ops.RealDiv()
_sign, _is_finite = ops.Sign(), ops.IsFinite()
_SIGNED_OFFSET, _UNSIGNED_OFFSET, _LOG2_E = OFFSETS["int8"], OFFSETS["uint8"], math.log2(math.e)


def block_maximum(x: Tensor) -> Tensor:
    count, length = x.shape
    x = select(_is_finite(x), x, _filled(x, 0.0))
    if length % BLOCK:
        x = join_columns((x, ops.zeros((count, BLOCK - length % BLOCK), ms.float32)))
    return per_element(reshape(_max_along(reshape(x, (-1, BLOCK)), 1), (count, -1)), length)


def per_element(blocks: Tensor, length: int) -> Tensor:
    return _cut(reshape(tile(reshape(blocks, (-1, 1)), (1, BLOCK)), (blocks.shape[0], -1)), length)


def _cut(rows: Tensor, length: int) -> Tensor:
    return rows if rows.shape[1] == length else rows[:, :length]


@ms.constexpr
def _integer(number: int) -> Tensor:
    return Tensor(np.full((1, 1), number, np.int32))


@ms.constexpr
def _float(number: float) -> Tensor:
    return Tensor(np.array(number, np.float32))  # A graph takes a small Python number for 0.


def _filled(x: Tensor, number: float) -> Tensor:
    return reshape(tile(reshape(depend(_float(number), x), (1,)), (x.size,)), x.shape)


def _like(bits: Tensor, number: int) -> Tensor:
    """Made when `bits` is, or the graph would hold it as a constant."""
    return tile(depend(_integer(number), bits), bits.shape)


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """As of unsigned integers."""
    return _and(_shift(bits, _like(bits, shift)), _like(bits, (1 << 32 - shift) - 1))


def _mixed(bits: Tensor, shift: int) -> Tensor:
    return _xor(bits, _shifted(bits, shift))


@ms.constexpr
def _indices(start: int, stop: int, step: int) -> Tensor:
    return Tensor(np.arange(start, stop, step, np.int64).astype(np.int32)[None])


def _hashed(bits: Tensor) -> Tensor:
    return _mixed(_mixed(_mixed(bits, 16) * _integer(0x7FEB352D), 15) * _integer(0x297A2D39), 16)


def noise(seeds: Tensor, start: int, stop: int) -> Tensor:
    """The same bits as the fused kernels', so that both backends round alike."""
    seeds, length = cast(cast(seeds, ms.int64), ms.int32), stop - start
    stride = _hashed(_xor(seeds, _like(seeds, 0x2C1B3C6D)))
    firsts = _indices(start, stop, BLOCK) * stride + _hashed(seeds)
    within = _cut(tile(_indices(0, BLOCK, 1) * stride, (1, firsts.shape[1])), length)
    bits = _add_all((per_element(firsts, length), within))
    return cast(_shifted(bits, 12), ms.float32) * 2.0**-20


def _power_of_two_below(size: Tensor) -> Tensor:
    """No op shows a float's bits, so this is Rump's "unit in the first place" (2009)."""
    shrink = cast(size > 1, ms.float32) * (2.0**-24 - 1) + 1  # Or the product might overflow.
    product = size * shrink * (2.0**23 + 1)
    return _divide(product - product * (1 - 2.0**-24), shrink)


def _stochastic(x: Tensor, uniform: Tensor, dropped: int) -> Tensor:
    size = _abs(x)
    spacing = _power_of_two_below(size) * 2.0 ** (dropped - 23)
    steps = _floor(_divide(size, spacing) + _floor(uniform * 2.0**dropped) * 2.0**-dropped)
    rounded = steps * spacing * _sign(x)
    return select(_is_finite(rounded), rounded, x)


def stochastic_bfloat16(x: Tensor, uniform: Tensor) -> Tensor:
    return _stochastic(x, uniform, 16)


def stochastic_24_bits(x: Tensor, uniform: Tensor) -> Tensor:
    return _stochastic(x, uniform, 8)


def first_bytes(x: Tensor) -> Tensor:
    return _stochastic(x, _float(0.5), 16)


def third_byte(x: Tensor) -> Tensor:
    size = _abs(x)
    steps = _divide(size, _power_of_two_below(size)) * 2.0**7
    byte = (steps - _floor(steps + 0.5)) * 256
    return select(_is_finite(byte), byte, _filled(x, 0.0))


def with_third_byte(nearest: Tensor, byte: Tensor) -> Tensor:
    last_bits = byte * 256 + cast(byte < -127, ms.float32)
    # Below a power of two, steps are half as long.
    power = _power_of_two_below(_abs(nearest) * (1 - cast(byte < 0, ms.float32) * 2.0**-9))
    joined = nearest + last_bits * 2.0**-23 * power * _sign(nearest)
    return select(_is_finite(joined), joined, nearest)


def binade(x: Tensor, least: Tensor) -> Tensor:
    size = _abs(x)
    return _power_of_two_below(select(size > least, size, _filled(x, 1.0) * least))


def _code(x: Tensor, uniform: Tensor, offset: float) -> Tensor:
    size = _abs(x) + _float(offset)
    size = select(size < TOP, size, _filled(x, TOP))
    power = _power_of_two_below(size)
    doublings = _floor(_log(power * _float(1 / offset)) * _LOG2_E + 0.5)
    steps = _floor(_divide(size, power) * CODES_PER_DOUBLING + uniform)
    return (doublings - 1) * CODES_PER_DOUBLING + steps


def packed_int8(x: Tensor, uniform: Tensor) -> Tensor:
    return _code(x, uniform, _SIGNED_OFFSET) - cast(x < 0, ms.float32) * 128


def packed_uint8(x: Tensor, uniform: Tensor) -> Tensor:
    code = _code(x, uniform, _UNSIGNED_OFFSET)
    return select(code < 1, cast(x > 0, ms.float32), code)


@ms.constexpr
def _values_of_codes(dtype: str) -> Tensor:
    """From the least code to the greatest."""
    return Tensor(np.roll(values_of_codes(dtype), -np.iinfo(dtype).min))


def unpacked_int8(codes: Tensor) -> Tensor:
    return gather(_values_of_codes("int8"), cast(codes + 128, ms.int32), 0)


def unpacked_uint8(codes: Tensor) -> Tensor:
    return gather(_values_of_codes("uint8"), cast(codes, ms.int32), 0)


ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "inverse_of_binade": ops.Reciprocal(),
    **{
        function.__name__: function
        for function in (
            stochastic_bfloat16,
            stochastic_24_bits,
            first_bytes,
            third_byte,
            with_third_byte,
            binade,
            packed_int8,
            packed_uint8,
            unpacked_int8,
            unpacked_uint8,
        )
    },
}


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
