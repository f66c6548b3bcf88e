"""Turn a table's tickets into its batch of rows, and tell the step the rows' squared norm."""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim.backends import cuda, memory, transfer
from ms_optim.backends.fused.launch import PythonLaunch
from ms_optim.backends.fused.launcher import Buffer
from ms_optim.backends.generated import EagerCell
from ms_optim.sparse.batches import Waiting, summed_batch
from ms_optim.sparse.callbacks import python_op
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.mailbox import Mailbox, check_tickets
from ms_optim.sparse.rows.grouping import Grouping
from ms_optim.state.scalars import Scalars


class _Receiver(EagerCell):
    def __init__(
        self, squares: ms.Parameter, accumulate: int, scalars: Scalars, **more: object
    ) -> None:
        super().__init__(
            squares=squares,
            # Without accumulation any count will do, since none is read.
            calls=scalars["accumulated_calls" if accumulate > 1 else "global_step"],
            _accumulate=accumulate,
            _needs_norm="grad_norm" in scalars,
            **more,
        )


class HostReceiver(_Receiver):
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


class DeviceReceiver(_Receiver):
    """Leaves the batch in `grouping`."""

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

    def _receive(self, buffers: list[Buffer], stream: int | None) -> None:
        calls, veto, squares, tickets, _ = buffers
        check_tickets(tickets.shape)
        counted_at = calls.address if self._accumulate > 1 else 0
        rest = [tickets.address, counted_at, veto.address, squares.address, self._accumulate]
        self._mailbox.queue_collect(self._grouping, self._window, rest, self._needs_norm, stream)
