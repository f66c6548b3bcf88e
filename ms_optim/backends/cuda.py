"""The calls that we make to CUDA, whose libraries MindSpore's GPU plugin has loaded already."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_void_p

import numpy as np

from ms_optim._mindspore import current_stream

THREADS, WARP = 256, 32  # Of a block, as in native/cuda_lanes.h.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_PORTABLE_AND_MAPPED, _WITHOUT_TIMING = 3, 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int, what: str) -> None:
    if status:
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        raise OSError(f"{what} gave CUDA error {status} ({(name.value or b'unknown').decode()})")


def _call(name: str, *arguments: object) -> None:
    check(getattr(_driver(), name)(*arguments), name)


@functools.cache
def _context() -> c_void_p:
    """That of MindSpore's stream. `ms.get_current_device()` misses a card chosen by `DEVICE_ID`."""
    context = c_void_p()
    _call("cuStreamGetCtx", c_void_p(current_stream()), byref(context))
    return context


def _in_context(name: str, *arguments: object, library: ctypes.CDLL | None = None) -> None:
    _call("cuCtxPushCurrent_v2", _context())
    try:
        check(getattr(library or _driver(), name)(*arguments), name)
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def compute_capability() -> int:
    """Of MindSpore's card, such as 90."""
    card, major, minor = c_int(), c_int(), c_int()
    _in_context("cuCtxGetDevice", byref(card))
    _call("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, card)
    _call("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, card)
    return major.value * 10 + minor.value


def driver_release() -> tuple[int, int]:
    """The newest CUDA release whose PTX the driver can compile, such as (11, 4)."""
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value // 1000, version.value % 1000 // 10


def for_the_launcher() -> list[int]:
    """A `Driver` of native/launcher.h."""
    names: tuple[str, ...] = (
        "cuCtxPushCurrent_v2",
        "cuCtxPopCurrent_v2",
        "cuLaunchKernel",
        "cuCtxSynchronize",
    )
    names += ("cuMemAlloc_v2", "cuMemcpy", "cuMemFree_v2")
    pointers = [*(ctypes.cast(_driver()[name], c_void_p) for name in names), _context()]
    return [pointer.value or 0 for pointer in pointers]


def synchronize() -> None:
    _in_context("cuCtxSynchronize")


def copy(target: int, source: int, count: int) -> None:
    """`count` bytes between host and device, in either direction; done when it returns."""
    if count:
        _in_context("cuMemcpy", c_void_p(target), c_void_p(source), c_size_t(count))
        synchronize()


def download(address: int, shape: tuple[int, ...], dtype: np.dtype | type) -> np.ndarray:
    array = np.empty(shape, dtype)
    copy(array.ctypes.data, address, array.nbytes)
    return array


def queue_upload(target: int, array: np.ndarray, stream: int | None) -> None:
    """A copy from pageable memory has read its source by the time that the call returns."""
    places = c_void_p(target), c_void_p(array.ctypes.data)
    _in_context("cuMemcpyHtoDAsync_v2", *places, c_size_t(array.nbytes), c_void_p(stream))


def queue_copy(target: int, source: int, count: int, stream: int | None) -> None:
    """Between the device and `pinned` memory, in either direction."""
    if count:
        places = c_void_p(target), c_void_p(source)
        _in_context("cuMemcpyAsync", *places, c_size_t(count), c_void_p(stream))


def queue_zeros(target: int, count: int, stream: int | None) -> None:
    _in_context("cuMemsetD8Async", c_void_p(target), 0, c_size_t(count), c_void_p(stream))


def _free(name: str, address: c_void_p, library: ctypes.CDLL | None = None) -> None:
    synchronize()  # Queued kernels may still use it.
    _in_context(name, address, library=library)


class Memory:
    """Zeroed device memory outside MindSpore's pool, for threads that cannot make a Tensor."""

    def __init__(self, count: int, stream: int | None) -> None:
        address = c_void_p()
        _in_context("cuMemAlloc_v2", byref(address), c_size_t(count))
        weakref.finalize(self, _free, "cuMemFree_v2", address).atexit = False
        self.address, self.size = address.value or 0, count
        queue_zeros(self.address, count, stream)


def pinned(count: int) -> ctypes.Array[ctypes.c_char]:
    """Bytes on the host that a kernel can use, and that a copy moves while the host goes on."""
    runtime, address = ctypes.CDLL("libcudart.so.11.0"), c_void_p()
    size = c_size_t(max(count, 1))
    _in_context("cudaHostAlloc", byref(address), size, _PORTABLE_AND_MAPPED, library=runtime)
    held = (ctypes.c_char * count).from_address(address.value or 0)
    weakref.finalize(held, _free, "cudaFreeHost", address, runtime).atexit = False
    return held


class Signals:
    """Integers on the host that a kernel can write, so that reading them waits for nothing."""

    def __init__(self, count: int) -> None:
        self.values = (ctypes.c_int64 * count).from_buffer(pinned(8 * count))
        self.address = ctypes.addressof(self.values)
        self.values[:] = [0] * count


class Event:
    """A place in a stream that the host can wait for."""

    def __init__(self) -> None:
        self._handle = c_void_p()
        _in_context("cuEventCreate", byref(self._handle), _WITHOUT_TIMING)
        weakref.finalize(self, _in_context, "cuEventDestroy_v2", self._handle).atexit = False

    def queue(self, stream: int | None) -> None:
        _in_context("cuEventRecord", self._handle, c_void_p(stream))

    def wait(self) -> None:
        _in_context("cuEventSynchronize", self._handle)


class Module:
    """Kernels on the card, from PTX or machine code."""

    def __init__(self, image: bytes) -> None:
        self._handle, self._functions = c_void_p(), dict[str, int]()
        _in_context("cuModuleLoadData", byref(self._handle), image)

    def function(self, name: str) -> int:
        if name not in self._functions:
            found = c_void_p()
            _in_context("cuModuleGetFunction", byref(found), self._handle, name.encode())
            self._functions[name] = found.value or 0
        return self._functions[name]

    def launch(self, name: str, blocks: int, stream: int | None, words: Sequence[int]) -> None:
        """Queue a kernel whose one argument is a struct of 64-bit fields."""
        argument = (ctypes.c_int64 * len(words))(*words)
        pointers = (c_void_p * 1)(ctypes.addressof(argument))
        sizes = blocks, 1, 1, THREADS, 1, 1, 0
        function = c_void_p(self.function(name))
        _in_context("cuLaunchKernel", function, *sizes, c_void_p(stream), pointers, None)
