"""Runs a program with MindSpore's own ops, on any device. Tensors of one shape go together."""

from __future__ import annotations

from typing import Any, Union

import mindspore as ms
import numpy as np

from ms_optim._mindspore import without_gradients
from ms_optim.backends import memory
from ms_optim.backends import primitive_ops as op
from ms_optim.backends.base import Backend
from ms_optim.backends.calls import Temporaries, emit_calls
from ms_optim.backends.generated import EagerCell, OwnGraph, Source, sequence
from ms_optim.backends.gradients import Checked
from ms_optim.backends.layout import Bucket, Layout
from ms_optim.backends.passes import Tick, Work, arrange, tick_of
from ms_optim.backends.program import GRADIENT, PRESENT, Program, Store, is_external
from ms_optim.language.nodes import BLOCK, TRUE, Level, Node, Slot, is_element

Target = Union[ms.Parameter, tuple[ms.Parameter, ...]]  # A buffer, or a bucket's weights.


class PrimitiveBackend(Backend):
    name = "primitive"

    def __init__(self, program: Program) -> None:
        _refuse_missing_kernels(program)
        super().__init__(program, Layout(program, stack_all=True))
        step = _StepWriter(program, self.layout).write()
        self.__dict__.update(step=step, _alone=OwnGraph(step), stand_ins=self.checker.weights)
        self.enable_tuple_broaden = True

    def body(self, gradients: tuple[ms.Tensor, ...], present: tuple[bool, ...]) -> ms.Tensor:
        return self.step(gradients, op.presence(present, len(gradients)))

    def run_eagerly(self, gradients: Checked) -> Any:
        present = tuple(gradient is not None for gradient in gradients)
        filled = tuple(
            memory.tensor_of(np.zeros(weight.shape, np.float32), memory.DTYPE_NAMES[weight.dtype])
            if gradient is None
            else _plain(gradient)
            for weight, gradient in zip(self.stand_ins, gradients)
        )
        with without_gradients():
            return self._alone(filled, op.presence(present, len(present)))


def _plain(gradient: ms.Tensor) -> ms.Tensor:
    """A graph is compiled anew for each Parameter that it is given."""
    return ms.Tensor(gradient) if isinstance(gradient, ms.Parameter) else gradient


def _refuse_missing_kernels(program: Program) -> None:
    dtypes = {store.slot.dtype for kernel in program.kernels for store in kernel.stores}
    if "bfloat16" in dtypes and memory.device_target() == "GPU":
        raise TypeError('MindSpore has no bfloat16 kernels on GPU; use backend="fused"')


