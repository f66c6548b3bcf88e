"""A folder of shards: a file from each rank, and a manifest that names the last complete save.

    manifest.json
    shards-000007/rank-0-of-2.zip
    shards-000007/rank-1-of-2.zip

A save goes to a new subfolder, and counts from the moment that the manifest is replaced.
"""

from __future__ import annotations

import contextlib
import functools
import json
import lzma
import math
import re
import tokenize
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ms_optim.checkpoints.saved import StateError, Unread
from ms_optim.engine.ranks.job import Ranks
from ms_optim.support.files import durable, sync_folders, write_atomically

_FORMAT = 1
_MANIFEST, _INDEX = "manifest.json", "index.json"
_SAVE = re.compile(r"shards-(\d{6,})")

_SHARD = re.compile(r"rank-\d+-of-\d+\.zip")
# What a wrong byte can raise in `zipfile`, `json` and NumPy's reader.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError, SyntaxError),
    *(ValueError, LookupError, TypeError, EOFError, OSError, RuntimeError, OverflowError),
)

Key = tuple[str, str]  # A section, and a name within it.


@dataclass
class Part:
    """The elements of a flattened tensor from `start` on."""

    key: Key
    shape: tuple[int, ...]
    start: int
    values: np.ndarray


def write(folder: Path, ranks: Ranks, parts: Iterable[Part]) -> None:
    """Save this rank's parts. Every rank calls it, and either all return or all raise."""
    task, number = "saving shards", 0
    with ranks.together(task):
        if ranks.own == 0:
            number = _begin(folder)
    number = ranks.gather_objects(task, number)[0]
    with ranks.together(task):
        path = _shard(folder, number, ranks.own, ranks.count)
        if not path.parent.is_dir():
            raise FileNotFoundError(
                f"rank {ranks.own} does not see {path.parent}, which rank 0 has made; "
                "all ranks must save to one shared folder"
            )
        _write_shard(path, parts)
    with ranks.together(task):
        if ranks.own == 0:
            _commit(folder, number, ranks.count)


@contextlib.contextmanager
def read(folder: Path, ranks: Ranks | None = None) -> Iterator[dict[Key, Unread]]:
    """The tensors of the last complete save. They can be read until the block ends.

    All `ranks` call it, and must find the same save, though perhaps in copies of the folder.
    """
    ranks, task = ranks or Ranks(), "loading shards"
    with contextlib.ExitStack() as stack:
        with ranks.together(task):
            archives = _opened(folder, stack)
            tensors = _tensors(archives, folder)
        ranks.require_same(
            task,
            [[member.CRC for member in archive.infolist()] for archive in archives],
            f"all ranks must find the same save in their folders of shards, here {folder}",
        )
        yield tensors


def _opened(folder: Path, stack: contextlib.ExitStack) -> list[zipfile.ZipFile]:
    number, sizes = _last_complete(folder)
    paths = [_shard(folder, number, rank, len(sizes)) for rank in range(len(sizes))]
    if missing := [str(path) for path in paths if not path.is_file()]:
        raise FileNotFoundError(
            f"the checkpoint lacks the shard {' and '.join(missing)}; "
            "load from a folder that has every rank's file"
        )
    archives = []
    for path, size in zip(paths, sizes):
        if (found := path.stat().st_size) != size:
            raise StateError(f"the shard {path} is damaged: it has {found} bytes, not {size}")
        with _blaming(path):
            archives.append(stack.enter_context(zipfile.ZipFile(path)))
    return archives


def _tensors(archives: list[zipfile.ZipFile], folder: Path) -> dict[Key, Unread]:
    shapes: dict[Key, tuple[int, ...]] = {}
    runs: dict[Key, list[_SavedRun]] = defaultdict(list)
    for archive in archives:
        with _blaming(archive.filename):
            for member, row in enumerate(json.loads(archive.read(_INDEX))):
                key = row["section"], row["name"]
                shapes[key] = tuple(row["shape"])
                runs[key].append(_SavedRun(archive, member, row["start"], row["stop"]))
    return {key: _unread(key, shape, runs[key], folder) for key, shape in shapes.items()}


def _shard(folder: Path, number: int, rank: int, ranks: int) -> Path:
    return folder / f"shards-{number:06d}" / f"rank-{rank}-of-{ranks}.zip"


def _saves(folder: Path) -> dict[int, Path]:
    matches = (_SAVE.fullmatch(path.name) for path in folder.iterdir() if path.is_dir())
    return {int(match[1]): folder / match[0] for match in matches if match}


