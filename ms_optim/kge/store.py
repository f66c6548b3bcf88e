"""Saved embeddings, under DGL-KE's file names."""

from __future__ import annotations

import json
import os
import signal
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ms_optim.kge.graph import Graph
from ms_optim.kge.rows import joined
from ms_optim.kge.scores import ModelSpec
from ms_optim.kge.team import uninterrupted
from ms_optim.language import Settings

Content = np.ndarray | bytes

CONFIG = "config.json"


def file_name(dataset: str, model: str, table: str) -> str:
    return f"{Path(dataset).name}_{model}{'' if table == 'projection' else '_'}{table}.npy"


def name_maps(graph: Graph) -> dict[str, bytes]:
    """Lines of an id and a name, by file name; none if the graph has only ids."""
    return {
        file: "".join(f"{joined([str(i), name])}\n" for i, name in enumerate(names)).encode()
        for file, names in (
            ("entities.tsv", graph.entity_names),
            ("relations.tsv", graph.relation_names),
        )
        if names is not None
    }


def check_writable(folder: Path) -> None:
    """Fails before the training, and not after it."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(f"cannot save in {folder}: {existing}: {error.strerror}") from error


def save(folder: Path, tables: Mapping[str, np.ndarray], graph: Graph, config: Settings) -> None:
    dataset, model = config["dataset"], config["model_name"]
    files: dict[str, Content] = {file_name(dataset, model, name): tables[name] for name in tables}
    files.update({f"{Path(dataset).name}_{name}": text for name, text in name_maps(graph).items()})
    config = {**config, "numbering": graph.numbering_digest()}
    files[CONFIG] = (json.dumps(config, indent=2, default=str) + "\n").encode()
    write_together(folder, files)


def write_together(folder: Path, files: Mapping[str, Content]) -> None:
    """No file is replaced until all are on the disk."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as scratch:
        for name, content in files.items():
            if (folder / name).is_dir():
                raise IsADirectoryError(f"cannot save {folder / name}: it is a folder")
            with Path(scratch, name).open("wb") as file:
                if isinstance(content, bytes):
                    file.write(content)
                else:
                    np.save(file, content)
                file.flush()
                os.fsync(file.fileno())
        with uninterrupted(signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            for name in files:
                Path(scratch, name).replace(folder / name)


def read_config(folder: Path) -> Settings:
    """Empty if there is none, as in the early DGL-KE's folders."""
    if not folder.is_dir():
        raise FileNotFoundError(f"--model_path {folder} is not a folder")
    path = folder / CONFIG
    try:
        config = json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    return config


def find_tables(folder: Path, dataset: str, spec: ModelSpec, graph: Graph) -> list[Path]:
    """The files of the model's tables, once they are known to fit it and the graph."""
    paths = []
    for table, shape in spec.table_shapes(graph.entity_count, graph.relation_count).items():
        path = folder / file_name(dataset, spec.name, table)
        if not path.exists():
            present = ", ".join(sorted(each.name for each in folder.glob("*.npy"))) or "no table"
            raise FileNotFoundError(
                f"{path} is missing; check --dataset and --model_name. The folder holds {present}"
            )
        found = _mapped(path).shape
        if found != shape:
            cause = "the data set" if found[:1] != shape[:1] else "--hidden_dim, -de and -dr"
            raise ValueError(f"{path} has shape {found}, and {shape} is needed; check {cause}")
        paths.append(path)
    return paths


def open_table(path: Path) -> np.ndarray:
    """A float32 file is mapped, so that workers share its pages."""
    return np.ascontiguousarray(_mapped(path), np.float32)


def _mapped(path: Path) -> np.ndarray:
    try:
        table = np.lib.format.open_memmap(path, mode="c")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path} is damaged, or is no .npy file: {error}") from error
    if table.dtype.kind not in "fiu":
        raise ValueError(f"{path} must hold real numbers, got {table.dtype}")
    return table
