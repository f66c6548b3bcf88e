"""A built row update, and the direct call into it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import numpy as np

from ms_optim import devices
from ms_optim.backends import cuda
from ms_optim.backends.fused import library
from ms_optim.backends.fused.launcher import words
from ms_optim.language.nodes import Level
from ms_optim.sparse.batches import out_of_range
from ms_optim.sparse.emit import source
from ms_optim.sparse.grouping import Grouping, blocks_for
from ms_optim.sparse.trace import RowStep

_OUT_OF_RANGE, _OUT_OF_MEMORY = -1, -2  # As in native/cpu_rows.h.

Described = ctypes.Array[ctypes.c_int64]


def described(step: RowStep, shape: tuple[int, ...], addresses: Sequence[int]) -> Described:
    """A `Table` of native/table.h, given where the step's arrays lie."""
    row_bytes = [
        np.dtype(slot.dtype).itemsize * (shape[1] if slot.level is Level.ELEMENT else 1)
        for slot in step.arrays
    ]
    return words([*shape, *addresses, *row_bytes])


class HostKernel:
    def __init__(self, step: RowStep) -> None:
        self._update = library.for_cpu(source(step, devices.CPU)).Update
        pointer, size = ctypes.c_void_p, ctypes.c_int64
        self._update.argtypes = [pointer, pointer, pointer, size, pointer, size]

    def update(self, table: Described, inputs_at: int, ids: np.ndarray, gradients_at: int) -> None:
        status = self._update(
            table, inputs_at, ids.ctypes.data, ids.itemsize, gradients_at, ids.size
        )
        if status == _OUT_OF_RANGE:
            raise out_of_range(ids, table[0])
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"no memory is left to group {ids.size} ids")


class DeviceKernel:
    def __init__(self, step: RowStep, width: int, device: devices.Device) -> None:
        self._module = library.for_gpu(source(step, device))
        self.grouping = Grouping(width)

    def queue_update(
        self, table: Described, inputs: Sequence[int | float], applied_at: int, stream: int | None
    ) -> None:
        """Of the batch that was grouped last. An input is a number, or the int of its address."""
        addresses = [each if isinstance(each, int) else 0 for each in inputs]
        values = np.array([*inputs, 0], np.float64).view(np.int64).tolist()
        arguments = [*self.grouping.groups, *table, applied_at, *addresses, 0, *values]
        blocks = blocks_for(self.grouping.count * cuda.WARP)
        self._module.launch("update_rows", blocks, stream, arguments)
