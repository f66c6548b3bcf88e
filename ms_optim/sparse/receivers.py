"""Turn a table's tickets into its batch of rows, and tell the step the rows' squared norm."""

from __future__ import annotations

import weakref

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim._mindspore import wait_for_queued_ops
from ms_optim.backends import cuda, memory, transfer
from ms_optim.backends.fused.launch import PythonLaunch
from ms_optim.backends.fused.launcher import Buffer
from ms_optim.backends.generated import EagerCell
from ms_optim.backends.gradients import WhileCompiling
from ms_optim.checkpoints.saved import StateError
from ms_optim.compiler.statistics import ATTEMPTS
from ms_optim.engine.callbacks import python_op
from ms_optim.engine.ranks.job import RankError, Ranks, ranks_met
from ms_optim.engine.ranks.rounds import Rounds, total
from ms_optim.engine.ranks.rounds_in_graph import RoundsCell
from ms_optim.sparse.batches import Waiting, summed_batch
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.mailbox import Batch, Mailbox
from ms_optim.sparse.pooling import Pool
from ms_optim.sparse.rows.grouping import Grouping
from ms_optim.sparse.tickets import check_tickets
from ms_optim.state.scalars import Scalars


class Receiver(EagerCell):
    """Takes a table's rows in each call, and keeps them until the accumulation window closes."""

    _mailbox: Mailbox

    def __init__(
        self, squares: ms.Parameter, accumulate: int, scalars: Scalars, **more: object
    ) -> None:
        super().__init__(
            squares=squares,
            # Without accumulation any count will do, since none is read.
            calls=scalars["accumulated_calls" if accumulate > 1 else "global_step"],
            _accumulate=accumulate,
            _needs_norm="grad_norm" in scalars or ATTEMPTS in scalars,
            **more,
        )

    def _open_lookups(self) -> list[Batch]:
        raise NotImplementedError

    def _reopen(self, batch: Batch) -> None:
        raise NotImplementedError

    def read_window(self) -> np.ndarray:
        """Return the open window in float64: each id, followed by its gradient row.

        The first line has the id -1 and stands for nothing, so that the array is never empty.
        """
        ids, rows = self._mailbox.joined(self._open_lookups() if self.calls.asnumpy() else [])
        lines = np.zeros((1 + ids.size, 1 + rows.shape[1]))
        lines[0, 0], lines[1:, 0], lines[1:, 1:] = -1, ids, rows
        return lines

    def check_window(self, key: str, lines: np.ndarray) -> None:
        height, width = self._mailbox.shape
        if lines.ndim != 2 or lines.shape[1] != 1 + width or lines.dtype != np.float64:
            raise StateError(
                f"{key!r} must be float64 of shape (n, {1 + width}), "
                f"got {lines.dtype} of shape {lines.shape}"
            )
        ids = lines[1:, 0]
        if not np.all((ids >= 0) & (ids < height) & (ids == ids.round())):
            raise StateError(f"the first column of {key!r} must hold ids from 0 to {height - 1}")

    def write_window(self, lines: np.ndarray) -> None:
        self._reopen((lines[1:, 0].astype(np.int64), lines[1:, 1:].astype(np.float32, order="C")))


