"""The order of a step, written once in the rule language and so shared by every backend.

unscale -> accumulate -> finite and spike checks -> clip -> rule -> store -> advance the counters
"""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ms_optim.compiler.codecs import Plain, precision_of
from ms_optim.compiler.counts import COUNT, UPDATES, StockCounters
from ms_optim.compiler.program import (
    ALWAYS,
    GRADIENT,
    PRESENT,
    TENSOR_KEY,
    UNTOUCHED,
    Kernel,
    Member,
    Program,
    StateSpec,
    Store,
    setting,
    store,
)
from ms_optim.compiler.rates import Numbers
from ms_optim.compiler.rows import (
    APPLIED,
    FROZEN,
    GRADIENT_FACTOR,
    GRADIENT_SQUARES,
    SQUARES,
    TABLE_UPDATES,
    of_table,
)
from ms_optim.compiler.rule import extended, trace_rule
from ms_optim.compiler.spec import Row, Spec, TableSpec, Variant
from ms_optim.compiler.spikes import moving_limit, zclip_limit
from ms_optim.compiler.statistics import Outcome, Recorder
from ms_optim.compiler.turns import OWN_TURN, in_turns
from ms_optim.language.axes import Outline, outline_of
from ms_optim.language.formats import rounded
from ms_optim.language.functions import F, RuleFunctions, terms_of_totals
from ms_optim.language.nodes import Level, Node, Slot, Spread
from ms_optim.language.rule import State
from ms_optim.language.symbols import Symbol, Value, read

SKIPS_IN_A_ROW = "skips in a row"  # Without those that lowered the loss scale.
NONFINITE = Slot("nonfinite", Level.TENSOR, "int32")  # Whether its last gradient had inf or NaN.
_NONFINITE = StateSpec(State("", prefix="ms_optim.nonfinite."), Plain(NONFINITE), is_saved=False)
SKIPPED_SPIKES, WAS_SPIKE = "skipped_spikes", "the last attempt was a spike"
OWN_SQUARES = Slot("own squares", Level.TENSOR, "float64")  # Of its last gradient.
_OWN_SQUARES = StateSpec(State("", prefix="ms_optim.squares."), Plain(OWN_SQUARES), is_saved=False)
_SEEN = Slot("seen", Level.TENSOR, "int32")  # Whether it has had a gradient in this window.


def window_states(dtype: str = "float32") -> tuple[StateSpec, StateSpec]:
    return (
        StateSpec(State("accumulated"), Plain(Slot("accumulated", Level.ELEMENT, dtype))),
        StateSpec(State("accumulated_any"), Plain(_SEEN)),
    )


@dataclass(frozen=True)
class _Gradient:
    """What a rule is given, and what it takes to have it."""

    value: Symbol
    unclipped: Symbol
    seen: Symbol
    terms: Mapping[Node, Node]
    stores: Sequence[Store]
    states: Sequence[StateSpec]


def trace(spec: Spec) -> Program:
    """Record one call of the optimizer as stores to slots."""
    tracer = _Tracer(spec)
    rates = [tracer.rate(row) for row in spec.settings]
    asked = list(map(tracer.settings, spec.settings, rates))
    own_rate = None if spec.rate is None else tracer.numbers.rate(spec.rate, None).node
    settings = tuple({**row, **tracer.supplied(number)} for number, row in enumerate(asked))
    (kernels, kernel_of_each), stores = tracer.kernels(), tracer.step_stores()
    for column, table in enumerate(spec.tables, len(spec.tensors)):
        stores += tracer.table_stores(table, settings[table.row], column)
    members = (
        Member(
            number,
            each.row,
            zlib.crc32(each.name.encode()),
            each.shape,
            start=0,
            stop=math.prod(each.shape),
        )
        for each, number in zip(spec.tensors, kernel_of_each)
    )
    program = Program(
        kernels,
        tuple(tracer.numbers.scalars.values()),
        tuple(members),
        settings,
        tuple(stores),
        tracer.numbers.fed,
        spec.ranks,
        asked=tuple(asked[row] for row in spec.row_of_each),
        rate=own_rate,
        unscaled_rates=tuple(rates[row].node for row in spec.row_of_each),
        closes=tracer.closes.node,
    )
    return in_turns(program) if spec.in_turns else program


