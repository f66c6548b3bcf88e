"""Puts a traced step in order: what is computed and stored in which pass over the tensors.

Time runs in rounds of four ticks: step-wide values, per-tensor values, one pass over the
elements, and calls to MindSpore's ops. A reduction is known in the round after its pass.
Scalars are computed once and kept. Element values are not kept: a later pass computes them
again, or reads them from the slot that an earlier pass stored them in. A value that is folded
along some axes is computed in a pass over its lines, and kept for the passes that use it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial, reduce

from ms_optim.compiler.program import Kernel, Program, Store
from ms_optim.language import nodes
from ms_optim.language.nodes import FALSE, Axes, Level, Node, Slot, is_element, load, node, walk
from ms_optim.language.symbols import Symbol, as_number


class Tick(IntEnum):
    STEP = 0
    TENSOR = 1
    ELEMENT = 2
    OPS = 3


_OPS_CALLS = ("matrix", "across_ranks")
_TICK_OF_LEVEL = {
    Level.CONSTANT: Tick.STEP,
    Level.STEP: Tick.STEP,
    Level.TENSOR: Tick.TENSOR,
    Level.ELEMENT: Tick.ELEMENT,
    Level.MATRIX: Tick.OPS,
}


def tick_of(time: int) -> Tick:
    return Tick(time % len(Tick))


def _next(tick: Tick, earliest: int) -> int:
    return earliest + (tick - earliest) % len(Tick)


@dataclass
class Sum:
    """A pass adds up `left * right`; `result` is zero unless `when` holds.

    Those are the first arguments of a `dot`. Any others only keep it out of earlier passes.
    """

    result: Node
    left: Node
    right: Node
    when: Node


@dataclass
class Call:
    """MindSpore's ops, between passes. `source` is a `matrix` or `across_ranks` node."""

    source: Node
    inputs: list[Slot]
    outputs: list[Slot]


@dataclass
class Work:
    """What happens at one time, to one kernel's tensors or to the step as a whole."""

    values: list[Node] = field(default_factory=list)  # Arguments first.
    stores: list[Store] = field(default_factory=list)
    sums: list[Sum] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    copies: list[tuple[Slot, Slot, Slot]] = field(default_factory=list)  # To, from, if.
    needed: dict[Node, Node] = field(default_factory=dict)  # When an element load is used.
    active: Node = FALSE  # When the pass does anything.
    settings: list[tuple[int, str, Node]] = field(default_factory=list)  # Row, name, new value.
    terms: dict[Node, Node] = field(default_factory=dict)  # What a tensor now adds to a total.
    folded: Axes = nodes.NO_AXES  # What a pass leaves out.
    over_lines: dict[Axes, Work] = field(default_factory=dict)  # Passes at the same time.

    @property
    def passes(self) -> list[Work]:
        return [each for each in (*self.over_lines.values(), self) if each.stores or each.sums]

    def without(self, axes: Axes) -> Work:
        return self.over_lines.setdefault(axes, Work(folded=axes)) if axes else self

    def element_nodes(self) -> list[Node]:
        roots = [store.value for store in self.stores]
        roots += [side for total in self.sums for side in (total.left, total.right)]
        return [found for found in walk(roots, is_element) if is_element(found)]


@dataclass(frozen=True)
class Timetable:
    step: dict[int, Work]
    kernels: list[dict[int, Work]]

    @property
    def times(self) -> list[int]:
        return sorted({time for works in (self.step, *self.kernels) for time in works})


def arrange(program: Program) -> Timetable:
    return _Arranger(program).timetable()


