"""The usual eager step's checks, done in C++: from Python they cost 2.5 µs for each parameter.

It only ever says yes or no. On a no, the checks in Python run, and name the cause.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np

from ms_optim._mindspore import DEVICE_TYPES, address_of, tensor_accessors, wait_for_queued_ops
from ms_optim.backends import memory
from ms_optim.backends.fused import cache, compilers
from ms_optim.backends.fused.c_text import native_text

_BUFFER, _WEIGHT, _GRADIENT = range(3)


class _Native:
    def __init__(self, accessors: list[int]) -> None:
        path = cache.library(native_text("inspect.h"), compilers.cpu_compiler())
        library = ctypes.PyDLL(str(path))  # Keeps the GIL, which the accessors need.
        self.accessors = (ctypes.c_void_p * len(accessors))(*accessors)
        library.DtypeOf.restype = ctypes.c_void_p
        samples = [memory.tensor_of(np.zeros(1), dtype) for dtype in memory.DTYPES]
        self.dtypes = (ctypes.c_void_p * len(samples))(
            *(library.DtypeOf(self.accessors, ctypes.py_object(each)) for each in samples)
        )
        self.inspect = library.Inspect
        self.inspect.restype = ctypes.c_bool
        pointer, integer, items = ctypes.c_void_p, ctypes.c_int, ctypes.py_object
        wanted, found = (pointer, pointer, integer, pointer), (pointer, pointer)
        self.inspect.argtypes = [*wanted, *found, items, integer, items, integer]


@functools.cache
def _native() -> _Native | None:
    accessors = tensor_accessors()
    try:
        return None if accessors is None else _Native(accessors)
    except (compilers.FusedUnavailableError, OSError):
        return None  # The same checks run in Python; `ms-optim doctor` reports it.


def is_available() -> bool:
    return _native() is not None


class Inspector:
    """For a launch that takes `buffers`, `weights`, and a gradient of any float dtype for each."""

    def __init__(self, buffers: Sequence[ms.Parameter], weights: Sequence[ms.Parameter]) -> None:
        dtypes = list(memory.DTYPES.values())
        table = [
            number
            for role, tensors in ((_BUFFER, buffers), (_WEIGHT, weights), (_GRADIENT, weights))
            for each in tensors
            for number in (role, dtypes.index(each.dtype), each.ndim, *each.shape)
        ]
        self._expected = (ctypes.c_int64 * len(table))(*table)
        self._fixed, self._gradient_count = (*buffers, *weights), len(weights)
        self._device = DEVICE_TYPES[memory.device_target()]
        self._native, self._confirmed = _native(), False
        self.addresses = (ctypes.c_void_p * (len(self._fixed) + len(weights)))()
        self.kinds = ctypes.create_string_buffer(len(self.addresses))

    def accepts(self, gradients: Any) -> bool:
        """Whether each weight is trainable and has a gradient that a kernel can take as it is.

        If so, `addresses` and `kinds` describe the launch's inputs.
        """
        native, fixed = self._native, self._fixed
        if (
            native is None
            or not isinstance(gradients, (tuple, list))
            or len(gradients) != self._gradient_count
        ):
            return False
        wait_for_queued_ops()
        wanted = native.accessors, native.dtypes, self._device, self._expected
        given = fixed, len(fixed), tuple(gradients), len(gradients)
        if not native.inspect(*wanted, self.addresses, self.kinds, *given):
            return False
        if not self._confirmed:  # Once, against what MindSpore's Python interface says.
            self._confirmed = all(
                not each.size or address_of(each) == address
                for each, address in zip((*fixed, *gradients), self.addresses)
            )
        return self._confirmed
