"""The expression graph that a traced function leaves behind."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import Any, TypeVar
from weakref import WeakValueDictionary


class Spread(Enum):
    """How a parameter lies on the ranks of a job."""

    WHOLE = auto()  # Each updates all of it.
    SHARDED = auto()  # Each has all of it, and updates a run.
    SLICED = auto()  # Each has a part, as a Parameter of its own.


class Level(IntEnum):
    """How often a value changes. The levels below elements are float64 even for float32 weights."""

    CONSTANT = 0
    STEP = 1
    TENSOR = 2
    ELEMENT = 3
    MATRIX = 4  # Of any shape, and seen only by the functions given to `F.matrix`.


BLOCK = 128  # Elements that share one value of a per-block slot.
TRUTH_OPS = frozenset({"lt", "le", "eq", "and", "or", "not", "present"})

V = TypeVar("V")
Shape = tuple[int, ...]
Axes = frozenset[int]
NO_AXES: Axes = frozenset()


@dataclass(frozen=True)
class Slot:
    """A named place that a step reads or writes."""

    name: str
    level: Level
    dtype: str = "float32"
    per_block: bool = False
    shape: Callable[[Shape], Shape] | None = None  # If it has its own, given its parameter's.
    temporary: bool = False  # Lives within one step.
    folded: Axes = NO_AXES  # It has one number for all the elements along these; see axes.py.
    summed: Axes = NO_AXES  # Those of them along which a store adds its elements up.


class Node:
    """One operation. Equal expressions are one object, so identity is equality."""

    __slots__ = ("__weakref__", "args", "attr", "folded", "level", "op")

    def __init__(self, op: str, args: tuple[Node, ...], attr: Any, level: Level) -> None:
        self.op, self.args, self.attr, self.level = op, args, attr, level
        self.folded = _folded(op, args, attr) if level is Level.ELEMENT else NO_AXES

    @property
    def is_truth(self) -> bool:
        return self.op in TRUTH_OPS or (self.op == "const" and isinstance(self.attr, bool))

    def __repr__(self) -> str:
        return f"<{self.op} {self.attr!r}>" if self.attr is not None else f"<{self.op}>"


def _folded(op: str, args: tuple[Node, ...], attr: object) -> Axes:
    """The axes along which an element value is the same."""
    if isinstance(attr, Slot):
        return attr.folded
    varying = [arg.folded for arg in args if arg.level is Level.ELEMENT]
    return frozenset.intersection(*varying) if varying and op != "block_max" else NO_AXES


_interned: WeakValueDictionary[Hashable, Node] = WeakValueDictionary()


def node(op: str, *args: Node, attr: Hashable = None, level: Level | None = None) -> Node:
    if level is None:
        level = max(Level.STEP, *(arg.level for arg in args))
    key = (op, args, attr, type(attr), level)
    return _interned.setdefault(key, Node(op, args, attr, level))


def constant(value: float | bool) -> Node:
    return node(
        "const", attr=value if isinstance(value, bool) else float(value), level=Level.CONSTANT
    )


def load(slot: Slot) -> Node:
    return node("load", attr=slot, level=slot.level)


TRUE, FALSE = constant(True), constant(False)


def both(left: Node, right: Node) -> Node:
    if left is FALSE or right is TRUE or left is right:
        return left
    return right if left is TRUE or right is FALSE else node("and", left, right)


def implies(truth: Node, other: Node) -> bool:
    if truth is FALSE or other is TRUE or truth is other:
        return True
    return truth.op == "and" and any(implies(arg, other) for arg in truth.args)


def either(left: Node, right: Node) -> Node:
    """`a or (a and b)` is `a`, so that a kernel does not test for a load that it always needs."""
    if implies(right, left):
        return left
    return right if implies(left, right) else node("or", left, right)


def negation(truth: Node) -> Node:
    if truth.op == "const":
        return constant(not truth.attr)
    return truth.args[0] if truth.op == "not" else node("not", truth)


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """Each node under `roots` once, arguments first. Nodes that `enter` refuses are leaves."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            order.append(current)
        elif current not in seen:
            seen.add(current)
            stack.append((current, True))
            if enter(current):
                stack.extend((arg, False) for arg in reversed(current.args))
    return order


def fold(root: Node, values: dict[Node, V], apply: Callable[[Node, list[V]], V]) -> V:
    """The value of `root`. `values` holds those that are known, and gains the rest."""
    for found in walk([root], lambda each: each not in values):
        if found not in values:
            values[found] = apply(found, [values[arg] for arg in found.args])
    return values[root]


def is_element(value: Node) -> bool:
    return value.level is Level.ELEMENT


def substitute(
    root: Node, replacements: Mapping[Node, Node], enter: Callable[[Node], bool] = lambda _: True
) -> Node:
    """`root` with nodes replaced. Replacements are not searched again."""
    done: dict[Node, Node] = {}
    for old in walk([root], lambda n: n not in replacements and enter(n)):
        if old in replacements:
            done[old] = replacements[old]
        elif old.args and enter(old):
            done[old] = node(
                old.op, *(done[arg] for arg in old.args), attr=old.attr, level=old.level
            )
        else:
            done[old] = old
    return done[root]
