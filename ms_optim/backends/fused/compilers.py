"""Finds the C++ compiler, and the flags that fit this machine."""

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

_NO_RESULT_CHANGES = "-ffp-contract=off"  # The same bits from vector body, tail and any processor.
_FLAGS = (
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
_ADVICE = "install g++ or clang++ (on Debian and Ubuntu: apt install g++), or set CXX"


class FusedUnavailableError(RuntimeError):
    """No fused kernel can be built here; the message says why and what to do."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str
    flags: tuple[str, ...]
    processor: str
    suffix = ".so"

    def build(self, source: str, output: Path) -> None:
        text = output.with_suffix(".cc")
        text.write_text(source)
        try:
            done = subprocess.run(
                [*self.command, *self.flags, text.name, "-o", output.name],
                cwd=output.parent,
                capture_output=True,
                text=True,
                errors="replace",
                stdin=subprocess.DEVNULL,
                env={**os.environ, "TMPDIR": str(output.parent)},
            )
        except OSError as error:
            raise FusedUnavailableError(f"cannot run {self.command[0]}: {error}") from error
        if done.returncode or not output.is_file():
            raise FusedUnavailableError(
                f"{shlex.join(self.command)} could not build a kernel (status {done.returncode}); "
                f"set CXX to another compiler:\n{done.stderr[-2000:]}"
            )

    def __str__(self) -> str:
        return f"{shlex.join(self.command)}: {self.version.splitlines()[0]}"


def cpu_compiler() -> Compiler:
    if not hasattr(os, "getuid"):  # The kernels need POSIX threads, and the cache its owners.
        raise FusedUnavailableError(
            'fused kernels need Linux or macOS; pass backend="primitive" to choose the other'
        )
    command = _command()
    version = _version(command)
    if not version:
        raise FusedUnavailableError(f"{shlex.join(command)} does not run; {_ADVICE}")
    native = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    # Worker threads outlive any dlclose.
    keep_loaded = ("-Wl,-z,nodelete",) if platform.system() == "Linux" else ()
    return Compiler(command, version, (*_FLAGS, native, *keep_loaded), _processor())


def _command() -> tuple[str, ...]:
    chosen = os.environ.get("CXX", "").strip()
    try:
        words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    except ValueError as error:
        raise FusedUnavailableError(f"cannot read CXX={chosen!r}: {error}") from error
    for candidate in words[:1] or ["g++", "clang++", "c++"]:
        if path := shutil.which(candidate):
            return (os.path.abspath(path), *words[1:])
    what = f"CXX={chosen!r} is no program" if chosen else "no compiler was found"
    raise FusedUnavailableError(f"{what}; {_ADVICE}")


@functools.cache
def _version(command: tuple[str, ...]) -> str:
    try:
        return subprocess.run(
            (*command, "--version"),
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
