"""Renders a timetable as C++: a function for each stage, for the CPU and CUDA, tensors and rows.

A driver in `native/` says what a `Step` and a `Member` are, and calls the stages. Sizes, settings
and the constants of schedules are data, so most changes reuse a built library.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from ms_optim.backends.fused import iteration
from ms_optim.backends.fused.c_text import C_TYPES, block, literal, mask, operation
from ms_optim.backends.fused.emit_pass import DoubleLoop, Loop
from ms_optim.backends.walk import Part, Renderer, render
from ms_optim.compiler.codecs import Weight
from ms_optim.compiler.passes import Call, Sum, Tick, Work, arrange, tick_of
from ms_optim.compiler.program import Program, Store
from ms_optim.language.nodes import TRUE, Level, Node, Slot

_Key = TypeVar("_Key")
_MEMBER_STAGE = "(Member& t, const double* S, double* T)"
_STAGES = {Tick.STEP: "(const Step& c, double* S)", Tick.OPS: "(const Step& c)"}


def number_of(key: _Key, numbers: dict[_Key, int]) -> int:
    return numbers.setdefault(key, len(numbers))


@dataclass
class Segment:
    """The stages of one launch, by time, and the calls to MindSpore's ops that follow it."""

    stages: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))
    read: dict[tuple[int, Slot], None] = field(default_factory=dict)  # By kernel.
    written: dict[tuple[int, Slot], None] = field(default_factory=dict)
    calls: list[Mapping[int, Work]] = field(default_factory=list)


class Code(Renderer[str]):
    """Generated text, and the numbering that a driver's tables must follow."""

    def __init__(
        self, program: Program, slots: Iterable[Slot] = (), iterates: bool = False
    ) -> None:
        """`slots` are to have the first numbers. Code that `iterates` runs Muon's calls itself."""
        self.iterates = iterates
        self.iterations: dict[int, Call] = {}  # By kernel.
        self.scalars = [scalar.slot for scalar in program.scalars]
        self.shapes = {scalar.slot: scalar.shape for scalar in program.scalars}
        self.names_axes = any(kernel.names_axes for kernel in program.kernels)
        self.segments = [Segment()]
        self.settings: dict[str, int] = {}
        self.totals = {total: number for number, total in enumerate(program.totals)}
        self.numbers: list[float] = []
        self.tables: list[tuple[int, tuple[float, ...]]] = []
        self.step: _StepPart = _StepPart(self)
        self.kernels = [
            _KernelPart(self, index, kernel.weight, slots)
            for index, kernel in enumerate(program.kernels)
        ]
        render(arrange(program), self)
        for start, table in self.tables:  # Last, so that the text is free of their lengths.
            self.numbers[start] = len(self.numbers)
            self.numbers += table

    def parts(self, tick: Tick) -> Iterable[tuple[int, Part[str]]]:
        return enumerate(self.kernels)

    def call(self, time: int, works: Mapping[int, Work]) -> None:
        left = {kernel: self._after_own_call(time, kernel, works[kernel]) for kernel in works}
        if left := {kernel: work for kernel, work in left.items() if work.calls or work.copies}:
            self.segments[-1].calls.append(left)

    def _after_own_call(self, time: int, kernel: int, work: Work) -> Work:
        """Make the call that needs no op, if there is one, and return what is left of `work`."""
        part = self.kernels[kernel]
        own = next((each for each in work.calls if self.iterates and iteration.can_run(each)), None)
        if own is not None and kernel not in self.iterations:
            self.iterations[kernel] = own
            shaped = (slot for slot in own.inputs if slot.level > Level.TENSOR)
            part.in_place = dict(zip(own.outputs, shaped))
            lines = iteration.text_of(own, kernel, partial(part.number, is_written=True))
            self.segment().stages[time] += block("", lines)
        return replace(
            work,
            calls=[each for each in work.calls if each is not self.iterations.get(kernel)],
            copies=[each for each in work.copies if each[1] not in part.in_place],
        )

    def is_passed(self, kernel: int, slot: Slot) -> bool:
        """Whether a temporary is an input or output of launches. Small ones of our own are kept."""
        own = self.iterations.get(kernel)
        is_own = own is not None and slot in (iteration.PLAN, *own.inputs)
        return slot.temporary and not slot.folded and not (is_own and slot.level is Level.TENSOR)

    def segment(self) -> Segment:
        if self.segments[-1].calls:
            self.segments.append(Segment())
        return self.segments[-1]

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "SETTINGS": len(self.settings),
            "STEP_VALUES": len(self.step.places),
            "TENSOR_VALUES": max((len(each.places) for each in self.kernels), default=0)
            + len(self.totals),
            "TOTALS": len(self.totals),
            "SUMS": max((len(each.sums) for each in self.kernels), default=0),
        }

    @property
    def functions(self) -> list[str]:
        return [
            line
            for segment in self.segments
            for time, body in segment.stages.items()
            for line in block(
                f"DEVICE void stage{time}{_STAGES.get(tick_of(time), _MEMBER_STAGE)}",
                body,
            )
        ]


