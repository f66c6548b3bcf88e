"""The order of a step, written once in the rule language and so shared by every backend.

unscale -> finite check -> accumulate -> clip -> rule -> store -> advance the counters
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import replace

from ms_optim.compiler.codecs import Plain
from ms_optim.compiler.program import (
    ALWAYS,
    GRADIENT,
    PRESENT,
    TENSOR_KEY,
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
from ms_optim.compiler.spec import Number, Spec, Variant
from ms_optim.language.functions import F, RuleFunctions, terms_of_totals
from ms_optim.language.nodes import Level, Node, Slot
from ms_optim.language.rule import State
from ms_optim.language.symbols import Symbol, Value, read

MISSED = Slot("missed", Level.TENSOR, "int32")  # Updates that a tensor had no gradient for.
_ACCUMULATED = Slot("accumulated", Level.ELEMENT)
_SEEN = Slot("seen", Level.TENSOR, "int32")  # Whether it has had a gradient in this window.
_MISSED = Kept(State("missed_steps"), Plain(MISSED))
_WINDOW = (
    Kept(State("accumulated"), Plain(_ACCUMULATED)),
    Kept(State("accumulated_any"), Plain(_SEEN)),
)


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
    settings = tuple(map(tracer.settings, spec.settings))
    kernels, stores = tuple(map(tracer.kernel, variants)), tuple(tracer.step_stores())
    scalars = tuple(tracer.numbers.scalars.values())
    return Program(
        kernels, scalars, tuple(members), settings, stores, tracer.numbers.fed, spec.ranks
    )


def _at_run_time(number: float) -> Symbol:
    """A constant that a kernel reads as data, so that another value needs no other build."""
    return F.abs(number)


class _Tracer:
    def __init__(self, spec: Spec) -> None:
        self.spec, self.numbers = spec, Numbers(spec.rate)
        self.closes = ALWAYS  # This call ends an accumulation window.
        if spec.accumulate > 1:
            self.calls = self.numbers.scalar("accumulated_calls", "int32")
            self.closes = self.calls + 1 >= _at_run_time(spec.accumulate)
        self.scale: Value = 1.0
        if not isinstance(spec.loss_scale, float):
            self.scale = self.numbers.scalar(
                "current_loss_scale", "float32", spec.loss_scale.initial
            )
        elif spec.loss_scale != 1:
            self.scale = _at_run_time(spec.loss_scale)
        self.trace_gradient()
        self.applies = self.closes & self.finite
        if spec.takes_vetoes:
            self.veto = self.numbers.scalar("veto", "int32", is_saved=False)
            self.applies &= self.veto == 0

    def trace_gradient(self) -> None:
        spec = self.spec
        gradient, seen = read(GRADIENT) * (1 / self.scale), Symbol(PRESENT)
        self.window_stores = []
        if spec.accumulate > 1:
            # An inf stays in the sum, so one check at the window's end covers all its calls.
            gradient = F.where(self.calls > 0, read(_ACCUMULATED) + gradient, gradient)
            seen = seen | (read(_SEEN) > 0)
            self.window_stores = [
                store(_ACCUMULATED, F.where(self.closes, 0, gradient)),
                store(_SEEN, seen & ~self.closes),
            ]
            gradient = gradient / _at_run_time(spec.accumulate)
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
        self.gradient, self.seen, self.terms = gradient, seen, terms_of_totals(functions)

    def settings(self, row: Mapping[str, Number]) -> dict[str, Node]:
        numbers = self.numbers
        others = {name: numbers.traced(value).node for name, value in row.items() if name != "lr"}
        return {**others, "lr": numbers.rate(row.get("lr")).node}

    def kernel(self, variant: Variant) -> Kernel:
        step, applies = self.numbers.step, self.applies
        values = {name: Symbol(setting(name)) for name in variant.numbers}
        values["t"] = step - read(MISSED) + 1
        seed = Symbol(TENSOR_KEY) + step * 1664525 + _at_run_time(self.spec.seed % 2**32)
        active, sharded = applies & self.seen, self.spec.ranks > 1
        kernel = trace_rule(
            variant, values, self.gradient, applies, active, [_MISSED], seed, sharded
        )
        stores = [store(MISSED, read(MISSED) + 1, applies & ~self.seen), *self.window_stores]
        kernel = extended(kernel, stores, _WINDOW if self.window_stores else ())
        return replace(kernel, terms={**self.terms, **kernel.terms})

    def step_stores(self) -> list[Store]:
        spec, scalar, closes, step = self.spec, self.numbers.scalar, self.closes, self.numbers.step
        stores = [store(step, step + 1, self.applies), *self.numbers.rate_stores(self.applies)]
        if self.applies.node is not ALWAYS.node:
            stores.append(store(scalar("applied", "int32", is_saved=False), self.applies))
        if spec.accumulate > 1:
            stores.append(store(self.calls, F.where(closes, 0, self.calls + 1)))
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
