"""A traced step: what it stores, and under which condition."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ms_optim.compiler.codecs import Codec, Weight, weight_slot
from ms_optim.language.nodes import TRUE, Axes, Level, Node, Shape, Slot, node
from ms_optim.language.rule import State
from ms_optim.language.symbols import Symbol, TraceError, Value, as_number
from ms_optim.protocols import Cell

GRADIENT = Slot("gradient", Level.ELEMENT, "any")  # Reads as zero where there is none.
PRESENT = node("present", level=Level.TENSOR)  # Whether the tensor has a gradient in this step.
TENSOR_KEY = node("key", level=Level.TENSOR)  # An integer that follows the parameter's name.
TENSOR_INDEX = node("index", level=Level.TENSOR)  # Its place among the program's members.
ALWAYS = Symbol(TRUE)
UNTOUCHED = 0x9E3779 * 2.0**-124  # Marks the rows that a RowTensor lacks. No sum can feel it.

Run = tuple[int, int]  # From and up to, in a flattened tensor.
Runs = tuple[Run, ...]  # One for each rank.


def is_external(slot: Slot) -> bool:
    """Whether the slot is the caller's tensor, not one of our buffers."""
    return slot in (GRADIENT, weight_slot(slot.dtype))


def setting(name: str) -> Node:
    """The value of a numeric setting in the tensor's row."""
    return node("setting", attr=name, level=Level.TENSOR)


@dataclass(frozen=True)
class Store:
    """Write `value` to `slot` if `when` holds. Every read of a slot sees it as before the step.

    With an `index`, the slot is a step-wide vector. The step writes one number of it, or each
    tensor writes its own.
    """

    slot: Slot
    value: Node
    when: Node = TRUE
    index: Node | None = None

    @property
    def level(self) -> Level:
        return self.slot.level if self.index is None else max(self.slot.level, self.index.level)

    @property
    def folded(self) -> Axes:
        """The axes that its pass leaves out."""
        return self.slot.folded - self.slot.summed

    @property
    def parts(self) -> tuple[Node, ...]:
        return (self.value, self.when) + (() if self.index is None else (self.index,))

    def rewritten(self, change: Callable[[Node], Node]) -> Store:
        return Store(self.slot, *map(change, self.parts))


def store(target: Slot | Symbol, value: Value, when: Symbol = ALWAYS) -> Store:
    slot = target if isinstance(target, Slot) else target.node.attr
    if slot.level is Level.MATRIX:
        if not isinstance(value, Symbol) or value.node.level is not Level.MATRIX:
            raise TraceError(f"{slot.name} has a shape of its own, so it must come from F.matrix")
        return Store(slot, value.node, when.node)
    recorded = as_number(value)
    if recorded.level > slot.level:
        raise TraceError(
            f"{slot.name} is one number for each tensor, but the rule gives it one for each element"
        )
    if recorded.level is Level.ELEMENT and not recorded.folded >= slot.folded:
        raise TraceError(
            f"{slot.name} is one number along the axes {sorted(slot.folded)}, but the rule gives "
            "it values that differ there; reduce them with F.mean or F.sum"
        )
    return Store(slot, recorded, when.node)


def store_at(vector: Slot, index: Value, value: Value, when: Symbol) -> Store:
    return Store(vector, as_number(value), when.node, as_number(index))


@dataclass(frozen=True)
class StateSpec:
    """One piece of each tensor's state, as it is declared and as it lies in memory."""

    state: State
    codec: Codec
    is_the_rules: bool = False  # Not the engine's or a modifier's, so stock checkpoints have it.
    is_saved: bool = True

    @property
    def attribute(self) -> str:
        return self.state.attribute or self.state.name

    @property
    def prefix(self) -> str:
        return self.state.prefix or f"{self.state.name}."


@dataclass(frozen=True)
class Kernel:
    """What a step does to each of the tensors that share a variant."""

    weight: Weight
    states: tuple[StateSpec, ...]
    stores: tuple[Store, ...]
    terms: Mapping[Node, Node]  # What a tensor adds to each total.
    average: Node | None  # The weights to evaluate with.
    change: Node  # The weights as they will be stored, less the old ones.
    calls_matrix: bool
    names_axes: bool  # So it is for the parameters of one outline.
    reads_t: bool = False
    spares_rows: bool | None = False  # That are marked UNTOUCHED. None if it should, but cannot.
    usual: Kernel | None = None  # If its tensors are idle: the one that they have once they train.

    @property
    def whole_tensors(self) -> bool:
        """Whether it needs its tensors' shapes, and so all of a tensor in one place."""
        return self.calls_matrix or self.names_axes

    @property
    def slots(self) -> list[Slot]:
        return [slot for each in self.states for slot in each.codec.slots]


@dataclass(frozen=True)
class Member:
    """A dense parameter, and the run of its elements that this process updates."""

    kernel: int
    row: int
    key: int
    shape: Shape
    start: int
    stop: int
    takes_its_run: bool = False  # Of the gradient, and not the whole.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def gradient_shape(self) -> Shape:
        """An empty run is given one number, which only says that there is a gradient."""
        is_whole = not self.takes_its_run or self.length == self.size
        return self.shape if is_whole else (max(self.length, 1),)

    @property
    def gradient_start(self) -> int:
        return 0 if self.takes_its_run else self.start

    @property
    def form(self) -> tuple[Shape, int, int]:
        """Tensors of one form can be stacked."""
        return self.shape, self.start, self.stop


@dataclass(frozen=True, eq=False)
class Scalar:
    """A step-wide number that lasts: a counter, a rate or a list of them, the loss scale."""

    slot: Slot
    first: float | np.ndarray = 0
    is_saved: bool = True
    shape: Shape = ()
    is_set_by_python: bool = False  # No graph writes it, so a step may hold it as a constant.


@dataclass(frozen=True)
class Program:
    kernels: tuple[Kernel, ...]
    scalars: tuple[Scalar, ...]
    members: tuple[Member, ...] = ()
    settings: tuple[Mapping[str, Node], ...] = ()  # Rows of constants and step-wide values.
    stores: tuple[Store, ...] = ()  # To scalars.
    fed: Mapping[Cell, Slot] = field(default_factory=dict)  # Where stock schedules' values arrive.
    ranks: int = 1
    # For each parameter, its settings without what a subclass's hooks supply.
    asked: tuple[Mapping[str, Node], ...] = ()
    rate: Node | None = None  # The optimizer's own, before `rate_scale`.
    unscaled_rates: tuple[Node, ...] = ()  # Each parameter's, likewise.
    closes: Node = TRUE  # Whether this call ends a window of accumulation.
    totals: tuple[Node, ...] = ()  # Of a row update: what its driver adds up over the rows.