class _Arranger:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.times: dict[Node, int] = {}
        self.ready: dict[Slot, int] = {}  # When each temporary has been written.
        self.temporaries = 0
        self.works: list[dict[int, Work]] = [defaultdict(Work) for _ in program.kernels]
        self.lowered: list[dict[Node, Node]] = [{} for _ in program.kernels]
        self.kept: list[dict[Node, Node]] = [{} for _ in program.kernels]
        self.pending: list[list[Store]] = [[] for _ in program.kernels]
        self.terms: list[dict[Node, Node]] = [{} for _ in program.kernels]

    def timetable(self) -> Timetable:
        for index, kernel in enumerate(self.program.kernels):
            self.lower_stores(index, kernel)
        step_roots = [part for store in self.program.stores for part in store.parts]
        for root in (*step_roots, *self.program.totals):
            self.time(root)
        for index in range(len(self.program.kernels)):
            step_roots += self.place(index)
        works = [work for each in self.works for work in each.values()]
        used = {found.attr for work in works for found in work.values if found.op == "setting"}
        changing = [
            (row, name, value)
            for row, settings in enumerate(self.program.settings)
            for name, value in settings.items()
            if name in used and value.level is Level.STEP
        ]
        step_roots += [value for _, _, value in changing]
        step: dict[int, Work] = defaultdict(Work)
        for found in walk(step_roots):
            if found.level is Level.STEP:
                step[self.time(found)].values.append(found)
        for store in self.program.stores:
            step[max(map(self.time, store.parts))].stores.append(store)
        for change in changing:
            step[self.time(change[2])].settings.append(change)
        return Timetable(dict(step), [dict(each) for each in self.works])

    def time(self, root: Node) -> int:
        """The earliest time at which a lowered node can be computed."""
        for found in walk([root], lambda n: n not in self.times):
            if found not in self.times:
                after = max(map(self.time, self.prerequisites(found)), default=0)
                if found.op == "load":
                    after = self.ready.get(found.attr, 0)
                elif found.op == "dot":
                    after = _next(Tick.ELEMENT, after)
                self.times[found] = _next(_TICK_OF_LEVEL[found.level], after)
        return self.times[root]

    def prerequisites(self, found: Node) -> list[Node]:
        if found.op == "setting":
            return [row[found.attr] for row in self.program.settings if found.attr in row]
        if found.op == "total":
            for index, kernel in enumerate(self.program.kernels):
                if found in kernel.terms:
                    self.terms[index][found] = self.lower(index, kernel.terms[found])
            # A total follows the per-tensor tick even where its terms are all constants.
            return [
                node("size", level=Level.TENSOR),
                *(terms[found] for terms in self.terms if found in terms),
            ]
        return list(found.args)

    def lower_stores(self, index: int, kernel: Kernel) -> None:
        copies, last = [], 0
        for store in (each.rewritten(partial(self.lower, index)) for each in kernel.stores):
            if store.value is load(store.slot):
                continue
            if store.slot.level is Level.MATRIX:
                condition, known = self.export(index, store.when, Level.TENSOR)
                copies.append((store.slot, store.value.attr, condition))
                last = max(last, known)
            else:
                store = replace(store, value=self.spread(index, store.value, store.folded))
                for part in store.parts:
                    self.time(part)
                self.pending[index].append(store)
        if copies:  # After the last call, since any call may read the old value.
            self.works[index][_next(Tick.OPS, max([last, *self.works[index]]))].copies = copies

    def lower(self, index: int, root: Node) -> Node:
        """`root` with loads of temporaries for the results of calls, and for folded values."""
        done = self.lowered[index]
        for old in walk([root], lambda n: n not in done):
            if old in done:
                continue
            folded = old.folded - old.attr.summed if old.op == "axis_sum" else old.folded
            args = [self.spread(index, done[arg], folded) for arg in old.args]
            if old.op == "axis_sum":
                done[old] = self.keep(index, old.attr, *args)
            elif old.op in _OPS_CALLS:
                done[old] = self.lower_call(index, old, args)
            elif old.op == "result":
                done[old] = args[0].args[old.attr]
            else:
                done[old] = node(old.op, *args, attr=old.attr, level=old.level)
        return done[root]

    def spread(self, index: int, value: Node, folded: Axes) -> Node:
        """`value` for a pass that leaves out the axes `folded`, which may be fewer than its own."""
        if not is_element(value) or value.folded == folded:
            return value
        if value not in self.kept[index]:
            form = Slot("", Level.ELEMENT, folded=value.folded)
            kept = self.keep(index, form, as_number(Symbol(value)), nodes.TRUE)
            self.kept[index][value] = (
                node("lt", nodes.constant(0), kept) if value.is_truth else kept
            )
        return self.kept[index][value]

    def keep(self, index: int, form: Slot, value: Node, when: Node) -> Node:
        """Store `value` in a temporary with the axes of `form`, and load it a round later."""
        slot = replace(self.temporary(index, Level.ELEMENT), folded=form.folded, summed=form.summed)
        self.pending[index].append(Store(slot, value, when))
        self.ready[slot] = _next(Tick.ELEMENT, max(self.time(value), self.time(when))) + 1
        return load(slot)

    def lower_call(self, index: int, source: Node, args: list[Node]) -> Node:
        is_matrix = source.op == "matrix"
        exports = [self.export(index, arg, max(arg.level, Level.TENSOR)) for arg in args]
        time = _next(Tick.OPS, max(known for _, known in exports))
        if is_matrix:
            outputs = [
                self.temporary(index, Level.MATRIX if like else Level.ELEMENT)
                for like in source.attr.like
            ]
        else:
            outputs = [self.temporary(index, Level.TENSOR)]
        self.ready.update(dict.fromkeys(outputs, time))
        self.works[index][time].calls.append(Call(source, [slot for slot, _ in exports], outputs))
        loads = [load(slot) for slot in outputs]
        return node("results", *loads) if is_matrix else loads[0]

    def export(self, index: int, value: Node, level: Level) -> tuple[Slot, int]:
        """A slot in which MindSpore's ops will find `value`, and from when."""
        time = _next(_TICK_OF_LEVEL[level], self.time(value))
        if level is Level.MATRIX:
            return value.attr, time
        slot = self.temporary(index, level)
        self.pending[index].append(Store(slot, as_number(Symbol(value))))
        return slot, time

    def temporary(self, index: int, level: Level) -> Slot:
        self.temporaries += 1
        precision = self.program.kernels[index].weight.precision
        dtype = "float64" if level is Level.TENSOR else precision
        return Slot(f"temporary{self.temporaries}", level, dtype, temporary=True)

    def place(self, index: int) -> list[Node]:
        """Give each of a kernel's stores and sums its time. Returns the scalars they read."""
        works, stores = self.works[index], self.pending[index]
        roots = [part for store in stores for part in store.parts]
        roots += self.terms[index].values()
        for found in walk(roots):
            if found.op == "dot":
                time = self.time(found) - len(Tick) + Tick.ELEMENT - Tick.TENSOR
                works[time].sums.append(Sum(found, *found.args[:3]))
        for store in stores:
            earliest = max(map(self.time, store.parts))
            work = works[_next(_TICK_OF_LEVEL[store.level], earliest)]
            work.without(store.folded).stores.append(store)
        times = [time for time in sorted(works) if tick_of(time) is Tick.ELEMENT]
        passes = [each for time in times for each in works[time].passes]
        for position, work in enumerate(passes, 1):
            _store_or_defer(
                work, [each for each in passes[position:] if each.folded == work.folded]
            )
        for time in times:
            for work in works[time].passes:
                _find_needs(work)
                roots += [work.active, *work.needed.values()]
            if not works[time].passes:
                del works[time]
        scalars = [found for found in walk(roots) if found.level <= Level.TENSOR]
        for found in scalars:
            if found.level is Level.TENSOR:
                works[self.time(found)].values.append(found)
        for total, term in self.terms[index].items():
            if term.level is Level.TENSOR:  # The only other term is a constant 0.
                works[self.time(term)].terms[total] = term
        return [found for found in scalars if found.level is Level.STEP]