class _StepWriter:
    """Writes the whole step, and its step-wide values."""

    def __init__(self, program: Program, layout: Layout) -> None:
        self.program, self.layout = program, layout
        self.timetable = arrange(program)
        self.source = Source()
        self.temporaries: Temporaries = {}
        self.values: dict[Node, str] = {}
        self.setting_tables: dict[str, str] = {}
        self.buckets = [_BucketWriter(self, bucket) for bucket in layout.buckets]

    def write(self) -> EagerCell:
        for time in self.timetable.times:
            if tick_of(time) is Tick.OPS:
                emit_calls(
                    self.source,
                    self.layout,
                    self.timetable,
                    time,
                    self.temporaries,
                    self.program.ranks,
                )
            elif tick_of(time) is Tick.STEP:
                self.write_step(self.timetable.step[time])
            else:
                for writer in self.buckets:
                    work = self.timetable.kernels[writer.bucket.kernel].get(time)
                    if work is not None:
                        writer.write(work, tick_of(time))
        return self.source.build(self.constant(1.0, "float32"))

    def write_step(self, work: Work) -> None:
        for found in work.values:
            self.values[found] = self.step_value(found)
        targets = [self.program.scalars[store.slot] for store in work.stores]
        values = [
            self.guarded(
                store,
                self.value(store.value),
                self.value(store.when),
                lambda target=target: self.read(target, (1, 1)),
            )
            for store, target in zip(work.stores, targets)
        ]
        loads = [self.values[found] for found in work.values if found.op == "load"]
        self.assign_all(list(zip(targets, values)), values + loads)

    def step_value(self, found: Node) -> str:
        args = [self.value(arg) for arg in found.args]
        if found.op == "load":
            return self.copy(self.read(self.program.scalars[found.attr], (1, 1)))
        if found.op == "lookup":
            table = self.constant(np.array(found.attr), "float64", (-1,))
            return self.source.call(op.gather, table, self.cast(args[0], "int32"), 0)
        if found.op == "total":
            terms = [
                writer.column(self.timetable.terms[writer.bucket.kernel][found])
                for writer in self.buckets
                if found in self.timetable.terms[writer.bucket.kernel]
            ]
            return self.source.call(
                op.sum_along, self.source.call(op.stack_rows, sequence(terms)), 0
            )
        return self.compute(found, args, "float64")

    def compute(self, found: Node, args: list[str], dtype: str) -> str:
        if found.op == "round":
            return self.cast(self.cast(args[0], found.attr), dtype)
        return self.source.call(op.ELEMENTWISE[found.op], *args)

    def value(self, found: Node) -> str:
        if found not in self.values:
            self.values[found] = self.constant(found.attr, "bool" if found.is_truth else "float64")
        return self.values[found]

    def setting_table(self, name: str) -> str:
        """A row for each group."""
        if name not in self.setting_tables:
            rows = [
                self.value(group[name]) if name in group else self.constant(0.0, "float64")
                for group in self.program.groups
            ]
            self.setting_tables[name] = self.source.call(op.stack_rows, sequence(rows))
        return self.setting_tables[name]

    def constant(self, values: Any, dtype: str, shape: tuple[int, ...] = (-1, 1)) -> str:
        return self.source.ref(ms.Tensor(np.array(values, memory.held_as(dtype)).reshape(shape)))

    def cast(self, value: str, dtype: str) -> str:
        return self.source.call(
            op.cast, value, self.source.ref(memory.DTYPES[memory.held_as(dtype)])
        )

    def read(self, parameter: ms.Parameter, shape: tuple[int, int], dtype: str = "float64") -> str:
        return self.source.call(op.reshape, self.cast(self.source.ref(parameter), dtype), shape)

    def copy(self, value: str) -> str:
        """A read shares the Parameter's memory, which a later store would change."""
        return self.source.call(
            op.ELEMENTWISE["neg"], self.source.call(op.ELEMENTWISE["neg"], value)
        )

    def guarded(self, store: Store, value: str, when: str, old: Any) -> str:
        return value if store.when is TRUE else self.source.call(op.select, when, value, old())

    def assign_all(self, writes: list[tuple[Target, str]], readers: list[str]) -> None:
        """Assign, but only once everything that reads the old values has run."""
        source = self.source
        for target, value in writes:
            ready = source.call(op.depend, value, sequence(readers))
            source.effect(
                op.write_rows if isinstance(target, tuple) else op.write, source.ref(target), ready
            )


class _BucketWriter:
    """Writes what happens to one bucket: per-tensor values are columns, elements are rows."""

    def __init__(self, step: _StepWriter, bucket: Bucket) -> None:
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

        def element(found: Node) -> str:
            if found not in values:
                scalar = self.scalar(found)
                values[found] = scalar if found.is_truth else step.cast(scalar, "float32")
            return values[found]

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
                values[found] = self.element_value(found, [element(arg) for arg in found.args])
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
                element(store.value),
                self.scalar(store.when),
                lambda slot=store.slot: load(slot),
            )
            if store.when is TRUE and is_element(store.value) and not store.value.args:
                value = step.copy(value)
            results.append(self.full(value))
            writes += self.writes(store.slot, results[-1])
        step.assign_all(writes, results)

    def full(self, value: str) -> str:
        return self.source.call(op.spread, value, self.shape)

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
            rows = step.read(self.bucket.buffers[slot], (self.shape[0], -1), "float32")
            return source.call(op.per_element, rows, self.shape[1]) if slot.per_block else rows
        rows, first = self.whole_rows(slot), self.bucket.first
        if first.length != first.size:
            rows = source.assign(f"{rows}[:, {first.start}:{first.stop}]")
        if slot == GRADIENT:
            present = self.values.get(PRESENT) or self.tensor_value(PRESENT)
            return source.call(op.select, present, rows, step.constant(0.0, "float32"))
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
            return [(self.bucket.buffers[slot], value)]
        if first.length != first.size:
            old = self.whole_rows(slot)
            parts = [f"{old}[:, :{first.start}]"] * (first.start > 0) + [value]
            parts += [f"{old}[:, {first.stop}:]"] * (first.stop < first.size)
            value = source.call(op.join_columns, sequence(parts))
        return [(self.weights, value)]
