"""The state of idle parameters, which are frozen and have never trained. It takes no memory."""

from __future__ import annotations

from dataclasses import dataclass, field

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.state.entries import StateEntry


@dataclass(frozen=True, eq=False)
class IdleEntry(StateEntry):
    """State that no buffer has room for. It reads as its first value, until it is written.

    What is written then waits on the host, for the Engine that has room for it.
    """

    written: set[int] = field(default_factory=set)  # It adds its position, at each write.
    waiting: list[np.ndarray] = field(default_factory=list)  # The one array, if there is any.

    @property
    def is_aliased(self) -> bool:
        return False

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for each in self.waiting)

    def on_device(self) -> ms.Tensor | None:
        self.require_whole()
        return None

    def read_own(self) -> np.ndarray:
        if self.waiting:
            return self.waiting[0].copy()
        values = memory.zeros(self.own.stop - self.own.start, self.dtype)
        if not self.is_first(values):
            values[:] = self.own_first
        return values

    def write_own(self, flat: np.ndarray) -> None:
        self.waiting[:] = [] if self.is_first(flat) else [np.array(flat, self.dtype)]
        self.written.add(self.position)

    def take_over(self, earlier: StateEntry) -> None:
        self.write_own(earlier.read_own())
