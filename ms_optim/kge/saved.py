"""Opens saved embeddings, and only those that belong together."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ms_optim.kge.graph import Graph
from ms_optim.kge.lines import Note
from ms_optim.kge.manifest import CONFIG, Manifest, read_manifest, table_name
from ms_optim.kge.scores import ModelSpec
from ms_optim.kge.transaction import exclusive


@dataclass(frozen=True)
class TableFile:
    path: Path
    version: tuple[int, int]

    def open(self) -> np.ndarray:
        """A float32 file is mapped, so that workers share its pages."""
        table = _mapped(self.path)
        if _version(self.path) != self.version:
            raise ValueError(f"{self.path} was saved again while this run started; run it again")
        return np.ascontiguousarray(table, np.float32)


def open_folder(folder: Path, note: Note) -> Manifest:
    if not folder.is_dir():
        raise FileNotFoundError(f"--model_path {folder} is not a folder")
    with exclusive(folder, note):
        return read_manifest(folder)


def find_tables(
    folder: Path, manifest: Manifest, dataset: str, spec: ModelSpec, graph: Graph, note: Note
) -> list[TableFile]:
    """The files of the model's tables, once they are known to fit it and the graph."""
    files = []
    with exclusive(folder, note):
        if read_manifest(folder) != manifest:
            raise ValueError(f"{folder} was saved again while this run started; run it again")
        for table, shape in spec.table_shapes(graph.entity_count, graph.relation_count).items():
            path = folder / table_name(dataset, spec.name, table)
            _check_shape(path, shape)
            if path.name in manifest.digests and not manifest.wrote(path):
                raise ValueError(
                    f"{path} is not the table that was saved with {CONFIG}: it is another run's, "
                    f'or has changed. To rank it anyway, delete its entry under "files" there'
                )
            files.append(TableFile(path, _version(path)))
    return files


def _check_shape(path: Path, shape: tuple[int, int]) -> None:
    if not path.exists():
        present = ", ".join(sorted(each.name for each in path.parent.glob("*.npy"))) or "no table"
        raise FileNotFoundError(
            f"{path} is missing; check --dataset and --model_name. The folder holds {present}"
        )
    found = _mapped(path).shape
    if found != shape:
        cause = "the data set" if found[:1] != shape[:1] else "--hidden_dim, -de and -dr"
        raise ValueError(f"{path} has shape {found}, and {shape} is needed; check {cause}")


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
    return table
