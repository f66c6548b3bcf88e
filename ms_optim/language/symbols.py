"""The values that rules and schedules compute with."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import NoReturn, Union

from ms_optim.language import nodes
from ms_optim.language.nodes import Level, Node, node


class TraceError(TypeError):
    """A rule or schedule did something that cannot become a kernel.

    For a rule, the message names the file and quotes the line.

    Examples:
        >>> try:
        ...     ms_optim.schedules.Schedule(lambda F, step: F.sqtr(step))
        ... except ms_optim.TraceError as error:
        ...     print(error)
        F has no function 'sqtr'; did you mean F.sqrt?
    """


Value = Union["Symbol", float]


def as_node(value: object) -> Node:
    if isinstance(value, Symbol):
        if value.node.level is Level.MATRIX:
            raise TraceError("state with a shape of its own can only be passed to F.matrix")
        return value.node
    if isinstance(value, bool):
        return nodes.constant(value)
    if isinstance(value, Real):
        return nodes.constant(float(value))
    raise TraceError(f"expected a number or a traced value, got {value!r}")


def as_number(value: object) -> Node:
    """Truths count as 1 and 0."""
    found = as_node(value)
    if not found.is_truth:
        return found
    if found.op == "const":
        return nodes.constant(float(found.attr))
    return node("where", found, nodes.constant(1.0), nodes.constant(0.0))


def as_truth(value: object) -> Node:
    found = as_node(value)
    if not found.is_truth:
        raise TraceError("expected a comparison, such as `x > 0`, got a number")
    return found


def apply(op: str, *operands: Value, attr: str | None = None) -> Symbol:
    args = [as_number(operand) for operand in operands]
    neutral = {"add": 0.0, "sub": 0.0, "mul": 1.0, "div": 1.0, "pow": 1.0}.get(op)
    if neutral is not None:
        if args[1] is nodes.constant(neutral):
            return Symbol(args[0])
        if op in ("add", "mul") and args[0] is nodes.constant(neutral):
            return Symbol(args[1])
    return Symbol(node(op, *args, attr=attr))


_Method = Callable[["Symbol", Value], "Symbol"]


def _operator(op: str) -> tuple[_Method, _Method]:
    """The method, and its reflection."""
    return lambda own, other: apply(op, own, other), lambda own, other: apply(op, other, own)


class Symbol:
    """A traced value: it records the arithmetic done on it, and has a number only in the step.

    It supports `+ - * / // % **`, `abs` and comparisons. Comparisons combine with `& | ^ ~`,
    and count as 1 and 0 in arithmetic. Python's `if`, `and`, `min` and `max` cannot take it.

    Examples:
        >>> ms_optim.schedules.Schedule(lambda F, step: (step >= 2) & (step < 4))(range(5))
        array([0., 0., 1., 1., 0.])
    """

    __slots__ = ("node",)
    __array_ufunc__ = None  # Makes NumPy scalars defer to our reflected operators.

    def __init__(self, recorded: Node) -> None:
        self.node = recorded

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("div")
    __lt__, __gt__ = _operator("lt")
    __le__, __ge__ = _operator("le")

    def __floordiv__(self, other: Value) -> Symbol:
        return apply("floor", self / other)

    def __rfloordiv__(self, other: Value) -> Symbol:
        return apply("floor", other / self)

    def __mod__(self, other: Value) -> Symbol:
        return self - self // other * other

    def __rmod__(self, other: Value) -> Symbol:
        return other - other // self * self

    def __pow__(self, other: Value) -> Symbol:
        exponent = as_number(other)
        if exponent is nodes.constant(2):
            return self * self
        if exponent is nodes.constant(0.5):
            return apply("sqrt", self)
        return apply("pow", self, other)

    def __rpow__(self, other: Value) -> Symbol:
        return apply("pow", other, self)

    def __neg__(self) -> Symbol:
        return apply("neg", self)

    def __abs__(self) -> Symbol:
        return apply("abs", self)

    def __eq__(self, other: Value) -> Symbol:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Value) -> Symbol:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Symbol | bool) -> Symbol:
        return Symbol(nodes.both(as_truth(self), as_truth(other)))

    def __or__(self, other: Symbol | bool) -> Symbol:
        return Symbol(nodes.either(as_truth(self), as_truth(other)))

    def __xor__(self, other: Symbol | bool) -> Symbol:
        return (self | other) & ~(self & other)

    def __invert__(self) -> Symbol:
        return Symbol(nodes.negation(as_truth(self)))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "a traced value has no truth while the rule is being read, so `if`, `and`, `or`, "
            "`min` and `max` cannot use it; use F.where, &, |, F.minimum or F.maximum"
        )

    def __float__(self) -> NoReturn:
        raise TraceError(
            "a traced value is no Python number, so `math` cannot use it; use the functions of F"
        )

    def __repr__(self) -> str:
        return f"<traced {self.node.level.name.lower()} value>"


def read(slot: nodes.Slot) -> Symbol:
    return Symbol(nodes.load(slot))