def _store_or_defer(work: Work, later: list[Work]) -> None:
    """Keep in `work` the stores whose old values no later pass needs; hand on the others."""
    kept = list(work.stores)
    while later:
        rewritten = [_reading_back(each, kept) for each in later]
        deferred = Work(stores=[store for store in work.stores if store not in kept])
        old_values = {
            found
            for each in (*rewritten, _reading_back(deferred, kept))
            for found in each.element_nodes()
        }
        needed_later = [
            store for store in kept if load(store.slot) in old_values and not store.slot.temporary
        ]
        if not needed_later:
            for each, new in zip(later, rewritten):
                each.stores, each.sums = new.stores, new.sums
            later[0].stores += _reading_back(deferred, kept).stores
            break
        kept = [store for store in kept if store not in needed_later]
    work.stores = kept


def _reading_back(work: Work, stored: list[Store]) -> Work:
    """`work`, with `reload` nodes for the values that `stored` has put in memory exactly."""

    def rewrite(value: Node, when: Node) -> Node:
        known = {
            store.value: node("reload", attr=store.slot, level=Level.ELEMENT)
            for store in stored
            if store.when is when
            and store.slot.dtype in ("float32", "float64")
            and is_element(store.value)
            and not store.slot.per_block
            and not store.slot.temporary
        }
        return nodes.substitute(value, known, is_element)

    return Work(
        stores=[replace(store, value=rewrite(store.value, store.when)) for store in work.stores],
        sums=[
            replace(
                total, left=rewrite(total.left, total.when), right=rewrite(total.right, total.when)
            )
            for total in work.sums
        ],
    )


def _find_needs(work: Work) -> None:
    """Work out under which per-tensor conditions each load of a pass is used at all."""
    needs: dict[Node, Node] = defaultdict(lambda: FALSE)

    def require(value: Node, when: Node) -> None:
        needs[value] = nodes.either(needs[value], when)

    uses = [(store.value, store.when) for store in work.stores]
    uses += [(side, total.when) for total in work.sums for side in (total.left, total.right)]
    for value, when in uses:
        require(value, when)
    order = work.values = work.element_nodes()
    for found in reversed(order):
        if found.op == "where" and not is_element(found.args[0]):
            condition, chosen, otherwise = found.args
            require(chosen, nodes.both(needs[found], condition))
            require(otherwise, nodes.both(needs[found], nodes.negation(condition)))
        else:
            for arg in found.args:
                require(arg, needs[found])
    work.needed = {found: needs[found] for found in order if found.op in ("load", "reload")}
    work.active = reduce(nodes.either, dict.fromkeys(when for _, when in uses))