class _Scalars(Part[str]):
    """They are kept in the workspace: `S` for the step's, `T` for a tensor's."""

    def __init__(self, code: Code, place: str, step: Part[str] | None = None) -> None:
        super().__init__(step)
        self.code, self.place = code, place
        self.places: dict[Node, int] = {}
        self.lines: list[str] = []

    def kept(self, found: Node, expression: str) -> str:
        place = self.place.format(number_of(found, self.places))
        self.lines.append(f"{place} = {expression};")
        return f"({place} != 0)" if found.is_truth else place

    def constant(self, number: float | bool) -> str:
        return literal(number)

    def apply(self, found: Node) -> str:
        return self.kept(found, operation(found, map(self.value, found.args)))

    def assign(self, place: str, store: Store, *conditions: str) -> None:
        if store.when is not TRUE:
            conditions += (self.value(store.when),)
        if store.index is not None:
            place = f"(&{place})[(int64_t){self.value(store.index)}]"
        guard = f"if ({' && '.join(conditions)}) " if conditions else ""
        self.lines.append(
            f"{guard}{place} = ({C_TYPES[store.slot.dtype]}){self.value(store.value)};"
        )


class _StepPart(_Scalars):
    def __init__(self, code: Code) -> None:
        super().__init__(code, "S[{}]")

    def begin(self, time: int, work: Work) -> None:
        self.lines = self.code.segment().stages[time]

    def constant(self, number: float | bool) -> str:
        if isinstance(number, bool):
            return literal(number)
        self.code.numbers.append(number)
        return f"c.numbers()[{len(self.code.numbers) - 1}]"

    def scalar(self, slot: Slot) -> str:
        return f"c.scalar<{C_TYPES[slot.dtype]}>({self.code.scalars.index(slot)})"

    def load(self, found: Node) -> str:
        if found.op == "total":
            return self.kept(found, f"c.sum_of_tensors({number_of(found, self.code.totals)})")
        if found.op == "power_sum":  # Of a vector's values, or of their squares.
            slot, power = found.attr
            term, total = " * ".join([f"(&{self.scalar(slot)})[k]"] * power), self.kept(found, "0")
            [size] = self.code.shapes[slot]
            self.lines.append(f"for (int k = 0; k < {size}; k++) {total} += {term};")
            return total
        return self.kept(found, self.scalar(found.attr))

    def apply(self, found: Node) -> str:
        if found.op == "element":
            index = self.value(found.args[0])
            return self.kept(found, f"(&{self.scalar(found.attr)})[(int64_t){index}]")
        if found.op != "lookup":
            return super().apply(found)
        self.code.tables.append((len(self.code.numbers), found.attr))
        start, index = self.constant(0.0), self.value(found.args[0])
        return self.kept(found, f"c.numbers()[(int64_t){start} + (int64_t){index}]")

    def publish(self, row: int, name: str, value: Node) -> None:
        column = number_of(name, self.code.settings)
        self.lines.append(f"c.settings({row})[{column}] = {self.value(value)};")

    def store(self, store: Store) -> None:
        self.assign(self.scalar(store.slot), store)


class _KernelPart(_Scalars):
    def __init__(self, code: Code, kernel: int, weight: Weight, slots: Iterable[Slot]) -> None:
        super().__init__(code, "T[TOTALS + {}]", code.step)
        self.kernel, self.slots = kernel, {slot: number for number, slot in enumerate(slots)}
        self.sums: dict[Node, int] = {}
        self.in_place: dict[Slot, Slot] = {}  # A call's results, and the inputs that hold them.
        self.loop: Loop | None = None
        self.dtype = weight.dtype
        self.new_loop = DoubleLoop if weight.precision == "float64" else Loop

    def begin(self, time: int, work: Work) -> None:
        self.lines = []
        is_pass = tick_of(time) is Tick.ELEMENT
        self.loop = self.new_loop(work, self.dtype, self.value, self.pointer) if is_pass else None

    def end(self, time: int, work: Work) -> None:
        lines = self.loop.lines() if self.loop else self.lines
        if work.folded:
            lines = block(f"on_lines(t, {mask(work.folded)}, LINES(t)", lines, ");")
        self.code.segment().stages[time] += block(f"if (t.kernel() == {self.kernel})", lines)

    def number(self, slot: Slot, is_written: bool) -> int:
        slot, segment = self.in_place.get(slot, slot), self.code.segment()
        (segment.written if is_written else segment.read)[self.kernel, slot] = None
        return number_of(slot, self.slots)

    def pointer(self, slot: Slot, is_written: bool) -> str:
        """To the tensor's own run; or to the buffer, if the pass must find its lines there."""
        run = "blocks" if slot.per_block else "elements" if self.loop else "number"
        if self.loop and self.loop.is_indirect(slot):
            run = "buffer"
        return f"t.{run}<{C_TYPES[slot.dtype]}>({self.number(slot, is_written)})"

    def load(self, found: Node) -> str:
        if self.loop:
            return self.loop.load(found)
        if found.op == "load":
            return self.kept(found, f"*{self.pointer(found.attr, False)}")
        if found.op == "setting":
            return self.kept(found, f"t.setting({number_of(found.attr, self.code.settings)})")
        if found.op == "length":
            return self.kept(found, f"Fold(t, {mask(found.attr)}, 0).length")
        if found.op == "dot":
            return self.kept(found, f"{self.value(found.args[2])} ? t.sum({self.sums[found]}) : 0")
        return self.kept(found, f"t.{found.op}()")

    def apply(self, found: Node) -> str:
        return self.loop.apply(found) if self.loop else super().apply(found)

    def reduce(self, total: Sum) -> None:
        assert self.loop
        self.loop.reduce(total, number_of(total.result, self.sums))

    def contribute(self, total: Node, term: Node) -> None:
        self.lines.append(f"T[{number_of(total, self.code.totals)}] = {self.value(term)};")

    def store(self, store: Store) -> None:
        if self.loop:
            self.loop.store(store)
        elif store.index is not None:
            self.assign(f"t.{self.code.step.scalar(store.slot)}", store)
        else:
            self.assign(f"*{self.pointer(store.slot, True)}", store, "t.writes_numbers()")
