"""Replaces several files of a folder, so that a kill at any moment leaves the old set or the new.

A draft is a hidden folder beside the files. They are written to its `new`; those that they replace
move to its `old`; `new` is renamed `ready`, which is the commit; and its files move into place. So
files of two sets are never in place together, and the next call can finish or undo a dead draft.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np

from ms_optim.kge.lines import Note
from ms_optim.kge.team import check_system, uninterrupted

Content = np.ndarray | bytes

_PREFIX = ".saving-ms_optim-"


def dump(content: Content, write: Callable[[bytes], object]) -> None:
    if isinstance(content, bytes):
        write(content)
    else:  # Given a real file, NumPy writes through C, and can miss that the disk is full.
        np.save(SimpleNamespace(write=write), content)


@contextlib.contextmanager
def exclusive(folder: Path, note: Note) -> Iterator[None]:
    """The folder is whole, and no other run changes it. The lock ends with its process."""
    check_system()
    import fcntl  # Windows has none, and must get as far as the message above.

    with _opened(folder) as descriptor:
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
    """A scratch folder, for the holder of `exclusive`."""
    path = folder / f"{_PREFIX}{uuid.uuid4().hex}"
    path.mkdir()  # Not `mkdtemp`, whose mode would keep a shared folder's other users from it.
    try:
        yield path
    finally:
        with _undisturbed():
            _settle(path)


def write_together(folder: Path, files: Mapping[str, Content]) -> None:
    """For the holder of `exclusive`, who has checked that the files may be replaced."""
    with draft(folder) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        for name, content in files.items():
            with durable(new / name) as file:
                dump(content, file.write)
        with _undisturbed():
            for name in files:
                if os.path.lexists(folder / name):
                    (folder / name).replace(old / name)
            _sync(new, old, folder)
            ready = new.replace(scratch / "ready")
            _sync(scratch)
            for name in files:
                (ready / name).replace(folder / name)


@contextlib.contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _settle(scratch: Path) -> None:
    folder, ready, old = scratch.parent, scratch / "ready", scratch / "old"
    try:
        source = ready if ready.exists() else old
        for file in sorted(source.iterdir()) if source.exists() else ():
            if os.path.lexists(folder / file.name):
                raise FileExistsError(f"{folder / file.name} is in the way; move it")
            file.replace(folder / file.name)
        _sync(folder)
    except OSError as error:
        raise OSError(f"cannot complete the interrupted save in {scratch}: {error}") from error
    # What cannot be removed is harmless, and is tried again. Without `ready`, `old` would return.
    shutil.rmtree(old, ignore_errors=True)
    if not old.exists():
        shutil.rmtree(scratch, ignore_errors=True)


def _undisturbed() -> contextlib.AbstractContextManager[None]:
    return uninterrupted(signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _sync(*folders: Path) -> None:
    """Orders the renames in a power cut, on the file systems that can sync a folder."""
    for folder in folders:
        with _opened(folder) as descriptor, contextlib.suppress(OSError):
            os.fsync(descriptor)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
