"""A temporary folder that lasts as long as the process."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from pathlib import Path

_folders: dict[int, Path] = {}  # By process, since a forked child inherits this.


def folder_of_this_process() -> Path:
    """A new one if a cleaner has removed the last."""
    owner = os.getpid()
    if owner not in _folders or not _folders[owner].is_dir():
        _folders[owner] = Path(tempfile.mkdtemp(prefix="ms_optim-"))
    return _folders[owner]


@atexit.register
def _remove() -> None:
    if os.getpid() in _folders:
        shutil.rmtree(_folders[os.getpid()], ignore_errors=True)
