"""Reads and writes part of a Parameter where it lies, on the host or on a device.

Nothing here moves a Parameter's memory, as `set_data` does: a function compiled by `jit` in
PyNative goes on using the memory that a Parameter had at its first call.
"""

from __future__ import annotations

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim._mindspore import address_of, is_view, wait_for_queued_ops
from ms_optim.backends import cuda, memory

_ALL = slice(None)


def read(parameter: ms.Parameter, span: slice = _ALL) -> np.ndarray:
    """A run of the flattened Parameter: its own memory on the host, a copy from a device."""
    wait_for_queued_ops()
    if devices.is_on_host(parameter):
        return parameter.asnumpy().reshape(-1)[span]
    if not devices.current().is_cuda:
        return parameter.reshape(-1)[span].asnumpy()
    count = len(range(parameter.size)[span])
    return cuda.download(_once_finished(parameter, span), (count,), _dtype_of(parameter))


def write(parameter: ms.Parameter, values: np.ndarray | float, span: slice = _ALL) -> None:
    """Overwrite a run of the flattened Parameter. bfloat16 values must come as such."""
    own_memory(parameter)
    array = np.broadcast_to(np.reshape(values, -1), len(range(parameter.size)[span]))
    array = np.ascontiguousarray(array, _dtype_of(parameter))
    wait_for_queued_ops()
    if devices.is_on_host(parameter):
        read(parameter, span)[:] = array
    elif devices.current().is_cuda:
        cuda.copy(_once_finished(parameter, span), array.ctypes.data, array.nbytes)
    else:
        parameter.view(-1)[span] = ms.Tensor.from_numpy(array.copy())


class LateReader:
    """Reads an int32 scalar. On a GPU it gives what the last call asked for, and so never waits."""

    def __init__(self, scalar: ms.Parameter) -> None:
        self._scalar = scalar
        self._copy = cuda.Signals(1) if devices.current().is_cuda else None

    def read(self) -> int:
        if self._copy is None or devices.is_on_host(self._scalar):
            return int(self._scalar.asnumpy())
        earlier, stream = self._copy.values[0], devices.current().stream()
        cuda.queue_copy(self._copy.address, address_of(self._scalar), self._scalar.nbytes, stream)
        return earlier


def own_memory(parameter: ms.Parameter) -> None:
    """Give a view memory of its own, or MindSpore would update a temporary copy."""
    if is_view(parameter):
        parameter.set_data(ms.Tensor.from_numpy(parameter.asnumpy().copy()))


def on_device(tensor: ms.Tensor) -> ms.Tensor:
    """The tensor, or a copy if it is still on the host."""
    device = devices.current()
    if device.is_host or not devices.is_on_host(tensor) or not tensor.size:
        return tensor
    if not device.is_cuda:
        return tensor.move_to(device.name)
    copy = device.empty(tensor.shape, tensor.dtype)  # `move_to` would wait for the GPU.
    cuda.queue_upload(address_of(copy), np.ascontiguousarray(tensor.asnumpy()), device.stream())
    return copy


def to_device(parameter: ms.Parameter) -> None:
    """No graph holds the memory of a Parameter that is still on the host, so it may move."""
    if (moved := on_device(parameter)) is not parameter:
        ms.Tensor.assign_value(parameter, moved)


def _dtype_of(parameter: ms.Parameter) -> np.dtype:
    return memory.numpy_dtype(memory.DTYPE_NAMES[parameter.dtype])


def _once_finished(parameter: ms.Parameter, span: slice) -> int:
    """The run's address on a GPU, where MindSpore's own slicing lacks some dtypes."""
    ms.runtime.synchronize()
    return address_of(parameter) + (span.start or 0) * parameter.itemsize
