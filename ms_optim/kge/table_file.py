"""One saved table, which a worker opens for itself."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class TableFile:
    path: Path
    shape: tuple[int, ...]
    version: tuple[int, int]

    @classmethod
    def at(cls, path: Path) -> TableFile:
        version = _version(path)
        return cls(path, _mapped(path).shape, version)

    def open(self) -> np.ndarray:
        """A float32 file is mapped, so that workers share its pages."""
        table = _mapped(self.path)
        if _version(self.path) != self.version:
            raise ValueError(f"{self.path} was saved again while this run started; run it again")
        return np.ascontiguousarray(table, np.float32)


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _mapped(path: Path) -> np.ndarray:
    try:
        table = np.lib.format.open_memmap(path, mode="c")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is damaged, or is no .npy file: {error}") from error
    if table.dtype.kind not in "fiu":
        raise ValueError(f"{path} must hold real numbers, got {table.dtype}")
    if table.ndim != 2 or not table.size:
        raise ValueError(f"{path} must have rows and columns, got shape {table.shape}")
    return table
