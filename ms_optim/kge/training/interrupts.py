"""Delays Ctrl-C and the like until a run has been written to the disk."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

ENDING_SIGNALS = tuple(x for x in signal.Signals if x.name in ("SIGINT", "SIGTERM", "SIGHUP"))

# Wrappers such as `timeout` send a signal twice, and so does a hasty hand.
_SECONDS_BEFORE_CTRL_C_INSISTS = 5

_Handler = Callable[[int, FrameType | None], object] | int | None


class Interrupts:
    """Holds the first ending signal from `hold` to `close`, which passes it to its own handler."""

    def __init__(self) -> None:
        self._handlers: dict[signal.Signals, _Handler] = {}
        self._held: int | None = None
        self._since = 0.0

    @property
    def is_pending(self) -> bool:
        return self._held is not None

    def hold(self) -> None:
        if self._handlers or threading.current_thread() is not threading.main_thread():
            return
        for each in ENDING_SIGNALS:
            if signal.getsignal(each) != signal.SIG_IGN:  # As under `nohup`.
                self._handlers[each] = signal.signal(each, self._receive)

    def close(self) -> None:
        while self._handlers:
            each, handler = self._handlers.popitem()
            signal.signal(each, handler or signal.SIG_DFL)
        held, self._held = self._held, None
        if held is not None:
            signal.raise_signal(held)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self._held is None:
            self._held, self._since = number, time.monotonic()
        elif (
            number == signal.SIGINT
            and time.monotonic() - self._since > _SECONDS_BEFORE_CTRL_C_INSISTS
        ):
            self._held = None
            raise KeyboardInterrupt
