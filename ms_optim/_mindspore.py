"""The private MindSpore names that the library uses, each with a public fallback."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib
import re
from collections.abc import Callable
from functools import partial
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any

import mindspore as ms
import numpy as np

TESTED = ((2, 7, 1), (2, 7, 2), (2, 8, 0), (2, 9, 0), (2, 10, 0))


def release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", ms.__version__)[:3]))


def private(modules: str, path: str, fallback: object) -> Any:
    """The object at a dotted `path` in the first of some modules that has it, or `fallback`."""
    for module in modules.split():
        with contextlib.suppress(ImportError, AttributeError):
            return attrgetter(path)(importlib.import_module(module))
    return fallback


def require_supported_numpy() -> None:
    """MindSpore declares NumPy 2 as allowed, so installing something else can bring it in."""
    if int(np.__version__.split(".")[0]) >= 2:
        raise RuntimeError(
            f"MindSpore fails at random with NumPy {np.__version__}; run: pip install 'numpy<2'"
        )


def _has_view_layout(tensor: ms.Tensor) -> bool:
    return not tensor.is_contiguous() or tensor.storage_offset() != 0


_NATIVE, _API = "mindspore._c_expression", "mindspore.graph.api mindspore.common.api"

wait_for_queued_ops: Callable[[], None] = private(
    _API, "_pynative_executor.sync", ms.runtime.synchronize
)
_JITTED: set[str] = private(_API, "ms_compile_cache", set())
_EXECUTORS = [private(_NATIVE, f"{n}Executor_.get_instance", None) for n in ("Graph", "Jit")]
# MindSpore drops its executors at exit. One that is made anew after that aborts the process.
atexit.register(_EXECUTORS.clear)
is_recording_gradients: Callable[[], bool] = private(_API, "_pynative_executor.grad_flag", bool)
# The public accessors are Python wrappers, which double the cost of a step on small tensors.
address_of: Callable[[ms.Tensor], int] = private(
    _NATIVE, "TensorPy._data_ptr", methodcaller("data_ptr")
)
dtype_of: Callable[[ms.Tensor], object] = private(
    _NATIVE, "TensorPy._dtype.__get__", attrgetter("dtype")
)
requires_grad: Callable[[ms.Parameter], bool] = private(
    _NATIVE, "TensorPy._requires_grad.__get__", attrgetter("requires_grad")
)
is_view: Callable[[ms.Tensor], bool] = private(
    _NATIVE, "TensorPy._need_contiguous", _has_view_layout
)
# `mint.empty` returns None on GPU, and `ops.zeros` waits for it.
_empty = private("mindspore.ops.auto_generate", "Empty", lambda: None)()
without_gradients: Callable[[], contextlib.AbstractContextManager[object]] = private(
    "mindspore", "_no_grad", contextlib.nullcontext
)


def empty(shape: tuple[int, ...], dtype: object, device: str | None) -> ms.Tensor:
    return ms.ops.zeros(shape, dtype) if _empty is None else _empty(shape, dtype, device)


def current_stream() -> int | None:
    """The address of the CUDA stream that MindSpore queues its kernels on."""
    stream = ms.runtime.current_stream().device_stream()
    if stream is None or isinstance(stream, int):
        return stream
    name, pointer = ctypes.pythonapi["PyCapsule_GetName"], ctypes.pythonapi["PyCapsule_GetPointer"]
    name.restype, pointer.restype = ctypes.c_char_p, ctypes.c_void_p
    return pointer(ctypes.py_object(stream), ctypes.c_char_p(name(ctypes.py_object(stream))))


def _exported(library: str, symbol: str) -> ctypes._NamedFuncPointer | None:
    """A C++ function of MindSpore's, by its mangled name, or None."""
    try:
        return ctypes.CDLL(str(Path(ms.__file__).parent / f"lib/libmindspore_{library}.so"))[symbol]
    except (OSError, AttributeError):
        return None


