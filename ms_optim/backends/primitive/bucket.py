"""Where the ops of a dense step find a bucket's weights, gradients and state."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import mindspore as ms

from ms_optim import devices
from ms_optim.backends import memory
from ms_optim.backends.calls import Temporaries
from ms_optim.backends.generated import sequence
from ms_optim.backends.layout import Bucket
from ms_optim.backends.primitive import formats
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.columns import Columns
from ms_optim.backends.primitive.elements import Elements
from ms_optim.backends.primitive.step import StepOps
from ms_optim.compiler.program import GRADIENT, PRESENT, Store, is_external
from ms_optim.language.axes import around, folded_shape
from ms_optim.language.nodes import BLOCK, NO_AXES, Axes, Level, Node, Shape, Slot, constant


class BucketColumns(Columns):
    def __init__(
        self, step: StepOps, bucket: Bucket, alone: Sequence[int], temporaries: Temporaries
    ) -> None:
        """`alone` lists the program's members that are not stacked with others."""
        self.row_of = {member: row for row, member in enumerate(bucket.members)}
        super().__init__(step, len(bucket.members), sorted(self.row_of[each] for each in alone))
        self.bucket, self.temporaries = bucket, temporaries
        self.members = [step.program.members[index] for index in bucket.members]
        self.values[PRESENT] = self.fact(PRESENT)

    def fact(self, found: Node) -> str:
        if found.op == "present":
            return self.rows_of("present", self.bucket.members)
        if found.op == "index":
            return self.tensor(self.bucket.members)
        if found.op == "length":
            return self.tensor([around(member.shape, found.attr)[1] for member in self.members])
        if found.op == "setting":
            rows = [member.row for member in self.members]
            values = [self.step.program.settings[row][found.attr] for row in rows]
            if all(each.level is Level.CONSTANT for each in values):
                return self.tensor([each.attr for each in values])
            return self.rows_of(self.step.setting_table(found.attr), rows)
        return self.tensor([getattr(member, found.op) for member in self.members])

    def read_slot(self, slot: Slot) -> str:
        if slot.temporary:
            return self.temporaries[self.bucket.index, slot]
        return self.source.ref(self.bucket.buffers[slot])

    def store(self, store: Store) -> None:
        is_held = store.slot in self.bucket.buffers
        if not (
            is_held and self.counted_in_place(store, self.read_slot(store.slot), (self.count,))
        ):
            super().store(store)

    def write_slot(self, slot: Slot, value: str) -> None:
        if slot.temporary:
            self.temporaries[self.bucket.index, slot] = value
        else:
            flat = self.source.call(op.reshape, self.cast(value, slot.dtype), (-1,))
            self.writes.append((op.assign, (self.read_slot(slot),), flat))


