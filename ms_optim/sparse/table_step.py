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
from ms_optim.backends.fused.launch import PythonLaunch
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
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.embedding import HostEmbedding, Lookups
from ms_optim.sparse.entries import device_entry
from ms_optim.sparse.mailbox import TICKETS
from ms_optim.sparse.pages import first_state
from ms_optim.sparse.receivers import DeviceReceiver, HostReceiver
from ms_optim.sparse.trace import UPDATES, StandIn, step_input, trace_rows
from ms_optim.sparse.updates import FusedUpdate, update_for

# The stand-in gradient before and after the engine; no row is updated if either is 0.
_SENT, _SEEN = "gradient_sent", "gradient_seen"
_NOTE = "note_"


def _note_taker(names: list[str]) -> Rule:
    def take_notes(F: Any, **values: Any) -> Any:
        values[_SEEN] = F.sum(values["g"])
        return values["p"], *(values[name] for name in names)

    # State per step is written even if the handle is frozen, and the sum is 0 then.
    notes = (State(_NOTE + name, per="step" if name == _SEEN else "tensor") for name in names)
    return Rule(take_notes, tuple(notes))


class TableStep(EagerCell):
    """`receiver` comes before the engine's step, and `table_step(sent, applied)` after it."""

    def __init__(self, embedding: Lookups, noted: list[str], **attributes: object) -> None:
        super().__init__(embedding=embedding, entries=[], overrides={}, _noted=noted, **attributes)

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

    def __call__(self, sent: float, applied: ms.Tensor) -> None:
        if sent and applied.asnumpy():
            self.apply(sent)

    def construct(self, sent: ms.Tensor, applied: ms.Tensor) -> ms.Tensor:
        return self.apply_in_graph(ops.select(applied.reshape((1,)), sent, ops.zeros_like(sent)))


class DeviceTableStep(TableStep):
    def __init__(
        self, embedding: Lookups, options: Options, scalars: Scalars, group: Group, optimizer: type
    ) -> None:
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
        super().__init__(embedding, [slot.name for slot in step.inputs[:-1]], waiting=Waiting())
        state = [memory.buffer(array) for array in first_state(step, table.shape)]
        for (slot, first), array in zip(list(step.arrays.items())[1:], state):
            key = step.prefixes[slot] + table.name
            self.entries.append(device_entry(key, slot, array, first))
            self.entries[-1].in_stock_checkpoints = slot != UPDATES
        update = update_for(step, [table, *state], options.backend, self.waiting)
        mailbox, launch = embedding._mailbox, None
        if isinstance(mailbox, DeviceMailbox) and isinstance(update, FusedUpdate):
            receiver = DeviceReceiver(mailbox, update.kernel.grouping, options, scalars)
            launch = PythonLaunch(update.update_grouped, update.arrays)
            self.__dict__["applied"] = None
        else:
            receiver = HostReceiver(mailbox, self.waiting, options, scalars)
        self.__dict__.update(
            overrides=overrides,
            update=update,
            backend=update.name,
            receiver=receiver,
            launch=launch,
            _scalars=scalars,
        )

    def find_notes(self, entries: Iterable[Stored], index: int) -> list[Stored]:
        if self.launch is not None:
            self.__dict__["applied"] = self._scalars["applied"]
        return super().find_notes(entries, index)

    def __call__(self, sent: Any, applied: ms.Tensor) -> None:
        if self.launch is None:
            super().__call__(sent, applied)
        else:
            self.construct(sent, applied)

    def construct(self, sent: ms.Tensor, applied: ms.Tensor) -> ms.Tensor:
        if self.launch is None:
            return super().construct(sent, applied)
        return self.launch(*(self.notes + (sent, self.applied)))  # noqa: RUF005

    def apply_in_graph(self, sent: ms.Tensor) -> ms.Tensor:
        return self.update(self.notes + (sent,))  # noqa: RUF005

    def apply(self, sent: float) -> None:
        self.update.run(self.waiting.ids, self.waiting.gradients, [*self.notes, sent])


class HostTableStep(TableStep):
    def __init__(self, embedding: HostEmbedding, options: Options, scalars: Scalars) -> None:
        waiting = Waiting()
        super().__init__(
            embedding,
            [_SEEN],
            waiting=waiting,
            receiver=HostReceiver(embedding._mailbox, waiting, options, scalars),
            op=python_op(self._hand_over, (1,), ms.float32, ordered=True),
            backend=embedding.table.backend,
        )

    def apply_in_graph(self, sent: ms.Tensor) -> ms.Tensor:
        return self.op(sent, ops.depend(self.notes[0], sent) * 1)

    def apply(self, sent: float) -> None:
        self._hand_over(np.array(sent), self.notes[0].asnumpy())

    def _hand_over(self, sent: np.ndarray, seen: np.ndarray) -> np.ndarray:
        if sent.item() and seen.item():
            gradients, factor = self.waiting.gradients, np.float32(seen.item() / sent.item())
            self.embedding.table.update(
                self.waiting.ids, gradients if factor == 1 else gradients * factor
            )
        return np.zeros(1, np.float32)


class StepWithTables(EagerCell):
    """The engine's step, with the tables' parts around it."""

    def __init__(self, runner: Any, tables: Iterable[TableStep], count: int) -> None:
        no_tickets = ms.Tensor(np.zeros(TICKETS, np.float32))
        super().__init__(runner=runner, tables=tuple(tables), count=count, no_tickets=no_tickets)

    def construct(self, gradients: Any) -> ms.Tensor:
        if not isinstance(gradients, (tuple, list)) or len(gradients) != self.count:
            return self.runner(gradients)  # It says what is wrong.
        gradients, received = list(gradients), []
        for table in self.tables:
            tickets = gradients[table.index]
            stand_in, sent = table.receiver(self.no_tickets if tickets is None else tickets)
            gradients[table.index] = stand_in
            received.append(sent)
        applied = self.runner(tuple(gradients))
        for number in range(len(self.tables)):
            applied = ops.depend(applied, self.tables[number](received[number], applied))
        return applied