TENSOR_ACCESSORS = (
    ("common", "_ZN9mindspore6tensor10IsTensorPyERKN8pybind116handleE"),
    ("common", "_ZN9mindspore6tensor15ConvertToTensorERKN8pybind116handleE"),
    ("core", "_ZNK9mindspore6tensor10MetaTensor5DtypeEv"),
    ("core", "_ZNK9mindspore6tensor6Tensor7shape_cEv"),
    ("core", "_ZNK9mindspore6tensor6Tensor14NeedContiguousEv"),
    ("core", "_ZN9mindspore6tensor6Tensor13requires_gradEv"),
    ("core", "_ZNK9mindspore6tensor6Tensor14device_addressEv"),
    ("core", "_ZNK9mindspore6device13DeviceAddress13GetDeviceTypeEv"),
    ("core", "_ZNK9mindspore6device13DeviceAddress13GetMutablePtrEv"),
    ("core", "_ZNK9mindspore6device13DeviceAddress14device_pointerEv"),
    (
        "core",
        "_ZN9mindspore6device13DeviceAddress18set_device_pointer"
        "ERKSt10shared_ptrINS_13DevicePointerEE",
    ),
)


def tensor_accessors() -> list[int] | None:
    """The addresses of the functions that native/inspect.h calls, or None."""
    if release() not in TESTED:  # A mangled name does not promise the return type.
        return None
    found = [ctypes.pythonapi.PyTuple_GetItem, *(_exported(*each) for each in TENSOR_ACCESSORS)]
    addresses = [ctypes.cast(function or 0, ctypes.c_void_p).value or 0 for function in found]
    return addresses if all(addresses) else None


def configured_op_threads() -> int | None:
    """What the user gave `ms.device_context.cpu.op_tuning.threads_num`, which has no getter."""
    configuration = private(_NATIVE, "RuntimeConf.get_instance", None)
    if configuration is None or not configuration().is_op_threads_num_configured():
        return None
    actors, actors_and_ops = ctypes.c_size_t(), ctypes.c_size_t()
    compute = _exported("runtime_utils", "_ZN9mindspore7runtime17ComputeThreadNumsEPmS1_")
    if compute is None:
        return None
    compute(ctypes.byref(actors), ctypes.byref(actors_and_ops))
    return max(1, actors_and_ops.value - actors.value)


def before_collectives_end(action: Callable[[], None]) -> None:
    """Have `release()` and `destroy_process_group()` call `action`. They leave no other sign."""

    def act_then(finalize: Callable[[], None]) -> None:
        action()
        finalize()

    for module, name in (
        ("mindspore.communication.management", "finalize_hccl"),
        ("mindspore.mint.distributed.distributed", "_finalize_collective"),
    ):
        if (finalize := private(module, name, None)) is not None:
            setattr(importlib.import_module(module), name, partial(act_then, finalize))


def own_parameters(cell: ms.nn.Cell) -> dict[str, ms.Parameter]:
    """The dict that a Cell lists its Parameters from. `insert_param_to_cell` refuses a dot."""
    return cell._params


def forget_jitted(cell: ms.nn.Cell) -> None:
    """Free the graphs of a Cell's `jit` methods, which MindSpore keeps until the process ends."""
    own = {phase for phase in _JITTED if f".{id(cell)}." in phase}
    for executor in filter(None, _EXECUTORS) if own else ():
        executor().del_net_res(None, own)
    _JITTED.difference_update(own)


def _forget_jitted_phase(phase: str, arguments: tuple[object, ...]) -> None:
    _JITTED.discard(phase)
    _EXECUTORS[1]().del_net_res(None, {phase})


def _forget_cells_phase(phase: str, arguments: tuple[ms.nn.Cell, ...]) -> None:
    arguments[0].compile_cache.discard(phase)
    _EXECUTORS[0]().del_net_res(None, {phase})


# The classes whose `compile` precedes each run of a graph, how to make each compile anew, and
# whether it is that of `jit`.
GRAPH_EXECUTORS = (
    (private(_API, "_JitExecutor", None), _forget_jitted_phase, True),
    (private(_API, "_CellGraphExecutor", None), _forget_cells_phase, False),
)


def set_user_parameters(cell: ms.nn.Cell, names: list[str]) -> None:
    """`boost` renames an optimizer's Parameters, apart from these."""
    getattr(cell, "_user_parameters", [])[:] = names


def set_lars_of_boost(lars: type) -> None:
    """`boost` has bound the class that it rebuilds a LARS with."""
    for module in ("base", "grad_freeze"):
        vars(importlib.import_module(f"mindspore.boost.{module}"))["LARS"] = lars


def call_eagerly(cell: ms.nn.Cell, *args: object, **kwargs: object) -> ms.Tensor:
    """Run a Cell's hooks and `construct` in Python, whatever the mode."""
    return getattr(cell, "_run_construct", cell.construct)(*args, **kwargs)
