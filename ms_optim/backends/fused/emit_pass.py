"""Writes the loop over a tensor's elements."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ms_optim.backends.fused.c_text import C_TYPES, block, mask, operation
from ms_optim.compiler.passes import Sum, Work
from ms_optim.compiler.program import GRADIENT, Store, is_external
from ms_optim.language.nodes import TRUE, Node, Slot, is_element, load, walk

# A condition or an exponent that all elements share stays a scalar, for a cheaper form.
_MAY_STAY_SCALAR = {"where": 0, "pow": 1}
_ROUNDED_TO_BFLOAT16 = ("stochastic_bfloat16", "first_bytes", "round")


class Loop:
    """One kernel's. All that is the same for each element is fetched before it.

    If it needs the maxima of blocks, there are two loops in each block: up to the maxima, and from
    there on. What follows from a maximum is *late*.
    """

    def __init__(
        self,
        work: Work,
        dtype: str,
        value: Callable[[Node], str],
        pointer: Callable[[Slot, bool], str],
    ) -> None:
        self.work, self.dtype, self.value, self.slot_pointer = work, dtype, value, pointer
        self.names = {found: f"{found.op}_{index}" for index, found in enumerate(work.values)}
        self.before: dict[str, str] = {}
        self.runs: dict[str, None] = {}  # What it reads or writes at each element.
        self.early: list[str] = []
        self.late: list[str] = []
        self.late_values: set[Node] = set()
        self.per_block: dict[Node, str] = {}  # Late values that a block's elements share.
        self.carried: dict[Node, None] = {}  # From the early loop to the late one.
        self.sums: list[int] = []
        self.axis_sums: dict[str, str] = {}  # Each one's declaration.
        self.put_off = _put_off(work)

    def hoisted(self, expression: str) -> str:
        return self.before.setdefault(expression, f"h{len(self.before)}")

    def scalar(self, found: Node) -> str:
        return self.hoisted(self.value(found) if found.is_truth else f"(float){self.value(found)}")

    def vector(self, found: Node) -> str:
        return self.value(found) if is_element(found) else f"spread({self.scalar(found)})"

    def run(self, expression: str) -> str:
        self.runs[self.hoisted(expression)] = None
        return self.hoisted(expression)

    def pointer(self, slot: Slot, is_written: bool = False) -> str:
        if is_external(slot):
            return self.run(f"t.weights<{C_TYPES[slot.dtype]}>()")
        pointer = self.slot_pointer(slot, is_written)
        return self.hoisted(pointer) if slot.per_block else self.run(pointer)

    def is_indirect(self, slot: Slot) -> bool:
        """Whether the slot's values are not one for each of the pass's."""
        return bool(slot.summed) or slot.folded != self.work.folded

    def lines_of(self, slot: Slot, is_written: bool = False) -> str:
        """Return what finds such a slot's values; see native/axes.h."""
        kind, axes = ("PartialSums", slot.summed) if slot.summed else ("Spread", slot.folded)
        gone = slot.folded - slot.summed if slot.summed else self.work.folded
        fold, buffer = f"Fold(t, {mask(axes)}, {mask(gone)})", self.slot_pointer(slot, is_written)
        return self.hoisted(f"{kind}<{C_TYPES[slot.dtype]}>(t, {fold}, {buffer})")

    def axis_sum(self, slot: Slot) -> str:
        name, kind = f"axis_sum{len(self.axis_sums)}", C_TYPES[slot.dtype]
        self.axis_sums[name] = f"AxisSum<{kind}> {name}(t, {self.lines_of(slot, True)});"
        return name

    def is_always(self, condition: Node) -> bool:
        return condition is TRUE or condition is self.work.active

    def define(self, found: Node, expression: str) -> str:
        is_late = found in self.put_off or not self.late_values.isdisjoint(found.args)
        elements = list(filter(is_element, found.args))
        if elements and all(arg.op == "block_max" or arg in self.per_block for arg in elements):
            self.late_values.add(found)
            self.per_block[found] = expression
            return self.names[found]
        (self.late if is_late else self.early).append(
            f"const auto {self.names[found]} = {expression};"
        )
        if is_late:
            self.late_values.add(found)
            self.carry(found.args)
        return self.names[found]

    def carry(self, values: Iterable[Node]) -> None:
        early = (each for each in values if is_element(each) and each not in self.late_values)
        self.carried.update(dict.fromkeys(each for each in early if each.op != "noise"))

    def load(self, found: Node) -> str:
        slot, needed = found.attr, self.work.needed[found]
        if slot == GRADIENT:
            value = f"{self.run('t.gradient()')}.load(i, n)"
        elif self.is_indirect(slot):
            value = f"{self.lines_of(slot)}.load(i, n)"
        elif slot.per_block:
            value = f"load_per_block({self.pointer(slot)}, i, n)"
        else:
            value = f"load({self.pointer(slot)} + i, n)"
        if not self.is_always(needed):
            value = f"{self.scalar(needed)} ? {value} : decltype({value}){{}}"
        return self.define(found, value)

    def apply(self, found: Node) -> str:
        if found.op == "noise":
            source = f"NoiseSource((uint32_t){self.value(found.args[0])}, t.start())"
            return f"{self.hoisted(source)}.at(i)"  # It costs less than keeping it would.
        if found.op == "block_max":
            self.early.append(f"{self.names[found]}_of.add({self.vector(found.args[0])}, n);")
            self.late_values.add(found)
            return self.names[found]
        args = [
            self.scalar(arg)
            if position == _MAY_STAY_SCALAR.get(found.op) and not is_element(arg)
            else self.vector(arg)
            for position, arg in enumerate(found.args)
        ]
        return self.define(found, operation(found, args))

    def reduce(self, total: Sum, number: int) -> None:
        self.sums.append(number)
        self.early.append(
            f"sum{number}.add({self.vector(total.left)}, {self.vector(total.right)}, n);"
        )

    def store(self, store: Store) -> None:
        condition = "" if self.is_always(store.when) else f"if ({self.scalar(store.when)}) "
        if self.late_values:  # A late load must still find the old value.
            self.carry([store.value])
        (self.late if self.late_values else self.early).append(condition + self.writing(store))

    def writing(self, store: Store) -> str:
        if store.slot.summed:
            return f"{self.axis_sum(store.slot)}.add(i, n, {self.vector(store.value)});"
        pointer, value = self.pointer(store.slot, True), self.vector(store.value)
        if store.slot.dtype == "bfloat16" and store.value.op in _ROUNDED_TO_BFLOAT16:
            pointer = f"(exact_bfloat16*){pointer}"
        read = self.work.needed.get(load(store.slot), TRUE)
        if store.slot.per_block:
            return f"store_per_block({pointer}, i, n, {value});"
        if store.slot.dtype == "float32" and not self.is_always(read):
            bypass = self.hoisted(f"!{self.scalar(read)} && t.may_bypass_cache({pointer})")
            return f"store_unread({pointer} + i, n, {value}, {bypass});"
        return f"store({pointer} + i, n, {value});"

    def lines(self) -> list[str]:
        return [
            f"if (!{self.value(self.work.active)}) return;",
            *(f"const auto {name} = {value};" for value, name in self.before.items()),
            *(f"Sum sum{number};" for number in self.sums),
            *self.axis_sums.values(),
            *self.loops(),
            *(f"{name}.finish();" for name in self.axis_sums),
            *(f"t.finish_sum({number}, sum{number});" for number in self.sums),
        ]

    def loops(self) -> list[str]:
        span = f"SPAN({', '.join([self.dtype.upper(), *self.runs])})"
        if not self.late_values:
            return _elements(span, self.early)
        maxima = [name for found, name in self.names.items() if found.op == "block_max"]
        carried = {self.names[found]: "M" if found.is_truth else "V" for found in self.carried}
        keep = [f"{name}_kept[turn] = {name};" for name in carried]
        fetch = [f"const auto {name} = {name}_kept[turn];" for name in carried]
        between = [f"{name} = {name}_of.take();" for name in maxima]
        between += [f"{self.names[found]} = {value};" for found, value in self.per_block.items()]
        shared = [*maxima, *(self.names[found] for found in self.per_block)]
        return [
            *(f"BlockMaximum {name}_of;" for name in maxima),
            *(f"V {name} = {{}};" for name in shared),
            *(f"{kind} {name}_kept[TURNS];" for name, kind in carried.items()),
            f"for_blocks({span},",
            *block("IN_TURN(i, n, turn)", self.early + keep, ","),
            *block("BETWEEN", between, ","),
            *block("IN_TURN(i, n, turn)", fetch + self.late, ");"),
        ]


