"""Replaces several files of a folder, so that a kill at any moment leaves the old set or the new.

A draft is a hidden folder beside the files. They are written to its `new`; those that they replace
move to its `old`; `new` is renamed `ready`, which is the commit; and its files move into place. So
files of two sets are never in place together, and the next call can finish or undo a dead draft.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import signal
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ms_optim.support.files import durable, opened_folder, sync_folders
from ms_optim.support.signals import signals_held


@dataclass(frozen=True)
class InPieces:
    """An array that need not fit in memory. `pieces()` gives its rows, some at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: Callable[[], Iterable[np.ndarray]]


Content = np.ndarray | InPieces | bytes
Index = Callable[[dict[str, str]], bytes]  # Makes a file from the digests of those before it.

_PREFIX = ".saving-ms_optim-"
_BLOCK_BYTES = 2**20


def dump(content: Content, write: Callable[[bytes], object]) -> None:
    if isinstance(content, bytes):
        write(content)
    elif isinstance(content, InPieces):
        kind = np.lib.format.dtype_to_descr(content.dtype)
        header = {"descr": kind, "fortran_order": False, "shape": content.shape}
        np.lib.format.write_array_header_1_0(SimpleNamespace(write=write), header)
        for piece in content.pieces():
            write(piece.tobytes())
    else:  # Given a real file, NumPy writes through C, and can miss that the disk is full.
        np.save(SimpleNamespace(write=write), content)


def digest_of(content: Content) -> str:
    state = hashlib.sha256()
    dump(content, state.update)
    return state.hexdigest()


def digest_of_file(path: Path) -> str:
    state = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            state.update(block)
    return state.hexdigest()


def require_posix() -> None:
    if not hasattr(signal, "pthread_sigmask"):
        raise OSError(
            "folder locks and worker processes need Linux or macOS; on Windows, run under WSL"
        )


@contextlib.contextmanager
def exclusive(folder: Path, note: Callable[[str], None]) -> Iterator[None]:
    """Lock a folder, and finish or undo any dead draft in it. The lock ends with its process."""
    require_posix()
    import fcntl  # Windows has none, and must get as far as the message above.

    with opened_folder(folder) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            note(f"waiting for another run that is using {folder}")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            note(f"{folder} cannot be locked ({error.strerror}), so use it in one run at a time")
        for each in drafts_in(folder):
            _settle(each)
        yield


def drafts_in(folder: Path) -> list[Path]:
    return list(folder.glob(f"{_PREFIX}*"))


@contextlib.contextmanager
def draft(folder: Path) -> Iterator[Path]:
    """Make a scratch folder, for the holder of `exclusive`."""
    path = folder / f"{_PREFIX}{uuid.uuid4().hex}"
    path.mkdir()  # Not `mkdtemp`, whose mode would keep a shared folder's other users from it.
    try:
        yield path
    finally:
        with _undisturbed():
            _settle(path)


def write_together(folder: Path, files: Mapping[str, Content | Index]) -> None:
    """Replace all of the files or none. The caller holds `exclusive`."""
    with draft(folder) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        digests: dict[str, str] = {}
        for name, content in files.items():
            digests[name] = _write(new / name, content(digests) if callable(content) else content)
        with _undisturbed():
            for name in files:
                if os.path.lexists(folder / name):
                    (folder / name).replace(old / name)
            sync_folders(new, old, folder)
            ready = new.replace(scratch / "ready")
            sync_folders(scratch)
            for name in files:
                (ready / name).replace(folder / name)


def _write(path: Path, content: Content) -> str:
    """Write a new file, and return its digest."""
    state = hashlib.sha256()
    with durable(path) as file:

        def write(block: bytes) -> None:
            state.update(block)
            file.write(block)

        dump(content, write)
    return state.hexdigest()


def _settle(scratch: Path) -> None:
    folder, ready, old = scratch.parent, scratch / "ready", scratch / "old"
    try:
        source = ready if ready.exists() else old
        for file in sorted(source.iterdir()) if source.exists() else ():
            if os.path.lexists(folder / file.name):
                raise FileExistsError(f"{folder / file.name} is in the way; move it")
            file.replace(folder / file.name)
        sync_folders(folder)
    except OSError as error:
        raise OSError(f"cannot complete the interrupted save in {scratch}: {error}") from error
    # What cannot be removed is harmless, and is tried again. Without `ready`, `old` would return.
    shutil.rmtree(old, ignore_errors=True)
    if not old.exists():
        shutil.rmtree(scratch, ignore_errors=True)


def _undisturbed() -> contextlib.AbstractContextManager[None]:
    return signals_held(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
