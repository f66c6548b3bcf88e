"""Renders a timetable as calls to MindSpore's ops: what all parts share, and the step's own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell, Source, sequence
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.walk import Part, Renderer, render
from ms_optim.compiler.passes import Tick, Timetable, Work, tick_of
from ms_optim.compiler.program import Program, Store
from ms_optim.language.nodes import TRUE, Level, Node, Slot, load, walk

_COUNTING = ("add", "sub", "max", "min", "where")

Write = tuple[Callable[..., object], tuple[str, ...], str]  # A function, its targets and the value.


class Ops(Part[str]):
    """Writes wait for the end of a piece of work."""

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
        return self.tensor(number, "bool" if isinstance(number, bool) else "float64")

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

    def end(self, time: int, work: Work) -> None:
        self.finish_writes()


class NumberOps(Ops):
    """Step-wide or per-tensor values: columns of float64, with one row or one for each tensor."""

    def __init__(self, source: Source, step: Ops | None = None) -> None:
        super().__init__(source, step)
        self.held: dict[Node, str] = {}  # What was loaded, with counters perhaps as integers.

    def value(self, found: Node) -> str:
        """It may be one that the timetable lacks, made of those that it has."""
        if found.level is Level.STEP and self._step is not self:
            return self._step.value(found)
        if found.level is not Level.CONSTANT and found not in self.values:
            self.values[found] = self.apply(found)
        return super().value(found)

    def apply(self, found: Node) -> str:
        return self.compute(found, list(map(self.value, found.args)), "float64")

    def loaded(self, slot: Slot, held: str) -> str:
        """A column that later stores do not change."""
        dtype = "int32" if self.counts_in_integers(slot) else "float64"
        copy = self.source.call(op.reshape, self.cast(held, dtype), (-1, 1))
        if memory.held_as(slot.dtype) == memory.held_as(dtype):  # Or the cast has copied it.
            copy = self.copy(copy)
        self.readers.append(copy)
        self.held[load(slot)] = copy
        return self.cast(copy, "float64") if dtype == "int32" else copy

    def counts_in_integers(self, slot: Slot) -> bool:
        """Without float64, a counter that went through a float would stop at 2 ** 24."""
        return slot.dtype == "int32" and memory.held_as("float64") != "float64"

    def integer(self, found: Node) -> str:
        if found.op == "load" and self.counts_in_integers(found.attr):
            holder = self._step if found.level is Level.STEP else self
            assert isinstance(holder, NumberOps)
            return holder.held[found]
        if found.op not in _COUNTING or not _is_whole(found):
            return self.cast(self.value(found), "int32")
        args = [self.value(arg) if arg.is_truth else self.integer(arg) for arg in found.args]
        return self.compute(found, args, "int32")

    def stored(self, store: Store, held: str) -> str:
        """What the slot holds afterwards. `held` is what it holds now."""
        dtype = "int32" if self.counts_in_integers(store.slot) else "float64"
        value = self.integer(store.value) if dtype == "int32" else self.value(store.value)
        if store.when is TRUE:
            return value
        old = self.source.call(op.reshape, self.cast(held, dtype), (-1, 1))
        return self.source.call(op.select, self.value(store.when), value, old)

    def store_at(self, store: Store, index: Node, vector: str, value: str) -> None:
        indices = self.cast(self.value(index), "int32")
        if store.when is not TRUE:
            old = self.cast(self.source.call(op.gather, vector, indices, 0), "float64")
            value = self.source.call(op.select, self.value(store.when), value, old)
        self.writes.append((op.write_at, (vector, indices), value))


def _is_whole(found: Node) -> bool:
    if found.op == "const":
        return float(found.attr).is_integer()
    if found.op == "load":
        return found.attr.dtype == "int32"
    return found.op in _COUNTING and all(arg.is_truth or _is_whole(arg) for arg in found.args)


class StepOps(NumberOps):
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
            column = self.loaded(slot, self.scalars[slot])
            powers = column if power == 1 else self.source.call(op.square, column)
            return self.source.call(op.sum_along, powers, 0)
        terms = sequence(self.terms[found] or [self.constant(0.0)])
        return self.source.call(op.sum_along, self.source.call(op.stack_rows, terms), 0)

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
        self.writes.append((op.write, (target,), self.stored(store, target)))

    def number(self, found: Node, dtype: str) -> str:
        """A constant or a step-wide value with no axes, as elements of that dtype need it."""
        if found.level is Level.CONSTANT:
            return self.tensor(found.attr, "bool" if found.is_truth else dtype, ())
        if (found, dtype) not in self.numbers:
            value = self.value(found) if found.is_truth else self.cast(self.value(found), dtype)
            self.numbers[found, dtype] = self.source.call(op.reshape, value, ())
        return self.numbers[found, dtype]

    def setting_table(self, name: str) -> str:
        """A row for each row of settings."""
        if name not in self.setting_tables:
            rows = [
                self.value(row[name]) if name in row else self.constant(0.0)
                for row in self.program.settings
            ]
            self.setting_tables[name] = self.source.call(op.stack_rows, sequence(rows))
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
    results = {
        root: source.call(op.reshape, step.cast(step.value(root), "float32"), ())
        for root in dict.fromkeys(roots)
    }
    return source.build(sequence([results[root] for root in roots]))


Parts = Sequence[tuple[int, Part[str]]]  # Each after its kernel's number.


class OpsRenderer(Renderer[str]):
    step: StepOps

    def __init__(self, step: StepOps, columns: Parts, elements: Parts) -> None:
        self.step, self.columns, self.elements = step, columns, elements

    def parts(self, tick: Tick) -> Iterable[tuple[int, Part[str]]]:
        return self.columns if tick is Tick.TENSOR else self.elements

    def cell(self, timetable: Timetable) -> EagerCell:
        self.step.passes = sum(tick_of(time) is Tick.ELEMENT for time in timetable.times)
        render(timetable, self)
        for function, inputs in self.step.last_calls:
            self.step.source.effect(function, *inputs)
        return self.step.source.build(self.step.tensor(1.0, "float32"))
