"""A built row update, and the direct call into it."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ms_optim.backends.choice import fused_or_none
from ms_optim.backends.fused import library
from ms_optim.sparse.batches import out_of_range
from ms_optim.sparse.emit import source
from ms_optim.sparse.trace import RowStep

_OUT_OF_RANGE, _OUT_OF_MEMORY = -1, -2  # As in native/rows.h.


def described(ids: np.ndarray, gradients: np.ndarray) -> np.ndarray:
    """A `Batch` of native/rows.h. The caller keeps both arrays alive."""
    return np.array([ids.ctypes.data, ids.itemsize, gradients.ctypes.data, ids.size], np.int64)


class RowKernel:
    def __init__(self, step: RowStep, device: str) -> None:
        self.path, built = library.load(source(step, device), device)
        self._update = built.Update
        pointer, size = ctypes.c_void_p, ctypes.c_int64
        self._update.argtypes = [pointer, size, size, pointer, size, pointer, size, pointer]

    def update(
        self,
        addresses: Any,
        shape: tuple[int, ...],
        ids: np.ndarray,
        gradients_at: int,
        stream: int | None = None,
    ) -> None:
        """`addresses` is a C array: of the table's arrays, and then of the step's inputs."""
        status = self._update(
            addresses, *shape, ids.ctypes.data, ids.itemsize, gradients_at, ids.size, stream
        )
        if status == _OUT_OF_RANGE:
            raise out_of_range(ids, shape[0])
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"no memory is left to group {ids.size} ids")
        if status:
            raise RuntimeError(f"the row update failed with CUDA error {status}")


def kernel_for(step: RowStep, device: str, backend: str) -> RowKernel | None:
    """None where the primitive backend is to run."""
    return fused_or_none(backend, lambda: RowKernel(step, device))
