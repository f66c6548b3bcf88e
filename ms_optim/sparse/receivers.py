"""Turn a table's tickets into its batch of rows, and tell the step the rows' squared norm."""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim._mindspore import wait_for_queued_ops
from ms_optim.backends import cuda, memory, transfer
from ms_optim.backends.fused.launch import PythonLaunch
from ms_optim.backends.fused.launcher import Buffer
from ms_optim.backends.generated import EagerCell
from ms_optim.checkpoints.saved import StateError
from ms_optim.compiler.statistics import ATTEMPTS
from ms_optim.sparse.batches import Waiting, summed_batch
from ms_optim.sparse.callbacks import python_op
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.mailbox import Batch, Mailbox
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
    """Leaves the batch in `waiting`."""

    def __init__(
        self,
        mailbox: Mailbox,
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
            _mailbox=mailbox,
            _waiting=waiting,
            _wide=memory.DTYPE_NAMES[squares.dtype],
            _window=[],
        )

    def construct(self, tickets: ms.Tensor) -> ms.Tensor:
        return ops.assign(self.squares, self.op(tickets, self.calls + 0))

    def __call__(self, tickets: ms.Tensor) -> None:
        calls = self.calls.asnumpy() if self._accumulate > 1 else 0
        squares = self._receive(memory.to_numpy(tickets), calls)
        if self._needs_norm or self.squares.asnumpy().item():  # Or it is 0 already.
            transfer.write(self.squares, squares)

    def _open_lookups(self) -> list[Batch]:
        return self._window

    def _reopen(self, batch: Batch) -> None:
        wait_for_queued_ops()
        self._window[:] = [batch]

    def _receive(self, tickets: np.ndarray, calls: np.ndarray | int) -> np.ndarray:
        calls = np.asarray(calls).item() if self._accumulate > 1 else 0
        lookups = self._mailbox.collect(tickets)
        self._window[:] = [*(self._window if calls else ()), *lookups]
        is_due = calls + 1 >= self._accumulate
        ids, gradients = self._mailbox.joined(self._window if is_due else [])
        self._waiting.ids, self._waiting.gradients = ids, gradients
        if not (ids.size and self._needs_norm):
            return np.zeros(1, self._wide)
        with np.errstate(all="ignore"):
            return np.array([np.square(summed_batch(ids, gradients)[1]).sum()], self._wide)


class DeviceReceiver(Receiver):
    """Leaves the batch in `grouping`."""

    _mailbox: DeviceMailbox

    def __init__(
        self,
        mailbox: DeviceMailbox,
        grouping: Grouping,
        squares: ms.Parameter,
        accumulate: int,
        scalars: Scalars,
    ) -> None:
        window = cuda.Memory(16, devices.current().stream())
        super().__init__(
            squares, accumulate, scalars, _mailbox=mailbox, _grouping=grouping, _window=window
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
        calls, veto, squares, tickets, _ = buffers
        check_tickets(tickets.shape)
        counted_at = calls.address if self._accumulate > 1 else 0
        rest = [tickets.address, counted_at, veto.address, squares.address, self._accumulate]
        self._mailbox.queue_collect(self._grouping, self._window, rest, self._needs_norm, stream)
