"""The files that a command writes: checked before the work, and written whole."""

from __future__ import annotations

import os
from pathlib import Path

from ms_optim.support.files import write_atomically


def check_file(path: Path) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}; make it first")
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder; name a file")


def check_plot(path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from None
    formats = Figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot must end in one of .{', .'.join(formats)}, got {str(path)!r}")
    check_file(path)


def write_whole(path: Path, content: bytes) -> None:
    """Write a command's output. A failure leaves the earlier file as it was."""
    if path.exists() and not path.is_file():  # A pipe cannot be renamed over.
        path.write_bytes(content)
        return
    target = Path(os.path.realpath(path))
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only; name another file")
    try:
        write_atomically(target, content)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