def _at_run_time(number: float) -> Symbol:
    """A constant that a kernel reads as data, so that another value needs no other build."""
    return F.abs(number)


def _window_dtype(variant: Variant) -> str:
    """Return the dtype in which a tensor's gradients are accumulated."""
    return "float64" if variant.dtype == "float64" else variant.accumulate_dtype


class _Tracer:
    def __init__(self, spec: Spec) -> None:
        precisions = {precision_of(tensor.variant.dtype) for tensor in spec.tensors}
        self.spec, self.numbers = spec, Numbers("float64" in precisions)
        self.counters = StockCounters(spec.counters, self.numbers)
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
        self.mean_factor: Value = 1 / self.scale  # From a window's sum to its mean gradient.
        if spec.accumulate > 1:
            self.mean_factor = self.mean_factor / (self.calls + 1 - self.padding)
        self.clip_factor: Value = 1.0
        self.seed = (
            Symbol(TENSOR_KEY) + self.numbers.step * 1664525 + _at_run_time(spec.seed % 2**32)
        )
        kinds = [(_window_dtype(each.variant), each.variant.spread) for each in spec.tensors]
        self.gradients = {
            kind: self.trace_gradient(*kind)
            for kind in dict.fromkeys([("float32", Spread.WHOLE), *kinds])
        }
        self.applies = self.closes & self.finite & ~self.is_spike
        if spec.takes_vetoes:
            self.veto = self.numbers.scalar("veto", "int32", is_saved=False)
            self.applies &= self.veto == 0
        self.recorder = None
        if spec.statistics:
            columns = len(spec.tensors) + len(spec.tables)
            self.recorder = Recorder(self.numbers, columns, self.closes)

    def trace_gradient(self, dtype: str, spread: Spread) -> _Gradient:
        spec = self.spec
        gradient, seen = read(GRADIENT) * (1 / self.scale), Symbol(PRESENT)
        stores: list[Store] = []
        states: tuple[StateSpec, ...] = window_states(dtype) if spec.accumulate > 1 else ()
        if states:
            accumulated = states[0].codec.decode()
            # An inf stays in the sum, so one check at the window's end covers all its calls.
            gradient = F.where(self.calls > 0, accumulated + gradient, gradient)
            seen = seen | (read(_SEEN) > 0)
            # Each call of a window rounds with noise of its own.
            seed = self.seed + (self.calls + 1) * 22695477
            writes = states[0].codec.encode(F.where(self.closes, 0, gradient), seed)
            stores = [*(store(*each) for each in writes), store(_SEEN, seen & ~self.closes)]
            gradient = gradient / (self.calls + 1 - self.padding)
        functions = RuleFunctions("gradients", (self.closes & seen).node, spread)
        if spec.needs_norm:
            own = functions.dot(gradient, gradient)
            squares = functions.total(own) if spec.tensors else 0.0
            stores, states = (
                [*stores, store(NONFINITE, ~F.isfinite(own), self.closes)],
                (*states, _NONFINITE),
            )
            if spec.drops_spikes:
                stores.append(store(OWN_SQUARES, own, self.closes))
                states += (_OWN_SQUARES,)
            for table in spec.tables:
                squares += self.table_squares(table)
            self.norm = F.sqrt(squares)
        self.trace_limits()
        unclipped, gradient = gradient, gradient * self.clip_factor
        if spec.clip_value is not None:
            limit = F.abs(self.numbers.traced(spec.clip_value))
            gradient = F.clip(gradient, -limit, limit)
        return _Gradient(gradient, unclipped, seen, terms_of_totals(functions), stores, states)

    def trace_limits(self) -> None:
        """Decide by the global norm whether the update is dropped, and how far it is clipped."""
        spec, numbers = self.spec, self.numbers
        self.finite = F.isfinite(self.norm) if spec.skip_nonfinite else ALWAYS
        drops, clips = (
            [] if limit is None else [F.abs(numbers.traced(limit))]
            for limit in (spec.skip_norm, spec.clip_norm)
        )
        self.limit_stores: list[Store] = []
        for is_on, follow, limits in (
            (spec.skip_spikes, moving_limit, drops),
            (spec.zclip, zclip_limit, clips),
        ):
            if is_on:
                limit, stores = follow(numbers, self.norm, self.closes & self.finite)
                limits.append(limit)
                self.limit_stores += stores
        self.spike_limit: Value = functools.reduce(F.minimum, drops) if drops else math.inf
        self.is_spike = self.finite & (self.norm > self.spike_limit) if drops else ~ALWAYS
        if clips:
            limit = functools.reduce(F.minimum, clips)
            self.clip_factor = F.where(self.norm > limit, limit / self.norm, 1)

    def rate(self, row: Row) -> Symbol:
        if "lr" in row.numbers:
            return self.numbers.rate(row.numbers["lr"], row.group)
        assert self.spec.rate is not None
        return self.numbers.rate(self.spec.rate, None)

    def settings(self, row: Row, rate: Symbol) -> dict[str, Node]:
        numbers, given = self.numbers, row.numbers
        others = {name: numbers.traced(given[name]).node for name in given if name != "lr"}
        return {**others, "lr": (rate * numbers.rate_scale).node}

    def supplied(self, row: int) -> dict[str, Node]:
        zeros = np.zeros(len(self.spec.settings))
        return {
            name: self.numbers.element(f"supplied_{name}", zeros, row, is_saved=False).node
            for name in self.spec.supplied
        }

    def kernels(self) -> tuple[tuple[Kernel, ...], list[int]]:
        """Trace each variant, and for each outline if it names axes. Give each tensor's number."""
        kernels: list[Kernel] = []
        numbers: dict[tuple[Variant, Outline | None], int] = {}
        of_each = []
        for tensor in self.spec.tensors:
            general, own = (tensor.variant, None), (tensor.variant, outline_of(tensor.shape))
            if general not in numbers and own not in numbers:
                kernels.append(self.kernel(*own))
                numbers[own if kernels[-1].names_axes else general] = len(kernels) - 1
            of_each.append(numbers[general if general in numbers else own])
        return tuple(kernels), of_each

    def kernel(self, variant: Variant, outline: Outline) -> Kernel:
        step, applies = self.numbers.step, self.applies
        count = self.counters.count(read(UPDATES)) if variant.obeys_counters else read(UPDATES)
        values = {name: Symbol(setting(name)) for name in variant.numbers}
        values.update(t=count + 1, global_step=step)
        gradient = self.gradients[_window_dtype(variant), variant.spread]
        active = applies & gradient.seen
        # Untouched rows carry a sentinel, which accumulation would destroy.
        spares_rows = None if variant.is_lazy and self.spec.accumulate > 1 else variant.is_lazy
        spared = read(GRADIENT) == UNTOUCHED if spares_rows else False
        kernel = trace_rule(
            variant,
            values,
            gradient.value,
            applies,
            active,
            [COUNT],
            self.seed,
            spared,
            outline,
        )
        counted = store(UPDATES, F.where(gradient.seen, count + 1, count), applies)
        kernel = extended(kernel, [counted, *gradient.stores], gradient.states)
        if self.recorder:
            is_due = OWN_TURN if self.spec.in_turns else ALWAYS
            facts = gradient.unclipped, gradient.seen, active, is_due
            kernel = extended(kernel, self.recorder.of_tensors(kernel, variant.spread, *facts))
        return replace(kernel, terms={**gradient.terms, **kernel.terms}, spares_rows=spares_rows)

    def table_scalar(self, name: str, table: TableSpec, dtype: str = "float64") -> Symbol:
        return self.numbers.scalar(of_table(name, table.position), dtype, 0, False, (1,))

    def table_squares(self, table: TableSpec) -> Symbol:
        """Return the squared norm of a table's mean gradient."""
        rows = self.table_scalar(SQUARES, table)
        return F.where(rows == FROZEN, 0, rows) * self.mean_factor * self.mean_factor

    def table_stores(
        self, table: TableSpec, settings: Mapping[str, Node], column: int
    ) -> list[Store]:
        """Publish what a table's row update reads, and count the update."""
        held = self.table_scalar(TABLE_UPDATES, table, "int32")
        count = self.counters.count(held) if table.obeys_counters else held
        trains = self.table_scalar(SQUARES, table) != FROZEN
        values: dict[str, Value] = {
            **{name: Symbol(value) for name, value in settings.items()},
            "t": count + 1,
            GRADIENT_FACTOR: self.mean_factor * self.clip_factor,
            APPLIED: F.where(self.applies & trains, 1, 0),
        }
        published = [store(self.table_scalar(name, table), values[name]) for name in table.inputs]
        if self.spec.drops_spikes:
            kept = self.table_scalar(GRADIENT_SQUARES, table)
            published.append(store(kept, self.table_squares(table), self.closes))
        if self.recorder:
            facts = self.table_squares(table), Symbol(settings["lr"])
            published += self.recorder.of_table(table.position, column, *facts)
        return [*published, store(held, F.where(trains, count + 1, count), self.applies)]

    def step_stores(self) -> list[Store]:
        spec, scalar, closes, step = self.spec, self.numbers.scalar, self.closes, self.numbers.step
        stores = [store(step, step + 1, self.applies), *self.counters.stores(self.applies)]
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
            stores += self.skip_stores()
        if not isinstance(spec.loss_scale, float):
            old = scalar("current_loss_scale", "float32"), scalar("loss_scale_good_steps", "int32")
            new = spec.loss_scale._after(*old, self.finite)
            stores += [store(target, value, closes) for target, value in zip(old, new)]
        if self.recorder:
            stores += self.recorder.of_step(self.step_record())
        return stores

    def skip_stores(self) -> list[Store]:
        spec, scalar, closes = self.spec, self.numbers.scalar, self.closes
        skipped = scalar("skipped_steps", "int32")
        in_a_row, counts = scalar(SKIPS_IN_A_ROW, "int32", is_saved=False), ~self.finite
        if not isinstance(spec.loss_scale, float) and isinstance(self.scale, Symbol):
            counts &= self.scale <= rounded(F.abs(spec.loss_scale.min_scale), "float32")
        stores = [
            store(skipped, skipped + 1, closes & (~self.finite | self.is_spike)),
            store(in_a_row, F.where(counts | self.is_spike, in_a_row + 1, 0), closes),
            *self.limit_stores,
        ]
        if spec.drops_spikes:
            spikes = scalar(SKIPPED_SPIKES, "int32")
            stores.append(store(spikes, spikes + 1, closes & self.is_spike))
            stores.append(store(scalar(WAS_SPIKE, "int32", is_saved=False), self.is_spike, closes))
        return stores

    def step_record(self) -> dict[str, Value]:
        step = self.numbers.step
        skipped = self.numbers.scalar("skipped_steps", "int32") if self.spec.skip_nonfinite else 0
        fault = F.where(self.finite, Outcome.REFUSED, Outcome.NONFINITE)
        fault = F.where(self.is_spike, Outcome.SPIKE, fault)
        return {
            "step": step + skipped + 1,
            "global_step": step + self.applies,
            "outcome": F.where(self.applies, Outcome.APPLIED, fault),
            "loss_scale": self.scale,
            "clip_factor": F.where(self.applies, self.clip_factor, 1),
            "spike_limit": self.spike_limit,
        }
