"""Where the ops of a dense step find a bucket's weights, gradients and state."""

from __future__ import annotations

from collections.abc import Sequence

import mindspore as ms

from ms_optim.backends.calls import Temporaries
from ms_optim.backends.generated import sequence
from ms_optim.backends.layout import Bucket
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.stack import Stack
from ms_optim.backends.primitive.step import StepOps
from ms_optim.compiler.program import GRADIENT, PRESENT, is_external
from ms_optim.language.nodes import BLOCK, Level, Node, Slot


class BucketOps(Stack):
    def __init__(
        self,
        step: StepOps,
        bucket: Bucket,
        weights: Sequence[ms.Parameter],
        temporaries: Temporaries,
    ) -> None:
        super().__init__(step, (len(bucket.members), bucket.first.length), bucket.first.start)
        self.bucket, self.temporaries = bucket, temporaries
        self.members = [step.program.members[index] for index in bucket.members]
        self.weights = self.source.ref(tuple(weights[index] for index in bucket.members))

    def fact(self, found: Node) -> str:
        if found.op == "present":
            return self.rows_of("present", self.bucket.members)
        if found.op == "setting":
            return self.rows_of(self.step.setting_table(found.attr), [m.row for m in self.members])
        return self.tensor([getattr(member, found.op) for member in self.members])

    def rows_of(self, table: str, rows: list[int]) -> str:
        return self.source.call(op.gather, table, self.tensor(rows, "int32", (-1,)), 0)

    def read_slot(self, slot: Slot) -> str:
        source, is_column = self.source, slot.level is Level.TENSOR
        if slot.temporary:
            value = self.temporaries[self.bucket.index, slot]
            return source.call(op.reshape, value, (-1, 1)) if is_column else value
        if is_external(slot):
            return self.read_external(slot)
        buffer = self.bucket.buffers[slot]
        if buffer.dtype == ms.int16:
            bits = source.call(op.reshape, source.ref(buffer), self.shape)
            return source.call(op.from_bfloat16_bits, bits)
        rows = self.read(
            source.ref(buffer), (self.shape[0], -1), "float64" if is_column else "float32"
        )
        return source.call(op.per_element, rows, self.shape[1]) if slot.per_block else rows

    def read_external(self, slot: Slot) -> str:
        rows, first = self.whole_rows(slot), self.bucket.first
        if first.length != first.size:
            rows = self.source.assign(f"{rows}[:, {first.start}:{first.stop}]")
        if slot != GRADIENT:
            return rows
        present, zero = self.values.get(PRESENT) or self.fact(PRESENT), self.tensor(0.0, "float32")
        present, zero = (self.unbroadcast(each, rows) for each in (present, zero))
        return self.source.call(op.select, present, rows, zero)

    def whole_rows(self, slot: Slot) -> str:
        if slot != GRADIENT:
            return self.source.call(op.as_rows, self.weights)
        indices = self.source.ref(tuple(self.bucket.members))
        return self.source.call(op.as_rows, self.source.call(op.picked, "gradients", indices))

    def write_slot(self, slot: Slot, value: str) -> None:
        source, first = self.source, self.bucket.first
        if slot.temporary:
            self.temporaries[self.bucket.index, slot] = value
        elif not is_external(slot):
            buffer = self.bucket.buffers[slot]
            if slot.per_block:
                value = source.assign(f"{value}[:, ::{BLOCK}]")
            elif buffer.dtype == ms.int16:
                value = source.call(op.to_bfloat16_bits, value)
            self.writes.append((op.write, (source.ref(buffer),), value))
        else:
            if first.length != first.size:
                old = self.whole_rows(slot)
                parts = [f"{old}[:, :{first.start}]"] * (first.start > 0) + [value]
                parts += [f"{old}[:, {first.stop}:]"] * (first.stop < first.size)
                value = source.call(op.join_columns, sequence(parts))
            self.writes.append((op.write_rows, (self.weights,), value))
