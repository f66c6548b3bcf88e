"""Writes the loop over a tensor's elements."""

from __future__ import annotations

from typing import Protocol

from ms_optim.backends.fused.c_text import C_TYPES, block, element_operation
from ms_optim.backends.passes import Work
from ms_optim.backends.program import GRADIENT, Store, is_external
from ms_optim.language.nodes import TRUE, Node, Slot, is_element, load


class Surroundings(Protocol):
    """Where the code around a loop keeps scalars, buffers and sums."""

    sum_index: list[dict[Node, int]]

    def scalar(self, found: Node, kernel: int) -> str: ...

    def slot_pointer(self, slot: Slot, kernel: int) -> str: ...


class PassEmitter:
    """One kernel's loop. All that is the same for each element is fetched before it."""

    def __init__(self, outer: Surroundings, work: Work, kernel: int) -> None:
        self.outer, self.work, self.kernel = outer, work, kernel
        self.before: dict[str, str] = {}
        self.names: dict[Node, str] = {}

    def lines(self) -> list[str]:
        work = self.work
        self.names = {found: f"x{index}" for index, found in enumerate(work.element_nodes())}
        numbers = [self.outer.sum_index[self.kernel][total.result] for total in work.sums]
        sums = [
            f"sum{number}.add({self.vector(total.left)}, {self.vector(total.right)}, n);"
            for number, total in zip(numbers, work.sums)
        ]
        if any(found.op == "block_max" for found in self.names):
            loop = self.loop_over_blocks(sums)
        else:
            body = [*map(self.definition, self.names), *sums, *map(self.store, work.stores)]
            loop = _elements("chunk.begin, chunk.end", body)
        return [
            f"if (!{self.outer.scalar(work.active, self.kernel)}) return;",
            *(f"const auto {name} = {value};" for value, name in self.before.items()),
            *(f"Sum sum{number};" for number in numbers),
            *loop,
            *(f"finish_sum(sum{number}, c.partial_sums(index) + {number});" for number in numbers),
        ]

    def loop_over_blocks(self, sums: list[str]) -> list[str]:
        """Two loops in each block: up to the block's maxima, and from there on."""
        names = self.names
        maxima = [found for found in names if found.op == "block_max"]
        late = set(maxima)
        for found in names:
            if late.intersection(found.args):
                late.add(found)
        second = [found for found in names if found in late and found not in maxima]
        kept = dict.fromkeys(
            names[arg] for found in second for arg in found.args if arg in names and arg not in late
        )
        stores = {
            is_late: [
                self.store(store) for store in self.work.stores if (store.value in late) is is_late
            ]
            for is_late in (False, True)
        }
        before = [self.definition(found) for found in names if found not in late]
        before += [f"{names[found]}_of.add({self.vector(found.args[0])}, n);" for found in maxima]
        before += [f"{name}_kept[turn(i - from)] = {name};" for name in kept]
        after = [f"const auto {name} = {name}_kept[turn(i - from)];" for name in kept]
        types = {name: "M" if found.is_truth else "V" for found, name in names.items()}
        return block(
            "FOR_BLOCKS(from, to, chunk.begin, chunk.end)",
            [
                *(f"BlockMaximum {names[found]}_of;" for found in maxima),
                *(f"{types[name]} {name}_kept[TURNS];" for name in kept),
                *_elements("from, to", [*before, *sums, *stores[False]]),
                *(f"const V {names[found]} = {names[found]}_of.result();" for found in maxima),
                *_elements("from, to", [*after, *map(self.definition, second), *stores[True]]),
            ],
        )

    def definition(self, found: Node) -> str:
        return f"const auto {self.names[found]} = {self.element_value(found)};"

    def hoisted(self, expression: str) -> str:
        return self.before.setdefault(expression, f"h{len(self.before)}")

    def scalar(self, found: Node) -> str:
        value = self.outer.scalar(found, self.kernel)
        return self.hoisted(value if found.is_truth else f"(float){value}")

    def vector(self, found: Node) -> str:
        return self.names[found] if is_element(found) else f"spread({self.scalar(found)})"

    def pointer(self, slot: Slot) -> str:
        if is_external(slot):
            return self.hoisted(f"({C_TYPES[slot.dtype]}*)c.data[t.weight] + t.start")
        offset = "t.block_offset" if slot.per_block else "t.offset"
        return self.hoisted(f"{self.outer.slot_pointer(slot, self.kernel)} + {offset}")

    def is_always(self, condition: Node) -> bool:
        return condition is TRUE or condition is self.work.active

    def element_value(self, found: Node) -> str:
        if found.op in ("load", "reload"):
            needed = self.work.needed[found]
            value = self.load(found.attr)
            return (
                value
                if self.is_always(needed)
                else f"{self.scalar(needed)} ? {value} : spread(0.0f)"
            )
        if found.op == "noise":
            seed = self.hoisted(f"(uint32_t){self.outer.scalar(found.args[0], self.kernel)}")
            return f"op_noise({seed}, {self.hoisted('t.start')} + i)"
        return element_operation(found, self.vector, self.scalar)

    def load(self, slot: Slot) -> str:
        if slot == GRADIENT:
            data, kind, start = map(
                self.hoisted, ("c.data[t.gradient]", "c.kinds[t.gradient]", "t.start")
            )
            return f"load_gradient({data}, {kind}, {start} + i, n)"
        if slot.per_block:
            return f"load_per_block({self.pointer(slot)}, i, n)"
        return f"load({self.pointer(slot)} + i, n)"

    def store(self, store: Store) -> str:
        condition = "" if self.is_always(store.when) else f"if ({self.scalar(store.when)}) "
        pointer, value = self.pointer(store.slot), self.vector(store.value)
        if store.value.op == "stochastic_bfloat16":
            pointer = f"(exact_bfloat16*){pointer}"
        if store.slot.per_block:
            return f"{condition}store_per_block({pointer}, i, n, {value});"
        read = self.work.needed.get(load(store.slot), TRUE)
        if store.slot.dtype == "float32" and not self.is_always(read):
            bypass = self.hoisted(f"!{self.scalar(read)} && may_bypass_cache(c, {pointer})")
            return f"{condition}store_unread({pointer} + i, n, {value}, {bypass});"
        return f"{condition}store({pointer} + i, n, {value});"


def _elements(span: str, body: list[str]) -> list[str]:
    return block(f"for_elements({span}, ELEMENTS(i, n)", body, ");")
