"""Renders a timetable as calls to MindSpore's ops: what all parts share, and the step's own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell, Source, sequence
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.powers import COUNTING, is_whole, table_of
from ms_optim.backends.walk import Part, Renderer, render
from ms_optim.compiler.passes import Tick, Timetable, tick_of
from ms_optim.compiler.program import Program, Store
from ms_optim.language.nodes import TRUE, Level, Node, Slot, constant, load, walk
from ms_optim.language.symbols import read

Write = tuple[Callable[..., object], tuple[str, ...], str]  # A function, its targets and the value.


class Ops(Part[str]):
    """Writes wait until all that reads their targets' old values is done."""

    def __init__(self, source: Source, step: Ops | None = None) -> None:
        super().__init__(step)
        self.source = source
        self.readers: list[str] = []  # Values that need what the writes will replace.
        self.writes: list[Write] = []
        self.tensors: dict[tuple[object, ...], str] = step.tensors if step else {}

    def tensor(
        self, values: object, dtype: str = "float64", shape: tuple[int, ...] = (-1, 1)
    ) -> str:
        with np.errstate(over="ignore"):
            array = np.array(values, memory.held_as(dtype)).reshape(shape)
        key = (array.tobytes(), array.dtype, array.shape)
        if key not in self.tensors:
            self.tensors[key] = self.source.ref(ms.Tensor(array))
        return self.tensors[key]

    def constant(self, number: float | bool) -> str:
        return self.tensor(number, "bool" if isinstance(number, bool) else "float64", ())

    def dtype(self, name: str) -> str:
        return self.source.ref(memory.DTYPES[memory.held_as(name)])

    def cast(self, value: str, dtype: str) -> str:
        return self.source.call(op.cast, value, self.dtype(dtype))

    def copy(self, value: str) -> str:
        """A read shares the Parameter's memory, which a later store would change."""
        negate = op.ELEMENTWISE["neg"]
        return self.source.call(negate, self.source.call(negate, value))

    def compute(self, found: Node, args: Sequence[str], dtype: str) -> str:
        if found.op == "round":
            return self.cast(self.cast(args[0], found.attr), dtype)
        return self.source.call(op.ELEMENTWISE[found.op], *args)

    def finish_writes(self) -> list[str]:
        """Gives a variable for each, which has its value once the write is done."""
        readers = sequence([*self.readers, *(value for _, _, value in self.writes)])
        done = [
            self.source.effect(write, *targets, self.source.call(op.depend, value, readers))
            for write, targets, value in self.writes
        ]
        self.readers, self.writes = [], []
        return done


class NumberOps(Ops):
    """Step-wide values with no axes, or columns with a row for each tensor, all float64.

    A load is no copy, so the writes to these numbers come last in the step.
    """

    shape: tuple[int, ...]

    def __init__(self, source: Source, step: Ops | None = None) -> None:
        super().__init__(source, step)
        self.integers: dict[Node, str] = {}  # A counter in float32 would stop at 2 ** 24.

    def value(self, found: Node) -> str:
        """It may be one that the timetable lacks, made of those that it has."""
        if found.level is Level.STEP and self._step is not self:
            return self._step.value(found)
        if found.level is not Level.CONSTANT and found not in self.values:
            self.values[found] = self.apply(found)
        return super().value(found)

    def apply(self, found: Node) -> str:
        if not devices.current().is_host and (table := table_of(found)):
            index = self.source.call(op.clamp, self.integer(table.count), 0, len(table.values) - 1)
            return self.source.call(op.gather, self.tensor(table.values, shape=(-1,)), index, 0)
        if found.op == "not" and found.args[0].op == "eq":
            return self.source.call(op.unequal, *map(self.value, found.args[0].args))
        return self.compute(found, list(map(self.value, found.args)), "float64")

    def loaded(self, slot: Slot, held: str) -> str:
        if slot.dtype == "int32":
            self.integers[load(slot)] = self.source.call(op.reshape, held, self.shape)
        return self.source.call(op.reshape, self.cast(held, "float64"), self.shape)

    def integer(self, found: Node) -> str:
        if found.level is Level.STEP and self._step is not self:
            assert isinstance(self._step, NumberOps)
            return self._step.integer(found)
        if found.level is Level.CONSTANT:
            return self.tensor(found.attr, "int32", ())
        if found not in self.integers:
            if found.op in COUNTING and is_whole(found):
                args = (
                    self.value(each) if each.is_truth else self.integer(each) for each in found.args
                )
                self.integers[found] = self.source.call(op.OF_INTEGERS[found.op], *args)
            else:
                self.integers[found] = self.cast(self.value(found), "int32")
        return self.integers[found]

    def stored(self, store: Store, held: str) -> str:
        """What the slot holds afterwards. `held` is what it holds now."""
        is_count = store.slot.dtype == "int32"
        value = self.integer(store.value) if is_count else self.value(store.value)
        if store.when is TRUE:
            return self.copy(value) if store.value.op == "load" else value
        old = self.cast(held, "int32" if is_count else "float64")
        old = self.source.call(op.reshape, old, self.shape)
        return self.source.call(op.select, self.value(store.when), value, old)

    def store_at(self, store: Store, index: Node, vector: str, value: str) -> None:
        indices = self.source.call(op.reshape, self.integer(index), (-1, 1))
        if store.when is not TRUE:
            old = self.cast(self.source.call(op.gather, vector, indices, 0), "float64")
            value = self.source.call(op.select, self.value(store.when), value, old)
        self.writes.append((op.write_at, (vector, indices), value))

    def counted_in_place(self, store: Store, target: str, shape: tuple[int, ...]) -> bool:
        """Advance a counter with one op, if that is all that the store does."""
        is_count = store.slot.dtype == "int32" and store.when is TRUE
        if is_count and store.value is (read(store.slot) + 1).node:
            self.writes.append(
                (op.assign_add, (target,), self.tensor(np.ones(shape), "int32", shape))
            )
            return True
        return False


