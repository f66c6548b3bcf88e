"""A row update in MindSpore's own ops, for any device and either mode.

A batch can have any length and a graph cannot, so the host sums the repeats and hands over the
distinct rows in pages of one size.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from ms_optim._mindspore import without_gradients
from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell, OwnGraph, Source, sequence
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.program import GRADIENT
from ms_optim.language.nodes import TRUE, Level, Node, Slot, is_element, load
from ms_optim.sparse.batches import Waiting, gradient_array, summed_batch
from ms_optim.sparse.callbacks import python_op
from ms_optim.sparse.trace import SQUARES, RowStep

_PAGE_ELEMENTS = 1 << 16
_scatter = ops.ScatterUpdate()


class PrimitiveUpdate(EagerCell):
    name = "primitive"

    def __init__(self, step: RowStep, arrays: Sequence[ms.Parameter], waiting: Waiting) -> None:
        rows, width = arrays[0].shape
        length = max(1, min(rows, _PAGE_ELEMENTS // width))
        shapes = ((length,), (length, width), (length, 1))
        dtypes = (ms.int64, ms.float32, memory.DTYPES[_wide()])
        body = _Writer(step, arrays).write()
        super().__init__(
            body=body,
            _alone=OwnGraph(body),
            paginate=python_op(self._paginate, (1,), ms.int32),
            page=python_op(self._page, shapes, dtypes),
            _waiting=waiting,
            _length=length,
            _wide=_wide(),
        )

    def construct(self, inputs: tuple[Tensor, ...]) -> Tensor:
        left = self.paginate(inputs[-1])  # Which comes from the op that leaves the batch.
        while left > 0:
            left = ops.depend(left - 1, self.body(self.page(left), inputs))
        return left

    def run(self, ids: np.ndarray, gradients: Any, inputs: Sequence[Any]) -> None:
        self._waiting.ids, self._waiting.gradients = ids, gradient_array(gradients)
        # Plain tensors, or each Parameter would be compiled in.
        values = tuple(Tensor(memory.to_numpy(each).astype(_wide()).reshape(1)) for each in inputs)
        with without_gradients():
            for number in range(self._paginate(None).item()):
                page = tuple(map(Tensor, self._page(np.array([number + 1]))))
                self._alone(page, values)

    def _paginate(self, batch: Any) -> np.ndarray:
        distinct = summed_batch(self._waiting.ids, self._waiting.gradients)
        self.__dict__["_distinct"] = distinct
        return np.array([-(-len(distinct[0]) // self._length)], np.int32)

    def _page(self, number: np.ndarray) -> tuple[np.ndarray, ...]:
        """From 1. The last is filled up with its last row, which is written twice but alike."""
        rows, gradients, squares = self._distinct
        stop = number.item() * self._length
        picked = np.minimum(np.arange(stop - self._length, stop), len(rows) - 1)
        return (
            rows[picked].astype(np.int64),
            gradients[picked].astype(np.float32),
            squares[picked].astype(self._wide),
        )


def _wide() -> str:
    return memory.held_as("float64")


def _read(array: Tensor, rows: Tensor) -> Tensor:
    values = op.gather(array, rows, 0)
    return values if array.ndim == 2 else op.reshape(values, (-1, 1))


def _dot(left: Tensor, right: Tensor, like: Tensor) -> Tensor:
    return op.sum_along(left * right + op.cast(ops.zeros_like(like), left.dtype), 1)


def _write(array: Tensor, rows: Tensor, values: Tensor, old: Tensor) -> Tensor:
    values = op.cast(values + ops.zeros_like(old), array.dtype)
    return _scatter(array, rows, values if array.ndim == 2 else op.reshape(values, (-1,)))


class _Writer:
    """Writes `body(page, inputs)`. Values are 2-D, with a row for each id or one for all."""

    def __init__(self, step: RowStep, arrays: Sequence[ms.Parameter]) -> None:
        self.step, self.source = step, Source()
        self.arrays = dict(zip(step.arrays, arrays))
        self.values: dict[Node, str] = {}
        self.narrowed: dict[Node, str] = {}
        self.rows, self.gradient, self.squares = (f"gradients[{index}]" for index in range(3))

    def write(self) -> EagerCell:
        source, stores = self.source, self.step.stores
        for found in (*self.step.nodes, *(load(store.slot) for store in stores)):
            if found not in self.values:
                self.values[found] = self.compute(found)
        results = []
        for store in stores:
            value, old = self.at_level(store.value, store.slot.level), self.values[load(store.slot)]
            if store.when is not TRUE:
                value = source.call(op.select, self.values[store.when], value, old)
            results.append((store.slot, value, old))
        everything = sequence([value for _, value, _ in results])
        for slot, value, old in results:
            ready = source.call(op.depend, value, everything)
            source.effect(_write, source.ref(self.arrays[slot]), self.rows, ready, old)
        return source.build(self.constant(1.0))

    def compute(self, found: Node) -> str:
        if found.op == "const":
            return self.constant(found.attr)
        if found.op == "size":
            return self.constant(float(next(iter(self.arrays.values())).shape[1]))
        if found.op == "load":
            value = self.load(found.attr)
            return value if is_element(found) else self.cast(value, "float64")
        if found.op == "dot":
            sides = (self.cast(self.at_level(x, Level.ELEMENT), "float64") for x in found.args[:2])
            return self.source.call(_dot, *sides, self.gradient)
        args = [self.at_level(arg, found.level) for arg in found.args]
        return self.source.call(op.ELEMENTWISE[found.op], *args)

    def load(self, slot: Slot) -> str:
        if slot == GRADIENT:
            return self.gradient
        if slot == SQUARES:
            return self.squares
        if slot.level is Level.STEP:
            return self.source.call(op.reshape, f"present[{self.step.inputs.index(slot)}]", (1, 1))
        return self.source.call(_read, self.source.ref(self.arrays[slot]), self.rows)

    def at_level(self, found: Node, level: Level) -> str:
        if level is not Level.ELEMENT or is_element(found) or found.is_truth:
            return self.values[found]
        if found not in self.narrowed:
            self.narrowed[found] = self.cast(self.values[found], "float32")
        return self.narrowed[found]

    def constant(self, value: float | bool) -> str:
        dtype = bool if isinstance(value, bool) else _wide()
        return self.source.ref(Tensor(np.full((1, 1), value, dtype)))

    def cast(self, value: str, dtype: str) -> str:
        target = self.source.ref(memory.DTYPES[memory.held_as(dtype)])
        return self.source.call(op.cast, value, target)
