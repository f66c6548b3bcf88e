"""Finds the compiler for a device, and the flags that fit this machine."""

from __future__ import annotations

import functools
import os
import platform
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ms_optim.backends import cuda_driver

_NO_RESULT_CHANGES = "-ffp-contract=off"  # The same bits from vector body, tail and any processor.
_CPU_FLAGS = (
    "-std=c++17",
    "-O2",
    _NO_RESULT_CHANGES,
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-exceptions",
    "-Wno-psabi",
    "-shared",
    "-fPIC",
    "-pthread",
)
_CUDA_FLAGS = ("-std=c++14", "-O3", "--fmad=false", "-shared", "-Xcompiler", "-fPIC")
_ADVICE = {
    "CXX": "install g++ or clang++ (on Debian and Ubuntu: apt install g++), or set CXX",
    "NVCC": "install the CUDA toolkit and put nvcc on PATH, or set NVCC",
}


class FusedUnavailableError(RuntimeError):
    """No fused kernel can be built here; the message says why and what to do."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    flags: tuple[str, ...]
    suffix: str
    processor: str

    def run(self, folder: Path, source: str, output: str) -> None:
        try:
            done = subprocess.run(
                [*self.command, *self.flags, source, "-o", output],
                cwd=folder,
                capture_output=True,
                text=True,
                errors="replace",
                stdin=subprocess.DEVNULL,
                env={**os.environ, "TMPDIR": str(folder)},
            )
        except OSError as error:
            raise FusedUnavailableError(f"cannot run {self.command[0]}: {error}") from error
        if done.returncode or not (folder / output).is_file():
            raise FusedUnavailableError(
                f"{shlex.join(self.command)} could not build a kernel (status {done.returncode}); "
                f"set CXX or NVCC to another compiler:\n{done.stderr[-2000:]}"
            )


def require_supported(device: str) -> None:
    if device not in ("CPU", "GPU"):
        raise FusedUnavailableError(f"fused kernels exist for CPU and GPU, not for {device}")


def for_device(device: str) -> Compiler:
    require_supported(device)
    if device == "CPU":
        return cpu_compiler()
    try:
        return cuda_compiler(cuda_driver.compute_capability())
    except OSError as error:
        raise FusedUnavailableError(f"cannot ask the GPU for its kind: {error}") from error


def cpu_compiler() -> Compiler:
    command = _find("CXX", ["g++", "clang++", "c++"])
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    # Worker threads outlive any dlclose.
    keep_loaded = ("-Wl,-z,nodelete",) if platform.system() == "Linux" else ()
    return Compiler(
        command, _version(command, "CXX"), (*_CPU_FLAGS, native, *keep_loaded), ".cc", _processor()
    )


def cuda_compiler(capability: int) -> Compiler:
    """For a compute capability such as 90. An older nvcc leaves the last step to the driver."""
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    command = _find("NVCC", ["nvcc", *(f"{home}/bin/nvcc" for home in homes if home)])
    version = _version(command, "NVCC")
    known = [int(found) for found in re.findall(r"compute_(\d+)\b", _output((*command, "--help")))]
    target = max((each for each in known if each <= capability), default=capability)
    code = f"-gencode=arch=compute_{target},code=[sm_{target},compute_{target}]"
    return Compiler(command, version, (*_CUDA_FLAGS, code), ".cu", _processor())


def _find(variable: str, candidates: list[str]) -> tuple[str, ...]:
    chosen = os.environ.get(variable, "").strip()
    if chosen:
        try:
            program, *arguments = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError as error:
            raise FusedUnavailableError(f"cannot read {variable}={chosen!r}: {error}") from error
        candidates = [program]
    else:
        arguments = []
    for candidate in candidates:
        if path := shutil.which(candidate):
            return (os.path.abspath(path), *arguments)
    what = f"{variable}={chosen!r} is no program" if chosen else "no compiler was found"
    raise FusedUnavailableError(f"{what}; {_ADVICE[variable]}")


def _version(command: tuple[str, ...], variable: str) -> str:
    version = _output((*command, "--version"))
    if not version:
        raise FusedUnavailableError(f"{shlex.join(command)} does not run; {_ADVICE[variable]}")
    return version


@functools.cache
def _output(command: tuple[str, ...]) -> str:
    try:
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            check=True,
            stdin=subprocess.DEVNULL,
            timeout=60,
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return ""


@functools.cache
def _processor() -> str:
    """What `-march=native` depends on: a home folder may be shared by unlike machines."""
    try:
        with open("/proc/cpuinfo") as listing:
            first = listing.read(1 << 16).split("\n\n")[0]
    except OSError:
        first = platform.processor()
    telling = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*$", first, re.MULTILINE)
    return "\n".join([platform.machine(), *platform.libc_ver(), *(telling or [first])])
