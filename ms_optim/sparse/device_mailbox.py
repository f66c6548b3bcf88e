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
from ms_optim.sparse.mailbox import PATIENCE, Batch, Letter, Mailbox
from ms_optim.sparse.rows.grouping import Grouping, blocks_for, laid_out, mail_kernels
from ms_optim.sparse.tickets import EDITED, SLOTS, TICKETS, check_tickets

_HEADER_BYTES = 128
_MOST_HELD = 1 << 30  # Bytes. A host that is this far ahead of the device loses nothing by waiting.
_BAD_ID = 1
_OTHER_FAULTS = {2: mailbox.DENSE_OPTIMIZER, 3: mailbox.TOO_MANY, 4: mailbox.GONE, 5: EDITED}
# A `Letter`, up to its last field.
_HEADER = np.dtype(
    [
        *((name, np.int64) for name in ("ids_at", "id_bytes", "gradients_at", "count")),
        *((name, np.int64) for name in ("serial", "posted_at", "start", "done_at", "next")),
        ("scale", np.float32),
    ]
)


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
        self._slots, self._fault = cuda.Memory(16 * TICKETS + 8, stream), cuda.Signals(2)
        self._posted: list[_Posted] = []
        self._spare: dict[int, list[_Envelope]] = defaultdict(list)

    def raise_fault(self) -> None:
        """Raise what the kernels have reported so far, once."""
        cause, wrong = self._fault.values
        if cause:
            self._fault.values[0] = 0
            if cause == _BAD_ID:
                raise out_of_range(np.array([wrong]), self.shape[0])
            raise RuntimeError(_OTHER_FAULTS[cause])

    def _lookup(self, ids: Buffer, gradients_at: int = 0) -> list[int]:
        batch = ids.address, np.dtype(ids.dtype).itemsize, gradients_at, math.prod(ids.shape)
        return [*batch, *self.shape, self._fault.address]

    def queue_gather(self, buffers: list[Buffer], stream: int | None) -> None:
        table, ids, rows = buffers
        self.raise_fault()
        blocks = blocks_for(math.prod(ids.shape) * cuda.WARP)
        arguments = [*self._lookup(ids), table.address, rows.address]
        self._kernels.launch("gather", blocks, stream, arguments)

    def _make_room(self, count: int, slot: int, stream: int | None) -> _Posted:
        offsets, size = laid_out(_HEADER_BYTES, 8 * count, 4 * count * self.shape[1])
        spare = self._spare[size]
        envelope = spare.pop() if spare else _Envelope(cuda.Memory(size, stream), cuda.Signals(1))
        envelope.done.values[0] = 0
        _, ids_at, gradients_at = (envelope.memory.address + each for each in offsets)
        self._posted.append(_Posted(envelope, slot, self._collections, count, ids_at, gradients_at))
        return self._posted[-1]

    def _fetched(self, ids_at: int, gradients_at: int, count: int) -> Batch:
        ids = cuda.download(ids_at, (count,), np.int64)
        rows = cuda.download(gradients_at, (count, self.shape[1]), np.float32)
        return ids[ids >= 0], rows[ids >= 0]

    def queue_post(self, buffers: list[Buffer], stream: int | None) -> None:
        """Queue what `post` does. The buffers are its arguments, and then the ticket."""
        ids, gradients, handle, ticket = buffers
        room = self._make_room(math.prod(ids.shape), self._posts % SLOTS, stream)
        self._posts += 1
        header, done = room.envelope.memory.address, room.envelope.done.address
        padding = -1 if self._padding_id is None else self._padding_id
        arguments = [
            *self._lookup(ids, gradients.address),
            *(self._slots.address, header, room.ids_at, done, room.gradients_at),
            *(room.slot, self._posts, room.posted_at, padding, handle.address, ticket.address),
        ]
        self._kernels.launch("post", blocks_for(room.count * cuda.WARP), stream, arguments)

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
        arguments.append(self._count_collection())
        self._kernels.launch("collect", 1, stream, arguments)
        self._kernels.launch("link_window", blocks_for(most), stream, arguments)
        grouping.tally_surplus(stream)
        if needs_norm:
            self._kernels.launch("add_squares", blocks_for(most * cuda.WARP), stream, arguments)

    def collect(self, tickets: np.ndarray) -> list[Batch]:
        """Wait for the device, and fetch the letters that are claimed or stale."""
        check_tickets(tickets.shape)
        cuda.synchronize()
        self.raise_fault()
        slots = cuda.download(self._slots.address, (TICKETS,), np.int64)
        for each in self._posted:
            is_waiting = slots[each.slot] == each.envelope.memory.address
            is_stale = self._collections + 1 - each.posted_at >= PATIENCE
            if is_waiting and (tickets[each.slot] or is_stale):
                batch = self._fetched(each.ids_at, each.gradients_at, each.count)
                self._letters[each.slot] = Letter(each.posted_at, *batch)
                slots[each.slot], each.envelope.done.values[0] = 0, 1
        cuda.copy(self._slots.address, slots.ctypes.data, slots.nbytes)
        self._reclaim()
        return super().collect(tickets)

    def _open_letters(self, window: cuda.Memory) -> list[np.void]:
        cuda.synchronize()
        letters, address = [], cuda.download(window.address, (), np.int64).item()
        while address:
            letters.append(cuda.download(address, (1,), _HEADER)[0])
            address = int(letters[-1]["next"])
        return letters

    def read_window(self, window: cuda.Memory) -> list[Batch]:
        """Wait for the device, and fetch the lookups in an open window, oldest first."""
        lookups = []
        for letter in reversed(self._open_letters(window)):
            ids, rows = self._fetched(*letter[["ids_at", "gradients_at", "count"]].item())
            lookups.append((ids, rows * letter["scale"]))
        self.raise_fault()
        return lookups

    def write_window(self, window: cuda.Memory, batch: Batch, stream: int | None) -> None:
        """Make one batch all that a window holds."""
        replaced = {letter["done_at"] for letter in self._open_letters(window)}
        for each in self._posted:
            if each.envelope.done.address in replaced:
                each.envelope.done.values[0] = 1
        self._reclaim()
        ids, rows = batch
        room = self._make_room(ids.size, 0, stream)
        address, done = room.envelope.memory.address, room.envelope.done.address
        header = np.array(
            [(room.ids_at, 8, room.gradients_at, ids.size, 0, 0, 0, done, 0, 1)], _HEADER
        )
        uploads = {room.ids_at: ids, room.gradients_at: rows} if ids.size else {}
        uploads.update({address: header, window.address: np.array([address], np.int64)})
        for target, array in uploads.items():
            cuda.queue_upload(target, array, stream)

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
