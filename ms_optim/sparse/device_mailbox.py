"""A mailbox whose rows stay on the GPU, so that a step neither copies them nor waits.

Python queues the kernels of native/cuda_mail.h, and never sees a ticket or an id. What it must
learn, the kernels write to host memory, where it is found later: that a letter's memory is free
again, or that something was wrong. A step with such a fault has written nothing.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ms_optim.backends import cuda
from ms_optim.backends.fused.launcher import Buffer, launcher
from ms_optim.sparse import mailbox
from ms_optim.sparse.batches import MOST_IDS, out_of_range
from ms_optim.sparse.mailbox import PATIENCE, TICKETS, Batch, Letter, Mailbox
from ms_optim.sparse.rows.grouping import Grouping, blocks_for, laid_out, mail_kernels

_HEADER_BYTES = 128
_MOST_HELD = 1 << 30  # Bytes. A host that is this far ahead of the device loses nothing by waiting.
_BAD_ID = 1
_OTHER_FAULTS = {2: mailbox.DENSE_OPTIMIZER, 3: mailbox.TOO_MANY, 4: mailbox.GONE}


@dataclass
class _Envelope:
    memory: cuda.Memory
    done: cuda.Signals


@dataclass
class _Posted:
    envelope: _Envelope
    slot: int
    posted_at: int
    count: int
    ids_at: int
    gradients_at: int


class DeviceMailbox(Mailbox):
    def __init__(self, shape: tuple[int, ...], padding_id: int | None, stream: int | None) -> None:
        super().__init__(shape, padding_id)
        launcher()  # Graphs will need it, and it is not too late to do without.
        self._kernels = mail_kernels()
        self._slots, self._fault = cuda.Memory(16 * TICKETS, stream), cuda.Signals(2)
        self._posted: list[_Posted] = []
        self._spare: dict[int, list[_Envelope]] = defaultdict(list)

    def raise_fault(self) -> None:
        """Raise what the kernels have reported so far, once."""
        cause, wrong = self._fault.values
        if cause:
            self._fault.values[0] = 0
            if cause == _BAD_ID:
                raise out_of_range(np.array([wrong]), self._shape[0])
            raise RuntimeError(_OTHER_FAULTS[cause])

    def _lookup(self, ids: Buffer, gradients_at: int = 0) -> list[int]:
        batch = ids.address, np.dtype(ids.dtype).itemsize, gradients_at, math.prod(ids.shape)
        return [*batch, *self._shape, self._fault.address]

    def queue_gather(self, buffers: list[Buffer], stream: int | None) -> None:
        table, ids, rows = buffers
        self.raise_fault()
        blocks = blocks_for(math.prod(ids.shape) * cuda.WARP)
        arguments = [*self._lookup(ids), table.address, rows.address]
        self._kernels.launch("gather", blocks, stream, arguments)

    def queue_post(self, buffers: list[Buffer], stream: int | None) -> None:
        """Queue what `post` does. The buffers are its arguments, and then the ticket."""
        ids, gradients, handle, ticket = buffers
        count, serial = math.prod(ids.shape), next(self._numbers)
        offsets, size = laid_out(_HEADER_BYTES, 8 * count, 4 * count * self._shape[1])
        spare = self._spare[size]
        envelope = spare.pop() if spare else _Envelope(cuda.Memory(size, stream), cuda.Signals(1))
        envelope.done.values[0] = 0
        header, ids_at, gradients_at = (envelope.memory.address + each for each in offsets)
        slot, now = serial % TICKETS, self._collections
        self._posted.append(_Posted(envelope, slot, now, count, ids_at, gradients_at))
        arguments = [
            *self._lookup(ids, gradients.address),
            *(self._slots.address, header, ids_at, envelope.done.address, gradients_at),
            *(slot, serial + 1, now, -1 if self._padding_id is None else self._padding_id),
            *(handle.address, ticket.address),
        ]
        self._kernels.launch("post", blocks_for(count * cuda.WARP), stream, arguments)

    def queue_collect(
        self,
        grouping: Grouping,
        window: cuda.Memory,
        addresses: list[int],
        needs_norm: bool,
        stream: int | None,
    ) -> None:
        """Queue what `collect` does, and group the rows. `addresses` is the rest of `Receive`."""
        self.raise_fault()
        self._reclaim()
        most = sum(each.count for each in self._posted)
        if most > MOST_IDS // 2:
            raise ValueError(
                f"an update on a GPU takes at most {MOST_IDS // 2} ids, got {most}; "
                "use smaller batches"
            )
        grouping.clear(most, stream)
        places = self._slots.address, window.address, self._fault.address
        arguments = [*grouping.groups, *places, *addresses, self._collections]
        self._collections += 1
        kernels = [("collect", 1), ("link_window", blocks_for(most))]
        if needs_norm:
            kernels.append(("add_squares", blocks_for(most * cuda.WARP)))
        for name, blocks in kernels:
            self._kernels.launch(name, blocks, stream, arguments)

    def collect(self, tickets: np.ndarray) -> list[Batch]:
        """Wait for the device, and fetch the letters that are claimed or stale."""
        mailbox.check_tickets(tickets.shape)
        cuda.synchronize()
        self.raise_fault()
        slots = cuda.download(self._slots.address, (TICKETS,), np.int64)
        for each in self._posted:
            is_waiting = slots[each.slot] == each.envelope.memory.address
            is_stale = self._collections + 1 - each.posted_at >= PATIENCE
            if is_waiting and (tickets[each.slot] or is_stale):
                ids = cuda.download(each.ids_at, (each.count,), np.int64)
                rows = cuda.download(each.gradients_at, (each.count, self._shape[1]), np.float32)
                self._letters[each.slot] = Letter(each.posted_at, ids[ids >= 0], rows[ids >= 0])
                slots[each.slot], each.envelope.done.values[0] = 0, 1
        cuda.copy(self._slots.address, slots.ctypes.data, slots.nbytes)
        self._reclaim()
        return super().collect(tickets)

    def _reclaim(self) -> None:
        earlier = [each for each in self._posted if each.posted_at < self._collections - PATIENCE]
        if sum(each.envelope.memory.size for each in earlier) > _MOST_HELD:
            cuda.synchronize()
        posted, self._posted = self._posted, []
        for each in posted:
            if each.envelope.done.values[0]:
                self._spare[each.envelope.memory.size].append(each.envelope)
            else:
                self._posted.append(each)
