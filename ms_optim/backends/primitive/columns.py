"""The ops for the per-tensor values of some tensors: a row for each."""

from __future__ import annotations

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ms_optim.backends.generated import sequence
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.step import NumberOps, StepOps
from ms_optim.compiler.program import Store
from ms_optim.language.nodes import TRUE, Level, Node, Slot


class Columns(NumberOps):
    """A subclass says where the slots lie: in a bucket's buffers, or in rows of a table."""

    shape = (-1, 1)

    def __init__(self, step: StepOps, count: int, alone: Sequence[int] = ()) -> None:
        """`alone` lists the rows whose tensors are not stacked with others."""
        super().__init__(step.source, step)
        self.step, self.count = step, count
        self.alone = {row: position for position, row in enumerate(alone)}
        self.sums: dict[Node, list[tuple[Sequence[int], str]]] = defaultdict(list)  # Rows, values.
        self.unstacked: dict[tuple[Node, str], str] = {}

    @abstractmethod
    def read_slot(self, slot: Slot) -> str:
        """In its own dtype."""

    @abstractmethod
    def write_slot(self, slot: Slot, value: str) -> None: ...

    @abstractmethod
    def fact(self, found: Node) -> str:
        """A column that no slot holds, such as the sizes."""

    def full(self, value: str, found: Node) -> str:
        if found.level is Level.TENSOR:
            return value
        row = self.source.call(op.reshape, value, (1, 1))
        return self.source.call(op.tile, row, (self.count, 1))

    def rows_of(self, table: str, rows: Sequence[int]) -> str:
        return self.source.call(op.gather, table, self.tensor(rows, "int32", (-1,)), 0)

    def part(self, found: Node, rows: Sequence[int], dtype: str) -> str:
        """Some rows of a value."""
        value = self.value(found) if found.is_truth else self.cast(self.value(found), dtype)
        value = self.full(value, found)
        return value if len(rows) == self.count else self.rows_of(value, rows)

    def number(self, found: Node, row: int, dtype: str) -> str:
        """One row of a value, as a single number. One op serves all the tensors that are alone."""
        if (found, dtype) not in self.unstacked:
            flat = self.source.call(op.reshape, self.part(found, list(self.alone), dtype), (-1,))
            self.unstacked[found, dtype] = self.source.call(
                op.split if found.is_truth else op.unstack, flat
            )
        return self.source.call(op.item, self.unstacked[found, dtype], self.alone[row])

    def load(self, found: Node) -> str:
        if found.op == "dot":
            return self.gathered_sums(found)
        if found.op != "load":
            return self.fact(found)
        held = self.read_slot(found.attr)
        if found.attr.temporary:
            return self.source.call(op.reshape, held, (-1, 1))
        return self.loaded(found.attr, held)

    def gathered_sums(self, found: Node) -> str:
        zero, sums = self.tensor(0.0), self.sums[found]
        rows = [row for some, _ in sums for row in some]
        order = np.full(self.count, len(rows))  # An empty tensor has had no pass, and gets the 0.
        order[rows] = np.arange(len(rows))
        table = self.source.call(op.stack_rows, sequence([*(value for _, value in sums), zero]))
        summed = self.rows_of(table, order.tolist())
        return self.source.call(op.select, self.value(found.args[2]), summed, zero)

    def contribute(self, total: Node, term: Node) -> None:
        self.step.terms[total].append(self.value(term))

    def store(self, store: Store) -> None:
        if store.index is not None:
            value = self.full(self.value(store.value), store.value)
            return self.store_at(store, store.index, self.step.scalars[store.slot], value)
        held = "" if store.slot.temporary else self.read_slot(store.slot)
        value = self.stored(store, held)
        self.write_slot(store.slot, self.full(value, store.value) if store.when is TRUE else value)
