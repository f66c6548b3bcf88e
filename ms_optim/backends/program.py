"""A traced step and the tensors it runs on: all that a backend is told."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import mindspore as ms

from ms_optim.language.nodes import TRUE, Level, Node, Shape, Slot, both, negation, node

GRADIENT = Slot("gradient", Level.ELEMENT, "any")  # Reads as zero where there is none.
PRESENT = node("present", level=Level.TENSOR)  # Whether the tensor has a gradient in this step.
TENSOR_KEY = node("key", level=Level.TENSOR)  # An integer that follows the parameter's name.


def weight_slot(dtype: str) -> Slot:
    return Slot("weight", Level.ELEMENT, dtype)


def is_external(slot: Slot) -> bool:
    """Whether the slot is the caller's tensor, not one of our buffers."""
    return slot in (GRADIENT, weight_slot(slot.dtype))


def setting(name: str) -> Node:
    """The value of a numeric setting in the tensor's group."""
    return node("setting", attr=name, level=Level.TENSOR)


@dataclass(frozen=True)
class Store:
    """Write `value` to `slot` if `when` holds. Every read of a slot sees it as before the step."""

    slot: Slot
    value: Node
    when: Node = TRUE


def only_when_changed(value: Node, old: Node, when: Node) -> tuple[Node, Node]:
    """What to store and when, so that state which a per-tensor condition leaves alone is spared.

    It is neither written nor rounded again, and its pages may never take up memory.
    """
    if value.op == "where" and value.args[0].level <= Level.TENSOR:
        condition, chosen, otherwise = value.args
        if otherwise is old:
            return chosen, both(when, condition)
        if chosen is old:
            return otherwise, both(when, negation(condition))
    return value, when


@dataclass
class Kernel:
    """What a step does to each of the tensors that share a rule, its flags and a dtype."""

    slots: list[Slot]  # Its own state, whether or not the stores touch it.
    stores: list[Store]
    terms: dict[Node, Node] = field(default_factory=dict)  # What a tensor adds to each total.
    whole_tensors: bool = False  # It calls `F.matrix`.


@dataclass
class Member:
    """A parameter, and the run of its elements that this process updates."""

    parameter: ms.Parameter
    kernel: int
    group: int
    key: int
    shape: Shape
    start: int
    stop: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass
class Program:
    kernels: list[Kernel]
    members: list[Member]
    groups: list[dict[str, Node]]  # Numeric settings, as constants or step-wide values.
    scalars: dict[Slot, ms.Parameter]  # Where the step-wide slots live.
    stores: list[Store]  # To step-wide slots.
    ranks: int = 1
