"""The Cells inside an embedding: they fetch rows, and post the rows' gradients."""

from __future__ import annotations

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ms_optim import devices
from ms_optim.backends import memory, transfer
from ms_optim.backends.fused.launch import PythonLaunch
from ms_optim.backends.generated import EagerCell
from ms_optim.engine.callbacks import python_op
from ms_optim.engine.ranks.rounds_in_graph import RoundsCell
from ms_optim.sparse.batches import id_array
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.divided import DividedTable
from ms_optim.sparse.host import HostTable
from ms_optim.sparse.mailbox import Mailbox
from ms_optim.sparse.rows.updates import gather_rows
from ms_optim.sparse.tickets import TICKETS
from ms_optim.stock.frames import is_compiled_under_grad

_INTEGERS = (ms.int32, ms.int64)
_is_jit_under_grad = ops.constexpr(is_compiled_under_grad, reuse_result=False)


def _indices(ids: ms.Tensor) -> ms.Tensor:
    return ids if ids.dtype in _INTEGERS else ops.cast(ids, ms.int64)


class Post(EagerCell):
    """Leaves a lookup's gradient rows in the mailbox, and gives their ticket."""

    def __init__(self, mailbox: Mailbox, is_reduced: bool = False) -> None:
        post = mailbox.post_reduced if is_reduced else mailbox.post
        if isinstance(mailbox, DeviceMailbox):
            op = PythonLaunch(mailbox.queue_post, (), [((TICKETS,), "float32")], ordered=False)
        else:
            op = python_op(post, (TICKETS,), ms.float32)
        super().__init__(op=op, _mailbox=mailbox, _post=post)

    def construct(self, ids: ms.Tensor, gradients: ms.Tensor, handle: ms.Tensor) -> ms.Tensor:
        if not ops.isconstant(ids.shape):
            raise ValueError(
                "a sparse embedding cannot be trained in a graph of dynamic shapes; "
                "pad the ids to one shape"
            )
        if ids.size == 0:  # The op cannot take empty tensors.
            return ops.zeros_like(handle)
        wide = gradients if gradients.dtype == ms.float32 else ops.cast(gradients, ms.float32)
        return self.op(_indices(ids), wide, handle)

    def __call__(self, *tensors: ms.Tensor) -> ms.Tensor:
        if isinstance(self._mailbox, DeviceMailbox):
            return self.construct(*tensors)
        return ms.Tensor.from_numpy(self._post(*map(memory.to_numpy, tensors)))


class AllRows(EagerCell):
    """Posts the dense gradient of a tied table as one more lookup, of every row."""

    def __init__(self, mailbox: Mailbox, handle: ms.Parameter) -> None:
        ids = ms.Tensor(np.arange(mailbox.shape[0], dtype=np.int32))
        super().__init__(post=Post(mailbox, is_reduced=True), ids=ids, handle=handle)

    def construct(self, gradient: ms.Tensor) -> ms.Tensor:
        return self.post(self.ids, gradient, self.handle)


class Tracked(nn.Cell):
    """Makes rows depend on the handle."""

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__(auto_prefix=False)
        self.__dict__["post"] = Post(mailbox)

    def construct(self, rows: ms.Tensor, ids: ms.Tensor, handle: ms.Tensor) -> ms.Tensor:
        return rows

    def bprop(
        self, rows: ms.Tensor, ids: ms.Tensor, handle: ms.Tensor, out: ms.Tensor, dout: ms.Tensor
    ) -> tuple[ms.Tensor, ...]:
        return dout, ids, self.post(ids, dout, handle)  # The first two lead nowhere.


class TrackedTable(nn.Cell):
    """Makes a whole table depend on the handle."""

    def __init__(self, mailbox: Mailbox, ids: ms.Tensor) -> None:
        super().__init__(auto_prefix=False)
        self.__dict__.update(post=Post(mailbox), ids=ids)

    def construct(self, table: ms.Tensor, handle: ms.Tensor) -> ms.Tensor:
        # There MindSpore would take a Parameter that needs no gradient for a constant.
        return table * 1 if _is_jit_under_grad() else table

    def bprop(
        self, table: ms.Tensor, handle: ms.Tensor, out: ms.Tensor, dout: ms.Tensor
    ) -> tuple[ms.Tensor, ...]:
        return ops.zeros_like(dout), self.post(self.ids, dout, handle)


