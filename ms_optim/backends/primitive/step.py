"""Writes a timetable as calls to MindSpore's ops."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.calls import Temporaries, emit_calls
from ms_optim.backends.generated import EagerCell, Source, sequence
from ms_optim.backends.layout import Layout
from ms_optim.backends.passes import Tick, Work, arrange, tick_of
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.bucket import BucketWriter, Target
from ms_optim.backends.program import Program, Store
from ms_optim.language.nodes import TRUE, Node


class StepWriter:
    """Writes the whole step, and its step-wide values."""

    def __init__(self, program: Program, layout: Layout) -> None:
        self.program, self.layout = program, layout
        self.timetable = arrange(program)
        self.source = Source()
        self.temporaries: Temporaries = {}
        self.values: dict[Node, str] = {}
        self.setting_tables: dict[str, str] = {}
        self.buckets = [BucketWriter(self, bucket) for bucket in layout.buckets]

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
