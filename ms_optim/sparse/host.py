"""A table in host memory, which may be shared between processes and updated asynchronously."""

from __future__ import annotations

import contextlib
import os
import platform
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ms_optim.backends.fallback import fused_or_none
from ms_optim.language.rule import Settings
from ms_optim.protocols import Tensor
from ms_optim.settings import checks
from ms_optim.sparse.batches import Ids, check_gradients, gradient_array, id_array
from ms_optim.sparse.pages import SharedArrays, first_state, start_state
from ms_optim.sparse.rows.kernel import HostKernel, described
from ms_optim.sparse.rows.on_host import NumpyUpdate
from ms_optim.sparse.table import Table, weight_array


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


_Storage = SharedArrays | list[np.ndarray]
_Pickled = tuple[tuple[tuple[int, ...], type, str, Settings, int], _Storage]


class HostTable(Table):
    """An embedding table and its optimizer's state, in NumPy arrays that no device holds.

    Gather rows, compute their gradients anywhere, and hand those to `update`.

    With `shared=True`, pass the table as an argument of a `multiprocessing.Process`, spawned or
    forked. Two updates of one row, or of `step`, can then overwrite each other. The memory has no
    name and ends with its last process, even one that is killed.

    With `staleness=k`, `gather` may miss `k` updates; bad ids still raise at the call. Pending
    updates are applied first by `flush()`, `weights`, `state`, `step`, `read_rows`, `state_dict()`,
    saving a checkpoint, and a normal exit. Each process flushes only its own updates, so let all
    flush before one of them evaluates or saves.

    Args:
        weights: A float32 array of shape (rows, width), which may be a `numpy.memmap`. It is
            updated in place, unless `shared` copies it.
        optimizer: The class whose rule updates a row, such as `ms_optim.Adagrad`.
        shared: Keep everything in memory that `multiprocessing` shares with the processes that
            are given this table. They update it without locks.
        staleness: How many of a process's updates may still be pending when `update` returns.
            Above 0, a thread applies them.
        backend: `"fused"`, `"primitive"` (NumPy here) or `"auto"`.
        **settings: The class's arguments. A schedule counts calls of `update`.

    Examples:
        >>> weights = np.ones((3, 2), np.float32)
        >>> table = ms_optim.sparse.HostTable(weights, ms_optim.SGD, learning_rate=0.5)
        >>> table.update([0, 0], [[1, 0], [1, 1]])
        >>> print(table.gather([0, 1]).tolist())
        [[0.0, 0.5], [1.0, 1.0]]
    """

    def __init__(
        self,
        weights: np.ndarray | Tensor,
        optimizer: type,
        *,
        shared: bool = False,
        staleness: int = 0,
        backend: str = "auto",
        **settings: object,
    ) -> None:
        weights = weight_array(weights)
        self._configure(weights.shape, optimizer, backend, settings, staleness)
        if checks.flag("shared", shared):
            layout = [(self._rule.shape_of(slot), slot.dtype) for slot in self._rule.slots]
            self._attach(SharedArrays([*layout, ((1,), "int64")]))
            self._arrays[0][...] = weights
            start_state(self._rule, self._arrays[1:])
        elif weights.flags.c_contiguous and weights.flags.writeable:
            self._attach([weights, *first_state(self._rule), np.zeros(1, np.int64)])
        else:
            raise ValueError("weights must be writable and C-contiguous; pass weights.copy()")

    def _configure(
        self,
        shape: tuple[int, ...],
        optimizer: type,
        backend: str,
        settings: Settings,
        staleness: int,
    ) -> None:
        super().__init__(shape, optimizer, backend, settings)
        self._configuration = (shape, optimizer, backend, settings)
        self.staleness = staleness
        self._backlog = Backlog()
        fused = fused_or_none(self._requested, lambda: HostKernel(self._rule))
        self._kernel = fused or NumpyUpdate(self._rule)

    def _attach(self, storage: _Storage) -> None:
        self._storage = storage
        *self._arrays, self._count = storage if isinstance(storage, list) else storage.arrays
        addresses = [array.ctypes.data for array in self._arrays]
        self._places = described(self._rule, addresses), self._inputs.ctypes.data

    def __getstate__(self) -> _Pickled:
        self.flush()
        return (*self._configuration, self.staleness), self._storage

    def __deepcopy__(self, memo: dict[int, object]) -> HostTable:
        _, optimizer, backend, settings = self._configuration
        options: Settings = {"shared": isinstance(self._storage, SharedArrays), **settings}
        twin = HostTable(
            np.array(self.weights), optimizer, staleness=self.staleness, backend=backend, **options
        )
        for ours, theirs in zip((*self._arrays, self._count), (*twin._arrays, twin._count)):
            theirs[...] = ours
        return twin

    def __setstate__(self, state: _Pickled) -> None:
        self._configure(*state[0])
        self._attach(state[1])

    @property
    def backend(self) -> str:
        """`"fused"` or `"primitive"`: which one runs."""
        return "fused" if isinstance(self._kernel, HostKernel) else "primitive"

    @property
    def _file(self) -> tuple[str, int, int, int] | None:
        """Identify the place in a file that the weights are written to, if there is one."""
        weights = self._arrays[0]
        if not isinstance(weights, np.memmap) or weights.filename is None or weights.mode == "c":
            return None
        with contextlib.suppress(OSError):  # A file that was deleted is this process's alone.
            status = os.stat(weights.filename)
            return platform.node(), status.st_dev, status.st_ino, weights.offset
        return None

    @property
    def staleness(self) -> int:
        return self._staleness

    @staleness.setter
    def staleness(self, value: int) -> None:
        self._staleness: int = checks.integer(at_least=0)("staleness", value)

    @property
    def weights(self) -> np.ndarray:
        """The table's own memory, once pending updates are in."""
        self.flush()
        return self._arrays[0]

    @property
    def state(self) -> dict[str, np.ndarray]:
        """The state's own memory by name, once pending updates are in."""
        return {name: array for name, array in self._named_arrays().items() if name != "weights"}

    def gather(self, ids: Ids) -> np.ndarray:
        """A copy of the rows, of shape `ids.shape + (width,)`. It waits for no pending update."""
        return np.asarray(self._arrays[0]).take(id_array(ids, self.shape[0]), 0)

    def update(self, ids: Ids, gradients: object) -> None:
        """Apply the rule once to each row in `ids`, given a gradient row for each id."""
        self._update_at(None, ids, gradients)

    def _update_at(self, rate: float | None, ids: Ids, gradients: object) -> None:
        """Update at this rate, or with None at the table's own."""
        ids, gradients = id_array(ids, self.shape[0]), gradient_array(gradients)
        check_gradients(gradients.shape, ids, self.shape[1])
        if self._staleness:
            self._backlog.submit(self._apply, ids.copy(), gradients.copy(), rate)
            self._backlog.shorten_to(self._staleness)
        else:
            self.flush()
            self._apply(ids, gradients, rate)

    def flush(self) -> None:
        """Wait until every update that this process has asked for is in the table."""
        self._backlog.shorten_to(0)

    def _apply(self, ids: np.ndarray, gradients: np.ndarray, rate: float | None = None) -> None:
        self._set_inputs(rate)
        if isinstance(self._kernel, HostKernel):
            self._kernel.update(*self._places, ids, gradients.ctypes.data)
        else:
            self._kernel.update(self._arrays, self._inputs, ids, gradients)
        self._count[0] += 1

    def _arrays_on_host(self) -> list[np.ndarray]:
        return self._arrays
