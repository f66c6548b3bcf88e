"""A row update in NumPy, in float64: the primitive backend of a table on the host."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ms_optim.backends.walk import Part, Renderer, render
from ms_optim.compiler.passes import Sum, Tick, arrange
from ms_optim.compiler.program import GRADIENT, Store
from ms_optim.language import host
from ms_optim.language.host import Numbers
from ms_optim.language.nodes import Node, Slot
from ms_optim.sparse.batches import summed_batch
from ms_optim.sparse.rows.rule import RowRule


class _Rows(Part[Numbers], Renderer[Numbers]):
    """Renders a rule in NumPy. Each value has a row for each distinct id, or is one number."""

    def __init__(self, slots: dict[Slot, Numbers], squares: np.ndarray) -> None:
        super().__init__()
        self.step, self.slots, self.shape = self, slots, np.shape(slots[GRADIENT])
        self.facts: dict[str | Node, Numbers] = {"size": self.shape[1], "squares": squares}

    def parts(self, tick: Tick) -> Iterable[tuple[int, Part[Numbers]]]:
        return [(0, self)]

    def constant(self, number: float | bool) -> Numbers:
        return number

    def load(self, found: Node) -> Numbers:
        if found.op in ("load", "reload"):
            return self.slots[found.attr]
        return self.facts[found if found.op == "dot" else found.op]

    def apply(self, found: Node) -> Numbers:
        return host.apply(found, list(map(self.value, found.args)))

    def reduce(self, total: Sum) -> None:
        products = np.broadcast_to(self.value(total.left) * self.value(total.right), self.shape)
        self.facts[total.result] = products.sum(1, keepdims=True)

    def store(self, store: Store) -> None:
        old = self.slots[store.slot]
        self.slots[store.slot] = np.where(self.value(store.when), self.value(store.value), old)


class NumpyUpdate:
    def __init__(self, rule: RowRule) -> None:
        self._rule, self._timetable = rule, arrange(rule.program)

    def update(
        self,
        arrays: Sequence[np.ndarray],
        inputs: np.ndarray,
        ids: np.ndarray,
        gradients: np.ndarray,
    ) -> None:
        rows, summed, squares = summed_batch(ids, gradients)
        columns = {
            slot: each.reshape(len(each), -1) for slot, each in zip(self._rule.slots, arrays)
        }
        slots: dict[Slot, Numbers] = {
            slot: each[rows].astype(np.float64) for slot, each in columns.items()
        }
        slots.update(zip((each.slot for each in self._rule.program.scalars), inputs))
        slots[GRADIENT] = summed
        render(self._timetable, _Rows(slots, squares))
        for slot, array in columns.items():
            array[rows] = slots[slot]
