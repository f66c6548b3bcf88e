"""Sparse tables in the step: their rows arrive before the dense step, and are updated after it.

The dense step reads each table's squared gradient norm, and publishes what its row update needs.
So schedules, groups, loss scales, clipping and skipped steps exist once, in the program.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell, with_item
from ms_optim.backends.gradients import WhileCompiling, counted
from ms_optim.backends.layout import Region
from ms_optim.compiler.counts import COUNT, UPDATES
from ms_optim.compiler.rows import FROZEN, SQUARES, TABLE_UPDATES, of_table
from ms_optim.engine.ranks.job import ranks_met
from ms_optim.engine.step import DenseStep
from ms_optim.protocols import SparseTable, table_behind
from ms_optim.settings.request import Request
from ms_optim.state.entries import Role, StateEntry
from ms_optim.state.scalars import Scalars

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine


WINDOW_PREFIX = "accumulated_rows."


class Receiver(Protocol):
    """Takes a table's rows, and keeps those of an open window."""

    def __call__(self, tickets: ms.Tensor) -> object: ...

    def read_window(self) -> np.ndarray: ...

    def check_window(self, key: str, lines: np.ndarray) -> None: ...

    def write_window(self, lines: np.ndarray) -> None: ...


@dataclass(frozen=True)
class TableUpdate:
    """A table's parts of the step. They outlast a rebuild, with their state and open window."""

    variant: Hashable  # Of its rule.
    receive: Receiver  # `receive(tickets)` takes the rows, and writes their `SQUARES`.
    update: EagerCell  # `update(applied)` moves them.
    backend: str
    entries: Sequence[StateEntry] = ()
    reads_t: bool = False  # Its rule needs the table's count.


class TablePlan(Protocol):
    @property
    def variant(self) -> Hashable: ...

    @property
    def inputs(self) -> Sequence[str]:
        """What the step must publish for it."""

    def build(self, scalars: Scalars) -> TableUpdate: ...


class Table(SparseTable, Protocol):
    """What the Engine asks of the table that it finds on a handle."""

    def plan(self, request: Request, position: int) -> TablePlan: ...

    @property
    def all_rows(self) -> EagerCell:
        """A Cell that turns a dense gradient of the table into tickets."""


def plan_tables(request: Request) -> dict[int, TablePlan]:
    for position in request.dense:
        name, parameter = request.parameters[position]
        if (table := table_behind(parameter)) is not None:
            raise ValueError(
                f"{name!r} is the embedding_table of a sparse embedding, whose lookups train it "
                f"only through its handle; give this optimizer {table.handle.name!r} too, as "
                "the embedding's trainable_params() lists it"
            )
    return {at: cast(Table, table).plan(request, at) for at, table in request.tables.items()}


def build_tables(
    plans: Mapping[int, TablePlan], scalars: Scalars, earlier: Mapping[int, TableUpdate]
) -> dict[int, TableUpdate]:
    if any(plans[at].variant != update.variant for at, update in earlier.items()):
        raise ValueError(
            "this change would give a sparse embedding another rule; build another optimizer, "
            "and load this one's state_dict()"
        )
    return {at: earlier.get(at) or plan.build(scalars) for at, plan in plans.items()}


def entries_of_tables(
    request: Request, tables: Mapping[int, TableUpdate], scalars: Scalars
) -> Iterator[StateEntry]:
    """Yield each table's state, and then its count, which has its handle's name."""
    for position, update in tables.items():
        yield from update.entries
        name, held = request.parameters[position][0], scalars[of_table(TABLE_UPDATES, position)]
        places = {UPDATES: Region(held, slice(0, 1), UPDATES.dtype)}
        yield StateEntry(
            COUNT.prefix, name, COUNT.attribute, (), COUNT.codec, places, position, role=Role.COUNT
        )


