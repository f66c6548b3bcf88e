"""Writes a row's step as C++, for the drivers in native/. The lanes are the fused backend's."""

from __future__ import annotations

from collections.abc import Iterable

from ms_optim import devices
from ms_optim.backends.fused.c_text import (
    C_TYPES,
    block,
    element_operation,
    literal,
    native_text,
    operation,
    preamble,
)
from ms_optim.backends.program import GRADIENT, Store
from ms_optim.language.nodes import TRUE, Level, Node, Slot, is_element, walk
from ms_optim.sparse.trace import SQUARES, RowStep

_DRIVERS = {
    devices.CPU: ("cpu_groups.h", "cpu_rows.h"),
    devices.GPU: ("cuda_groups.h", "cuda_rows.h"),
}


def source(step: RowStep, device: devices.Device) -> str:
    emitter = _RowEmitter(step)
    sizes = {
        "PREFETCH_BYTES": 0,  # What follows a row is seldom the next one wanted.
        "ARRAYS": len(step.arrays),
        "INPUTS": len(step.inputs),
        "STEP_VALUES": len(emitter.step_values),
    }
    lines = preamble(device, sizes)
    groups, driver = _DRIVERS[device]
    lines += [
        native_text(name, "ms_optim.sparse") for name in ("rows.h", groups, "repeats.h", "table.h")
    ]
    return "\n".join([*lines, *emitter.functions(), native_text(driver, "ms_optim.sparse")])


class _RowEmitter:
    """Each reduction is a loop over the row, and one more loop makes all the stores."""

    def __init__(self, step: RowStep) -> None:
        self.step, recorded = step, step.nodes
        self.step_values = [found for found in recorded if found.level is Level.STEP]
        self.row_values = [found for found in recorded if found.level is Level.TENSOR]
        self.names = {found: f"x{number}" for number, found in enumerate(recorded)}

    def functions(self) -> list[str]:
        step_lines = [
            f"S[{number}] = {self.scalar_value(found)};"
            for number, found in enumerate(self.step_values)
        ]
        return [
            *block("DEVICE void compute_step(const double* inputs, double* S)", step_lines),
            *block(
                "DEVICE void update_row(const Table& table, const double* S, int64_t row, "
                "const Repeats& repeats)",
                self.row_lines(),
            ),
        ]

    def row_lines(self) -> list[str]:
        lines = []
        for found in self.row_values:
            if found.op == "dot":
                left, right = found.args[:2]
                total = f"sum_{self.names[found]}"
                add = f"{total}.add({self.vector(left)}, {self.vector(right)}, n);"
                lines += [f"Sum {total};", *self.loop([left, right], [add])]
                value = f"row_total({total})"
            else:
                value = self.scalar_value(found)
            lines.append(
                f"const {'bool' if found.is_truth else 'double'} {self.names[found]} = {value};"
            )
        wide = [store for store in self.step.stores if is_wide(store.slot)]
        narrow = [store for store in self.step.stores if not is_wide(store.slot)]
        return [
            *lines,
            *self.loop([store.value for store in wide], map(self.store, wide)),
            *block("if (writes_row_values())", map(self.store, narrow)),
        ]

    def loop(self, roots: list[Node], ending: Iterable[str]) -> list[str]:
        """Scalars are narrowed ahead of the loop, whose stores might alias them."""
        used = walk(roots, is_element)
        before = [
            f"const auto {self.narrowed(found)} = "
            f"({'bool' if found.is_truth else 'float'}){self.scalar(found)};"
            for found in used
            if not is_element(found)
        ]
        body = [
            f"const auto {self.names[found]} = {self.element_value(found)};"
            for found in used
            if is_element(found)
        ]
        return block(
            "", [*before, *block("for_row(table.width, ROW(i, n)", [*body, *ending], ");")]
        )

    def pointer(self, slot: Slot) -> str:
        return f"({C_TYPES[slot.dtype]}*)table.row_of({list(self.step.arrays).index(slot)}, row)"

    def scalar(self, found: Node) -> str:
        if found.level is Level.CONSTANT:
            return literal(found.attr)
        if found.level is Level.TENSOR:
            return self.names[found]
        kept = f"S[{self.step_values.index(found)}]"
        return f"({kept} != 0)" if found.is_truth else kept

    def narrowed(self, found: Node) -> str:
        return f"{self.names[found]}_narrow"

    def vector(self, found: Node) -> str:
        return self.names[found] if is_element(found) else f"spread({self.narrowed(found)})"

    def scalar_value(self, found: Node) -> str:
        if found.op == "size":
            return "(double)table.width"
        if found.op != "load":
            return operation(found, map(self.scalar, found.args))
        if found.level is Level.STEP:
            return f"inputs[{self.step.inputs.index(found.attr)}]"
        return (
            "sum_of_squares(repeats)" if found.attr == SQUARES else f"*({self.pointer(found.attr)})"
        )

    def element_value(self, found: Node) -> str:
        if found.op == "load":
            if found.attr == GRADIENT:
                return "summed(repeats, i, n)"
            return f"load({self.pointer(found.attr)} + i, n)"
        return element_operation(found, self.vector, self.narrowed)

    def store(self, store: Store) -> str:
        condition = "" if store.when is TRUE else f"if ({self.scalar(store.when)}) "
        pointer = self.pointer(store.slot)
        if is_wide(store.slot):
            return f"{condition}store({pointer} + i, n, {self.vector(store.value)});"
        return f"{condition}*({pointer}) = ({C_TYPES[store.slot.dtype]}){self.scalar(store.value)};"


def is_wide(slot: Slot) -> bool:
    return slot.level is Level.ELEMENT
