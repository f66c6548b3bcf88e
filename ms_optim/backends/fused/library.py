"""Loads a built kernel, tells it how many threads it may use, and makes ops of its functions."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Any

import mindspore as ms
from mindspore import ops

from ms_optim._mindspore import configured_op_threads
from ms_optim.backends.fused import cache, compilers

_loaded: dict[Path, ctypes.CDLL] = {}
_pools: list[ctypes.c_void_p] = []


def thread_count() -> int:
    """`MS_OPTIM_NUM_THREADS`, MindSpore's `threads_num`, `OMP_NUM_THREADS` or the usable cores."""
    own = os.environ.get("MS_OPTIM_NUM_THREADS")
    if own:
        if not own.strip().isdecimal() or int(own) < 1:
            raise ValueError(f"MS_OPTIM_NUM_THREADS must be a positive integer, got {own!r}")
        return int(own)
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cores, configured_op_threads() or (openmp.isdecimal() and int(openmp)) or cores)


def load(source: str, device: str) -> tuple[Path, ctypes.CDLL]:
    """Build `source` for `device` if need be, and load it."""
    path = cache.library(source, compilers.for_device(device))
    if path not in _loaded:
        try:
            _loaded[path] = ctypes.CDLL(str(path))
        except OSError as error:
            raise compilers.FusedUnavailableError(
                f"the built kernel does not load ({error}); set MS_OPTIM_CACHE to a folder that "
                "allows programs to run"
            ) from error
    loaded = _loaded[path]
    if device == "CPU":
        if not _pools:
            _pools.append(ctypes.cast(loaded.ShareOut, ctypes.c_void_p))
        loaded.Configure(_pools[0], thread_count())
    return path, loaded


def graph_op(path: Path, function: str, shapes: Any = (1,), dtypes: Any = ms.float32) -> Any:
    """An op that updates its inputs in place. By default its output is only a token."""
    op = ops.Custom(f"{path}:{function}", shapes, dtypes, "aot")
    return op.add_prim_attr("side_effect_mem", True)  # Or the graph reorders reads and the update.
