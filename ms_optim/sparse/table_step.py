"""One table's part in an optimizer's step.

The engine sees the table's handle as a parameter whose rule only notes what it was given: the
settings, `t`, and a stand-in gradient after unscaling, averaging and clipping. The row update
reads those notes, so schedules, groups, loss scales and skipped steps exist once, in the engine.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell
from ms_optim.engine.settings import modifiers
from ms_optim.engine.settings.checks import is_numeric
from ms_optim.engine.settings.groups import Group
from ms_optim.engine.settings.options import Options
from ms_optim.engine.state.entries import Stored
from ms_optim.engine.state.scalars import Scalars
from ms_optim.language.rule import Rule, State
from ms_optim.language.symbols import read
from ms_optim.sparse.batches import Waiting
from ms_optim.sparse.callbacks import python_op
from ms_optim.sparse.embedding import HostEmbedding, Lookups
from ms_optim.sparse.entries import device_entry
from ms_optim.sparse.kernel import described
from ms_optim.sparse.mailbox import TICKETS
from ms_optim.sparse.numpy_rows import summed_batch
from ms_optim.sparse.pages import first_state
from ms_optim.sparse.trace import UPDATES, StandIn, step_input, trace_rows
from ms_optim.sparse.updates import update_for

# The stand-in gradient before and after the engine; no row is updated if either is 0.
_SENT, _SEEN = "gradient_sent", "gradient_seen"
_SMALLEST_NORM = 1e-20  # Zero gradients still move a row that has momentum.
_NOTE = "note_"


def _note_taker(names: list[str]) -> Rule:
    def take_notes(F: Any, **values: Any) -> Any:
        values[_SEEN] = F.sum(values["g"])
        return values["p"], *(values[name] for name in names)

    # State per step is written even if the handle is frozen, and the sum is 0 then.
    notes = (State(_NOTE + name, per="step" if name == _SEEN else "tensor") for name in names)
    return Rule(take_notes, tuple(notes))


def _stand_in(value: float) -> np.ndarray:
    gradient = np.zeros(TICKETS, np.float32)
    gradient[0] = value
    return gradient


class TableStep(EagerCell):
    """`receive` comes before the engine's step and `apply` after it. Graphs use `construct`."""

    def __init__(self, embedding: Lookups, options: Options, noted: list[str]) -> None:
        wide = memory.DTYPES[memory.held_as("float64")]
        super().__init__(
            embedding=embedding,
            entries=[],
            overrides={},
            waiting=Waiting(),
            receive_op=python_op(
                self._receive_in_graph, ((TICKETS,), (1,), (4,)), (ms.float32, wide, ms.int64)
            ),
            _options=options,
            _wide=memory.held_as("float64"),
            _noted=noted,
            _window=[],
        )

    def group_for_engine(self, group: Group) -> Group:
        switched_off = {
            name: off for name, (_, off) in modifiers.SETTINGS.items() if not is_numeric(off)
        }
        recipe = replace(
            group.recipe,
            rule=_note_taker(self._noted),
            per_parameter=lambda *_: {**self.overrides, **switched_off},
        )
        return replace(group, parameters=[self.embedding.handle], recipe=recipe)

    def find_notes(self, entries: Iterable[Stored], index: int) -> list[Stored]:
        """Tell it its place among the parameters. Gives the engine's entries that are notes."""
        notes = {
            entry.attribute.removeprefix(_NOTE): entry
            for entry in entries
            if entry.member == index and entry.attribute.startswith(_NOTE)
        }
        # Its rule is no other tensor's, so each buffer holds this one number.
        buffers = [
            entry.layout.places[index].bucket.buffers[entry.storage.slots[0]]
            for entry in map(notes.__getitem__, self._noted)
        ]
        self.__dict__.update(index=index, notes=tuple(buffers))
        for entry in self.entries:
            entry.member = index
        return list(notes.values())

    def receive(self, tickets: np.ndarray, calls: int) -> float:
        """Gives the value of the stand-in gradient, which is 0 if no row is to be updated.

        `calls` counts those of this accumulation window. With the rows' norm as its value, the
        stand-in counts in the engine's global norm and finite check just as the rows would.
        """
        mailbox, options = self.embedding._mailbox, self._options
        lookups = mailbox.collect(tickets)
        self._window[:] = [*(self._window if calls else ()), *lookups]
        is_due = calls + 1 >= options.accumulate
        ids, gradients = mailbox.joined(self._window if is_due else [])
        self.waiting.ids, self.waiting.gradients = ids, gradients
        if not ids.size:
            return 0.0
        return self._norm(ids, gradients) if options.needs_norm else 1.0

    def _receive_in_graph(self, tickets: np.ndarray, calls: Any) -> tuple[np.ndarray, ...]:
        sent = self.receive(
            tickets, np.asarray(calls).item() if self._options.accumulate > 1 else 0
        )
        batch = described(self.waiting.ids, self.waiting.gradients)
        return _stand_in(sent), np.array([sent], self._wide), batch

    @staticmethod
    def _norm(ids: np.ndarray, gradients: np.ndarray) -> float:
        with np.errstate(all="ignore"):
            summed = summed_batch(ids, gradients)[1]
            return np.float32(np.maximum(np.sqrt(np.square(summed).sum()), _SMALLEST_NORM)).item()

    def apply(self, sent: np.ndarray) -> None:
        raise NotImplementedError


