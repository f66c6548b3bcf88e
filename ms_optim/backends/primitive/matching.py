"""Finds out whether a pass over the elements is what one of MindSpore's optimizer ops computes.

Both are brought into one form, a sum of terms with the per-tensor numbers pulled to the front.
The terms must be the same; their numbers then say what to give the op.
"""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from ms_optim.backends.primitive.stock_ops import StockOp
from ms_optim.compiler.codecs import weight_slot
from ms_optim.compiler.passes import Work
from ms_optim.compiler.program import GRADIENT, Store, is_external
from ms_optim.compiler.specialize import ZERO, simplified
from ms_optim.language import host
from ms_optim.language.nodes import TRUE, Level, Node, Slot, implies, is_element, load, walk
from ms_optim.language.symbols import Symbol, as_node, read

WEIGHT = weight_slot("float32")
_ARITHMETIC = ("add", "sub", "mul", "div", "neg")
_COMPLEMENT_ERROR = 2e-5  # An op works out 1 - beta in float32. This admits 0.999, not 0.9999.

_Term = tuple[str, tuple[Node, ...]]  # An expression without its numbers, and those numbers.
_Form = dict[_Term, Symbol]


@dataclass(frozen=True)
class Match:
    op: StockOp
    gradient: Node  # What the op is to take for one, such as the gradient with decay in it.
    states: tuple[Slot, ...]  # In the op's order.
    numbers: Mapping[str, Node]
    when: Node  # Otherwise the pass changes nothing.


def find_match(work: Work, known: Mapping[Node, Node], ops: Sequence[StockOp]) -> Match | None:
    """Return the op that does a pass, for the tensors whose settings have the `known` values.

    It is one that takes the gradient as it comes, if there is such a one.
    """
    slots = [store.slot for store in work.stores]
    is_plain = all(s.dtype == "float32" and not (s.per_block or s.temporary) for s in slots)
    if work.sums or not is_plain or WEIGHT not in slots:
        return None
    when = work.stores[slots.index(WEIGHT)].when
    if when.level > Level.STEP or not all(implies(each.when, when) for each in work.stores):
        return None
    given = {**known, when: TRUE}
    stores = {
        each.slot: Store(each.slot, simplified(each.value, known), simplified(each.when, given))
        for each in work.stores
    }
    states = [slot for slot in stores if slot != WEIGHT]
    gradients = filter(_may_be_gradient, Work(stores=list(stores.values())).element_nodes())
    for gradient, op in itertools.product(gradients, ops):
        if len(op.states) != len(states) or (when is not TRUE and op.idle is None):
            continue
        for zeros, order in itertools.product(
            _subsets(op.may_be_zero), itertools.permutations(states)
        ):
            found = _outline([stores[slot] for slot in (WEIGHT, *order)], gradient)
            numbers = _solved(op, zeros, found)
            if numbers is not None and _can_take(op, numbers, when):
                return Match(op, gradient, order, numbers, when)
    return None


