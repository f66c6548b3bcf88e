"""The count of updates, of which each parameter has one. A rule's `t` is that count plus one.

Some stock classes show their count in a Parameter, such as `beta1_power`, and scripts write to it
to restart or to restore a run. No Python runs between two compiled steps, so the step itself
notices such a write: it remembers the sum that it left in these counters.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ms_optim.compiler.codecs import Plain
from ms_optim.compiler.program import StateSpec, Store, store
from ms_optim.compiler.rates import Numbers
from ms_optim.compiler.spec import CounterSpec
from ms_optim.language.formats import rounded
from ms_optim.language.functions import F
from ms_optim.language.nodes import Level, Slot
from ms_optim.language.rule import State
from ms_optim.language.symbols import Symbol

UPDATES = Slot("updates", Level.TENSOR, "int32")
COUNT_PREFIX = "ms_optim.updates."
COUNT = StateSpec(State("update_counts", prefix=COUNT_PREFIX), Plain(UPDATES))
COUNTERS_LEFT = "ms_optim.counters_left"
SMALLEST_POWER = 1e-30  # Of a beta. Below it, float32 soon stops counting.
_LONG_AGO = 2**24  # What a smaller power stands for.


class StockCounters:
    """Traces the counters of a stock class: how they advance, and what writing them does."""

    def __init__(self, counters: Sequence[CounterSpec], numbers: Numbers) -> None:
        self._next: list[tuple[Symbol, Symbol]] = []
        implied = []
        for each in counters:
            if each.beta is None:
                held = numbers.scalar(each.name, each.dtype, shape=each.shape)
                more = held + 1 if each.dtype == "int32" else rounded(held + 1, each.dtype)
                self._next.append((held, more))
                implied.append(held)
            else:
                held = numbers.scalar(each.name, each.dtype, 1, shape=each.shape)
                beta = rounded(numbers.traced(each.beta), "float32")
                self._next.append((held, rounded(held * beta, "float32")))
                count = F.floor(F.log(held) / F.log(beta) + 0.5)
                implied.append(F.where(held > SMALLEST_POWER, count, _LONG_AGO))
        if counters:
            powers = sum(each.beta is not None for each in counters)
            self._has_powers = powers > 0
            self._left = numbers.scalar(COUNTERS_LEFT, "float64", powers)
            self._was_written = sum(held for held, _ in self._next) != self._left
            self._implied = F.maximum(functools.reduce(F.minimum, implied), 0)

    def count(self, held: Symbol) -> Symbol:
        """Return the count that holds in this step, given the one that a parameter has."""
        if not self._next:
            return held
        is_new = self._was_written
        if self._has_powers:  # One that has decayed says no more than that the count is high.
            is_new &= (self._implied < _LONG_AGO) | (held <= 0)
        return F.where(is_new, self._implied, held)

    def stores(self, applies: Symbol) -> list[Store]:
        left = [(self._left, sum(new for _, new in self._next))] if self._next else []
        return [store(held, new, applies) for held, new in (*self._next, *left)]
