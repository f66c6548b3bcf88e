"""One table's part in an optimizer's step.

The engine sees the table's handle as a parameter whose rule only notes what it was given: the
settings, `t`, and a stand-in gradient after unscaling, averaging and clipping. The row update
reads those notes, so schedules, groups, loss scales and skipped steps exist once, in the engine.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim.backends import memory
from ms_optim.backends.fused.launch import PythonLaunch
from ms_optim.backends.generated import EagerCell, with_item
from ms_optim.backends.region import Region
from ms_optim.compiler.rows import step_input
from ms_optim.engine.built import Built, in_checkpoints
from ms_optim.language.functions import RuleFunctions
from ms_optim.language.rule import Rule, Scope, Settings, State
from ms_optim.language.symbols import Symbol
from ms_optim.settings.checks import is_numeric
from ms_optim.settings.groups import Group
from ms_optim.settings.options import MODIFIERS
from ms_optim.sparse.batches import Waiting
from ms_optim.sparse.callbacks import python_op
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.embedding import HostEmbedding, Lookups, Post, table_of
from ms_optim.sparse.mailbox import TICKETS
from ms_optim.sparse.pages import first_state
from ms_optim.sparse.primitive import PrimitiveUpdate
from ms_optim.sparse.receivers import DeviceReceiver, HostReceiver
from ms_optim.sparse.rule import RowRule, StandIn, row_rule
from ms_optim.sparse.updates import FusedUpdate, update_for
from ms_optim.state.entries import Stored

# The stand-in gradient before and after the engine; no row is updated if either is 0.
_SENT, _SEEN = "gradient_sent", "gradient_seen"
NOTE = "note_"


@dataclass(frozen=True)
class TablePlan:
    embedding: Lookups
    index: int  # Of its handle among the parameters.
    group: Group  # In which the handle takes notes.
    rule: RowRule | None  # A host table has its own.


def plan_table(embedding: Lookups, index: int, group: Group, shares_t: bool) -> TablePlan:
    rule, overrides = None, {}
    if not isinstance(embedding, HostEmbedding):
        table = StandIn(embedding.embedding_table.name, embedding.embedding_table.shape)
        overrides = dict(group.overrides_for(table))
        sent, seen = step_input(_SENT), step_input(_SEEN)
        settings, applies = {**group.settings, **overrides}, (sent != 0) & (seen != 0)
        rule = row_rule(group.declaration, settings, table.shape, shares_t, seen / sent, applies)
        if rule.program.kernels[0].average is not None:
            raise ValueError(
                f"averaged() would miss {table.name!r}, because rows are averaged only when they "
                "are updated; put it in a group whose rule keeps no average, without ema or swa"
            )
        scalars = sorted(rule.program.scalars, key=lambda each: each.slot.name == _SENT)
        rule = replace(rule, program=replace(rule.program, scalars=tuple(scalars)))
    noting = with_rule(
        group, embedding.handle, _note_taker(rule.inputs[:-1] if rule else [_SEEN]), overrides
    )
    return TablePlan(embedding, index, noting, rule)


def with_rule(group: Group, parameter: ms.Parameter, rule: Rule, overrides: Settings) -> Group:
    """The group's settings for one parameter, under a rule that no modifier touches."""
    plain = {name: m.default for name, m in MODIFIERS.items() if not is_numeric(m.default)}
    declaration = replace(
        group.declaration,
        rule=rule,
        stock=replace(group.declaration.stock, exempts_norm_layers=False, is_lazy=False),
        settings_for=lambda *_: {**overrides, **plain},
    )
    return replace(group, parameters=[parameter], declaration=declaration)


def _note_taker(names: list[str]) -> Rule:
    def take_notes(F: RuleFunctions, p: Symbol, g: Symbol, s: Scope) -> Symbol:
        for name in names:
            setattr(s, NOTE + name, F.sum(g) if name == _SEEN else getattr(s, name))
        return p

    # State per step is written even if the handle is frozen, and the sum is 0 then.
    notes = (State(NOTE + name, per="step" if name == _SEEN else "tensor") for name in names)
    return Rule(take_notes, tuple(notes))


@dataclass(frozen=True)
class TableParts:
    """They outlast `add_param_group`, with their state and their accumulation window."""

    plan: TablePlan
    receiver: HostReceiver | DeviceReceiver  # It comes before the engine's step.
    update: EagerCell  # `update(notes, sent, applied)` comes after it.
    backend: str
    entries: Sequence[Stored] = ()

    def notes_in(self, built: Built) -> tuple[ms.Parameter, ...]:
        # Its rule is no other tensor's, so each buffer holds this one number.
        index = self.plan.index
        kernel = built.program.kernels[built.program.members[index].kernel]
        slots = (each.codec.slots[0] for each in kernel.kept if each.is_the_rules)
        return tuple(built.backend.layout.region(index, slot).buffer for slot in slots)


def build_table(plan: TablePlan, built: Built) -> TableParts:
    embedding, rule, waiting, options = plan.embedding, plan.rule, Waiting(), built.request.options
    mailbox = embedding._mailbox
    if rule is None:
        receiver = HostReceiver(mailbox, waiting, options, built.scalars)
        return TableParts(plan, receiver, _HandOver(embedding, waiting), embedding.table.backend)
    table, state = embedding.embedding_table, list(map(memory.buffer, first_state(rule)))
    entries = [
        Stored(
            kept.prefix,
            table.name,
            kept.attribute,
            array.shape,
            kept.codec,
            {slot: Region(array, slice(0, array.size), slot.dtype) for slot in kept.codec.slots},
            plan.index,
            partial(float, first),
            *in_checkpoints(kept, plan.group.declaration.imports, rule.settings),
        )
        for kept, array, first in zip(rule.kept, state, rule.first_values)
    ]
    update = update_for(rule, [table, *state], options["backend"], waiting)
    if isinstance(mailbox, DeviceMailbox) and isinstance(update, FusedUpdate):
        on_device = DeviceReceiver(mailbox, update.kernel.grouping, options, built.scalars)
        return TableParts(plan, on_device, _FromDevice(update, built), update.name, entries)
    receiver = HostReceiver(mailbox, waiting, options, built.scalars)
    return TableParts(plan, receiver, _FromHost(update, waiting), update.name, entries)