def _subsets(names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return (each for size in range(len(names) + 1) for each in itertools.combinations(names, size))


def _may_be_gradient(found: Node) -> bool:
    slots = {each.attr for each in walk([found], is_element) if is_element(each) and not each.args}
    return GRADIENT in slots and all(map(is_external, slots))


def _solved(op: StockOp, zeros: Sequence[str], found: _Term) -> dict[str, Node] | None:
    """The op's numbers, if some make it equal to what was found."""
    unknowns = {name: load(Slot(f"unknown {name}", Level.STEP)) for name in op.numbers}
    known = {unknowns[name]: ZERO for name in zeros}
    outline, wanted = _outline(_stores_of(op, unknowns, known), load(GRADIENT))
    if outline != found[0]:
        return None
    for ours, theirs in zip(found[1], wanted):
        if theirs.op == "neg":
            ours, theirs = _negated(Symbol(ours)).node, theirs.args[0]
        if theirs in unknowns.values():
            known.setdefault(theirs, simplified(ours, {}))
    if not all(
        _are_equal(simplified(a, {}), simplified(b, known)) for a, b in zip(found[1], wanted)
    ):
        return None
    return {name: known[unknown] for name, unknown in unknowns.items()}


def _stores_of(
    op: StockOp, unknowns: Mapping[str, Node], known: Mapping[Node, Node]
) -> list[Store]:
    slots = {name: Slot(name, Level.ELEMENT) for name in op.states}
    s = SimpleNamespace(
        **{name: Symbol(unknown) for name, unknown in unknowns.items()},
        **{name: read(slot) for name, slot in slots.items()},
    )
    stores = [Store(WEIGHT, simplified(op.formula(read(WEIGHT), read(GRADIENT), s).node, known))]
    for name, slot in slots.items():
        value = simplified(getattr(s, name).node, known)
        is_guarded = value.op == "where" and value.args[2] is load(slot)
        stores.append(Store(slot, *(value.args[1::-1] if is_guarded else (value,))))
    return stores


def _outline(stores: Sequence[Store], gradient: Node) -> _Term:
    names = {load(store.slot): f"old{index}" for index, store in enumerate(stores)}
    new = {store.value: f"new{index}" for index, store in enumerate(stores)}
    parts = []
    for store in stores:
        others = {value: name for value, name in new.items() if value is not store.value}
        parts.append(_whole(_form(store.value, {**others, **names, gradient: "g"})))
    return _joined("stores", [*parts, ("", tuple(store.when for store in stores))])


def _form(found: Node, names: Mapping[Node, str]) -> _Form:
    one = Symbol(as_node(1))
    if not is_element(found):
        return {("1", ()): Symbol(found)}
    if found in names or not found.args:
        return {(names.get(found, "other"), ()): one}
    left, *rest = forms = [_form(arg, names) for arg in found.args]
    if found.op in ("add", "sub"):
        for term, number in rest[0].items():
            number = _negated(number) if found.op == "sub" else number
            left[term] = left[term] + number if term in left else number
        return left
    if found.op == "mul" and not all(map(is_element, found.args)):
        factor, other = forms[:: -1 if is_element(found.args[0]) else 1]
        return {term: factor["1", ()] * number for term, number in other.items()}
    if found.op == "mul":
        (first, a), (second, b) = sorted(map(_factored, forms), key=lambda each: each[0][0])
        return {_joined("mul", [first, second]): a * b}
    if found.op == "div":
        numerator, number = _factored(left)
        return {_joined("div", [numerator, _whole(rest[0])]): number}
    return {_joined(f"{found.op} {found.attr}", list(map(_whole, forms))): one}


def _negated(number: Symbol) -> Symbol:
    return Symbol(number.node.args[0]) if number.node.op == "neg" else -number


def _joined(op: str, terms: Sequence[_Term]) -> _Term:
    texts, numbers = zip(*terms)
    return f"{op}({', '.join(texts)})", tuple(itertools.chain(*numbers))


def _whole(form: _Form) -> _Term:
    terms = [(text, (number.node, *inner)) for (text, inner), number in form.items()]
    return _joined("sum", sorted(terms, key=lambda term: term[0]))


def _factored(form: _Form) -> tuple[_Term, Symbol]:
    return next(iter(form.items())) if len(form) == 1 else (_whole(form), Symbol(as_node(1)))


def _are_equal(left: Node, right: Node) -> bool:
    """Two quotients of polynomials that agree at a random point are the same."""
    if left.is_truth or right.is_truth:
        return left is right
    draw = random.Random(0)
    point = {
        found: 1 + draw.random()
        for found in walk([left, right], lambda each: each.op in _ARITHMETIC)
        if found.op not in (*_ARITHMETIC, "const")
    }
    return math.isclose(
        *(float(host.evaluate(each, point)) for each in (left, right)), rel_tol=1e-12
    )


def _can_take(op: StockOp, numbers: Mapping[str, Node], when: Node) -> bool:
    if when is not TRUE and any(numbers[name] is not ZERO for name in op.fixed):
        return False  # Such a number would act in a step that is skipped.
    if any(numbers[name].level is not Level.CONSTANT for name in (*op.fixed, *op.complemented)):
        return False
    return all(
        math.isclose(1 - float(np.float32(beta)), 1 - beta, rel_tol=_COMPLEMENT_ERROR)
        for beta in (numbers[name].attr for name in op.complemented)
    )