class PieceElements(Elements):
    """Of one piece, or of some pieces of one form that it stacks for the pass."""

    columns: BucketColumns

    def __init__(
        self,
        columns: BucketColumns,
        pieces: Sequence[Bucket],
        weights: Sequence[ms.Parameter],
        all_present: bool,
        folded: Axes = NO_AXES,
    ) -> None:
        self.pieces, self.first, self.all_present = pieces, pieces[0].first, all_present
        self.folded, self.on_lines = folded, partial(PieceElements, columns, pieces, weights)
        if folded:
            lines = folded_shape(self.first.shape, folded)
            self.first = replace(self.first, shape=lines, stop=math.prod(lines))
        self.members = [index for piece in pieces for index in piece.members]
        self.weights = [weights[index] for index in self.members]
        self.temporaries, self.bucket_index = columns.temporaries, columns.bucket.index
        rows = [columns.row_of[index] for index in self.members]
        shape = self.first.shape if rows[0] in columns.alone else (len(rows), self.first.length)
        precision = columns.step.program.kernels[self.first.kernel].weight.precision
        super().__init__(columns, rows, shape, self.first.start, precision)

    def without(self, axes: Axes) -> PieceElements:
        return self.on_lines(self.all_present, axes) if axes else self

    def stack_around(self, axes: Axes) -> Shape:
        before, along, after = around(self.first.shape, axes)
        return len(self.members) * before, along, after

    def store(self, store: Store) -> None:
        if not store.slot.summed:
            return super().store(store)
        terms, shape = self.full(store.value), self.stack_around(store.slot.summed)
        sums = self.source.call(op.summed_in_the_middle, terms, shape, devices.current().is_host)
        self.temporaries[self.bucket_index, store.slot] = sums
        self.readers.append(sums)

    def holders(self, slot: Slot) -> list[ms.Parameter]:
        return self.weights if is_external(slot) else [each.buffers[slot] for each in self.pieces]

    def read_slot(self, slot: Slot) -> str:
        if slot.temporary:
            value = self.temporaries[self.bucket_index, slot]
            if slot.folded != self.folded:
                shape = self.stack_around(slot.folded - self.folded)
                value = self.source.call(op.spread_in_the_middle, self.in_turn(value), shape)
            return self.source.call(op.reshape, value, self.shape) if slot.folded else value
        value = self.whole(slot)
        if slot.per_block:
            rows = self.source.call(formats.per_element, value, self.first.length)
            return self.reshaped(rows, self.matrix, self.shape)
        is_run = slot == GRADIENT and self.columns.members[0].takes_its_run
        if is_external(slot) and self.first.length != self.first.size and not is_run:
            value = self.source.assign(f"{value}[:, {self.first.start}:{self.first.stop}]")
        if slot != GRADIENT or self.all_present:
            return value
        self.latest = value
        return self.chosen(PRESENT, value, self.operand(constant(0.0), True))

    def whole(self, slot: Slot) -> str:
        """All that the tensors hold, which may be more than this process updates."""
        source, holders = self.source, self.holders(slot)
        as_bits = slot != GRADIENT and holders[0].dtype == ms.int16
        dtype = "int32" if as_bits else self.precision
        if len(holders) > 1:
            held = self.gradients() if slot == GRADIENT else source.ref(tuple(holders))
            value = source.call(op.stacked, held, self.dtype(dtype))
        elif slot == GRADIENT:
            value = self.cast(
                self.in_turn(source.call(op.item, "gradients", self.members[0])), dtype
            )
        elif holders[0].dtype == ms.bfloat16 and self.step.passes > 1:
            # A graph would copy a Parameter that waits in two passes, and no op copies bfloat16.
            value = self.in_turn(self.cast(source.ref(holders[0]), dtype))
        else:
            value = self.in_turn(source.ref(holders[0]))
            value = value if holders[0].dtype == memory.DTYPES[dtype] else self.cast(value, dtype)
        if slot.per_block or not self.is_alone:
            value = source.call(op.reshape, value, (len(self.members), -1))
        return source.call(formats.from_bfloat16_bits, value) if as_bits else value

    def gradients(self) -> str:
        steps = {later - earlier for earlier, later in pairwise(self.members)}
        if len(steps) == 1:  # One op to compile, and not one for each.
            return f"gradients[{self.members[0]}:{self.members[-1] + 1}:{steps.pop()}]"
        item = self.source.ref(op.item)
        return sequence([f"{item}(gradients, {index})" for index in self.members])

    def write_slot(self, slot: Slot, value: str) -> None:
        source, first = self.source, self.first
        if slot.temporary:
            self.temporaries[self.bucket_index, slot] = value
            return
        holders = self.holders(slot)
        if slot.per_block:
            value = source.assign(f"{self.reshaped(value, self.shape, self.matrix)}[:, ::{BLOCK}]")
        elif holders[0].dtype == ms.int16:
            value = source.call(formats.to_bfloat16_bits, value)
        elif is_external(slot) and first.length != first.size:
            old = self.whole(slot)
            parts = [f"{old}[:, :{first.start}]"] * (first.start > 0) + [value]
            parts += [f"{old}[:, {first.stop}:]"] * (first.stop < first.size)
            value = source.call(op.join_columns, sequence(parts))
        if len(holders) > 1:
            self.writes.append((op.write_rows, (source.ref(tuple(holders)),), value))
        elif slot.dtype == self.precision:
            if slot.per_block or not self.is_alone:
                value = source.call(op.reshape, value, holders[0].shape)
            self.writes.append((op.assign, (source.ref(holders[0]),), value))
        else:
            self.writes.append((op.write, (source.ref(holders[0]),), value))
