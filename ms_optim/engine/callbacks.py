"""Ops that call Python from a graph, with NumPy arrays of fixed shapes."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable

from mindspore import ops


def python_op(
    method: Callable[..., object], shapes: object, dtypes: object, ordered: bool = False
) -> ops.Custom:
    """An op that runs a bound method. `ordered` keeps its place among reads and writes.

    The method must not touch a Tensor, not even its attributes: that waits for the running graph.
    """
    weak = weakref.WeakMethod(method)  # MindSpore never lets go of a function: tables would leak.

    def call(*arrays: object) -> object:
        alive = weak()
        assert alive is not None
        return alive(*arrays)

    call.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
    op = ops.Custom(call, shapes, dtypes, "pyfunc")
    return op.add_prim_attr("side_effect_mem", True) if ordered else op
