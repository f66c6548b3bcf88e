"""Which parameters are idle: frozen, and never trained. An Engine keeps no room for their state.

When that changes, the optimizer builds another Engine before its next step.
"""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import TYPE_CHECKING

from ms_optim._mindspore import requires_grad
from ms_optim.compiler.rule import MASTER_STATE
from ms_optim.settings.request import Request
from ms_optim.state.entries import StateEntry
from ms_optim.state.idle import IdleEntry

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine


def idle_in(request: Request, earlier: Engine | None) -> frozenset[int]:
    """Return the positions that are idle in an Engine which goes on from `earlier`."""
    if request.keeps_all_state:
        return frozenset()
    known = len(earlier.request.parameters) if earlier else 0
    new = (at for at in request.dense if at >= known)
    frozen = frozenset(at for at in new if not requires_grad(request.parameters[at][1]))
    return frozen | earlier.idle.due() if earlier else frozen


class Idle:
    """Watches an Engine's parameters for freezing before the first step, and for thawing."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self.positions = engine, engine.idle_positions
        self.is_replaced = threading.Event()  # By an Engine that differs in nothing else.
        self._weights = [engine.weights[at] for at in self.positions]
        self._holding: set[int] = set()
        self._entries: dict[int, list[StateEntry]] = defaultdict(list)
        for entry in engine.entries:
            self._entries[entry.position].append(entry)
        may_change = not (engine.request.keeps_all_state or engine.surroundings.has_stepped)
        self._unstarted = set(engine.request.dense) - self.positions if may_change else set()

    @property
    def may_change(self) -> bool:
        return bool(self.positions or self._unstarted)

    @property
    def holding(self) -> set[int]:
        """The idle positions that were given state, as by a checkpoint in which they trained."""
        engine = self._engine
        while engine.idle_writes:
            at = engine.idle_writes.pop()
            entries = (each for each in self._entries[at] if isinstance(each, IdleEntry))
            # Ranks must agree, and each sees only its own part of the values.
            if engine.counts.of(at) or (not engine.runs and any(e.waiting for e in entries)):
                self._holding.add(at)
        return self._holding

    def due(self) -> frozenset[int]:
        """Return the positions that should be idle now."""
        weights = self._engine.weights
        frozen = {at for at in self._unstarted if not requires_grad(weights[at])}
        self._unstarted -= {at for at in frozen if not self._is_untouched(at)}
        kept = (at for at in self.positions - self.holding if not requires_grad(weights[at]))
        return frozenset(kept) | (frozen & self._unstarted)

    @property
    def is_outdated(self) -> bool:
        if self.positions:
            self._engine.copies.write_back()
        if self._unstarted and (
            self.positions or not all(map(requires_grad, self._engine.weights))
        ):
            return self.due() != self.positions
        return bool(self.holding) or any(map(requires_grad, self._weights))

    def before_a_step(self) -> None:
        self._engine.surroundings.has_stepped = True
        self._unstarted.clear()
        if any(map(requires_grad, self._weights)):
            raise RuntimeError(
                "a parameter has thawed, and this way of running the step has made no room for its "
                "state; call the optimizer itself, as in opt(gradients)"
            )

    def _is_untouched(self, position: int) -> bool:
        engine = self._engine
        if engine.counts.of(position) or engine.accumulated_calls:
            return False
        state = (each for each in self._entries[position] if each.role.is_the_rules and each.shape)
        return bool(engine.runs) or all(each.is_first(each.read_own()) for each in state)


def inherit(entry: StateEntry, earlier: StateEntry) -> bool:
    """Give an entry the earlier Engine's value. Returns False if it is to have its first value."""
    if isinstance(earlier, IdleEntry):
        if earlier.waiting:
            entry.write_own(earlier.waiting[0])
        return bool(earlier.waiting)
    # The master of a weight that never trained is that weight, or an older one.
    if not (isinstance(entry, IdleEntry) and entry.attribute == MASTER_STATE.attribute):
        entry.take_over(earlier)
    return True
