"""Writes the ops for tensors of one kernel and shape, which are stacked."""

from __future__ import annotations

from typing import TYPE_CHECKING, Union

import mindspore as ms

from ms_optim.backends import memory
from ms_optim.backends.generated import sequence
from ms_optim.backends.layout import Bucket
from ms_optim.backends.passes import Tick, Work
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.program import GRADIENT, PRESENT, is_external
from ms_optim.language.nodes import BLOCK, TRUE, Level, Node, Slot, is_element

if TYPE_CHECKING:
    from ms_optim.backends.primitive.step import StepWriter

_SELECTING = ("where", "max", "min")
_FEW_ELEMENTS = 4096  # For fewer, the tables cost less than the ops that would avoid them.

Target = Union[ms.Parameter, tuple[ms.Parameter, ...]]  # A buffer, or a bucket's weights.


class BucketWriter:
    """Writes what happens to one bucket: per-tensor values are columns, elements are rows."""

    def __init__(self, step: StepWriter, bucket: Bucket) -> None:
        self.step, self.bucket, self.source = step, bucket, step.source
        self.members = [step.program.members[index] for index in bucket.members]
        self.weights = tuple(member.parameter for member in self.members)
        self.shape = (len(self.members), bucket.first.length)
        self.values: dict[Node, str] = {}
        self.sums: dict[Node, str] = {}

    def write(self, work: Work, tick: Tick) -> None:
        if tick is Tick.TENSOR:
            self.write_scalars(work)
        elif self.bucket.elements:
            self.write_pass(work)

    def scalar(self, found: Node) -> str:
        return self.values[found] if found.level is Level.TENSOR else self.step.value(found)

    def column(self, found: Node) -> str:
        return self.source.call(op.spread, self.scalar(found), (self.shape[0], 1))

    def write_scalars(self, work: Work) -> None:
        for found in work.values:
            self.values[found] = self.tensor_value(found)
        writes = []
        for store in work.stores:
            value = self.column(store.value)
            if store.slot.temporary:
                self.step.temporaries[self.bucket.index, store.slot] = value
            else:
                target = self.bucket.buffers[store.slot]
                writes.append(
                    (
                        target,
                        self.step.guarded(
                            store,
                            value,
                            self.scalar(store.when),
                            lambda target=target: self.step.read(target, (-1, 1)),
                        ),
                    )
                )
        loads = [self.values[found] for found in work.values if found.op == "load"]
        self.step.assign_all(writes, loads + [value for _, value in writes])

    def tensor_value(self, found: Node) -> str:
        step = self.step
        if found.op == "load" and found.attr.temporary:
            return self.source.call(
                op.reshape, step.temporaries[self.bucket.index, found.attr], (-1, 1)
            )
        if found.op == "load":
            return step.copy(step.read(self.bucket.buffers[found.attr], (-1, 1)))
        if found.op == "present":
            return self.rows_of("present", self.bucket.members)
        if found.op == "setting":
            return self.rows_of(step.setting_table(found.attr), [m.group for m in self.members])
        if found.op in ("size", "key"):
            return step.constant([getattr(m, found.op) for m in self.members], "float64")
        if found.op == "dot":
            return self.sums.get(found) or step.constant(0.0, "float64")
        return step.compute(found, [self.scalar(arg) for arg in found.args], "float64")

    def rows_of(self, table: str, rows: list[int]) -> str:
        return self.source.call(op.gather, table, self.step.constant(rows, "int32", (-1,)), 0)

    def write_pass(self, work: Work) -> None:
        step, source = self.step, self.source
        values: dict[Node, str] = {}
        loaded: dict[Slot, str] = {}
        latest = "True"

        def element(found: Node) -> str:
            if found not in values:
                scalar = self.scalar(found)
                values[found] = scalar if found.is_truth else step.cast(scalar, "float32")
            return values[found]

        def operand(found: Node, selects: bool) -> str:
            is_column = found.level is Level.TENSOR and self.shape[0] > 1
            if is_element(found) or not (selects or is_column):
                return element(found)
            return self.unbroadcast(element(found), latest)

        def load(slot: Slot) -> str:
            if slot not in loaded:
                loaded[slot] = self.load(slot)
            return loaded[slot]

        for found in work.element_nodes():
            if found.op in ("load", "reload"):
                values[found] = load(found.attr)
            elif found.op == "noise":
                first = self.bucket.first
                values[found] = source.call(
                    op.noise, self.scalar(found.args[0]), first.start, first.stop
                )
            else:
                args = [operand(arg, found.op in _SELECTING) for arg in found.args]
                values[found] = self.element_value(found, args)
            latest = values[found]
        results = []
        for total in work.sums:
            left, right = (
                step.cast(element(side), "float64") for side in (total.left, total.right)
            )
            products = self.full(source.call(op.ELEMENTWISE["mul"], left, right))
            self.sums[total.result] = source.call(
                op.select,
                self.scalar(total.when),
                source.call(op.sum_along, products, 1),
                step.constant(0.0, "float64"),
            )
            results.append(self.sums[total.result])
        writes = []
        for store in work.stores:
            value = step.guarded(
                store,
                operand(store.value, store.when is not TRUE),
                operand(store.when, True),
                lambda slot=store.slot: load(slot),
            )
            if store.when is TRUE and is_element(store.value) and not store.value.args:
                value = step.copy(value)
            results.append(self.full(value))
            writes += self.writes(store.slot, results[-1])
        step.assign_all(writes, results)

    def full(self, value: str) -> str:
        return self.source.call(op.spread, value, self.shape)

    def unbroadcast(self, scalar: str, after: str) -> str:
        """`scalar` in the bucket's shape, made only once `after` is, so that few exist at a time.

        `stacks.for_each_row` says why. Only arithmetic with a single number broadcasts for free.
        """
        if self.bucket.elements < _FEW_ELEMENTS:
            return scalar
        return self.full(self.source.call(op.depend, scalar, after))

    def element_value(self, found: Node, args: list[str]) -> str:
        if found.op == "pow":  # In float32, MindSpore's last bit depends on how threads share it.
            widened = [self.step.cast(arg, "float64") for arg in args]
            return self.step.cast(self.step.compute(found, widened, "float64"), "float32")
        if found.op == "block_max":
            return self.source.call(op.block_maximum, self.full(args[0]))
        if found.op == "stochastic_bfloat16":
            wide = self.source.ref(memory.DTYPES[memory.held_as("float64")])
            return self.source.call(op.stochastic_bfloat16, self.full(args[0]), args[1], wide)
        return self.step.compute(found, args, "float32")

    def load(self, slot: Slot) -> str:
        step, source = self.step, self.source
        if slot.temporary:
            return step.temporaries[self.bucket.index, slot]
        if not is_external(slot):
            buffer = self.bucket.buffers[slot]
            if buffer.dtype == ms.int16:
                bits = source.call(op.reshape, source.ref(buffer), self.shape)
                return source.call(op.from_bfloat16_bits, bits)
            rows = step.read(buffer, (self.shape[0], -1), "float32")
            return source.call(op.per_element, rows, self.shape[1]) if slot.per_block else rows
        rows, first = self.whole_rows(slot), self.bucket.first
        if first.length != first.size:
            rows = source.assign(f"{rows}[:, {first.start}:{first.stop}]")
        if slot == GRADIENT:
            present = self.values.get(PRESENT) or self.tensor_value(PRESENT)
            present, zero = (
                self.unbroadcast(each, rows) for each in (present, step.constant(0.0, "float32"))
            )
            return source.call(op.select, present, rows, zero)
        return rows

    def whole_rows(self, slot: Slot) -> str:
        if slot != GRADIENT:
            return self.source.call(op.as_rows, self.source.ref(self.weights))
        indices = self.source.ref(tuple(self.bucket.members))
        return self.source.call(op.as_rows, self.source.call(op.picked, "gradients", indices))

    def writes(self, slot: Slot, value: str) -> list[tuple[Target, str]]:
        source, first = self.source, self.bucket.first
        if slot.temporary:
            self.step.temporaries[self.bucket.index, slot] = value
            return []
        if slot.per_block:
            value = source.assign(f"{value}[:, ::{BLOCK}]")
        if not is_external(slot):
            buffer = self.bucket.buffers[slot]
            is_bits = buffer.dtype == ms.int16
            return [(buffer, source.call(op.to_bfloat16_bits, value) if is_bits else value)]
        if first.length != first.size:
            old = self.whole_rows(slot)
            parts = [f"{old}[:, :{first.start}]"] * (first.start > 0) + [value]
            parts += [f"{old}[:, {first.stop}:]"] * (first.stop < first.size)
            value = source.call(op.join_columns, sequence(parts))
        return [(self.weights, value)]
