"""Writes files so that a kill or a power cut leaves the old content or the new."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """Create a file, which is on the disk when the block ends."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def sync_folders(*folders: Path) -> None:
    """Put earlier renames on the disk, on the systems that can sync a folder."""
    for folder in folders:
        with contextlib.suppress(OSError), opened_folder(folder) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def opened_folder(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, mode: int | None = None) -> None:
    """Replace a file in one step. It keeps its permissions, unless it is given a `mode`."""
    draft = path.with_name(f".ms_optim-{uuid.uuid4().hex}")
    try:
        with durable(draft) as file:
            file.write(content)
        if mode is not None:
            draft.chmod(mode)
        elif path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folders(path.parent)


def printable(text: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")
