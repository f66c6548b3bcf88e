"""Compiles device code with NVRTC, a library that MindSpore's GPU plugin needs too."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ms_optim.backends import cuda
from ms_optim.backends.fused.compilers import FusedUnavailableError

# First those that the plugins link: the driver may be too old for the code of any other.
_LIBRARIES = ("libnvrtc.so.11.2", "libnvrtc.so.11.1", "libnvrtc.so.12", "libnvrtc.so.13")
# Unfused and without subnormals, the results are the CPU's.
_FLAGS = ("-std=c++17", "--fmad=false", "--ftz=true")
_OLDEST_CARD = 60  # The first with atomic sums of doubles.

Form = Literal["PTX", "CUBIN"]  # The second is a card's machine code.


def _use_locale(locale: int | None) -> int | None:
    return ctypes.CFUNCTYPE(c_void_p, c_void_p)(("uselocale", ctypes.CDLL(None)))(locale)


@dataclass(frozen=True)
class Nvrtc:
    version: str
    architecture: int
    form: Form = "PTX"
    flags: tuple[str, ...] = _FLAGS  # A field, so that it is part of the cache's key.

    @property
    def suffix(self) -> str:
        return f".{self.form.lower()}"

    @property
    def target(self) -> str:
        return f"{'compute' if self.form == 'PTX' else 'sm'}_{self.architecture}"

    def build(self, source: str, output: Path) -> None:
        code, log = translate(source, f"-arch={self.target}", form=self.form)
        if code is None:
            raise FusedUnavailableError(f"{self} could not build a kernel:\n{log[-2000:]}")
        output.write_bytes(code)

    def __str__(self) -> str:
        return f"NVRTC {self.version} for {self.target}"


@functools.cache
def _library() -> ctypes.CDLL:
    for name in _LIBRARIES:
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(name), "nvrtcCompileProgram"):
                return library
    raise FusedUnavailableError(
        f"NVRTC ({_LIBRARIES[0]}) does not load; add the lib64 of CUDA 11 to LD_LIBRARY_PATH"
    )


def translate(source: str, *flags: str, form: Form = "PTX") -> tuple[bytes | None, str]:
    """The code, or None if there is none, and the compiler's log."""
    library, program = _library(), c_void_p()
    options = [flag.encode() for flag in (*_FLAGS, *flags)]

    def fetched(what: str) -> bytes:
        size = c_size_t()
        library[f"nvrtcGet{what}Size"](program, byref(size))
        result = ctypes.create_string_buffer(size.value + 1)
        library[f"nvrtcGet{what}"](program, result)
        return result.raw[:-1] if what == "CUBIN" else result.value

    library.nvrtcCreateProgram(byref(program), source.encode(), b"kernel.cu", 0, None, None)
    threads_locale = _use_locale(None)
    try:
        listed = (c_char_p * len(options))(*options)
        failed = library.nvrtcCompileProgram(program, len(options), listed)
        return None if failed else fetched(form), fetched("ProgramLog").decode(errors="replace")
    finally:
        # NVRTC leaves the thread in the "C" locale, under which `open()` reads files as ASCII.
        _use_locale(threads_locale)
        library.nvrtcDestroyProgram(byref(program))


@functools.cache
def for_card(capability: int, driver_release: tuple[int, int]) -> Nvrtc:
    """The compiler for a card and its driver.

    A card that is newer than NVRTC gets the newest PTX, and the driver takes the last step. A
    driver that is older than NVRTC cannot read its PTX, but runs its machine code.
    """
    major, minor = c_int(), c_int()
    _library().nvrtcVersion(byref(major), byref(minor))
    version = f"{major.value}.{minor.value}"
    form: Form = "CUBIN" if driver_release < (major.value, minor.value) else "PTX"
    for architecture in range(capability, _OLDEST_CARD - 1, -1):
        if translate("", f"-arch=compute_{architecture}")[0] is not None:
            return Nvrtc(version, architecture, form)
    raise FusedUnavailableError(
        f"NVRTC {version} builds nothing for this card, of compute capability {capability / 10}; "
        f"fused kernels need at least {_OLDEST_CARD / 10}"
    )


def for_this_card() -> Nvrtc:
    try:
        return for_card(cuda.compute_capability(), cuda.driver_release())
    except OSError as error:
        raise FusedUnavailableError(f"cannot ask the GPU for its kind: {error}") from error
