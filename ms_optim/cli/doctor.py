"""`ms-optim doctor`: what is installed, whether a kernel builds and is right, and what to mend."""

from __future__ import annotations

import argparse
import platform
from collections.abc import Callable
from importlib import metadata

import mindspore as ms
import numpy as np

import ms_optim
from ms_optim import devices
from ms_optim._mindspore import TESTED, release, require_supported_numpy
from ms_optim.backends.fused import cache, compilers, launcher, nvrtc
from ms_optim.backends.fused.library import thread_count
from ms_optim.cli import gpu_checks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each line starts with ok, WARNING or PROBLEM. After any PROBLEM, the exit status is 1."
    )


def _numpy() -> str:
    require_supported_numpy()
    return np.__version__


def _mindspore() -> str:
    if release() < TESTED[0]:
        raise RuntimeError(f"{ms.__version__} is too old; run: pip install 'mindspore>=2.7.1'")
    return ms.__version__ + (", newer than the tested versions" if release() > TESTED[-1] else "")


def _torch() -> str:
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return "not installed; only `ms-optim bench` would use it"


def _route() -> str:
    if devices.current().is_cuda:
        return f"{nvrtc.for_this_card()} builds the kernels, and the CUDA driver launches them"
    return "the C++ compiler builds the kernels"


def _cache() -> str:
    entries = [
        each for each in cache.folder().iterdir() if each.suffix in (".so", ".ptx", ".cubin")
    ]
    megabytes = sum(entry.stat().st_size for entry in entries) / 1e6
    return f"{cache.folder()} ({len(entries)} kernels, {megabytes:.1f} MB)"


def _kernel() -> str:
    gradient = np.linspace(-1, 1, 100_003, dtype=np.float32)
    weight = ms.Parameter(ms.Tensor(np.zeros_like(gradient)), name="weight")
    optimizer = ms_optim.SGD([weight], 0.5, clip_norm=1.0, backend="fused")

    @ms.jit
    def step_in_graph(given: ms.Tensor) -> ms.Tensor:
        return optimizer((given,))

    step_in_graph(ms.Tensor(gradient))
    optimizer((ms.Tensor(gradient) * 1,))  # An op leaves it on the device, for the direct launch.
    error = np.abs(weight.asnumpy() + gradient / np.linalg.norm(gradient.astype(np.float64))).max()
    if not error < 1e-8:
        raise RuntimeError(
            f"built, but wrong by {error:.2g}; try another compiler with CXX, "
            "and until then set MS_OPTIM_BACKEND=primitive"
        )
    in_cpp = launcher.launcher().reads_tensors
    checks = "C++" if in_cpp else "Python, which is slower on many small tensors"
    return f"builds, and is right eagerly and in a graph; eager checks run in {checks}"


_CHECKS: dict[str, Callable[[], object]] = {
    "ms_optim": lambda: ms_optim.__version__,
    "Python": platform.python_version,
    "MindSpore": _mindspore,
    "NumPy": _numpy,
    "torch": _torch,
    "device": lambda: devices.current().name,
    "GPU": gpu_checks.gpu,
    "NCCL": gpu_checks.nccl,
    "threads": thread_count,
    "compiler": compilers.cpu_compiler,
    "route": _route,
    "cache": _cache,
    "fused kernel": _kernel,
}


def run(arguments: argparse.Namespace) -> int:
    problems = 0
    for name, check in _CHECKS.items():
        try:
            print(f"ok       {name:13}{check()}", flush=True)
        except gpu_checks.Caveat as caveat:
            print(f"WARNING  {name:13}{caveat}", flush=True)
        except Exception as error:  # Whatever is broken, the other checks are still of use.
            problems += 1
            print(f"PROBLEM  {name:13}{error}", flush=True)
    return 1 if problems else 0
