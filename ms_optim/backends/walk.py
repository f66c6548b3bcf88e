"""The one walk of a timetable. A renderer says how to load, apply, reduce, store and call."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Generic

from ms_optim.compiler.passes import Sum, Tick, Timetable, Work, tick_of
from ms_optim.compiler.program import Store
from ms_optim.language.nodes import Axes, Level, Node, V


class Part(ABC, Generic[V]):
    """Renders the work of the step as a whole, or of some of one kernel's tensors.

    A `V` stands for a value: the name of a variable in generated code, or an array.
    """

    def __init__(self, step: Part[V] | None = None) -> None:
        self.values: dict[Node, V] = {}
        self._step = step or self

    def value(self, found: Node) -> V:
        if found.level is Level.CONSTANT:
            return self.constant(found.attr)
        return (self._step if found.level is Level.STEP else self).values[found]

    @abstractmethod
    def constant(self, number: float | bool) -> V: ...

    @abstractmethod
    def load(self, found: Node) -> V:
        """What is not computed here: a slot, a setting, a fact of the tensor, an earlier sum."""

    @abstractmethod
    def apply(self, found: Node) -> V:
        """An operation, whose arguments have their values."""

    @abstractmethod
    def store(self, store: Store) -> None: ...

    def reduce(self, total: Sum) -> None:
        """Add up products over each tensor's elements, for a later `load` of `total.result`."""

    def publish(self, row: int, name: str, value: Node) -> None:
        """A setting has its value for this step, for a later `load` by the tensors of that row."""

    def contribute(self, total: Node, term: Node) -> None:
        """Each tensor adds its term, for a later `load` of the total."""

    def without(self, axes: Axes) -> Part[V]:
        """Return the part that renders a pass over the lines that `axes` leave."""
        return self

    def begin(self, time: int, work: Work) -> None:
        """Precedes each piece of work."""

    def end(self, time: int, work: Work) -> None:
        """Follows it."""


def render(timetable: Timetable, renderer: Renderer[V]) -> None:
    for time in timetable.times:
        works = {
            kernel: each[time] for kernel, each in enumerate(timetable.kernels) if time in each
        }
        if tick_of(time) is Tick.STEP:
            _render_work(renderer.step, time, timetable.step[time])
        elif tick_of(time) is Tick.OPS:
            renderer.call(time, works)
        else:
            for kernel, part in renderer.parts(tick_of(time)):
                if kernel in works and tick_of(time) is Tick.TENSOR:
                    _render_work(part, time, works[kernel])
                elif kernel in works:
                    for work in works[kernel].passes:
                        _render_work(part.without(work.folded), time, work)


def _render_work(part: Part[V], time: int, work: Work) -> None:
    part.begin(time, work)
    for found in work.values:
        is_computed = found.args and found.op != "dot"
        part.values[found] = part.apply(found) if is_computed else part.load(found)
    for total in work.sums:
        part.reduce(total)
    for change in work.settings:
        part.publish(*change)
    for term in work.terms.items():
        part.contribute(*term)
    for store in work.stores:
        part.store(store)
    part.end(time, work)


class Renderer(ABC, Generic[V]):
    step: Part[V]

    @abstractmethod
    def parts(self, tick: Tick) -> Iterable[tuple[int, Part[V]]]:
        """Those that take part in per-tensor work, or in a pass, each after its kernel's number."""

    def call(self, time: int, works: Mapping[int, Work]) -> None:
        """MindSpore's ops run between two passes. A table's rows have no such work."""
