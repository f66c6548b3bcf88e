"""The order of a step, written once in the rule language and so shared by every backend.

unscale -> finite check -> accumulate -> clip -> rule -> store -> advance the counters
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from ms_optim.backends.program import (
    GRADIENT,
    PRESENT,
    TENSOR_KEY,
    Kernel,
    Store,
    only_when_changed,
    setting,
)
from ms_optim.engine.settings import modifiers
from ms_optim.engine.settings.loss_scale import DynamicLossScale, next_scale
from ms_optim.engine.settings.options import Options
from ms_optim.engine.settings.rates import Rates
from ms_optim.engine.state.scalars import Scalars
from ms_optim.engine.state.storage import MASTER, Storage, Weight, storage_of
from ms_optim.language import nodes
from ms_optim.language.functions import F, RuleFunctions, terms_of_totals
from ms_optim.language.nodes import Level, Slot
from ms_optim.language.rule import Rule
from ms_optim.language.symbols import Symbol, TraceError, Value, as_number, read

MISSED = Slot("missed", Level.TENSOR, "int32")  # Updates that a tensor had no gradient for.
ACCUMULATED = Slot("accumulated", Level.ELEMENT)
SEEN = Slot("seen", Level.TENSOR, "int32")  # Whether it has had a gradient in this window.
_ALWAYS = Symbol(nodes.TRUE)


@dataclass(frozen=True)
class Variant:
    """Everything that makes two tensors need different code."""

    rule: Rule
    flags: tuple[tuple[str, Hashable], ...]
    numeric: tuple[str, ...]
    dtype: str
    state_dtype: str


@dataclass
class Traced:
    """A variant's kernel, and how to read its state."""

    kernel: Kernel
    rule: Rule
    weight: Weight
    storages: dict[str, Storage]
    values: dict[str, Any]  # The rule's arguments, but for the gradient.


def _store(target: Slot | Symbol, value: Any, when: Symbol = _ALWAYS) -> Store:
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
    return Store(slot, recorded, when.node)


def _at_run_time(number: float) -> Symbol:
    """A constant that a kernel reads as data, so that another value needs no other build."""
    return F.abs(number)


