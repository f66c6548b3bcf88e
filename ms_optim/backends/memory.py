"""Host arrays that MindSpore's tensors share, and the dtypes of both."""

from __future__ import annotations

import functools
import itertools
import mmap
import weakref

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim._mindspore import require_supported_numpy
from ms_optim.language import host
from ms_optim.language.nodes import Shape

DTYPES = {
    "float32": ms.float32,
    "float16": ms.float16,
    "bfloat16": ms.bfloat16,
    "float64": ms.float64,
    "int8": ms.int8,
    "uint8": ms.uint8,
    "int16": ms.int16,
    "int32": ms.int32,
    "int64": ms.int64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CACHE_LINE, _FEW_PAGES = 64, 16384
_serial = itertools.count()
BUFFERS = weakref.WeakValueDictionary[str, ms.Parameter]()  # All that are alive, by name.


def held_as(dtype: str) -> str:
    return devices.current().held_as(dtype)


@functools.cache
def numpy_dtype(dtype: str) -> np.dtype:
    require_supported_numpy()  # All state is allocated through here.
    if dtype == "bfloat16":
        return ms.Tensor(np.zeros(1, np.float32), ms.bfloat16).asnumpy().dtype
    return np.dtype(dtype)


def bytes_of(count: int, dtype: str) -> int:
    return count * numpy_dtype(held_as(dtype)).itemsize


def zeros(shape: int | Shape, dtype: str) -> np.ndarray:
    """Aligned to a cache line. Pages that nothing writes to cost no memory."""
    kind = numpy_dtype(held_as(dtype))
    size = int(np.prod(shape, dtype=np.int64)) * kind.itemsize
    if size >= _FEW_PAGES:  # malloc touches all but the largest, to clear them.
        return np.ndarray(shape, kind, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    skip = -raw.ctypes.data % _CACHE_LINE
    return raw[skip : skip + size].view(kind).reshape(shape)


def share(parameter: ms.Parameter, array: np.ndarray) -> None:
    """Make `array` the parameter's memory."""
    parameter.assign_value(ms.Tensor.from_numpy(array))


def parameter_over(array: np.ndarray, name: str) -> ms.Parameter:
    parameter = ms.common.Parameter(
        ms.Tensor(np.zeros((), array.dtype)), name=name, requires_grad=False
    )
    share(parameter, array)
    return parameter


def buffer(array: np.ndarray) -> ms.Parameter:
    """A Parameter that no Cell lists. Graphs tell Parameters apart by name, so each has its own."""
    name = f"ms_optim.buffer{next(_serial)}"
    return BUFFERS.setdefault(name, parameter_over(array, name))


def to_numpy(value: object) -> np.ndarray:
    """A tensor or array as an array that NumPy can compute with: bfloat16 widens to float32."""
    if isinstance(value, ms.Tensor):
        value = value.asnumpy()
    elif hasattr(value, "detach"):  # torch's, which may be sparse, or on another device.
        dense = value.detach().cpu().to_dense()
        value = dense.float() if str(dense.dtype) == "torch.bfloat16" else dense
    array = np.asarray(value)
    if array.dtype.name != "bfloat16":
        return array
    wide = array.reshape(-1).view(np.uint16).astype(np.uint32) << 16
    return wide.view(np.float32).reshape(array.shape)


def from_float32(array: np.ndarray, dtype: str) -> np.ndarray:
    """Rounded to the nearest value of `dtype`, ties to even."""
    if dtype != "bfloat16":
        return np.asarray(array, held_as(dtype))
    return host.bfloat16_bits(array).astype(np.uint16).view(numpy_dtype(dtype))


def tensor_of(array: np.ndarray, dtype: str) -> ms.Tensor:
    """A tensor with memory of its own."""
    return ms.Tensor.from_numpy(np.array(from_float32(array, dtype), order="C"))