def _manifest(folder: Path) -> tuple[int, list[int]]:
    """The number of the last complete save, and the sizes of its shards."""
    with _blaming(folder / _MANIFEST):
        manifest = json.loads((folder / _MANIFEST).read_text())
        found = int(manifest["format"])
        if found <= _FORMAT:
            return int(manifest["save"]), [int(size) for size in manifest["shard_bytes"]]
    raise StateError(
        f"{folder} was saved in format {found}, and this version of ms_optim reads formats "
        f"up to {_FORMAT}; upgrade it"
    )


def _last_complete(folder: Path) -> tuple[int, list[int]]:
    saves = _saves(folder) if folder.is_dir() else {}
    if not (folder / _MANIFEST).exists():
        cause = f"its save {saves[max(saves)].name} was cut off" if saves else "nothing was saved"
        raise FileNotFoundError(f"there is no complete checkpoint in {folder}: {cause}")
    number, sizes = _manifest(folder)
    if max(saves, default=0) > number:
        warnings.warn(
            f"the save {saves[max(saves)]} was cut off; loading the last complete one",
            RuntimeWarning,
            stacklevel=6,
        )
    return number, sizes


def _begin(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    complete = _manifest(folder)[0] if (folder / _MANIFEST).exists() else 0
    number = max([complete, *_saves(folder)]) + 1
    if complete:  # Or saves that fail for want of space would take more and more of it.
        _remove_saves(folder, lambda other: other != complete)
    _shard(folder, number, 0, 1).parent.mkdir()
    return number


def _commit(folder: Path, number: int, ranks: int) -> None:
    sizes = [_shard(folder, number, rank, ranks).stat().st_size for rank in range(ranks)]
    manifest = {"format": _FORMAT, "save": number, "shard_bytes": sizes}
    sync_folders(_shard(folder, number, 0, ranks).parent, folder)
    write_atomically(folder / _MANIFEST, json.dumps(manifest).encode())
    _remove_saves(folder, lambda other: other < number)  # A later one may be another job's.


def _remove_saves(folder: Path, is_spent: Callable[[int], bool]) -> None:
    """Delete our own files of spent saves. What cannot go now does no harm, and is tried again."""
    for number, save in _saves(folder).items():
        if is_spent(number):
            with contextlib.suppress(OSError):
                for path in [path for path in save.iterdir() if _SHARD.fullmatch(path.name)]:
                    path.unlink()
                save.rmdir()


def _write_shard(path: Path, parts: Iterable[Part]) -> None:
    index: list[dict[str, object]] = []
    with durable(path) as file, zipfile.ZipFile(file, "w") as archive:
        for member, part in enumerate(parts):
            with archive.open(f"{member}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, part.values.reshape(-1), allow_pickle=False)
            index.append(
                {
                    "section": part.key[0],
                    "name": part.key[1],
                    "shape": part.shape,
                    "start": part.start,
                    "stop": part.start + part.values.size,
                }
            )
        archive.writestr(_INDEX, json.dumps(index))


@contextlib.contextmanager
def _blaming(path: object) -> Iterator[None]:
    try:
        yield
    except StateError:
        raise
    except _DAMAGE as error:
        raise StateError(f"{path} is damaged: {error!r}") from error


@dataclass
class _SavedRun:
    archive: zipfile.ZipFile
    member: int
    start: int
    stop: int

    def read(self) -> np.ndarray:
        """All of it, so that the archive checks its CRC."""
        with _blaming(self.archive.filename), self.archive.open(f"{self.member}.npy") as stream:
            values = np.lib.format.read_array(stream, allow_pickle=False)
            stream.read()
            return values.reshape(self.stop - self.start)


def _unread(key: Key, shape: tuple[int, ...], runs: list[_SavedRun], folder: Path) -> Unread:
    runs.sort(key=lambda each: each.start)
    starts, stops = [each.start for each in runs], [each.stop for each in runs]
    if [*starts, math.prod(shape)] != [0, *stops]:
        raise StateError(f"the shards in {folder} do not add up to {key[1]!r} of shape {shape}")
    return Unread(shape, functools.partial(_read_run, runs))


def _read_run(runs: list[_SavedRun], run: slice) -> np.ndarray:
    parts = [
        each.read()[max(run.start - each.start, 0) : run.stop - each.start]
        for each in runs
        if each.start < run.stop and run.start < each.stop
    ]
    return np.concatenate(parts) if parts else np.zeros(0, np.float32)
