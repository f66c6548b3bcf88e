"""`F`: the functions of the rule language that operators do not cover."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NoReturn, overload

from ms_optim.language import nodes
from ms_optim.language.axes import Axis, Outline, long_axes
from ms_optim.language.nodes import Axes, Level, Node, Spread, node
from ms_optim.language.symbols import Symbol, TraceError, Value, apply, as_number, as_truth


def _unary(op: str) -> Callable[[Functions, Value], Symbol]:
    return lambda _, x: apply(op, x)


class Functions:
    """Arithmetic on single values: all that a schedule needs."""

    pi = math.pi
    sqrt, exp, log = _unary("sqrt"), _unary("exp"), _unary("log")
    cos, sin, tanh = _unary("cos"), _unary("sin"), _unary("tanh")
    floor, abs = _unary("floor"), _unary("abs")

    def sign(self, x: Value) -> Symbol:
        """-1, 0 or 1. A NaN stays one, so that a broken run does not look like a stalled one."""
        return self.where(apply("lt", 0, x), 1, self.where(apply("lt", x, 0), -1, x))

    def maximum(self, x: Value, y: Value) -> Symbol:
        """The greater value; NaN if either is."""
        return apply("max", x, y)

    def minimum(self, x: Value, y: Value) -> Symbol:
        """The lesser value; NaN if either is."""
        return apply("min", x, y)

    def clip(self, x: Value, low: Value, high: Value) -> Symbol:
        """`x`, limited to the range from `low` to `high`."""
        return self.minimum(self.maximum(x, low), high)

    def isfinite(self, x: Value) -> Symbol:
        """Whether `x` is neither infinite nor NaN."""
        return self.abs(x) < math.inf

    def where(self, condition: Symbol | bool, chosen: Value, otherwise: Value) -> Symbol:
        """Choose by a comparison. State that only the other branch needs is not even read."""
        truth, left, right = as_truth(condition), as_number(chosen), as_number(otherwise)
        if truth is nodes.TRUE or left is right:
            return Symbol(left)
        return Symbol(right if truth is nodes.FALSE else node("where", truth, left, right))

    def lookup(self, table: Sequence[float], index: Value) -> Symbol:
        """`table[index]` for a step-wide index; beyond either end, that end's value."""
        position = self.clip(index, 0, len(table) - 1).node
        if position.level is not Level.STEP:
            raise TraceError("F.lookup needs an index that is the same for the whole step")
        return Symbol(node("lookup", position, attr=tuple(map(float, table))))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        known = [known for known in dir(self) if not known.startswith("_")]
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean F.{close[0]}?" if close else f"it has {', '.join(known)}"
        raise TraceError(f"F has no function {name!r}; {hint}")


@dataclass(frozen=True)
class MatrixCall:
    """What `F.matrix` recorded, apart from its traced arguments."""

    function: Callable[..., object]
    settings: tuple[Hashable, ...]
    like: tuple[nodes.Slot | None, ...]  # Per result: the slot it is shaped as, or the parameter.
    single: bool  # The result is a tensor, not a tuple.


