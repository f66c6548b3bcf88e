"""Renders a timetable as calls to MindSpore's ops. Values are 2-D, with a row for each tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell, Source, sequence
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.walk import Part, Renderer, render
from ms_optim.compiler.passes import Tick, Work, arrange
from ms_optim.compiler.program import Program, Store
from ms_optim.language.nodes import TRUE, Level, Node, Slot, walk


class Ops(Part[str]):
    """What both the step and a stack of tensors do. Writes wait for the end of a piece of work."""

    def __init__(self, source: Source, step: Ops | None = None) -> None:
        super().__init__(step)
        self.source = source
        self.readers: list[str] = []  # Values that need what the writes will replace.
        self.writes: list[tuple[Callable[..., object], tuple[str, ...], str]] = []

    def tensor(
        self, values: object, dtype: str = "float64", shape: tuple[int, ...] = (-1, 1)
    ) -> str:
        return self.source.ref(ms.Tensor(np.array(values, memory.held_as(dtype)).reshape(shape)))

    def constant(self, number: float | bool) -> str:
        return self.tensor(number, "bool" if isinstance(number, bool) else "float64")

    def cast(self, value: str, dtype: str) -> str:
        return self.source.call(
            op.cast, value, self.source.ref(memory.DTYPES[memory.held_as(dtype)])
        )

    def read(self, held: str, shape: tuple[int, int], dtype: str = "float64") -> str:
        return self.source.call(op.reshape, self.cast(held, dtype), shape)

    def copy(self, value: str) -> str:
        """A read shares the Parameter's memory, which a later store would change."""
        negate = op.ELEMENTWISE["neg"]
        self.readers.append(self.source.call(negate, self.source.call(negate, value)))
        return self.readers[-1]

    def compute(self, found: Node, args: Sequence[str], dtype: str) -> str:
        if found.op == "round":
            return self.cast(self.cast(args[0], found.attr), dtype)
        return self.source.call(op.ELEMENTWISE[found.op], *args)

    def apply(self, found: Node) -> str:
        return self.compute(found, list(map(self.value, found.args)), "float64")

    def guarded(self, store: Store, value: str, when: str, old: Callable[[], str]) -> str:
        return value if store.when is TRUE else self.source.call(op.select, when, value, old())

    def end(self, time: int, work: Work) -> None:
        readers = sequence([*self.readers, *(value for _, _, value in self.writes)])
        for write, targets, value in self.writes:
            self.source.effect(write, *targets, self.source.call(op.depend, value, readers))
        self.readers, self.writes = [], []


class StepOps(Ops):
    def __init__(self, source: Source, program: Program, scalars: Mapping[Slot, str]) -> None:
        """`scalars` has an expression for each."""
        super().__init__(source)
        self.program, self.scalars = program, scalars
        self.terms: dict[Node, list[str]] = defaultdict(list)
        self.setting_tables: dict[str, str] = {}

    def load(self, found: Node) -> str:
        if found.op == "load":
            return self.copy(self.read(self.scalars[found.attr], (1, 1)))
        terms = sequence(self.terms[found] or [self.constant(0.0)])
        return self.source.call(op.sum_along, self.source.call(op.stack_rows, terms), 0)

    def apply(self, found: Node) -> str:
        if found.op not in ("lookup", "element"):
            return super().apply(found)
        index = self.cast(self.value(found.args[0]), "int32")
        if found.op == "element":
            picked = self.source.call(op.gather, self.scalars[found.attr], index, 0)
            return self.read(picked, (1, 1))
        return self.source.call(op.gather, self.tensor(found.attr, shape=(-1,)), index, 0)

    def store(self, store: Store) -> None:
        target, value, when = self.scalars[store.slot], *map(self.value, (store.value, store.when))
        value = self.guarded(store, value, when, lambda: self.read(target, (1, 1)))
        self.writes.append((op.write, (target,), value))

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


class OpsRenderer(Renderer[str]):
    step: StepOps

    def __init__(self, step: StepOps, stacks: Sequence[tuple[int, Part[str], int]]) -> None:
        """Each of `stacks` comes with its kernel's number and its count of elements."""
        self.step, self.stacks = step, stacks

    def parts(self, tick: Tick) -> Iterable[tuple[int, Part[str]]]:
        return [(kernel, part) for kernel, part, size in self.stacks if size or tick is Tick.TENSOR]

    def cell(self) -> EagerCell:
        render(arrange(self.step.program), self)
        return self.step.source.build(self.step.tensor(1.0, "float32"))
