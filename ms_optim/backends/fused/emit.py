"""Writes a timetable as C++. The same text serves the CPU and CUDA, after different headers.

Sizes, settings and the constants of schedules are data, so most changes reuse a built library.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby

from ms_optim import devices
from ms_optim.backends.fused.c_text import C_TYPES, block, literal, native_text, operation, preamble
from ms_optim.backends.fused.emit_pass import PassEmitter
from ms_optim.backends.passes import Tick, Timetable, Work, tick_of
from ms_optim.backends.program import Program, Store
from ms_optim.language.nodes import TRUE, Level, Node, Slot

PREFETCH_BYTES = 2048  # How far a CPU pass reads ahead.
_LAUNCHERS = {devices.CPU: "cpu_launch.h", devices.GPU: "cuda_launch.h"}


@dataclass
class Segment:
    """Consecutive times that one launch covers; MindSpore's ops run between segments."""

    times: list[int]
    is_ops: bool
    stages: list[tuple[str, bool]] = field(default_factory=list)  # Its name; is it a pass?


@dataclass
class Code:
    """Generated text, and the numbering that the tables must follow."""

    segments: list[Segment]
    slots: list[dict[Slot, int]]  # Per kernel.
    settings: list[str]
    numbers: list[float] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    body: str = ""

    def source(self, device: devices.Device) -> str:
        start = preamble(device, self.sizes)
        return "\n".join([*start, *map(native_text, ("call.h", _LAUNCHERS[device])), self.body])


def emit(program: Program, timetable: Timetable) -> Code:
    return _Emitter(program, timetable).emit()