class RuleFunctions(Functions):
    """The `F` of a rule: the functions that operators do not cover.

    `F.sqrt`, `exp`, `log`, `sin`, `cos`, `tanh`, `floor` and `abs` work on each element, and `F.pi`
    is the constant. A schedule's `F` lacks the functions that look at a whole parameter.

    NaN, infinities and zeros are treated as in NumPy, with one exception. On CPU the primitive
    backend uses MindSpore's division, which takes a divisor of -0 for 0, and gives minus infinity
    for NaN / 0.

    Examples:
        >>> def normalized(F, p, g, lr=5.0):
        ...     return p - lr * g / F.maximum(F.norm(g), 1e-8)
        >>> w = ms.Parameter([0.0, 0.0], "w")
        >>> updated = ms_optim.from_rule(normalized)([w])([ms.Tensor([6.0, 8.0])])
        >>> print(w.asnumpy().round(2))
        [-3. -4.]
    """

    def __init__(
        self, scope: Hashable, active: Node, spread: Spread, outline: Outline = ()
    ) -> None:
        self._scope, self._active, self._spread = scope, active, spread
        self._outline, self._named_axes = outline, False
        self._totals: dict[Node, Node] = {}

    @property
    def size(self) -> Symbol:
        """The number of elements in the parameter."""
        own = node("size", level=Level.TENSOR)
        return Symbol(node("across_ranks", own) if self._spread is Spread.SLICED else own)

    def dot(self, x: Value, y: Value) -> Symbol:
        """The sum of `x * y` over the parameter, multiplied and added in float64."""
        share = node("dot", as_number(x), as_number(y), self._active, level=Level.TENSOR)
        return Symbol(share if self._spread is Spread.WHOLE else node("across_ranks", share))

    def sum(self, x: Value, axis: Axis | None = None) -> Symbol:
        """The sum over the parameter, or for each element the sum along an axis through it.

        `axis` is a number, or a tuple or slice of neighbouring ones. One that the parameter lacks
        counts as a side of 1.
        """
        if axis is None:
            return self.dot(x, 1)
        total, _, repeated = self._sum_along(x, axis)
        return total * _length(repeated)

    def mean(self, x: Value, axis: Axis | None = None) -> Symbol:
        """The mean over the parameter, or along an axis as for `F.sum`."""
        if axis is None:
            return self.sum(x) / self.maximum(self.size, 1)
        total, summed, _ = self._sum_along(x, axis)
        return total / _length(summed)

    def _sum_along(self, x: Value, axis: Axis) -> tuple[Symbol, Axes, Axes]:
        """The sum along the axes on which `x` varies, those axes, and the others of `axis`."""
        self._named_axes, terms = True, as_number(x)
        named = long_axes(axis, self._outline, terms.folded)
        summed = named - terms.folded if nodes.is_element(terms) else nodes.NO_AXES
        if summed:
            form = nodes.Slot("", Level.ELEMENT, folded=terms.folded | summed, summed=summed)
            terms = node("axis_sum", terms, self._active, attr=form, level=Level.ELEMENT)
        return Symbol(terms), summed, named - summed

    def norm(self, x: Value) -> Symbol:
        """The L2 norm over the parameter."""
        return self.sqrt(self.dot(x, x))

    def total(self, x: Value) -> Symbol:
        """The sum of a per-tensor value over all tensors that this rule updates in this step."""
        term = self.where(Symbol(self._active), x, 0).node
        if term.level > Level.TENSOR:
            raise TraceError("F.total adds one value per tensor; reduce first, with F.sum")
        # Every variant of a rule makes its calls in one order, so the count identifies the sum.
        total = node("total", attr=(self._scope, len(self._totals)), level=Level.STEP)
        self._totals[total] = term
        return Symbol(total)

    @overload
    def matrix(
        self, function: Callable[..., object], *values: Value, settings: Sequence[Hashable] = ()
    ) -> Symbol: ...

    @overload
    def matrix(
        self,
        function: Callable[..., object],
        *values: Value,
        like: Sequence[Symbol],
        settings: Sequence[Hashable] = (),
    ) -> tuple[Symbol, ...]: ...

    def matrix(
        self,
        function: Callable[..., object],
        *values: Value,
        like: Sequence[Symbol] | None = None,
        settings: Sequence[Hashable] = (),
    ) -> Symbol | tuple[Symbol, ...]:
        """Run MindSpore ops on whole tensors: `function(*values, *settings)`.

        Parameters of one shape come stacked along a new first axis, in float32 unless they are
        float64; a number or a per-tensor value comes as a vector. The function must compile in
        graph mode. It returns one tensor shaped as the stack or, with `like`, a tuple of tensors
        shaped as those values. A parameter that is not being updated contributes zeros, and its
        results are dropped.

        On CPU, each of MindSpore's ops that broadcasts keeps 16 or 24 bytes of indices for every
        element of its result. For large tensors, `ops.tile` the smaller operand first.
        """
        if not callable(function) or not values:
            raise TraceError(
                f"F.matrix takes a function and at least one value, got {(function, *values)!r}"
            )
        if isinstance(like, Symbol) or (like is not None and not like):
            raise TraceError(f"`like` must list one value for each result, got {like!r}")
        if any(isinstance(setting, Symbol) for setting in settings):
            raise TraceError("`settings` are fixed Python values; pass a traced one among `values`")
        args = [
            value.node
            if isinstance(value, Symbol) and value.node.level is Level.MATRIX
            else self.where(Symbol(self._active), value, 0).node
            for value in values
        ]
        shapes = (None,) if like is None else tuple(map(_slot_shaped_as, like))
        recorded = MatrixCall(function, tuple(settings), shapes, single=like is None)
        call = node("matrix", *args, attr=recorded, level=Level.MATRIX)
        results = tuple(
            Symbol(node("result", call, attr=index, level=Level.MATRIX if slot else Level.ELEMENT))
            for index, slot in enumerate(shapes)
        )
        return results[0] if like is None else results


def _length(axes: Axes) -> Value:
    return Symbol(node("length", attr=axes, level=Level.TENSOR)) if axes else 1.0


def _slot_shaped_as(value: Symbol) -> nodes.Slot | None:
    found = value.node if isinstance(value, Symbol) else as_number(value)
    if found.level is Level.ELEMENT:
        return None
    if found.level is not Level.MATRIX:
        raise TraceError("`like` takes values shaped as the parameter, or state with its own shape")
    return found.attr if found.op == "load" else found.args[0].attr.like[found.attr]


def named_axes(functions: RuleFunctions) -> bool:
    """Whether what was recorded holds only for parameters of one outline."""
    return functions._named_axes


def without_effects(functions: RuleFunctions) -> RuleFunctions:
    """Return functions for a trial of a rule, whose totals the step does not count."""
    return RuleFunctions(None, nodes.TRUE, Spread.WHOLE, functions._outline)


def terms_of_totals(functions: RuleFunctions) -> dict[Node, Node]:
    """What one tensor adds to each `F.total` that was called."""
    return functions._totals


F = Functions()