class HostReceiver(Receiver):
    """Leaves the batch in `waiting`. Under data parallelism it has the other ranks' rows too."""

    pooling: _Pooling  # Made once a step finds the parallel mode set.

    def __init__(
        self,
        pool: Pool,
        waiting: Waiting,
        squares: ms.Parameter,
        accumulate: int,
        scalars: Scalars,
    ) -> None:
        super().__init__(
            squares,
            accumulate,
            scalars,
            op=python_op(self._receive, (1,), squares.dtype),
            _mailbox=pool.mailbox,
            _pool=pool,
            _waiting=waiting,
            _wide=memory.DTYPE_NAMES[squares.dtype],
            _window=[],
        )
        pools = weakref.WeakMethod(self._pools)  # MindSpore may keep a primitive for good.
        self.__dict__["pools_in_graph"] = WhileCompiling(lambda *_: pools()())  # type: ignore[misc]

    def construct(self, tickets: ms.Tensor) -> ms.Tensor:
        if self.pools_in_graph(tickets):
            return ops.assign(self.squares, self.pooling(tickets, self.calls + 0))
        return ops.assign(self.squares, self.op(tickets, self.calls + 0))

    def __call__(self, tickets: ms.Tensor) -> None:
        calls = self.calls.asnumpy() if self._accumulate > 1 else 0
        receive = self.pooling if self._pools() else self._receive
        squares = receive(memory.to_numpy(tickets), calls)
        if self._needs_norm or self.squares.asnumpy().item():  # Or it is 0 already.
            transfer.write(self.squares, squares)

    def _open_lookups(self) -> list[Batch]:
        return self._window

    def _reopen(self, batch: Batch) -> None:
        wait_for_queued_ops()
        self._window[:] = [batch]

    def _pools(self) -> bool:
        ranks = self._pool.ranks()
        if ranks is not None and "pooling" not in self.__dict__:
            self._pool.check_copies(ranks)
            self.__dict__["pooling"] = _Pooling(self, ranks)
        return ranks is not None

    def _receive(self, tickets: np.ndarray, calls: np.ndarray | int) -> np.ndarray:
        return self._leave(*self._due(self._pool.collect_alone(tickets), calls))

    def _due(self, lookups: list[Batch], calls: np.ndarray | int) -> Batch:
        """Add lookups to the window, and return its rows if this call closes it."""
        calls = np.asarray(calls).item() if self._accumulate > 1 else 0
        self._window[:] = [*(self._window if calls else ()), *lookups]
        return self._mailbox.joined(self._window if calls + 1 >= self._accumulate else [])

    def _leave(self, ids: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Leave a batch waiting, and return its squared norm."""
        self._waiting.ids, self._waiting.gradients = ids, gradients
        if not (ids.size and self._needs_norm):
            return np.zeros(1, self._wide)
        with np.errstate(all="ignore"):
            return np.array([np.square(summed_batch(ids, gradients)[1]).sum()], self._wide)


class _Pooling(EagerCell):
    """Does a `HostReceiver`'s work with the rows of all ranks, and gives their squared norm.

    Rows are exchanged in every call, so an open window is the same on all ranks, and any can save
    it. That is why, with accumulation, a divided table's rows go to all and not to their owners.
    """

    def __init__(self, receiver: HostReceiver, ranks: Ranks) -> None:
        height, width = receiver._mailbox.shape
        task = f"pooling the gradient rows of a table of {height} by {width}"
        super().__init__(
            claim=python_op(self._claim, (1,), ms.int32, ordered=True),
            rounds=RoundsCell(ranks, task, self._pooled, lambda _: [1], receiver.squares.dtype),
            _receiver=receiver,
            _ranks=ranks,
        )

    def construct(self, tickets: ms.Tensor, calls: ms.Tensor) -> ms.Tensor:
        return self.rounds(self.claim(tickets, calls))

    def __call__(self, tickets: np.ndarray, calls: np.ndarray | int) -> np.ndarray:
        return self.rounds.on_host(self._claim(tickets, calls))

    def _claim(self, tickets: np.ndarray, calls: np.ndarray | int) -> np.ndarray:
        self.__dict__["_claimed"] = self._receiver._pool.claim(tickets, self._ranks)
        return np.array(calls, np.int32).reshape(1)

    def _pooled(self, calls: np.ndarray) -> Rounds[np.ndarray]:
        receiver, ranks, claim = self._receiver, self._ranks, self.__dict__.pop("_claimed")
        is_divided = receiver._pool.is_divided
        to_owners = is_divided and receiver._accumulate == 1
        batch, has_rows = yield from receiver._pool.pooled(claim, ranks, to_owners)
        ids, rows = receiver._due([batch], calls)
        if not is_divided:
            return receiver._leave(ids, rows)
        receiver._waiting.is_elsewhere = has_rows if to_owners else ids.size > 0
        is_own = ids % ranks.count == ranks.own
        squares = receiver._leave(ids[is_own] // ranks.count, rows[is_own])
        return (yield from total(squares)) if receiver._needs_norm else squares


class DeviceReceiver(Receiver):
    """Leaves the batch in `grouping`."""

    _mailbox: DeviceMailbox

    def __init__(
        self,
        pool: Pool,
        grouping: Grouping,
        squares: ms.Parameter,
        accumulate: int,
        scalars: Scalars,
    ) -> None:
        window = cuda.Memory(16, devices.current().stream())
        super().__init__(
            squares, accumulate, scalars, _mailbox=pool.mailbox, _grouping=grouping, _window=window
        )
        fixed = self.calls, scalars["veto"], squares
        self.__dict__["launch"] = PythonLaunch(self._receive, fixed)

    def construct(self, tickets: ms.Tensor) -> ms.Tensor:
        wide = tickets if tickets.dtype == ms.float32 else ops.cast(tickets, ms.float32)
        return self.launch(wide)

    def _open_lookups(self) -> list[Batch]:
        return self._mailbox.read_window(self._window)

    def _reopen(self, batch: Batch) -> None:
        wait_for_queued_ops()
        self._mailbox.write_window(self._window, batch, devices.current().stream())

    def _receive(self, buffers: list[Buffer], stream: int | None) -> None:
        if ranks_met().count > 1:
            raise RankError(
                "this sparse embedding keeps its gradient rows on one GPU, since it was first used "
                "before the ranks met; call mindspore.communication.init() before you build it"
            )
        calls, veto, squares, tickets, _ = buffers
        check_tickets(tickets.shape)
        counted_at = calls.address if self._accumulate > 1 else 0
        rest = [tickets.address, counted_at, veto.address, squares.address, self._accumulate]
        self._mailbox.queue_collect(self._grouping, self._window, rest, self._needs_norm, stream)
