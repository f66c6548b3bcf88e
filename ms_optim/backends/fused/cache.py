"""Keeps built kernels in a folder that only this user can enter.

An entry is one file, put in place by a rename, so builders need no lock and a killed one leaves
nothing half done. It ends with a digest of itself and its key, which is checked before each use.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
import time
import warnings
from pathlib import Path

from ms_optim.backends.fused.compilers import Compiler, FusedUnavailableError
from ms_optim.backends.fused.nvrtc import Nvrtc
from ms_optim.backends.scratch import folder_of_this_process

_DIGEST_BYTES = hashlib.sha256().digest_size
_ABANDONED_AFTER_SECONDS = 24 * 3600
_BUILD_PREFIX = "ms_optim-build-"


def folder() -> Path:
    """`MS_OPTIM_CACHE`, the user's cache folder or a temporary one: the first that is usable."""
    chosen = os.environ.get("MS_OPTIM_CACHE")
    if chosen:
        if _claim(Path(chosen).absolute()):
            return Path(chosen).absolute()
        warnings.warn(
            f"MS_OPTIM_CACHE={chosen!r} is not a writable folder of this user's own, or "
            "has a colon in its path; using the default cache",
            stacklevel=2,
        )
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    if os.path.isabs(home) and _claim(Path(home, "ms_optim")):
        return Path(home, "ms_optim")
    try:
        shared = Path(tempfile.gettempdir(), f"ms_optim-{os.getuid()}")
        return shared if not shared.is_symlink() and _claim(shared) else folder_of_this_process()
    except OSError as error:
        raise FusedUnavailableError(
            f"no folder to build in ({error}); set MS_OPTIM_CACHE"
        ) from error


def built(source: str, compiler: Compiler | Nvrtc) -> Path:
    """The path of `source` as a library or a GPU's code, built now unless a sound entry exists."""
    key = hashlib.sha256(repr((source, compiler)).encode()).hexdigest()[:40]
    entry = folder() / f"{key}{compiler.suffix}"
    if not _is_sound(entry):
        try:
            _build(source, compiler, entry)
        except OSError as error:
            raise FusedUnavailableError(
                f"cannot write to {entry.parent} ({error}); set MS_OPTIM_CACHE"
            ) from error
    return entry


def content(entry: Path) -> bytes:
    return entry.read_bytes()[:-_DIGEST_BYTES]


def _claim(path: Path) -> bool:
    if ":" in str(path):  # MindSpore splits "library:function" there.
        return False
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
        if status.st_uid != os.getuid() or status.st_mode & stat.S_ISVTX:
            return False
        if status.st_mode & 0o077:
            path.chmod(status.st_mode & 0o700)
    except OSError:
        return False
    return os.access(path, os.W_OK | os.X_OK)


def _seal(entry: Path, code: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + code).digest()


def _is_sound(entry: Path) -> bool:
    try:
        status = entry.lstat()
        if (
            not stat.S_ISREG(status.st_mode)
            or status.st_uid != os.getuid()
            or status.st_mode & 0o022
        ):
            return False
        sealed = entry.read_bytes()
    except OSError:
        return False
    return sealed[-_DIGEST_BYTES:] == _seal(entry, sealed[:-_DIGEST_BYTES])


def _build(source: str, compiler: Compiler | Nvrtc, entry: Path) -> None:
    _remove_abandoned_builds(entry.parent)
    with tempfile.TemporaryDirectory(prefix=_BUILD_PREFIX, dir=entry.parent) as scratch:
        draft = Path(scratch, f"kernel{compiler.suffix}")
        compiler.build(source, draft)
        code = draft.read_bytes()
        draft.write_bytes(code + _seal(entry, code))
        draft.chmod(0o700)
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        draft.replace(entry)


def _remove_abandoned_builds(cache: Path) -> None:
    for scratch in cache.glob(f"{_BUILD_PREFIX}*"):
        with contextlib.suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(scratch)
