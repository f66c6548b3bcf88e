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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ms_optim.support.files import durable, opened_folder, sync_folders
from ms_optim.support.signals import signals_held

Content = np.ndarray | bytes

_PREFIX = ".saving-ms_optim-"
_BLOCK_BYTES = 2**20


def dump(content: Content, write: Callable[[bytes], object]) -> None:
    if isinstance(content, bytes):
        write(content)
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


def write_together(folder: Path, files: Mapping[str, Content]) -> None:
    """Replace all of the files or none. The caller holds `exclusive`."""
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
            sync_folders(new, old, folder)
            ready = new.replace(scratch / "ready")
            sync_folders(scratch)
            for name in files:
                (ready / name).replace(folder / name)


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