class DeviceRows(EagerCell):
    """Uses MindSpore's Gather, or on a GPU our own: a wrong id would stop that one's device."""

    def __init__(self, table: ms.Parameter, handle: ms.Parameter, mailbox: Mailbox) -> None:
        (rows, width), launch = table.shape, None
        if isinstance(mailbox, DeviceMailbox):
            launch = PythonLaunch(mailbox.queue_gather, [table], lambda ids: (*ids, width))
        is_cuda = devices.current().is_cuda
        super().__init__(
            table=table, rows=rows, width=width, launch=launch, clips=is_cuda, _handle=handle
        )

    def construct(self, ids: ms.Tensor, training: bool) -> ms.Tensor:
        if ops.isconstant(ids.shape) and ids.size == 0:  # On GPU, Select cannot take none.
            return ops.zeros((*ids.shape, self.width), ms.float32)
        if self.launch is not None and ops.isconstant(ids.shape) and ids.dtype in _INTEGERS:
            return self.launch(ids)
        if self.clips:  # The backward pass reports a wrong id.
            return ops.gather(self.table, ops.clamp(ids, 0, self.rows - 1), 0)
        # Gather would count a negative id from the end; this far below, it fails.
        return ops.gather(self.table, ops.select(ids < 0, ids - self.rows, ids), 0)

    def __call__(self, ids: ms.Tensor, training: bool) -> ms.Tensor:
        is_usual = isinstance(ids, ms.Tensor) and ids.dtype in _INTEGERS and ids.size
        if self.launch is None or not is_usual:
            return gather_rows(self.table, id_array(ids, self.rows))
        if devices.is_on_host(ids):  # Here a wrong one can be reported at once.
            id_array(ids, self.rows)
        transfer.to_device(self._handle)  # Or each backward pass would upload it.
        return self.launch(ids)


class HostRows(EagerCell):
    def __init__(self, table: HostTable) -> None:
        def shape(ids: list[int]) -> list[int]:
            return [*ids, width]

        width = table.shape[1]
        super().__init__(
            _table=table,
            width=width,
            at_once=python_op(table.gather, shape, ms.float32, ordered=True),
            flushed=python_op(self._gather_flushed, shape, ms.float32, ordered=True),
        )

    def _gather_flushed(self, ids: np.ndarray) -> np.ndarray:
        self._table.flush()
        return self._table.gather(ids)

    def construct(self, ids: ms.Tensor, training: bool) -> ms.Tensor:
        if ids.size == 0:
            return ops.zeros((*ids.shape, self.width), ms.float32)
        return self.at_once(ids) if training else self.flushed(ids)

    def __call__(self, ids: ms.Tensor, training: bool) -> ms.Tensor:
        return ms.Tensor.from_numpy((self._table.gather if training else self._gather_flushed)(ids))


class DividedRows(EagerCell):
    """Fetches rows from the ranks that hold them."""

    def __init__(self, table: DividedTable) -> None:
        def shape(ids: list[int]) -> list[int]:
            return [*ids, width]

        width = table.shape[1]
        fetch = RoundsCell(table._ranks, table._lookup, table._gathering, shape, ms.float32)
        super().__init__(fetch=fetch, width=width, any_id=ms.Tensor([0], ms.int32))

    def construct(self, ids: ms.Tensor, training: bool) -> ms.Tensor:
        if ids.size == 0:  # The others need this rank's rows, and an op takes no empty tensor.
            return ops.depend(
                ops.zeros((*ids.shape, self.width), ms.float32), self.fetch(self.any_id)
            )
        return self.fetch(ids)

    def __call__(self, ids: ms.Tensor, training: bool) -> ms.Tensor:
        return self.fetch(ids)