class _Emitter:
    """Scalars are kept in the workspace: `S` for the step's, `T` for a tensor's."""

    def __init__(self, program: Program, timetable: Timetable) -> None:
        self.program, self.timetable = program, timetable
        runs = groupby(timetable.times, lambda time: tick_of(time) is Tick.OPS)
        self.code = Code(
            [Segment(list(times), is_ops) for is_ops, times in runs],
            [{} for _ in program.kernels],
            list(timetable.settings),
        )
        self.scalars = {slot: index for index, slot in enumerate(program.scalars)}
        self.tables: list[tuple[int, tuple[float, ...]]] = []
        self.step_index = _numbered(timetable.step)
        self.totals = list(dict.fromkeys(total for terms in timetable.terms for total in terms))
        self.tensor_index = [_numbered(works, len(self.totals)) for works in timetable.kernels]
        self.sum_index = [
            {
                total.result: index
                for index, total in enumerate(
                    total for work in works.values() for total in work.sums
                )
            }
            for works in timetable.kernels
        ]

    def emit(self) -> Code:
        lines: list[str] = []
        launched = [segment for segment in self.code.segments if not segment.is_ops]
        for number, segment in enumerate(launched):
            calls = []
            for is_pass, run in groupby(segment.times, lambda time: tick_of(time) is Tick.ELEMENT):
                times = list(run)
                for name, text in (
                    [self.pass_struct(time) for time in times]
                    if is_pass
                    else [self.scalars_struct(times)]
                ):
                    lines += text
                    calls.append(f"{'PASS' if is_pass else 'SCALARS'}({name})")
                    segment.stages.append((name, is_pass))
            lines.append(f"SEGMENT({number}, {' '.join(calls)})")
        for start, table in self.tables:
            self.code.numbers[start] = len(self.code.numbers)
            self.code.numbers += table
        self.code.body = "\n".join(lines) + "\n"
        self.code.sizes = {
            "PREFETCH_BYTES": PREFETCH_BYTES,
            "SETTINGS": len(self.code.settings),
            "STEP_VALUES": len(self.step_index),
            "TENSOR_VALUES": len(self.totals) + max(map(len, self.tensor_index)),
            "SUMS": max(map(len, self.sum_index)),
        }
        return self.code

    def scalar(self, found: Node, kernel: int) -> str:
        if found.level is Level.CONSTANT:
            return literal(found.attr)
        kept = (
            f"S[{self.step_index[found]}]"
            if found.level is Level.STEP
            else f"T[{self.tensor_index[kernel][found]}]"
        )
        return f"({kept} != 0)" if found.is_truth else kept

    def slot_pointer(self, slot: Slot, kernel: int) -> str:
        slots = self.code.slots[kernel]
        return f"c.slot<{C_TYPES[slot.dtype]}>(t, {slots.setdefault(slot, len(slots))})"

    def scalars_struct(self, times: list[int]) -> tuple[str, list[str]]:
        body = ["double* S = c.step_values();"]
        for time in times:
            if tick_of(time) is Tick.STEP:
                body += block("if (first_tensor() == 0)", self.step_lines(time))
            else:
                body += block(
                    "for (int i = first_tensor(); i < c.header().tensors; i += tensor_stride())",
                    [
                        "const Tensor& t = c.tensor(i);",
                        "double* T = c.tensor_values(i);",
                        *self.per_kernel(time, self.tensor_lines),
                    ],
                )
            body.append("barrier();")
        name = f"Scalars{times[0]}"
        return name, block(
            f"struct {name}", block("static DEVICE void run(const Call& c)", body), ";"
        )

    def per_kernel(self, time: int, write: Callable[[Work, int], list[str]]) -> list[str]:
        return [
            line
            for kernel, works in enumerate(self.timetable.kernels)
            if time in works
            for line in block(f"if (t.kernel == {kernel})", write(works[time], kernel))
        ]

    def step_lines(self, time: int) -> list[str]:
        work = self.timetable.step[time]
        lines = [
            f"S[{self.step_index[found]}] = {self.step_value(found)};" for found in work.values
        ]
        fresh = set(work.values)
        for group, settings in enumerate(self.program.groups):
            lines += [
                f"c.settings({group})[{column}] = {self.scalar(settings[name], -1)};"
                for column, name in enumerate(self.code.settings)
                if settings.get(name) in fresh
            ]
        return lines + [
            self.scalar_store(self.step_place(store.slot), store, -1) for store in work.stores
        ]

    def step_place(self, slot: Slot) -> str:
        return f"*({C_TYPES[slot.dtype]}*)c.data[FIRST_SCALAR + {self.scalars[slot]}]"

    def step_value(self, found: Node) -> str:
        if found.op == "load":
            return self.step_place(found.attr)
        if found.op == "total":
            return f"c.sum_of_tensors({self.totals.index(found)})"
        args = [
            f"c.numbers()[{self.number(arg.attr)}]"
            if arg.level is Level.CONSTANT and not arg.is_truth
            else self.scalar(arg, -1)
            for arg in found.args
        ]
        if found.op == "lookup":
            start = self.number(0)  # Filled in last, so that the text is free of table lengths.
            self.tables.append((start, found.attr))
            return f"c.numbers()[(int64_t)c.numbers()[{start}] + (int64_t){args[0]}]"
        return operation(found, args)

    def number(self, value: float) -> int:
        self.code.numbers.append(value)
        return len(self.code.numbers) - 1

    def scalar_store(self, place: str, store: Store, kernel: int) -> str:
        condition = "" if store.when is TRUE else f"if ({self.scalar(store.when, kernel)}) "
        return (
            f"{condition}{place} = ({C_TYPES[store.slot.dtype]}){self.scalar(store.value, kernel)};"
        )

    def tensor_lines(self, work: Work, kernel: int) -> list[str]:
        lines = [
            f"T[{self.tensor_index[kernel][found]}] = {self.tensor_value(found, kernel)};"
            for found in work.values
        ]
        lines += [
            f"T[{self.totals.index(total)}] = {self.scalar(term, kernel)};"
            for total, term in self.timetable.terms[kernel].items()
            if term in work.values
        ]
        return lines + [
            self.scalar_store(f"{self.slot_pointer(store.slot, kernel)}[t.position]", store, kernel)
            for store in work.stores
        ]

    def tensor_value(self, found: Node, kernel: int) -> str:
        if found.op == "load":
            return f"{self.slot_pointer(found.attr, kernel)}[t.position]"
        if found.op == "present":
            return "c.kinds[t.gradient] != ABSENT"
        if found.op in ("size", "key"):
            return f"t.{found.op}"
        if found.op == "setting":
            return f"c.settings(t.group)[{self.code.settings.index(found.attr)}]"
        if found.op == "dot":
            return (
                f"{self.scalar(found.args[2], kernel)} ? "
                f"c.sum_of_chunks(t, {self.sum_index[kernel][found]}) : 0"
            )
        return operation(found, [self.scalar(arg, kernel) for arg in found.args])

    def pass_struct(self, time: int) -> tuple[str, list[str]]:
        body = [
            "const Chunk& chunk = c.chunk(index);",
            "if (chunk.begin == chunk.end) return;",
            "const Tensor& t = c.tensor(chunk.tensor);",
            "const double *S = c.step_values(), *T = c.tensor_values(chunk.tensor);",
            *self.per_kernel(time, lambda work, kernel: PassEmitter(self, work, kernel).lines()),
        ]
        name = f"Pass{time}"
        function = block("static DEVICE void run(const Call& c, int64_t index)", body)
        return name, block(f"struct {name}", function, ";")


def _numbered(works: dict[int, Work], first: int = 0) -> dict[Node, int]:
    values = (found for time in sorted(works) for found in works[time].values)
    return {found: index for index, found in enumerate(values, first)}
