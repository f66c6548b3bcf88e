"""Memory for tables: private, or shared between processes."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from multiprocessing import reduction
from typing import Protocol

import numpy as np

from ms_optim.backends import memory
from ms_optim.sparse.rows.rule import RowRule

Layout = Sequence[tuple[tuple[int, ...], str]]  # Each array's shape and dtype.


_HUGE_PAGE = 2 << 20


def _mapped(file: int, size: int, access: int) -> mmap.mmap:
    """Map memory in huge pages. With small ones, finding a row costs as much as updating it."""
    pages = mmap.mmap(file, size, access=access)
    with contextlib.suppress(AttributeError, OSError):  # Only advice, which Linux alone takes.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def zeros(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Aligned, so that a row spans few cache lines. Pages that nothing writes to cost nothing."""
    kind = memory.numpy_dtype(memory.held_as(dtype))
    size = math.prod(shape) * kind.itemsize
    if size < 2 * _HUGE_PAGE:
        return memory.zeros(shape, dtype)
    return np.ndarray(shape, kind, _mapped(-1, size, mmap.ACCESS_COPY))


def copy_of(weights: np.ndarray) -> np.ndarray:
    copy = zeros(weights.shape, "float32")
    copy[...] = weights
    return copy


def first_state(rule: RowRule) -> list[np.ndarray]:
    """Make each array but the weights, as it is before any update."""
    arrays = [zeros(rule.shape_of(slot), slot.dtype) for slot in rule.slots[1:]]
    start_state(rule, arrays)
    return arrays


def start_state(rule: RowRule, arrays: Sequence[np.ndarray]) -> None:
    for array, first in zip(arrays, rule.first_values):
        if first:
            array[...] = first


def _nameless_file() -> int:
    if not hasattr(reduction, "DupFd"):
        raise OSError("shared=True needs Linux or macOS; on Windows, run under WSL")
    if hasattr(os, "memfd_create"):
        return os.memfd_create("ms_optim-table")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Received(Protocol):
    def detach(self) -> int: ...


class SharedArrays:
    """Zeros that arrive as the same memory when `multiprocessing` pickles them.

    The memory has no name, so it ends with its last user, however that user ends.
    """

    def __init__(self, layout: Layout, received: _Received | None = None) -> None:
        self._layout = layout
        self._file = _nameless_file() if received is None else received.detach()
        weakref.finalize(self, os.close, self._file)
        os.set_inheritable(self._file, False)  # A compiler that we start must not keep it alive.
        offsets, size = [], 0
        for shape, dtype in layout:
            offsets.append(size)
            size += math.prod(shape) * np.dtype(dtype).itemsize
            size += -size % mmap.PAGESIZE
        if received is None:
            os.ftruncate(self._file, size)
        pages = _mapped(self._file, size, mmap.ACCESS_WRITE)
        self.arrays: list[np.ndarray] = [
            np.ndarray(shape, dtype, pages, offset)
            for (shape, dtype), offset in zip(layout, offsets)
        ]

    def __reduce__(self) -> tuple[type, tuple[Layout, _Received]]:
        return SharedArrays, (self._layout, reduction.DupFd(self._file))
