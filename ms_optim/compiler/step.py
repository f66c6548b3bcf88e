"""The order of a step, written once in the rule language and so shared by every backend.

unscale -> finite check -> accumulate -> clip -> rule -> store -> advance the counters
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ms_optim.compiler.codecs import Plain, precision_of
from ms_optim.compiler.program import (
    ALWAYS,
    GRADIENT,
    PRESENT,
    TENSOR_KEY,
    UNTOUCHED,
    Kept,
    Kernel,
    Member,
    Program,
    Store,
    setting,
    store,
)
from ms_optim.compiler.rates import Numbers
from ms_optim.compiler.rule import extended, trace_rule
from ms_optim.compiler.spec import Row, Spec, Variant
from ms_optim.compiler.turns import in_turns
from ms_optim.language.functions import F, RuleFunctions, terms_of_totals
from ms_optim.language.nodes import Level, Node, Slot
from ms_optim.language.rule import State
from ms_optim.language.symbols import Symbol, Value, read

# A tensor counts its own updates. `MISSED` is how far that count was behind `global_step` after the
# last update, and while `FOLLOWS` is set it stays so far behind; state/counts.py says when.
UPDATES, MISSED, FOLLOWS = (
    Slot(n, Level.TENSOR, "int32") for n in ("updates", "missed", "follows")
)
COUNT_PREFIX = "ms_optim.updates."
_COUNTS = (
    Kept(State("update_counts", prefix=COUNT_PREFIX), Plain(UPDATES)),
    Kept(State("missed_steps"), Plain(MISSED), is_saved=False),
    Kept(State("", prefix="ms_optim.follows."), Plain(FOLLOWS), is_saved=False),
)
_SEEN = Slot("seen", Level.TENSOR, "int32")  # Whether it has had a gradient in this window.


def window(precision: str = "float32") -> tuple[Kept, Kept]:
    return (
        Kept(State("accumulated"), Plain(Slot("accumulated", Level.ELEMENT, precision))),
        Kept(State("accumulated_any"), Plain(_SEEN)),
    )


@dataclass(frozen=True)
class _Gradient:
    """What a rule is given, and what it takes to have it."""

    value: Symbol
    seen: Symbol
    terms: Mapping[Node, Node]
    stores: Sequence[Store]
    kept: Sequence[Kept]


def updates_so_far(step: Symbol) -> Symbol:
    return F.where(read(FOLLOWS) > 0, F.maximum(step - read(MISSED), 0), read(UPDATES))


def trace(spec: Spec) -> Program:
    tracer = _Tracer(spec)
    variants = list(dict.fromkeys(tensor.variant for tensor in spec.tensors))
    kernel_of = {variant: index for index, variant in enumerate(variants)}
    members = (
        Member(
            kernel_of[each.variant],
            each.row,
            zlib.crc32(each.name.encode()),
            each.shape,
            start=0,
            stop=math.prod(each.shape),
        )
        for each in spec.tensors
    )
    asked = tuple(map(tracer.settings, spec.settings))
    has_rate = spec.couples_rates or any("lr" not in row.numbers for row in spec.settings)
    rate = tracer.numbers.rate().node if has_rate else None
    settings = tuple({**row, **tracer.supplied(number)} for number, row in enumerate(asked))
    kernels, stores = tuple(map(tracer.kernel, variants)), tuple(tracer.step_stores())
    scalars = tuple(tracer.numbers.scalars.values())
    program = Program(
        kernels,
        scalars,
        tuple(members),
        settings,
        stores,
        tracer.numbers.fed,
        spec.ranks,
        asked,
        rate,
        tracer.closes.node,
    )
    return in_turns(program) if spec.in_turns else program


def _at_run_time(number: float) -> Symbol:
    """A constant that a kernel reads as data, so that another value needs no other build."""
    return F.abs(number)


class _Tracer:
    def __init__(self, spec: Spec) -> None:
        precisions = {precision_of(tensor.variant.dtype) for tensor in spec.tensors}
        self.spec, self.numbers = (
            spec,
            Numbers(spec.rate, spec.couples_rates, "float64" in precisions),
        )
        self.closes = ALWAYS  # This call ends an accumulation window.
        if spec.accumulate > 1:
            self.calls = self.numbers.scalar("accumulated_calls", "int32")
            # `flush()` fills the window up with calls that never were.
            self.padding = self.numbers.scalar("window_padding", "int32", is_saved=False)
            self.closes = self.calls + 1 >= _at_run_time(spec.accumulate)
        self.scale: Value = 1.0
        if not isinstance(spec.loss_scale, float):
            self.scale = self.numbers.scalar(
                "current_loss_scale", "float32", spec.loss_scale.initial
            )
        elif spec.loss_scale != 1:
            self.scale = _at_run_time(spec.loss_scale)
        self.gradients = {each: self.trace_gradient(each) for each in {"float32", *precisions}}
        self.applies = self.closes & self.finite
        if spec.takes_vetoes:
            self.veto = self.numbers.scalar("veto", "int32", is_saved=False)
            self.applies &= self.veto == 0

    def trace_gradient(self, precision: str) -> _Gradient:
        spec = self.spec
        gradient, seen = read(GRADIENT) * (1 / self.scale), Symbol(PRESENT)
        stores, kept = [], window(precision) if spec.accumulate > 1 else ()
        if kept:
            accumulated = kept[0].codec.decode()
            # An inf stays in the sum, so one check at the window's end covers all its calls.
            gradient = F.where(self.calls > 0, accumulated + gradient, gradient)
            seen = seen | (read(_SEEN) > 0)
            stores = [
                store(accumulated, F.where(self.closes, 0, gradient)),
                store(_SEEN, seen & ~self.closes),
            ]
            gradient = gradient / (self.calls + 1 - self.padding)
        functions = RuleFunctions("gradients", (self.closes & seen).node, spec.ranks > 1)
        if spec.needs_norm:
            self.norm = F.sqrt(functions.total(functions.dot(gradient, gradient)))
        self.finite = F.isfinite(self.norm) if spec.skip_nonfinite else ALWAYS
        if spec.clip_norm is not None:
            limit = F.abs(self.numbers.traced(spec.clip_norm))
            gradient = gradient * F.where(self.norm > limit, limit / self.norm, 1)
        if spec.clip_value is not None:
            limit = F.abs(self.numbers.traced(spec.clip_value))
            gradient = F.clip(gradient, -limit, limit)
        return _Gradient(gradient, seen, terms_of_totals(functions), stores, kept)

    def settings(self, row: Row) -> dict[str, Node]:
        numbers, given = self.numbers, row.numbers
        others = {name: numbers.traced(given[name]).node for name in given if name != "lr"}
        return {**others, "lr": numbers.rate(given.get("lr"), row.group).node}

    def supplied(self, row: int) -> dict[str, Node]:
        zeros = np.zeros(len(self.spec.settings))
        return {
            name: self.numbers.element(f"supplied_{name}", zeros, row, is_saved=False).node
            for name in self.spec.supplied
        }

    def kernel(self, variant: Variant) -> Kernel:
        step, applies, count = self.numbers.step, self.applies, updates_so_far(self.numbers.step)
        values = {name: Symbol(setting(name)) for name in variant.numbers}
        values.update(t=count + 1, global_step=step)
        seed = Symbol(TENSOR_KEY) + step * 1664525 + _at_run_time(self.spec.seed % 2**32)
        gradient = self.gradients[precision_of(variant.dtype)]
        active, sharded = applies & gradient.seen, self.spec.ranks > 1
        # The mark does not survive a sum, so a lazy rule takes no RowTensor into a window.
        spares_rows = None if variant.is_lazy and gradient.kept else variant.is_lazy
        spared = read(GRADIENT) == UNTOUCHED if spares_rows else False
        kernel = trace_rule(
            variant, values, gradient.value, applies, active, _COUNTS, seed, sharded, spared
        )
        count = F.where(gradient.seen, count + 1, count)
        counts: tuple[tuple[Slot, Value], ...]
        counts = (UPDATES, count), (MISSED, step + 1 - count), (FOLLOWS, 0)
        stores = [*(store(slot, value, applies) for slot, value in counts), *gradient.stores]
        kernel = extended(kernel, stores, gradient.kept)
        return replace(kernel, terms={**gradient.terms, **kernel.terms}, spares_rows=spares_rows)

    def step_stores(self) -> list[Store]:
        spec, scalar, closes, step = self.spec, self.numbers.scalar, self.closes, self.numbers.step
        stores = [store(step, step + 1, self.applies), *self.numbers.rate_stores(self.applies)]
        if self.applies.node is not ALWAYS.node:
            stores.append(store(scalar("applied", "int32", is_saved=False), self.applies))
        if spec.accumulate > 1:
            stores.append(store(self.calls, F.where(closes, 0, self.calls + 1)))
            stores.append(store(self.padding, 0))
        if spec.takes_vetoes:
            stores.append(store(self.veto, 0, closes))
        if spec.needs_norm:
            stores.append(store(scalar("grad_norm", "float32", is_saved=False), self.norm, closes))
        if spec.skip_nonfinite:
            skipped = scalar("skipped_steps", "int32")
            stores.append(store(skipped, skipped + 1, closes & ~self.finite))
        if not isinstance(spec.loss_scale, float):
            old = scalar("current_loss_scale", "float32"), scalar("loss_scale_good_steps", "int32")
            new = spec.loss_scale._after(*old, self.finite)
            stores += [store(target, value, closes) for target, value in zip(old, new)]
        return stores