class DoubleLoop(Loop):
    """For float64 weights: one element at a time, with the operations that scalars have."""

    def vector(self, found: Node) -> str:
        return self.value(found) if is_element(found) else self.hoisted(self.value(found))

    def load(self, found: Node) -> str:
        if found.attr == GRADIENT:
            return self.define(found, f"{self.hoisted('t.gradient()')}.one(k)")
        if self.is_indirect(found.attr):
            return self.define(found, f"{self.lines_of(found.attr)}.one(k)")
        needed = self.vector(self.work.needed[found])
        return self.define(found, f"{needed} ? {self.pointer(found.attr)}[k] : 0.0")

    def apply(self, found: Node) -> str:
        return self.define(found, operation(found, map(self.vector, found.args)))

    def reduce(self, total: Sum, number: int) -> None:
        self.sums.append(number)
        self.early.append(
            f"sum{number}.add({self.vector(total.left)}, {self.vector(total.right)});"
        )

    def store(self, store: Store) -> None:
        when, value = self.vector(store.when), self.vector(store.value)
        if store.slot.summed:
            self.early.append(f"{self.axis_sum(store.slot)}_terms[k - i] = {value};")
        else:
            self.early.append(f"if ({when}) {self.pointer(store.slot, True)}[k] = {value};")

    def loops(self) -> list[str]:
        body = [
            *(f"double {name}_terms[LANES] = {{}};" for name in self.axis_sums),
            *block("for (int64_t k = i; k < i + n; k++)", self.early),
            *(f"{name}.add(i, n, {name}_terms);" for name in self.axis_sums),
        ]
        return _elements("t.begin(), t.end()", body)


def _put_off(work: Work) -> set[Node]:
    """All that can wait for the late loop, where its roots and quotients overlap the coding."""
    maxima = [found for found in work.values if found.op == "block_max"]
    factors = (each for total in work.sums for each in (total.left, total.right))
    urgent = set(walk([*maxima, *factors], is_element))
    # A block's first turn stores its new scale.
    scales = {found for found in work.values if found.op == "load" and found.attr.per_block}
    return set(work.values if maxima else ()) - urgent - scales


def _elements(span: str, body: list[str]) -> list[str]:
    return block(f"for_elements({span}, ELEMENTS(i, n)", body, ");")
