"""Builds generated code and loads it: a library for the CPU, a module for the GPU."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from ms_optim._mindspore import configured_op_threads
from ms_optim.backends import cuda
from ms_optim.backends.fused import cache, compilers, nvrtc
from ms_optim.backends.fused.compilers import FusedUnavailableError
from ms_optim.support.cores import usable_cores

_libraries: dict[Path, ctypes.CDLL] = {}
_modules: dict[Path, cuda.Module] = {}
_pools: list[ctypes.c_void_p] = []


def thread_count() -> int:
    """`MS_OPTIM_NUM_THREADS`, MindSpore's `threads_num`, `OMP_NUM_THREADS` or the usable cores."""
    own = os.environ.get("MS_OPTIM_NUM_THREADS")
    if own:
        if not own.strip().isdecimal() or int(own) < 1:
            raise ValueError(f"MS_OPTIM_NUM_THREADS must be a positive integer, got {own!r}")
        return int(own)
    cores = usable_cores()
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cores, configured_op_threads() or (openmp.isdecimal() and int(openmp)) or cores)


def opened(path: Path) -> ctypes.CDLL:
    if path not in _libraries:
        try:
            _libraries[path] = ctypes.CDLL(str(path))
        except OSError as error:
            raise FusedUnavailableError(
                f"the built kernel does not load ({error}); set MS_OPTIM_CACHE to a folder that "
                "allows programs to run"
            ) from error
    return _libraries[path]


def for_cpu(source: str) -> ctypes.CDLL:
    """`source` holds native/thread_pool.h, which is told how many threads it may use."""
    loaded = opened(cache.built(source, compilers.cpu_compiler()))
    if not _pools:
        _pools.append(ctypes.cast(loaded.ShareOut, ctypes.c_void_p))
    loaded.Configure(_pools[0], thread_count())
    return loaded


def for_gpu(source: str) -> cuda.Module:
    compiler = nvrtc.for_this_card()
    path = cache.built(source, compiler)
    if path not in _modules:
        try:
            _modules[path] = cuda.Module(cache.content(path))
        except OSError as error:
            raise FusedUnavailableError(
                f"the driver refuses the kernel from {compiler} ({error}); install a driver that "
                "is no older than that CUDA release"
            ) from error
    return _modules[path]
