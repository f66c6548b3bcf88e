"""Each parameter's count of updates, which is the `t` of its rule.

The count is the parameter's own, whatever `global_step` is set to. The one exception is a run that
is restored by hand: if a rule's state is written from outside and the count is not, the count moves
with `global_step` until the next update.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ms_optim.backends import transfer
from ms_optim.backends.layout import Layout
from ms_optim.backends.region import Region
from ms_optim.compiler.step import FOLLOWS, MISSED, UPDATES, updates_so_far
from ms_optim.language import host, nodes
from ms_optim.language.symbols import Symbol
from ms_optim.state.entries import Role, Stored
from ms_optim.state.scalars import Scalars

_STEP = nodes.load(nodes.Slot("step", nodes.Level.STEP))
_SAMPLE = 4096  # Leading elements that tell whether an op has written to a piece of state.


def _sample(entry: Stored) -> bytes:
    [place] = entry.places.values()
    assert isinstance(place, Region)
    span = slice(place.span.start, min(place.span.stop, place.span.start + _SAMPLE))
    return transfer.read(place.buffer, span).tobytes()


def _decides_the_count(entry: Stored) -> bool:
    return entry.role.is_the_rules or MISSED in entry.places


def _is_watched(entry: Stored) -> bool:
    """State that all tensors share moves while one's count stands still, so it tells nothing."""
    return _decides_the_count(entry) and entry.is_aliased and not entry.is_common


class Counts:
    def __init__(self, layout: Layout, scalars: Scalars, new: Iterable[Stored]) -> None:
        """`new` is state that still has its first value."""
        self._layout, self._scalars = layout, scalars
        self._given: dict[int, int] = {}  # Counts that were themselves written.
        self._shown: dict[int, int] = {}  # Counts that were handed out, as they were then.
        self._may_follow = True
        # Ops write past Python. So state that is new or was handed out is compared, before the
        # next step, with what it held at that count: its first value, or a sample.
        self.watched: dict[Stored, tuple[int, bytes | None]] = {
            entry: (0, None) for entry in new if _is_watched(entry) and MISSED not in entry.places
        }

    def _own(self, member: int) -> int:
        return int(self._layout.region(member, UPDATES).read()[0])

    def now(self) -> np.ndarray:
        """Of every parameter, as the next step will find them."""
        self._notice_writes()
        given = {nodes.load(slot): self._layout.column(slot) for slot in (UPDATES, MISSED, FOLLOWS)}
        step = {_STEP: float(self._scalars.global_step)}
        return host.evaluate(updates_so_far(Symbol(_STEP)).node, {**given, **step}).astype(np.int32)

    def of(self, member: int) -> int:
        self.settle()
        return self._own(member)

    def settle(self) -> None:
        """Bring the stored counts up to date, for a reader."""
        self._notice_writes()
        if self._may_follow:
            self._may_follow = bool(self._layout.column(FOLLOWS).any())
            counts = self.now()
            self._layout.set_column(UPDATES, counts)
            self._shown = {member: int(counts[member]) for member in self._shown}

    def before_a_step(self) -> None:
        self._notice_writes()
        self.watched, self._shown = {}, {}

    def loaded(self, counts: np.ndarray) -> None:
        self._layout.set_column(UPDATES, counts)
        self._layout.set_column(MISSED, self._scalars.global_step - counts)
        self._layout.set_column(FOLLOWS, np.zeros_like(counts))
        self.watched, self._given, self._shown = {}, {}, {}

    def handed_out(self, entry: Stored) -> None:
        if entry.role is Role.COUNT:
            self._shown.setdefault(entry.member, self._own(entry.member))
        elif _is_watched(entry):
            count = self._own(entry.member)
            if self.watched.get(entry, (None,))[0] != count:
                self.watched[entry] = count, _sample(entry)

    def written(self, entry: Stored) -> None:
        if entry.role is Role.COUNT:
            self._take_as_given(entry.member)
        elif _decides_the_count(entry):
            self._follow(entry.member, self._given.get(entry.member) != self._own(entry.member))

    def _take_as_given(self, member: int) -> None:
        self._given[member] = self._shown[member] = self._own(member)
        self._follow(member, False)

    def _follow(self, member: int, follows: bool) -> None:
        self._layout.region(member, FOLLOWS).write(np.array([follows], np.int32))
        self._may_follow |= follows

    def _notice_writes(self) -> None:
        if not (self.watched or self._shown):
            return
        counts = self._layout.column(UPDATES)
        for member in [member for member, count in self._shown.items() if count != counts[member]]:
            self._take_as_given(member)
        if self._scalars.global_step == self._last_step(counts):  # Following would change nothing.
            return
        watched = {e: was for e, (count, was) in self.watched.items() if count == counts[e.member]}
        changed = {
            entry
            for entry, was in watched.items()
            if (np.any(entry.read() != entry.first) if was is None else _sample(entry) != was)
        }
        # A sample can miss a change, but a run is not taken back for some of its layers only.
        for entry in watched if changed else ():
            if entry in changed or counts[entry.member]:
                self.written(entry)
                del self.watched[entry]

    def _last_step(self, counts: np.ndarray) -> int | None:
        """`global_step` after the last update, unless `missed_steps` has been written since."""
        steps = set((counts + self._layout.column(MISSED)).tolist())
        return steps.pop() if len(steps) == 1 else None
