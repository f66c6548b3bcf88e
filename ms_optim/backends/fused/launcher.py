"""The one host library between MindSpore and every kernel. It mirrors native/launcher.h.

It checks what a launch is given, since from Python that costs 2.5 µs for each parameter and a graph
runs no Python. Then it calls the CPU's kernel, queues the GPU's, or calls back into Python.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
import zlib
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_int, c_int64, c_void_p, py_object
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import _mindspore, devices
from ms_optim.backends import cuda, memory
from ms_optim.backends.fused import cache, compilers, library
from ms_optim.backends.fused.c_text import native_text
from ms_optim.language.nodes import Shape

_MESSAGE_BYTES = 1024


class Role(IntEnum):
    BUFFER = 0  # Its size must fit, and not its shape.
    WEIGHT = 1
    GRADIENT = 2  # Of any float dtype.


class Expected(NamedTuple):
    role: Role
    dtype: str
    shape: Shape
    name: str


class Buffer(NamedTuple):
    """A tensor, to code that runs while a graph does: touching the Tensor would wait for that."""

    address: int
    shape: Shape
    dtype: str
    owner: ms.Tensor | None = None  # Outside a graph, what keeps the memory.


@dataclass(frozen=True)
class Kernels:
    """A function of the CPU's, or the GPU's in order, each with its number of blocks."""

    on_cpu: int = 0
    chunks: int = 0
    on_gpu: Sequence[tuple[int, int]] = ()


Callback = Callable[[list[Buffer], int | None], None]  # Takes inputs and outputs, and the stream.
_NativeCallback = ctypes.CFUNCTYPE(
    c_int,
    *(c_int, POINTER(c_void_p), POINTER(c_int), POINTER(POINTER(c_int64)), POINTER(c_char_p)),
    *(c_void_p, c_void_p),
)


def words(numbers: Sequence[int]) -> ctypes.Array[c_int64]:
    return (c_int64 * len(numbers))(*numbers)


class Launcher:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.library = library.opened(path)
        self.library.Describe.restype = c_void_p
        self.library.Run.argtypes = [c_void_p] * 4
        self.with_gil = ctypes.PyDLL(str(path))  # MindSpore's accessors need it.
        self.with_gil.Inspect.argtypes = [*[c_void_p] * 3, py_object, py_object]
        self.with_gil.Inspect.restype = ctypes.c_bool
        self.with_gil.IsShared.argtypes = [py_object]
        self.with_gil.IsShared.restype = ctypes.c_bool
        accessors = _mindspore.tensor_accessors()
        samples = tuple(memory.tensor_of(np.zeros(1), dtype) for dtype in memory.DTYPES)
        # Without them, the same checks of an eager step run in Python.
        self.reads_tensors = bool(
            accessors and self.with_gil.Connect(words(accessors), py_object(samples))
        )

    def tensor_at(self, address: int, shape: Shape, dtype: str) -> ms.Tensor:
        """A GPU tensor over memory that it does not own. Unlike a view, ops can assign to it."""
        kind = memory.numpy_dtype(dtype)
        span = (ctypes.c_char * (int(np.prod(shape)) * kind.itemsize)).from_address(address)
        lender = ms.Tensor.from_numpy(
            np.ndarray(shape, kind, memoryview(span))
        )  # The host never reads it.
        borrower = devices.current().empty(shape, memory.DTYPES[dtype])
        devices.current().wait_to_launch(borrower)
        self.with_gil.Lend(py_object(lender), py_object(borrower))
        return borrower


_launchers: dict[compilers.Compiler, Launcher] = {}


def launcher() -> Launcher:
    compiler = compilers.cpu_compiler()
    # MindSpore opens the file again whenever it compiles.
    if compiler not in _launchers or not _launchers[compiler].path.exists():
        source = "\n".join(map(native_text, ("inspect.h", "aliases.h", "launcher.h")))
        throwing = replace(compiler, flags=(*compiler.flags, "-fexceptions"))
        _launchers[compiler] = Launcher(cache.built(source, throwing).resolve())
    return _launchers[compiler]


_serial = itertools.count()
_abandoned: list[tuple[Launcher, c_void_p, object]] = []


class Plan:
    """What the launcher knows of one launch. Its first inputs are `fixed`; it checks `expected`."""

    def __init__(
        self, work: Kernels | Callback, fixed: Sequence[ms.Parameter], expected: Sequence[Expected]
    ) -> None:
        self.launcher = launcher()
        _forget_abandoned()
        dtypes = list(memory.DTYPES)
        table = [
            number
            for each in expected
            for number in (each.role, dtypes.index(each.dtype), len(each.shape), *each.shape)
        ]
        # The same in each run of a script, so that MindSpore's compile cache can keep a graph.
        key = zlib.crc32(repr(table).encode()) >> 1, next(_serial)
        # A graph shows a kernel's host code nothing but shapes, so a shape carries the key.
        self.ticket = ms.Tensor(np.zeros((0, *key), np.uint8))
        kernels = work if isinstance(work, Kernels) else Kernels()
        callback = c_void_p() if isinstance(work, Kernels) else _native_callback(work)
        queued = [number for kernel in kernels.on_gpu for number in kernel]
        counts = *key, len(expected), len(fixed), devices.current().code, len(kernels.on_gpu)
        held: tuple[ctypes.Array, ...] = (
            words(table),
            (c_char_p * len(expected))(*(each.name.encode(errors="replace") for each in expected)),
            words(queued),
            words(cuda.for_the_launcher() if queued else []),
        )
        pointers = [*map(ctypes.addressof, held), callback.value or 0]
        described = words([*counts, kernels.chunks, kernels.on_cpu, *pointers])
        self.handle = c_void_p(self.launcher.library.Describe(described))
        self.launcher.with_gil.Watch(self.handle, py_object(tuple(fixed)))
        # A queued graph may have yet to use it, and a finalizer cannot wait.
        weakref.finalize(self, _abandoned.append, (self.launcher, self.handle, (held, callback)))

    def op(self, shapes: object, dtypes: object) -> ops.Custom:
        """It takes `ticket` and then the inputs, which it may update in place."""
        op = ops.Custom(f"{self.launcher.path}:Step", shapes, dtypes, "aot")
        # The compiler takes primitives with equal attributes for one and the same.
        return op.add_prim_attr("serial", self.ticket.shape[-1])

    def refuse_graphs(self, reason: str | None) -> None:
        """Make the graphs that hold this plan fail with `reason`, or with None run again."""
        _mindspore.wait_for_queued_ops()
        self.launcher.library.RefuseGraphs(self.handle, (reason or "").encode())


def _forget_abandoned() -> None:
    if count := len(_abandoned):
        _mindspore.wait_for_queued_ops()
        for owner, handle, _ in [_abandoned.pop(0) for _ in range(count)]:
            owner.library.Forget(handle)


def _native_callback(method: Callback) -> c_void_p:
    weak = weakref.WeakMethod(method)  # Or the method's owner could never be freed.

    def call(count, data, ranks, shapes, dtypes, stream, message):  # type: ignore[no-untyped-def]
        try:
            alive = weak()
            assert alive is not None
            buffers = [
                Buffer(data[i] or 0, tuple(shapes[i][: ranks[i]]), dtypes[i].decode())
                for i in range(count)
            ]
            alive(buffers, stream)
        except Exception as error:  # ctypes would print it, and go on.
            text = f"{type(error).__name__}: {error}".encode()[: _MESSAGE_BYTES - 1] + b"\0"
            ctypes.memmove(message, text, len(text))
            return 1
        return 0

    return ctypes.cast(_NativeCallback(call), c_void_p)  # Which keeps the function alive.
