"""Evaluates an expression with NumPy: for plots, logs and checkpoints, never for a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ms_optim.language.formats import CODES_PER_DOUBLING, OFFSETS, TOP
from ms_optim.language.nodes import BLOCK, Node, fold, load

Numbers = np.ndarray | float


def _block_maximum(values: np.ndarray) -> np.ndarray:
    finite = np.where(np.isfinite(values), values, 0)
    maxima = np.maximum.reduceat(finite, np.arange(0, values.size, BLOCK))
    return np.repeat(maxima, BLOCK)[: values.size]


def values_of_codes(dtype: str) -> np.ndarray:
    """What each byte stands for, in the order of the unsigned ones."""
    doublings, steps = np.divmod(np.arange(np.iinfo(dtype).max + 1), CODES_PER_DOUBLING)
    sizes = OFFSETS[dtype] * (2.0**doublings * (1 + steps / CODES_PER_DOUBLING) - 1)
    return np.concatenate([sizes, 0 - sizes], dtype=np.float32)[:256]  # No -0, as in a kernel.


def _packed(dtype: str, x: np.ndarray, uniform: Numbers) -> np.ndarray:
    fraction, doublings = np.frexp(np.fmin(np.abs(x) + OFFSETS[dtype], TOP) / OFFSETS[dtype])
    code = np.floor(CODES_PER_DOUBLING * (2 * fraction + doublings - 2) + uniform)
    return code - 128 * (x < 0) if dtype == "int8" else np.maximum(code, x > 0)


def _unpacked(dtype: str, codes: np.ndarray) -> np.ndarray:
    return values_of_codes(dtype)[codes.astype(np.int16)]


def _binade(x: np.ndarray, least: float) -> np.ndarray:
    return np.ldexp(np.float32(0.5), np.frexp(np.maximum(np.abs(x), np.float32(least)))[1])


def _bits(x: Numbers) -> np.ndarray:
    return np.asarray(x, np.float32).view(np.int32)


def _stochastic(dropped: int, x: np.ndarray, uniform: Numbers) -> np.ndarray:
    bits = _bits(x) + np.asarray(uniform * 2**dropped, np.int32) >> dropped << dropped
    return np.where(np.isnan(x), x, bits.view(np.float32))


def _with_third_byte(nearest: np.ndarray, byte: np.ndarray) -> np.ndarray:
    beyond = np.maximum(byte.astype(np.int32) << 8, -0x7FFF) * (nearest != 0)
    return (_bits(nearest) + beyond).view(np.float32)


def bfloat16_bits(x: Numbers) -> np.ndarray:
    """Of the nearest bfloat16, ties to even, as uint32."""
    bits = np.asarray(x, np.float32).view(np.uint32)
    half = np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1))
    return np.where(np.isnan(x), np.uint32(0x7FC0), bits + half >> np.uint32(16))


def _rounded(x: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (bfloat16_bits(x) << np.uint32(16)).view(np.float32)
    return x.astype(dtype).astype(np.result_type(x.dtype, np.float32))


_OPS: dict[str, Callable[..., Numbers]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "cos": np.cos,
    "sin": np.sin,
    "tanh": np.tanh,
    "floor": np.floor,
    "max": np.maximum,
    "min": np.minimum,
    "where": np.where,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "block_max": _block_maximum,
    **{f"packed_{dtype}": partial(_packed, dtype) for dtype in OFFSETS},
    **{f"unpacked_{dtype}": partial(_unpacked, dtype) for dtype in OFFSETS},
    "stochastic_24_bits": partial(_stochastic, 8),
    "first_bytes": lambda x: _stochastic(16, x, 0.5),
    "third_byte": lambda x: (_bits(x) >> 8).astype(np.int8),
    "with_third_byte": _with_third_byte,
    "binade": _binade,
    "inverse_of_binade": np.reciprocal,
}


def apply(found: Node, args: list[Numbers]) -> Numbers:
    """The NumPy meaning of an operation."""
    if found.op == "const":
        return found.attr
    if found.op == "lookup":
        return np.asarray(found.attr)[np.asarray(args[0], dtype=np.int64)]
    if found.op == "round":
        return _rounded(np.asarray(args[0]), found.attr)
    with np.errstate(all="ignore"):  # The branch of a `where` that is not taken may divide by zero.
        return _OPS[found.op](*args)


def evaluate(root: Node, given: Mapping[Node, Numbers]) -> np.ndarray:
    """The value of `root`, with numbers or flat arrays for the nodes in `given`."""

    def value(found: Node, args: list[Numbers]) -> Numbers:
        if found.op == "element":
            return np.asarray(given[load(found.attr)], np.float64)[np.asarray(args[0], np.int64)]
        return apply(found, args)

    return np.asarray(fold(root, dict(given), value))
