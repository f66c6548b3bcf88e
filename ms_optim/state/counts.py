"""Each parameter's count of updates, on the host.

The count is the parameter's own, whatever `global_step` is set to. The one exception is a run that
is restored by hand: before its first step, a parameter whose state was written, and whose count
was not, takes `global_step` as its count.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ms_optim.backends import transfer
from ms_optim.compiler.counts import COUNTERS_LEFT
from ms_optim.state.entries import Role, StateEntry
from ms_optim.state.scalars import Scalars


@dataclass
class _Unstarted:
    """A parameter that had taken no step when it was last looked at."""

    count: int = 0  # What it was left with. Any other was written, or is a step's.
    was_written: bool = False
    is_watched: bool = True  # Ops write past Python, so its state is compared with the first value.


class Counts:
    """Keeps the counts right when the user writes or loads state.

    `counters` has the stock class's own, each with the beta that it is a power of, or None.
    """

    def __init__(
        self,
        entries: Iterable[StateEntry],
        scalars: Scalars,
        counters: Mapping[str, float | None],
        earlier: Counts | None,
    ) -> None:
        self._scalars, self._counters, self._is_due = scalars, counters, True
        self._counts: dict[int, StateEntry] = {}
        self._state: dict[int, list[StateEntry]] = defaultdict(list)
        for entry in entries:
            if entry.role is Role.COUNT:
                self._counts[entry.position] = entry
            elif entry.role.is_the_rules and entry.is_aliased and not entry.is_common:
                self._state[entry.position].append(entry)
        new = self._counts.keys() - (earlier._counts if earlier else {})
        self._unstarted: dict[int, _Unstarted] = {position: _Unstarted() for position in new}
        if earlier:
            self._unstarted.update({p: replace(each) for p, each in earlier._unstarted.items()})

    def of(self, position: int) -> int:
        """Return the count that a parameter's next step will find."""
        if position in self._unstarted:
            self._settle(position, self._scalars.global_step)
        return int(self._counts[position].read()) if position in self._counts else 0

    def before_a_step(self) -> None:
        if self._is_due:
            step, self._is_due = self._scalars.global_step, False
            for position, each in list(self._unstarted.items()):
                self._settle(position, step)
                each.was_written = each.is_watched = False

    def written(self, entry: StateEntry) -> None:
        """Take note that the user has written an entry."""
        if entry.role is Role.COUNT:
            self.given([entry.position])
        elif entry.role.is_the_rules and entry.position in self._unstarted:
            self._unstarted[entry.position].was_written = self._is_due = True
            self._settle(entry.position, self._scalars.global_step)

    def given(self, positions: Iterable[int]) -> None:
        """Take note that these parameters' counts were written or loaded."""
        for position in positions:
            self._unstarted.pop(position, None)
            self._show_in_counters(position)

    def accept_counters(self) -> None:
        """Keep the next step from taking the counters' values for a new count."""
        if self._counters:
            transfer.write(self._scalars[COUNTERS_LEFT], self._sum_of_counters())

    def _settle(self, position: int, step: int) -> None:
        each, count = self._unstarted[position], self._counts[position]
        if step == each.count:
            return
        watched = self._state[position] if each.is_watched else ()
        if count.read() != each.count:
            del self._unstarted[position]
        elif each.was_written or any(np.any(entry.read() != entry.first) for entry in watched):
            each.count = max(step, 0)
            count.write(each.count)
            self._show_in_counters(position)

    def _show_in_counters(self, position: int) -> None:
        """The first parameter's count stands for all, unless the counters were written too."""
        if not self._counters or position != min(self._counts):
            return
        if self._sum_of_counters() == self._scalars[COUNTERS_LEFT].asnumpy():
            count = int(self._counts[position].read())
            for name, beta in self._counters.items():
                power = count if beta is None else float(np.float32(beta)) ** count
                transfer.write(self._scalars[name], power)
            self.accept_counters()

    def _sum_of_counters(self) -> np.ndarray:
        total = sum(self._scalars[name].asnumpy().item() for name in self._counters)
        return np.array(total, self._scalars.initial[COUNTERS_LEFT].dtype)