def windows_of_tables(engine: Engine) -> dict[str, Receiver]:
    """Return what holds each table's accumulated rows, by its key in checkpoints."""
    request = engine.request
    tables = engine.tables.items() if request.options["accumulate"] > 1 else ()
    return {WINDOW_PREFIX + request.parameters[at][0]: update.receive for at, update in tables}


def _trainable(request: Request, shapes: object, gradients: object) -> tuple[bool, ...]:
    """Tell which handles are trainable, and then which of the tied weights."""
    counted(gradients, len(request.parameters))
    for position, table in request.tables.items():
        if table.is_shared and position not in request.tied.values() and table.handle.requires_grad:
            raise ValueError(
                f"another layer shares the embedding_table {table.weights.name!r}, but this "
                "optimizer does not hold it, and would miss that layer's gradient; "
                + (
                    "a host table cannot be shared, so use sparse.Embedding"
                    if table.has_own_rule
                    else "build the optimizer from trainable_params() after tying the layers"
                )
            )
    return tuple(request.parameters[at][1].requires_grad for at in (*request.tables, *request.tied))


class StepWithTables(EagerCell):
    """Gives the dense step the dense gradients, and each table its handle's."""

    dense_step: DenseStep

    def __init__(self, engine: Engine, dense_step: DenseStep) -> None:
        request = engine.request
        handles = [table.handle for table in request.tables.values()]
        trainable = partial(_trainable, request)
        super().__init__(
            dense_step=dense_step,
            dense=tuple(request.dense),
            handles=tuple(engine.tables),
            receivers=tuple(each.receive for each in engine.tables.values()),
            updates=tuple(each.update for each in engine.tables.values()),
            squares=tuple(engine.scalars[of_table(SQUARES, at)] for at in engine.tables),
            tied=tuple(request.tied.items()),
            posts=tuple(cast(Table, request.tables[at]).all_rows for at in request.tied.values()),
            no_tickets=ms.Tensor(np.zeros(handles[0].shape, np.float32)),
            frozen=ms.Tensor(np.array([FROZEN], memory.held_as("float64"))),
            trainable_in_graph=WhileCompiling(trainable),
            has_other_ranks=WhileCompiling(lambda *_: ranks_met().count > 1),
            _trainable=trainable,
            _count=len(request.parameters),
        )

    def construct(self, gradients: Sequence[ms.Tensor | None]) -> ms.Tensor:
        trainable = self.trainable_in_graph(gradients)
        if self.has_other_ranks(self.no_tickets):  # The rows must not travel among the AllReduces.
            for handle in self.handles:
                tickets = self.no_tickets if gradients[handle] is None else gradients[handle]
                gradients = with_item(gradients, handle, ops.depend(tickets, gradients))
        applied, updates = self.run(gradients, trainable)
        return ops.depend(applied, updates)

    def __call__(self, gradients: object) -> ms.Tensor:
        # Without `depend`, which outside a graph is a copy.
        return self.run(counted(gradients, self._count), self._trainable(None, gradients))[0]

    def run(
        self, gradients: Sequence[ms.Tensor | None], trainable: Sequence[bool]
    ) -> tuple[ms.Tensor, list[ms.Tensor]]:
        """Return whether the step applied, and what each table's update gave."""
        for number in range(len(self.tied)):  # MindSpore 2.7 loses a Cell in a nested tuple.
            table, handle = self.tied[number]
            if gradients[table] is not None and trainable[len(self.handles) + number]:
                tickets = self.no_tickets if gradients[handle] is None else gradients[handle]
                tickets = tickets + self.posts[number](gradients[table])
                gradients = with_item(gradients, handle, tickets)
        for number in range(len(self.handles)):
            tickets = gradients[self.handles[number]]
            self.receivers[number](self.no_tickets if tickets is None else tickets)
            if not trainable[number]:
                ops.assign(self.squares[number], self.frozen)
        applied = self.dense_step(tuple([gradients[position] for position in self.dense]))
        return applied, [self.updates[number](applied) for number in range(len(self.handles))]
