"""Times contenders in turns, so that a noisy machine slows them all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import truediv

_TURN_SECONDS = 0.06
_MOST_FOLLOWING = 3  # Steps in a turn, each of which may wait for a long one.
_REST_SECONDS = 0.03  # Thread pools spin after their work, and would slow the next contender.


@dataclass
class Contender:
    step: Callable[[], object]
    wait: Callable[[], object] = lambda: None  # Returns once all steps so far have finished.
    steps_taken: int = 0

    def seconds_per_step(self, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        self.wait()
        self.steps_taken += steps
        return (time.perf_counter() - start) / steps


class Following(Contender):
    """Times `timed` with the caches as a step of `first` leaves them. That step is not timed."""

    def __init__(self, first: Contender, timed: Contender) -> None:
        super().__init__(timed.step, timed.wait)
        self._first = first

    def seconds_per_step(self, steps: int) -> float:
        times = []
        for _ in range(min(steps, _MOST_FOLLOWING)):
            self._first.seconds_per_step(1)
            times.append(super().seconds_per_step(1))
        return statistics.fmean(times)


@dataclass
class Times:
    seconds: dict[str, list[float]]  # Of a step, for each contender in each round.

    def milliseconds(self, name: str) -> float:
        return 1e3 * statistics.median(self.seconds[name])

    def ratio(self, name: str, to: str) -> float:
        """Taken within each round: a machine's speed can change by half from one to the next."""
        return statistics.median(map(truediv, self.seconds[name], self.seconds[to]))


def in_turns(contenders: Mapping[str, Contender], rounds: int) -> Times:
    """A turn starts with an untimed step."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for contender in contenders.values():
        contender.seconds_per_step(2)
    for _ in range(rounds):
        for name, contender in contenders.items():
            time.sleep(_REST_SECONDS)
            steps = round(_TURN_SECONDS / contender.seconds_per_step(1))
            times[name].append(contender.seconds_per_step(min(max(steps, 2), 100)))
    return Times(times)