class DeviceTableStep(TableStep):
    def __init__(self, embedding: Lookups, options: Options, group: Group, optimizer: type) -> None:
        table = embedding.embedding_table
        stand_in = StandIn(table.name, table.shape)
        overrides = group.overrides_for(stand_in)
        sent, seen = read(step_input(_SENT)), read(step_input(_SEEN))
        settings = {**group.settings, **overrides}
        applies = (sent != 0) & (seen != 0)
        step = trace_rows(optimizer, stand_in, settings, seen / sent, applies.node)
        if step.keeps_average:
            raise ValueError(
                f"averaged() would miss {table.name!r}, because rows are averaged only when they "
                "are updated; put it in a group whose rule keeps no average, without ema or swa"
            )
        step.inputs.sort(key=lambda slot: slot.name == _SENT)
        super().__init__(embedding, options, [slot.name for slot in step.inputs[:-1]])
        state = [memory.buffer(array) for array in first_state(step, table.shape)]
        for (slot, first), array in zip(list(step.arrays.items())[1:], state):
            key = step.prefixes[slot] + table.name
            self.entries.append(device_entry(key, slot, array, first))
            self.entries[-1].in_stock_checkpoints = slot != UPDATES
        update = update_for(step, [table, *state], options.backend, self.waiting)
        self.__dict__.update(overrides=overrides, update=update, backend=update.name)

    def construct(self, sent: ms.Tensor, batch: ms.Tensor) -> ms.Tensor:
        return self.update(batch, self.notes + (sent,))  # noqa: RUF005

    def apply(self, sent: np.ndarray) -> None:
        self.update.run(self.waiting.ids, self.waiting.gradients, [*self.notes, sent])


class HostTableStep(TableStep):
    def __init__(self, embedding: HostEmbedding, options: Options) -> None:
        super().__init__(embedding, options, [_SEEN])
        op = python_op(self._hand_over, (1,), ms.float32, ordered=True)
        self.__dict__.update(op=op, backend=embedding.table.backend)

    def construct(self, sent: ms.Tensor, batch: ms.Tensor) -> ms.Tensor:
        return self.op(sent, ops.depend(self.notes[0], sent) * 1)

    def apply(self, sent: np.ndarray) -> None:
        self._hand_over(sent, self.notes[0].asnumpy())

    def _hand_over(self, sent: np.ndarray, seen: np.ndarray) -> np.ndarray:
        if sent.item() and seen.item():
            gradients, factor = self.waiting.gradients, np.float32(seen.item() / sent.item())
            self.embedding.table.update(
                self.waiting.ids, gradients if factor == 1 else gradients * factor
            )
        return np.zeros(1, np.float32)


class StepWithTables(EagerCell):
    """The engine's step, with the tables' parts around it."""

    def __init__(
        self, runner: Any, tables: Iterable[TableStep], count: int, scalars: Scalars
    ) -> None:
        is_accumulating = "accumulated_calls" in scalars
        super().__init__(
            runner=runner,
            tables=tuple(tables),
            count=count,
            calls=scalars["accumulated_calls" if is_accumulating else "global_step"],
            _is_accumulating=is_accumulating,
            _always_applies="applied" not in scalars,
            _usual=ms.Tensor(_stand_in(1)),
        )

    def construct(self, gradients: Any) -> ms.Tensor:
        if len(gradients) != self.count:
            return self.runner(gradients)  # It says what is wrong.
        gradients, received = list(gradients), []
        for table in self.tables:
            tickets = gradients[table.index]
            if tickets is None:
                tickets = ops.zeros((TICKETS,), ms.float32)
            stand_in, sent, batch = table.receive_op(tickets, self.calls + 0)
            gradients[table.index] = stand_in
            received.append((sent, batch))
        applied = self.runner(tuple(gradients))
        for number in range(len(self.tables)):
            sent, batch = received[number]
            sent = ops.select(applied.reshape((1,)), sent, ops.zeros_like(sent))
            applied = ops.depend(applied, self.tables[number](sent, batch))
        return applied

    def __call__(self, gradients: Any) -> ms.Tensor:
        if not isinstance(gradients, (tuple, list)) or len(gradients) != self.count:
            return self.runner(gradients)
        gradients, received = list(gradients), []
        calls = self.calls.asnumpy().item() if self._is_accumulating else 0
        for table in self.tables:
            given = gradients[table.index]
            sent = table.receive(_stand_in(0) if given is None else memory.to_numpy(given), calls)
            gradients[table.index] = self._usual if sent == 1 else ms.Tensor(_stand_in(sent))
            received.append(sent)
        applied = self.runner(tuple(gradients))
        if self._always_applies or applied.asnumpy():
            for table, sent in zip(self.tables, received):
                if sent:
                    table.apply(np.array([sent]))
        return applied
