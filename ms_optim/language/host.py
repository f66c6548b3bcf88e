"""Evaluates an expression with NumPy: for plots, logs and checkpoints, never for a step."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from ms_optim.language.nodes import BLOCK, Node, fold, load

Numbers = np.ndarray | float


def _block_maximum(values: np.ndarray) -> np.ndarray:
    maxima = np.maximum.reduceat(values, np.arange(0, values.size, BLOCK))
    return np.repeat(maxima, BLOCK)[: values.size]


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
}


def apply(found: Node, args: list[Numbers]) -> Numbers:
    """The NumPy meaning of an operation."""
    if found.op == "const":
        return found.attr
    if found.op == "lookup":
        return np.asarray(found.attr)[np.asarray(args[0], dtype=np.int64)]
    if found.op == "round":
        return np.asarray(args[0]).astype(found.attr).astype(np.float64)
    with np.errstate(all="ignore"):  # The branch of a `where` that is not taken may divide by zero.
        return _OPS[found.op](*args)


def evaluate(root: Node, given: Mapping[Node, Numbers]) -> np.ndarray:
    """The value of `root`, with numbers or flat arrays for the nodes in `given`."""

    def value(found: Node, args: list[Numbers]) -> Numbers:
        if found.op == "element":
            return np.asarray(given[load(found.attr)], np.float64)[np.asarray(args[0], np.int64)]
        return apply(found, args)

    return np.asarray(fold(root, dict(given), value))
