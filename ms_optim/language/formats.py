"""Operations that only storage formats need, and so rules do not see."""

from __future__ import annotations

from ms_optim.language.nodes import Level, node
from ms_optim.language.symbols import Symbol, Value, apply, as_number

# A code is the exponent and three bits of mantissa of `size + OFFSETS[dtype]`, which is at most
# `TOP`. The offset makes code 0 stand for zero, and spaces the lowest codes evenly.
TOP, OFFSETS = 1.875, {"int8": 2.0**-15, "uint8": 2.0**-31}
CODES_PER_DOUBLING = 8


def rounded(x: Value, dtype: str) -> Symbol:
    """The nearest value that `dtype` holds."""
    return apply("round", x, attr=dtype)


def noise(seed: Symbol) -> Symbol:
    """Uniform in [0, 1): the top 20 bits of `a + b * index`, with `a` and `b` hashed from `seed`.

    Any two elements get independent values, so errors add up as those of true random numbers do.
    """
    return Symbol(node("noise", (seed % 2**32).node, level=Level.ELEMENT))


def stochastic_bfloat16(x: Value, uniform: Value) -> Symbol:
    """One of the two bfloat16 values around `x`, such that the expectation is `x`."""
    return apply("stochastic_bfloat16", x, uniform)


def stochastic_24_bits(x: Value, uniform: Value) -> Symbol:
    """The same for floats that have a byte more than bfloat16."""
    return apply("stochastic_24_bits", x, uniform)


def first_bytes(x: Symbol) -> Symbol:
    """The nearest bfloat16 to what `stochastic_24_bits` gives, with ties away from zero."""
    return apply("first_bytes", x)


def third_byte(x: Symbol) -> Symbol:
    """As int8, how many of its own steps such a float is further from zero than its first bytes."""
    return apply("third_byte", x)


def with_third_byte(nearest: Value, byte: Value) -> Symbol:
    """Undoes that. Zero stays zero, and a tie moves by float32's last bit towards `nearest`."""
    return apply("with_third_byte", nearest, byte)


def block_maximum(x: Value) -> Symbol:
    """The greatest of the finite, non-negative values in each element's block."""
    return Symbol(node("block_max", as_number(x), level=Level.ELEMENT))


def packed(x: Value, uniform: Value, dtype: str) -> Symbol:
    """One of the two codes around `x`, without bias. int8 has the sign in its top bit.

    What is too large or NaN gets the top code. uint8 takes no negative `x`, and keeps code 0 for
    zero itself.
    """
    return apply(f"packed_{dtype}", x, uniform)


def unpacked(code: Value, dtype: str) -> Symbol:
    return apply(f"unpacked_{dtype}", code)


def binade(x: Value, least: float) -> Symbol:
    """The greatest power of two that is at most `abs(x)`, or the power `least`."""
    return apply("binade", x, least)


def inverse_of_binade(power: Symbol) -> Symbol:
    """`1 / power`, which needs no division."""
    return apply("inverse_of_binade", power)
