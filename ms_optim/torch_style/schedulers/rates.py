"""Keeps the digits of an optimizer's rates that their float32 Parameters drop."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ms_optim.support import scalars

_LARGEST = float(np.finfo(np.float32).max)


def single(rate: float) -> float:
    return float(np.float32(rate))


def as_written(rate: float) -> float:
    """Undo a rounding to float32: 0.100000001 was written as 0.1."""
    return float(str(np.float32(rate))) if single(rate) == rate else rate


def agrees(rate: float, exact: float) -> bool:
    """Tell whether a rate is `exact`, or what a trip through float32 leaves of it."""
    if single(rate) != rate:
        return rate == exact
    return rate == single(exact) or math.isclose(rate, exact, rel_tol=2**-23)


class Rates:
    """Each group's rate in double precision. All schedulers of an optimizer share one.

    Building a scheduler changes the rates, so `settled` has them as the last step, the user or a
    checkpoint left them. It has None for a run that has not begun.
    """

    def __init__(self, held: Sequence[float], has_begun: bool) -> None:
        self.exact = list(held)
        self.settled: list[float | None] = [rate if has_begun else None for rate in held]
        self._first: dict[int, float] = {}

    def first(self, group: int) -> float:
        """Return the rate that a group had when a scheduler first asked."""
        return self._first.setdefault(group, as_written(self.exact[group]))

    def read(self, held: Sequence[float]) -> None:
        """Take note of new groups, and of rates that others have set."""
        for group, rate in enumerate(held):
            if group == len(self.exact):
                self.exact.append(rate)
                self.settled.append(rate)
            elif single(self.exact[group]) != rate:
                self.exact[group] = self.settled[group] = rate

    def record(self, rates: Sequence[float], settles: bool) -> list[float]:
        """Check and keep the rates that are about to be assigned."""
        if len(rates) != len(self.exact):
            raise ValueError(
                f"the scheduler gave {len(rates)} rates for {len(self.exact)} groups; "
                "get_lr() must give one for each"
            )
        self.exact = [
            scalars.number(f"the scheduler's lr for group {group}", rate, 0, _LARGEST)
            for group, rate in enumerate(rates)
        ]
        if settles:
            self.settled = list(self.exact)
        return self.exact

    def resumed(self, saved: Sequence[float] = ()) -> list[float]:
        """Return the rates to go on from. The optimizer's own hold, unless it has none yet."""
        rates = [now if own is None else own for now, own in zip(self.exact, self.settled)]
        for group, rate in enumerate(saved):
            if self.settled[group] is None or single(rate) == single(rates[group]):
                rates[group] = rate
        return rates