class StepTracer:
    """Traces each variant's part of the step, and the step-wide part."""

    def __init__(
        self,
        options: Options,
        scalars: Scalars,
        rates: Rates,
        step: Symbol,
        sharded: bool,
        vetoes: bool,
    ) -> None:
        self._options, self._scalars, self._rates, self._step = options, scalars, rates, step
        self._sharded = sharded
        self._closes = _ALWAYS  # This call ends an accumulation window.
        if options.accumulate > 1:
            self._calls = scalars.declare("accumulated_calls", "int32")
            self._closes = self._calls + 1 >= _at_run_time(options.accumulate)
        self._scale: Value = 1.0
        if isinstance(options.loss_scale, DynamicLossScale):
            self._scale = scalars.declare(
                "current_loss_scale", "float32", options.loss_scale.initial
            )
        elif options.loss_scale != 1:
            self._scale = _at_run_time(options.loss_scale)
        self._veto = scalars.declare("veto", "int32", saved=False) if vetoes else None
        self._trace_gradient()

    def _trace_gradient(self) -> None:
        options = self._options
        gradient, seen = read(GRADIENT) * (1 / self._scale), Symbol(PRESENT)
        self._window_stores = []
        if options.accumulate > 1:
            # An inf stays in the sum, so one check at the window's end covers all its calls.
            gradient = F.where(self._calls > 0, read(ACCUMULATED) + gradient, gradient)
            seen = seen | (read(SEEN) > 0)
            self._window_stores = [
                _store(ACCUMULATED, F.where(self._closes, 0, gradient)),
                _store(SEEN, seen & ~self._closes),
            ]
            gradient = gradient / _at_run_time(options.accumulate)
        functions = RuleFunctions("gradients", (self._closes & seen).node, self._sharded)
        self._finite = _ALWAYS
        if options.needs_norm:
            self._norm = F.sqrt(functions.total(functions.dot(gradient, gradient)))
        if options.skip_nonfinite:
            self._finite = F.isfinite(self._norm)
        if options.clip_norm is not None:
            limit = F.abs(self._rates.traced(options.clip_norm))
            gradient = gradient * F.where(self._norm > limit, limit / self._norm, 1)
        if options.clip_value is not None:
            limit = F.abs(self._rates.traced(options.clip_value))
            gradient = F.clip(gradient, -limit, limit)
        self._gradient, self._seen, self._terms = gradient, seen, terms_of_totals(functions)
        self._applies = self._closes & self._finite
        if self._veto is not None:
            self._applies &= self._veto == 0

    def variant(self, variant: Variant) -> Traced:
        flags = dict(variant.flags)
        settings = {**flags, **{name: Symbol(setting(name)) for name in variant.numeric}}
        rule = modifiers.modified(variant.rule, settings)
        weight = Weight(variant.dtype, variant.dtype != "float32" and self._options.master_weights)
        storages = {state.name: storage_of(state, variant.state_dtype) for state in rule.states}
        values = {
            **settings,
            "p": weight.decode(),
            "t": self._step - read(MISSED) + 1,
            **{name: storage.decode() for name, storage in storages.items()},
        }

        active = self._applies & self._seen
        functions = RuleFunctions(variant.rule.function, active.node, self._sharded)
        new_weight, new_states = rule.update(functions, {**values, "g": self._gradient})

        seed = Symbol(TENSOR_KEY) + self._step * 1664525 + _at_run_time(self._options.seed % 2**32)
        stores = [_store(slot, value, active) for slot, value in weight.encode(new_weight, seed)]
        for state in rule.states:
            stores += self._state_stores(
                storages[state.name],
                new_states[state.name],
                seed,
                self._applies if state.per == "step" else active,
            )
        stores += [_store(MISSED, read(MISSED) + 1, self._applies & ~self._seen)]
        stores += self._window_stores
        slots = [
            MISSED,
            *(store.slot for store in self._window_stores),
            *[MASTER] * weight.has_master,
            *(slot for storage in storages.values() for slot in storage.slots),
        ]
        terms = {**self._terms, **terms_of_totals(functions)}
        recorded = nodes.walk([*(store.value for store in stores), *terms.values()])
        kernel = Kernel(slots, stores, terms, any(found.op == "matrix" for found in recorded))
        return Traced(kernel, rule, weight, storages, values)

    @staticmethod
    def _state_stores(storage: Storage, value: Value, seed: Symbol, when: Symbol) -> list[Store]:
        old = storage.decode().node
        if isinstance(value, Symbol):
            if value.node is old:
                return []
            value, when = map(Symbol, only_when_changed(value.node, old, when.node))
        return [_store(slot, encoded, when) for slot, encoded in storage.encode(value, seed)]

    def step_stores(self) -> list[Store]:
        options, declare, closes = self._options, self._scalars.declare, self._closes
        stores = [
            _store(self._step, self._step + 1, self._applies),
            *self._rates.stores(self._applies),
        ]
        if self._applies.node is not nodes.TRUE:
            stores.append(_store(declare("applied", "int32", saved=False), self._applies))
        if options.accumulate > 1:
            stores.append(_store(self._calls, F.where(closes, 0, self._calls + 1)))
        if self._veto is not None:
            stores.append(_store(self._veto, 0, closes))
        if options.needs_norm:
            stores.append(_store(declare("grad_norm", "float32", saved=False), self._norm, closes))
        if options.skip_nonfinite:
            skipped = declare("skipped_steps", "int32")
            stores.append(_store(skipped, skipped + 1, closes & ~self._finite))
        if isinstance(options.loss_scale, DynamicLossScale):
            assert isinstance(self._scale, Symbol)
            good_steps = declare("loss_scale_good_steps", "int32")
            new = next_scale(options.loss_scale, self._scale, good_steps, self._finite)
            stores += [
                _store(old, value, closes) for old, value in zip((self._scale, good_steps), new)
            ]
        return stores
