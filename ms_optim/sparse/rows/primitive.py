"""A row update in MindSpore's own ops, for any device and either mode.

A batch can have any length and a graph cannot, so the host sums the repeats and hands over the
distinct rows in pages of one size.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import mindspore as ms
import numpy as np
from mindspore import Tensor, ops

from ms_optim._mindspore import without_gradients
from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell, OwnGraph, Source
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.columns import Columns
from ms_optim.backends.primitive.elements import Elements
from ms_optim.backends.primitive.step import OpsRenderer, StepOps, Write
from ms_optim.compiler.passes import arrange
from ms_optim.compiler.program import GRADIENT
from ms_optim.engine.callbacks import python_op
from ms_optim.language.nodes import Node, Shape, Slot
from ms_optim.sparse.batches import Waiting, gradient_array, summed_batch
from ms_optim.sparse.rows.rule import RowRule

_PAGE_ELEMENTS = 1 << 16
_scatter, _scatter_numbers = ops.ScatterUpdate(), ops.ScatterNdUpdate()


class PrimitiveUpdate(EagerCell):
    name = "primitive"

    def __init__(self, rule: RowRule, arrays: Sequence[ms.Parameter], waiting: Waiting) -> None:
        rows, width = arrays[0].shape
        length = max(1, min(rows, _PAGE_ELEMENTS // width))
        shapes: tuple[Shape, ...] = ((length,), (length, width), (length, 1))
        dtypes: tuple[ms.dtype, ...] = (ms.int64, ms.float32, memory.DTYPES[_wide()])
        if rule.program.totals:  # They need to know which rows only fill the page up.
            shapes, dtypes = (*shapes, (length, 1)), (*dtypes, ms.bool_)
        # The built cell calls its two arguments `gradients` and `present`: a page, and the inputs.
        inputs = {each.slot: f"present[{k}]" for k, each in enumerate(rule.program.scalars)}
        step = StepOps(Source(), rule.program, inputs)
        columns = _PageColumns(step, length, dict(zip(rule.slots, arrays)), arrays[-1])
        renderer = OpsRenderer(step, [(0, columns)], [(0, _PageElements(columns, width))])
        body = renderer.cell(arrange(rule.program))
        super().__init__(
            body=body,
            _alone=OwnGraph(body),
            paginate=python_op(self._paginate, (1,), ms.int32),
            page=python_op(self._page, shapes, dtypes),
            _waiting=waiting,
            _length=length,
            _parts=len(shapes),
            _wide=_wide(),
        )

    def construct(self, inputs: tuple[Tensor, ...]) -> Tensor:
        left = self.paginate(inputs[-1])  # It follows the op that leaves the batch.
        while left > 0:
            left = ops.depend(left - 1, self.body(self.page(left), inputs))
        return left

    def run(self, ids: np.ndarray, gradients: object, inputs: Sequence[object]) -> None:
        self._waiting.ids, self._waiting.gradients = ids, gradient_array(gradients)
        # Plain tensors, or each Parameter would be compiled in.
        values = tuple(Tensor(memory.to_numpy(each).astype(_wide()).reshape(1)) for each in inputs)
        values = values or (Tensor(0.0),)  # An empty tuple would shift the graph's other inputs.
        with without_gradients():
            for number in range(self._paginate(None).item()):
                page = tuple(map(Tensor, self._page(np.array([number + 1]))))
                self._alone(page, values)

    def _paginate(self, after: object) -> np.ndarray:
        distinct = summed_batch(self._waiting.ids, self._waiting.gradients)
        self.__dict__["_distinct"] = distinct
        return np.array([-(-len(distinct[0]) // self._length)], np.int32)

    def _page(self, number: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return a page, counted from 1. The last is filled up with its last row."""
        rows, gradients, squares = self._distinct
        stop = number.item() * self._length
        places = np.arange(stop - self._length, stop)
        picked = np.minimum(places, len(rows) - 1)
        return (
            rows[picked].astype(np.int64),
            gradients[picked].astype(np.float32),
            squares[picked].astype(self._wide),
            (places == picked)[:, None],
        )[: self._parts]


def _wide() -> str:
    return memory.held_as("float64")


def _write_rows(array: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    values = op.cast(values, array.dtype)
    if array.ndim == 2:
        return _scatter(array, rows, values)
    # Numbers for each row may be float64, for which ScatterUpdate has no GPU kernel.
    return _scatter_numbers(array, op.reshape(rows, (-1, 1)), op.reshape(values, (-1,)))


def _add_terms(totals: Tensor, is_meant: Tensor, is_real: Tensor, terms: Tensor) -> Tensor:
    total = op.sum_along(op.select(is_real, terms, ops.zeros_like(terms)), 0)
    return op.assign(totals, op.select(is_meant, totals + op.reshape(total, (1,)), totals))


class _Page:
    """Where the ops find a page's rows. A page is their ids, gradients and squares."""

    arrays: Mapping[Slot, ms.Parameter]
    source: Source
    writes: list[Write]

    def read_slot(self, slot: Slot) -> str:
        if slot == GRADIENT:
            return "gradients[1]"
        return self.source.call(op.gather, self.source.ref(self.arrays[slot]), "gradients[0]", 0)

    def write_slot(self, slot: Slot, value: str) -> None:
        target = self.source.ref(self.arrays[slot])
        self.writes.append((_write_rows, (target, "gradients[0]"), value))


class _PageColumns(_Page, Columns):
    def __init__(
        self, step: StepOps, length: int, arrays: Mapping[Slot, ms.Parameter], totals: ms.Parameter
    ) -> None:
        super().__init__(step, length)
        self.arrays, self.totals = arrays, totals

    def contribute(self, total: Node, term: Node) -> None:
        is_meant = self.tensor([each is total for each in self.step.program.totals], "bool", (-1,))
        inputs = [self.source.ref(self.totals), is_meant, "gradients[3]", self.value(term)]
        self.step.last_calls.append((_add_terms, inputs))

    def fact(self, found: Node) -> str:
        width = next(iter(self.arrays.values())).shape[1]
        return "gradients[2]" if found.op == "squares" else self.tensor([width] * self.count)


class _PageElements(_Page, Elements):
    def __init__(self, columns: _PageColumns, width: int) -> None:
        super().__init__(columns, range(columns.count), (columns.count, width))
        self.arrays = columns.arrays