Notes = tuple[ms.Tensor, ...]


def _if_applied(sent: ms.Tensor, applied: ms.Tensor) -> ms.Tensor:
    return ops.select(applied.reshape((1,)), sent, ops.zeros_like(sent))


class _FromDevice(EagerCell):
    def __init__(self, update: FusedUpdate, built: Built) -> None:
        launch = PythonLaunch(update.update_grouped, update.arrays)
        super().__init__(launch=launch, applied=built.scalars["applied"])

    def construct(self, notes: Notes, sent: ms.Tensor, applied: ms.Tensor) -> ms.Tensor:
        return self.launch(*(notes + (sent, self.applied)))  # noqa: RUF005


class _FromHost(EagerCell):
    def __init__(self, update: FusedUpdate | PrimitiveUpdate, waiting: Waiting) -> None:
        super().__init__(update=update, _waiting=waiting)

    def construct(self, notes: Notes, sent: ms.Tensor, applied: ms.Tensor) -> ms.Tensor:
        return self.update(notes + (_if_applied(sent, applied),))  # noqa: RUF005

    def __call__(self, notes: Notes, sent: float, applied: ms.Tensor) -> None:
        if sent and applied.asnumpy():
            self.update.run(self._waiting.ids, self._waiting.gradients, [*notes, sent])


class _HandOver(EagerCell):
    def __init__(self, embedding: Lookups, waiting: Waiting) -> None:
        op = python_op(self._hand_over, (1,), ms.float32, ordered=True)
        super().__init__(op=op, _table=embedding.table, _waiting=waiting)

    def construct(self, notes: Notes, sent: ms.Tensor, applied: ms.Tensor) -> ms.Tensor:
        sent = _if_applied(sent, applied)
        return self.op(sent, ops.depend(notes[0], sent) * 1)

    def __call__(self, notes: Notes, sent: float, applied: ms.Tensor) -> None:
        if applied.asnumpy():
            self._hand_over(np.array(sent), notes[0].asnumpy())

    def _hand_over(self, sent: np.ndarray, seen: np.ndarray) -> np.ndarray:
        if sent.item() and seen.item():
            gradients, factor = self._waiting.gradients, np.float32(seen.item() / sent.item())
            self._table.update(self._waiting.ids, gradients if factor == 1 else gradients * factor)
        return np.zeros(1, np.float32)


class _AllRows(EagerCell):
    """Posts the gradient of a table's dense uses as one more lookup, of every row."""

    def __init__(self, embedding: Lookups) -> None:
        ids = ms.Tensor(np.arange(embedding.vocab_size, dtype=np.int32))
        super().__init__(post=Post(embedding._mailbox), ids=ids, handle=embedding.handle)

    def construct(self, gradient: ms.Tensor) -> ms.Tensor:
        return self.post(self.ids, gradient, self.handle)


class StepWithTables(EagerCell):
    """The engine's step, with the tables' parts around it."""

    def __init__(self, runner: EagerCell, tables: Sequence[TableParts], built: Built) -> None:
        position = {id(each): index for index, (_, each) in enumerate(built.request.parameters)}
        found = [position.get(id(table_of(each.plan.embedding))) for each in tables]
        shared = {index: each.plan for index, each in zip(found, tables) if index is not None}
        super().__init__(
            runner=runner,
            tables=tables,
            count=len(built.program.members),
            indices=tuple(each.plan.index for each in tables),
            receivers=tuple(each.receiver for each in tables),
            updates=tuple(each.update for each in tables),
            notes=tuple(each.notes_in(built) for each in tables),
            # Of the tables that are parameters too.
            shared=tuple(shared),
            handles=tuple(plan.index for plan in shared.values()),
            posts=tuple(_AllRows(plan.embedding) for plan in shared.values()),
            no_tickets=ms.Tensor(np.zeros(TICKETS, np.float32)),
        )

    def construct(self, gradients: Sequence[ms.Tensor | None]) -> ms.Tensor:
        if not isinstance(gradients, (tuple, list)) or len(gradients) != self.count:
            return self.runner(gradients)  # It says what is wrong.
        for number in range(len(self.shared)):
            table, handle = self.shared[number], self.handles[number]
            if gradients[table] is not None:
                tickets = self.no_tickets if gradients[handle] is None else gradients[handle]
                tickets = tickets + self.posts[number](gradients[table])
                gradients = with_item(with_item(gradients, handle, tickets), table, None)
        gradients, received = list(gradients), []
        for number in range(len(self.indices)):
            tickets = gradients[self.indices[number]]
            stand_in, sent = self.receivers[number](self.no_tickets if tickets is None else tickets)
            gradients[self.indices[number]] = stand_in
            received.append(sent)
        applied = self.runner(tuple(gradients))
        for number in range(len(self.indices)):
            done = self.updates[number](self.notes[number], received[number], applied)
            applied = ops.depend(applied, done)
        return applied
