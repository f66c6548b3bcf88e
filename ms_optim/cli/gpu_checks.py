"""The doctor's checks of what MindSpore's wheel needs to run on a GPU. docs/gpu.md lists it."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

_TRY_THE_GPU = "import mindspore as ms; ms.set_device('GPU'); (ms.Tensor([1.0]) + 1).asnumpy()"
_FIRST_OP_SECONDS = 120
_PASCAL, _VOLTA, _HOPPER = 6.0, 7.0, 9.0  # Compute capabilities.
_LINKED = (
    *("libcudart.so.11.0", "libcublas.so.11", "libcusolver.so.11", "libcusparse.so.11"),
    *("libcurand.so.10", "libcufft.so.10", "libcudnn.so.8"),
)
_TOOLKIT = "point CUDA_HOME at a toolkit of CUDA 11.1 or 11.6"


class Caveat(Exception):
    """A fault that only some programs meet."""


def _run(*command: str, seconds: float = 60) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=seconds
    )


def _of_each_card(fields: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    done = _run("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")
    return [] if done.returncode else done.stdout.strip().splitlines()


def _capabilities() -> list[float]:
    """Each card's compute capability. An old driver tells none."""
    return [float(each) for each in _of_each_card("compute_cap") if each[:1].isdigit()]


def _unmet_need() -> str | None:
    newest = max(_capabilities(), default=_PASCAL)
    if newest < _PASCAL:
        return f"its compute capability is {newest}, and MindSpore's kernels need {_PASCAL}"
    if not os.environ.get("CUDA_HOME"):
        return f"CUDA_HOME is unset; {_TOOLKIT}"
    nvcc = str(Path(os.environ["CUDA_HOME"], "bin", "nvcc"))
    release = shutil.which(nvcc) and re.search(r"release ([\d.]+)", _run(nvcc, "--version").stdout)
    if not release:
        return f"{nvcc} does not run, and MindSpore asks it for CUDA's version; {_TOOLKIT}"
    if not re.fullmatch(r"11\.[1-9]", release[1]):
        return f"{os.environ['CUDA_HOME']} is CUDA {release[1]}; {_TOOLKIT}"
    for name in _LINKED:
        try:
            ctypes.CDLL(name)
        except OSError:
            return f"{name} does not load; add CUDA 11's and cuDNN 8's folders to LD_LIBRARY_PATH"
    return None


def _why_so_slow() -> str:
    if max(_capabilities(), default=0) < _HOPPER:
        return "see in nvidia-smi whether the card is busy or has failed"
    return (
        "MindSpore has no machine code for this card, so the driver must compile its kernels "
        "first. Set CUDA_CACHE_MAXSIZE=4294967296, so that it keeps them, and let this end once: "
        f'python -c "{_TRY_THE_GPU}"'
    )


def gpu() -> str:
    """The first card and its driver, once MindSpore has run an op on a GPU."""
    cards = _of_each_card("name,driver_version")
    if not cards:
        return "none found"
    card = ", driver ".join(cards[0].rsplit(", ", 1))
    try:
        tried = _run(sys.executable, "-c", _TRY_THE_GPU, seconds=_FIRST_OP_SECONDS)
    except subprocess.TimeoutExpired:
        raise RuntimeError(
            f"{card}, but MindSpore's first op took over {_FIRST_OP_SECONDS} s: {_why_so_slow()}"
        ) from None
    if tried.returncode:
        cause = _unmet_need() or " ".join(tried.stderr.split())[-400:]
        raise RuntimeError(f"{card}, but MindSpore cannot use it: {cause}")
    return card


def nccl() -> str:
    """Whether the cards can run collectives."""
    if len(_of_each_card("name")) < 2:
        return "not needed without several cards"
    if "libnccl" in os.environ.get("LD_PRELOAD", ""):
        return "the one in LD_PRELOAD"
    if max(_capabilities(), default=_VOLTA) < _VOLTA:
        return "MindSpore's own, which has code for these cards"
    raise Caveat(
        "the one in MindSpore's wheel has code only for Pascal cards (compute capability 6), so "
        "expect collectives to fail on later ones; name a full libnccl.so.2 for CUDA 11 in "
        "LD_PRELOAD. Training on one card does not need it"
    )
