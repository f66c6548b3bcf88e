"""Groups batches by row on a GPU, in memory that is kept from step to step."""

from __future__ import annotations

import numpy as np

from ms_optim import devices
from ms_optim.backends import cuda
from ms_optim.backends.fused import library
from ms_optim.backends.fused.c_text import native_text, preamble
from ms_optim.sparse import tickets
from ms_optim.sparse.mailbox import PATIENCE

MOST_LISTED = 16  # Of a row's repeats, those that the warp which updates it walks.
_BUCKET_BYTES, _ENTRY_BYTES, _ALIGNMENT = 12, 24, 256
_MOST_BLOCKS = 4096  # Enough to fill any card; a kernel's threads then take several turns.


def mail_kernels() -> cuda.Module:
    names = "TICKETS SLOTS VALUE CHECK_SHARE CHECK_TOLERANCE LARGEST_FACTOR MOVED"
    constants = {name: getattr(tickets, name) for name in names.split()}
    constants.update(PATIENCE=PATIENCE, MOST_LISTED=MOST_LISTED, TEAM=cuda.WARP)
    headers = ("rows.h", "cuda_groups.h", "repeats.h", "cuda_mail.h")
    texts = [native_text(name, "ms_optim.sparse.rows") for name in headers]
    return library.for_gpu("\n".join([*preamble(devices.GPU, constants), *texts]))


def blocks_for(threads: int) -> int:
    return min(threads // cuda.THREADS + 1, _MOST_BLOCKS)


def laid_out(*sizes: int) -> tuple[list[int], int]:
    """Aligned offsets for parts of these sizes, and a power of two that holds them all."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
    return offsets[:-1], 1 << (offsets[-1] - 1).bit_length()


class Grouping:
    """Groups a batch's gradients by row, on the device.

    `groups` is the last batch's `Groups` of native/cuda_groups.h, of at most `count` ids.
    """

    def __init__(self, width: int) -> None:
        self._kernels, self._width = mail_kernels(), width
        self._memory: list[cuda.Memory] = []  # Outgrown memory stays, since freeing would wait.
        self.groups: list[int] = []
        self.count = 0

    def clear(self, count: int, stream: int | None, *more: int) -> list[int]:
        """Make room for `count` ids, and give the addresses of parts of `more` bytes."""
        bits = max(2 * count - 1, 1).bit_length()
        tallies = count // (MOST_LISTED + 1)
        zeroed = 12, _BUCKET_BYTES << bits, 8 * tallies * (self._width + 1)
        own = *zeroed, 4 * count, 8 * count, _ENTRY_BYTES * count
        offsets, size = laid_out(*own, *more)
        if not self._memory or self._memory[-1].size < size:
            self._memory.append(cuda.Memory(size, stream))
        addresses = [self._memory[-1].address + offset for offset in offsets]
        cuda.queue_zeros(addresses[0], offsets[len(zeroed)], stream)
        self.groups, self.count = [*addresses[: len(own)], bits, self._width], count
        return addresses[len(own) :]

    def group(self, ids: np.ndarray, gradients: np.ndarray | int, stream: int | None) -> None:
        """A batch of checked ids on the host. The gradients are there too, or at an address."""
        uploads = [ids] if isinstance(gradients, int) else [ids, gradients]
        addresses = self.clear(ids.size, stream, *(each.nbytes for each in uploads))
        for address, array in zip(addresses, uploads, strict=True):
            cuda.queue_upload(address, array, stream)
        gradients_at = gradients if isinstance(gradients, int) else addresses[1]
        batch = addresses[0], ids.itemsize, gradients_at, ids.size
        self._kernels.launch("link_batch", blocks_for(ids.size), stream, [*self.groups, *batch])
        self.tally_surplus(stream)

    def tally_surplus(self, stream: int | None) -> None:
        """Sum the repeats that no row lists. It must follow the kernel that links them."""
        blocks = blocks_for(self.count * cuda.WARP)
        self._kernels.launch("tally_surplus", blocks, stream, self.groups)
