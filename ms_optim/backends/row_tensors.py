"""Turns the RowTensor gradients of MindSpore's sparse lookups into dense ones."""

from __future__ import annotations

import mindspore as ms
from mindspore import ops

from ms_optim.compiler.program import UNTOUCHED

_UNTOUCHED = ms.Tensor(UNTOUCHED, ms.float32)  # A graph takes so small a number for 0.
RowTensor = ms.RowTensor.__base__  # Autodiff gives the base class.


# Autodiff settles a gradient's kind late, and only this kind of function can wait for that.
densified, land = ops.MultitypeFuncGraph("densified"), ops.MultitypeFuncGraph("land")


@land.register("Tensor", "Tensor")
def _land(buffer: ms.Parameter, gradient: ms.Tensor) -> ms.Tensor:
    return ops.assign(buffer, ops.cast(gradient, buffer.dtype))


@densified.register("Tensor", "Tuple", "Bool")
def _as_it_is(gradient: ms.Tensor, shape: tuple[int, ...], marks: bool) -> ms.Tensor:
    return gradient


@densified.register("RowTensor", "Tuple", "Bool")
def dense_form(gradient: ms.RowTensor, shape: tuple[int, ...], marks: bool) -> ms.Tensor:
    """Repeated rows are summed. Those that it lacks are zeros, or have the mark."""
    ids = gradient.indices.reshape((-1,))
    dtype = ms.float64 if gradient.values.dtype == ms.float64 else ms.float32
    rows = ops.cast(gradient.values, dtype).reshape((-1,) + shape[1:])  # noqa: RUF005
    sums = ops.unsorted_segment_sum(rows, ids, shape[0])
    if not marks:
        return sums
    hits = ops.unsorted_segment_sum(ops.ones_like(rows), ids, shape[0])
    return ops.select(hits > 0, sums, hits + _UNTOUCHED)