class StepOps(NumberOps):
    shape = ()

    def __init__(
        self, source: Source, program: Program, scalars: Mapping[Slot, str], after: str = ""
    ) -> None:
        """`scalars` has an expression for each. None is read before `after` has its value."""
        super().__init__(source)
        self.program, self.scalars, self.after = program, scalars, after
        self.terms: dict[Node, list[str]] = defaultdict(list)
        self.setting_tables: dict[str, str] = {}
        self.numbers: dict[tuple[Node, str], str] = {}
        self.passes = 0
        self.last_calls: list[tuple[Callable[..., object], list[str]]] = []  # They end the step.
        self.latest: list[str] = []  # What the last piece of elements ended with.

    def load(self, found: Node) -> str:
        if found.op == "load":
            held = self.scalars[found.attr]
            return self.loaded(
                found.attr, self.source.call(op.depend, held, self.after) if self.after else held
            )
        if found.op == "power_sum":
            slot, power = found.attr
            vector = self.cast(self.scalars[slot], "float64")
            powers = vector if power == 1 else self.source.call(op.square, vector)
            return self.source.call(op.sum_of_all, powers)
        terms = sequence(self.terms[found] or [self.tensor(0.0)])
        return self.source.call(op.sum_of_all, self.source.call(op.stack_rows, terms))

    def apply(self, found: Node) -> str:
        if found.op not in ("lookup", "element"):
            return super().apply(found)
        index = self.cast(self.value(found.args[0]), "int32")
        if found.op == "element":
            picked = self.source.call(op.gather, self.scalars[found.attr], index, 0)
            return self.cast(picked, "float64")
        return self.source.call(op.gather, self.tensor(found.attr, shape=(-1,)), index, 0)

    def store(self, store: Store) -> None:
        target = self.scalars[store.slot]
        if store.index is not None:
            return self.store_at(store, store.index, target, self.value(store.value))
        [shape] = (each.shape for each in self.program.scalars if each.slot == store.slot)
        if not self.counted_in_place(store, target, shape):
            self.writes.append((op.write, (target,), self.stored(store, target)))

    def number(self, found: Node, dtype: str) -> str:
        """A constant or a step-wide value with no axes, as elements of that dtype need it."""
        if found.level is Level.CONSTANT:
            return self.tensor(found.attr, "bool" if found.is_truth else dtype, ())
        if (found, dtype) not in self.numbers:
            value = self.value(found)
            self.numbers[found, dtype] = value if found.is_truth else self.cast(value, dtype)
        return self.numbers[found, dtype]

    def setting_table(self, name: str) -> str:
        """A row for each row of settings."""
        if name not in self.setting_tables:
            rows = [self.value(row.get(name, constant(0.0))) for row in self.program.settings]
            column = self.source.call(op.stack, sequence(rows))
            self.setting_tables[name] = self.source.call(op.reshape, column, (-1, 1))
        return self.setting_tables[name]


def cell_of(
    roots: Sequence[Node], held: Mapping[Slot, ms.Parameter], given: Sequence[Slot]
) -> EagerCell:
    """`cell(values of the given slots, ())` gives step-wide values, each a new float32 scalar."""
    source = Source()
    scalars = {slot: source.ref(parameter) for slot, parameter in held.items()}
    scalars.update({slot: f"gradients[{index}]" for index, slot in enumerate(given)})
    step = StepOps(source, Program((), ()), scalars)
    for found in walk(roots):
        if found.level is Level.STEP:
            step.values[found] = step.apply(found) if found.args else step.load(found)
    results = {root: step.cast(step.value(root), "float32") for root in roots}
    results.update({root: step.copy(results[root]) for root in roots if root.op == "load"})
    return source.build(sequence([results[root] for root in roots]))


Parts = Sequence[tuple[int, Ops]]  # Each after its kernel's number.


class OpsRenderer(Renderer[str]):
    step: StepOps

    def __init__(self, step: StepOps, columns: Parts, elements: Parts) -> None:
        self.step, self.columns, self.elements = step, columns, elements

    def parts(self, tick: Tick) -> Iterable[tuple[int, Part[str]]]:
        return self.columns if tick is Tick.TENSOR else self.elements

    def cell(self, timetable: Timetable) -> EagerCell:
        self.step.passes = sum(tick_of(time) is Tick.ELEMENT for time in timetable.times)
        render(timetable, self)
        step = self.step
        for function, inputs in step.last_calls:
            step.source.effect(function, *inputs)
        step.readers += [step.after] if step.after else []
        for _, columns in self.columns:
            step.writes += columns.writes
        step.finish_writes()
        return step.source.build(step.tensor(1.0, "float32"))
