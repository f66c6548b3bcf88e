"""Turn a table's tickets into its batch of rows, and into a stand-in gradient for the engine.

`receiver(tickets)` gives the stand-in and its value, which is 0 if no row is to be updated. With
the rows' norm as that value, it counts in the global norm and the finite check as the rows would.
"""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim.backends import cuda, memory
from ms_optim.backends.fused.launch import PythonLaunch
from ms_optim.backends.fused.launcher import Buffer
from ms_optim.backends.generated import EagerCell
from ms_optim.language.rule import Settings
from ms_optim.sparse.batches import SMALLEST_NORM, Waiting, summed_batch
from ms_optim.sparse.callbacks import python_op
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.grouping import Grouping
from ms_optim.sparse.mailbox import TICKETS, Mailbox, check_tickets
from ms_optim.state.scalars import Scalars


def _stand_in(value: float) -> np.ndarray:
    gradient = np.zeros(TICKETS, np.float32)
    gradient[0] = value
    return gradient


def _calls(scalars: Scalars, options: Settings) -> ms.Parameter:
    """The count of this window's calls. Without accumulation any will do, since none is read."""
    return scalars["accumulated_calls" if options["accumulate"] > 1 else "global_step"]


class HostReceiver(EagerCell):
    """Leaves the batch in `waiting`."""

    def __init__(
        self, mailbox: Mailbox, waiting: Waiting, options: Settings, scalars: Scalars
    ) -> None:
        wide = memory.held_as("float64")
        dtypes = ms.float32, memory.DTYPES[wide]
        super().__init__(
            op=python_op(self._receive_in_graph, ((TICKETS,), (1,)), dtypes),
            calls=_calls(scalars, options),
            _mailbox=mailbox,
            _waiting=waiting,
            _options=options,
            _scalars=scalars,
            _wide=wide,
            _window=[],
            _usual=ms.Tensor(_stand_in(1)),
        )

    def construct(self, tickets: ms.Tensor) -> tuple[ms.Tensor, ms.Tensor]:
        return self.op(tickets, self.calls + 0)

    def __call__(self, tickets: ms.Tensor) -> tuple[ms.Tensor, float]:
        calls = self.calls.asnumpy().item() if self._options["accumulate"] > 1 else 0
        sent = self._receive(memory.to_numpy(tickets), calls)
        return self._usual if sent == 1 else ms.Tensor(_stand_in(sent)), sent

    def _receive_in_graph(self, tickets: np.ndarray, calls: np.ndarray) -> tuple[np.ndarray, ...]:
        is_accumulating = self._options["accumulate"] > 1
        sent = self._receive(tickets, np.asarray(calls).item() if is_accumulating else 0)
        return _stand_in(sent), np.array([sent], self._wide)

    def _receive(self, tickets: np.ndarray, calls: int) -> float:
        lookups = self._mailbox.collect(tickets)
        self._window[:] = [*(self._window if calls else ()), *lookups]
        is_due = calls + 1 >= self._options["accumulate"]
        ids, gradients = self._mailbox.joined(self._window if is_due else [])
        self._waiting.ids, self._waiting.gradients = ids, gradients
        if not (ids.size and "grad_norm" in self._scalars):
            return float(ids.size > 0)
        with np.errstate(all="ignore"):
            summed = summed_batch(ids, gradients)[1]
            return np.float32(np.maximum(np.sqrt(np.square(summed).sum()), SMALLEST_NORM)).item()


class DeviceReceiver(EagerCell):
    """Leaves the batch in `grouping`."""

    def __init__(
        self, mailbox: DeviceMailbox, grouping: Grouping, options: Settings, scalars: Scalars
    ) -> None:
        super().__init__(
            _mailbox=mailbox,
            _grouping=grouping,
            _options=options,
            _scalars=scalars,
            _window=cuda.Memory(16, devices.current().stream()),
        )
        fixed = _calls(scalars, options), scalars["veto"]
        outputs = ((TICKETS,), "float32"), ((1,), "float64")
        self.__dict__["launch"] = PythonLaunch(self._receive, fixed, outputs)

    def construct(self, tickets: ms.Tensor) -> tuple[ms.Tensor, ms.Tensor]:
        wide = tickets if tickets.dtype == ms.float32 else ops.cast(tickets, ms.float32)
        return self.launch(wide)

    def _receive(self, buffers: list[Buffer], stream: int | None) -> None:
        (calls, veto, tickets, stand_in, sent), options = buffers, self._options
        check_tickets(tickets.shape)
        counted_at = calls.address if options["accumulate"] > 1 else 0
        rest = [tickets.address, counted_at, veto.address, stand_in.address, sent.address]
        self._mailbox.queue_collect(
            self._grouping,
            self._window,
            [*rest, options["accumulate"]],
            "grad_norm" in self._scalars,
            stream,
        )
