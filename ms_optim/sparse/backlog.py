"""Runs updates in order on a thread of their own, and bounds how many may be waiting."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Backlog:
    """An executor's thread is joined at exit, in a child process too, so nothing is lost."""

    def __init__(self) -> None:
        self._owner: int | None = None

    def submit(self, function: Callable[..., None], *arguments: object) -> None:
        if self._owner != os.getpid():  # A forked child has none of its parent's threads.
            self._executor = ThreadPoolExecutor(1, "ms_optim-rows")
            self._pending: deque[Future[None]] = deque()
            self._lock = threading.Lock()
            self._owner = os.getpid()
        self._pending.append(self._executor.submit(function, *arguments))

    def shorten_to(self, length: int) -> None:
        """Wait for the oldest. One that failed raises here, once."""
        if self._owner is None or self._owner != os.getpid():
            return
        with self._lock:
            while len(self._pending) > length:
                self._pending[0].exception()  # It stays listed if Ctrl-C ends the wait.
                self._pending.popleft().result()
