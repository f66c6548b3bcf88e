"""A folder's `config.json`: the flags of each model in it, and the files that were written."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from tokenize import TokenError

import numpy as np

from ms_optim.support.transaction import digest_of_file

Record = dict[str, object]  # One run's flags, and the digest of its numbering.

CONFIG = "config.json"
# The names that DGL-KE's releases record flags under, unlike its later source.
_OLDER_KEYS = {"model": "model_name", "emb_size": "hidden_dim"}
MAPS = ("entities.tsv", "relations.tsv")


def table_name(dataset: str, model: str, table: str) -> str:
    return f"{Path(dataset).name}_{model}{'' if table == 'projection' else '_'}{table}.npy"


def map_name(dataset: str, name: str) -> str:
    return f"{Path(dataset).name}_{name}"


@dataclass(frozen=True)
class Manifest:
    records: list[Record] = field(default_factory=list)  # The latest first.
    digests: dict[str, str | None] = field(default_factory=dict)  # The first saves have none.

    @property
    def is_ours(self) -> bool:
        """DGL-KE's own has the same flags, but no numbering."""
        return bool(self.records) and _is_our_record(self.records[0])

    def record_of(self, model: str | None, dataset: str | None) -> Record:
        """The latest that fits what is given; empty if none does."""
        return next((each for each in self.records if is_about(each, model, dataset)), {})

    def wrote(self, path: Path) -> bool:
        """Whether the file is one that was saved here, and is still as it was."""
        if path.name not in self.digests or not path.is_file():
            return False
        expected = self.digests[path.name]
        return expected is None or expected == digest_of_file(path)

    def after_saving(self, record: Record, digests: dict[str, str]) -> bytes:
        """The latest flags are at the top level, where DGL-KE's tools look for them."""
        model, dataset = str(record["model_name"]), str(record["dataset"])
        config = {
            **record,
            "files": {**self.digests, **digests},
            "other_models": [each for each in self.records if not is_about(each, model, dataset)],
        }
        return (json.dumps(config, indent=2, default=str) + "\n").encode()


def is_about(record: Record, model: str | None, dataset: str | None) -> bool:
    return model in (None, record.get("model_name")) and (
        dataset is None or Path(dataset).name == Path(str(record.get("dataset"))).name
    )


def read_manifest(folder: Path) -> Manifest:
    """Read a folder's manifest. It is empty if there is none, as in early DGL-KE's folders."""
    path = folder / CONFIG
    if not path.exists():
        return Manifest()
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    if not _is_our_record(config):
        renamed = {new: config[old] for old, new in _OLDER_KEYS.items() if old in config}
        return Manifest([renamed | config])
    digests, others = config.pop("files", _files_of(config)), config.pop("other_models", [])
    if not isinstance(digests, dict):
        raise ValueError(f"{path}: files must be a JSON object")
    if not isinstance(others, list) or not all(isinstance(each, dict) for each in others):
        raise ValueError(f"{path}: other_models must be a list of JSON objects")
    return Manifest([config, *others], digests)


def _is_our_record(record: Record) -> bool:
    return {"model_name", "dataset", "numbering"} <= record.keys()


def _files_of(record: Record) -> dict[str, str | None]:
    """Return the files of a save whose record does not list them."""
    model, dataset = str(record["model_name"]), str(record["dataset"])
    tables = ["entity", "relation", *(["projection"] if model == "TransR" else [])]
    maps = [map_name(dataset, name) for name in MAPS if record["numbering"]]
    return dict.fromkeys([*(table_name(dataset, model, table) for table in tables), *maps])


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
    except (ValueError, EOFError, RecursionError, MemoryError, TokenError) as error:
        raise ValueError(f"{path} is damaged, or is no .npy file: {error}") from error
    if table.dtype.kind not in "fiu":
        raise ValueError(f"{path} must hold real numbers, got {table.dtype}")
    if table.ndim != 2 or not table.size:
        raise ValueError(f"{path} must have rows and columns, got shape {table.shape}")
    return table
