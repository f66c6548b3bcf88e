"""Holds signals back while a change is half done."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_SIGNALS = tuple(signal.Signals)


@contextlib.contextmanager
def signals_held(*fatal: signal.Signals) -> Iterator[None]:
    """Run Python's signal handlers only when the block ends, and delay the `fatal` signals too.

    So a handler that saves or raises finds a whole step. Blocking the signals would not do:
    another thread would take them, and Python would still run the handler here.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {
        each: found
        for each in _SIGNALS
        if callable(found := signal.getsignal(each)) or each in fatal
    }
    held: list[tuple[signal.Signals, FrameType | None]] = []
    is_open = True

    def deliver(number: signal.Signals, frame: FrameType | None) -> None:
        if callable(handler := handlers[number]):
            handler(number, frame)
        else:
            signal.signal(number, handler or signal.SIG_DFL)
            signal.raise_signal(number)

    def hold(number: int, frame: FrameType | None) -> None:
        if is_open:
            held.append((signal.Signals(number), frame))
        else:  # A handler that was put back first has raised before this one's turn.
            deliver(signal.Signals(number), frame)

    try:
        for each in handlers:
            signal.signal(each, hold)
        yield
    finally:
        is_open = False
        for each, handler in handlers.items():
            if signal.getsignal(each) is hold:
                signal.signal(each, handler or signal.SIG_DFL)
        with contextlib.ExitStack() as calls:  # Each runs, even after one that raises.
            for each, frame in reversed(held):
                calls.callback(deliver, each, frame)
