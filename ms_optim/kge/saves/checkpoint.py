"""A checkpoint: a folder of arrays and their description, which is replaced as a whole."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from ms_optim.kge.console import note
from ms_optim.kge.data.sampling import SamplerState
from ms_optim.kge.saves.manifest import Record
from ms_optim.support.transaction import Content, digest_of_file, exclusive, write_together

_DESCRIPTION, _FORMAT = "checkpoint.json", "ms_optim kge checkpoint 1"


@dataclass(frozen=True)
class Run:
    flags: Record
    data_digest: str
    workers: int


@dataclass(frozen=True)
class Position:
    """What a worker needs, beside the tables, to go on where it was."""

    place: SamplerState = field(default_factory=SamplerState)
    private_updates: dict[str, int] = field(default_factory=dict)
    has_met: bool = True  # False if it was halted, maybe before its step's validation.


@dataclass
class Validations:
    best_step: int | None = None
    best_mrr: float = 0.0
    since_best: int = 0
    last_step: int | None = None


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    run: Run
    positions: list[Position]
    validations: Validations
    is_final: bool
    digests: dict[str, str]

    @property
    def step(self) -> int:
        return step_of(self.positions)

    @classmethod
    def described(cls, folder: Path, description: str | bytes) -> Checkpoint:
        """Read back what `description` gives."""
        found = json.loads(description)
        if found["format"] != _FORMAT:
            raise ValueError(f"its format is {found['format']!r}")
        if found.pop("sha256") != _digest(found):
            raise ValueError("it has changed since it was written")
        positions = [
            Position(
                SamplerState(**each["place"]), each["private_updates"], each.get("has_met", True)
            )
            for each in found["positions"]
        ]
        run, validations = Run(**found["run"]), Validations(**found["validations"])
        digests = {Path(name).name: digest for name, digest in found["files"].items()}
        return cls(folder, run, positions, validations, found["is_final"], digests)

    def description(self) -> str:
        """Return all but the folder, as JSON."""
        description = {
            "format": _FORMAT,
            "run": asdict(self.run),
            "positions": [asdict(each) for each in self.positions],
            "validations": asdict(self.validations),
            "is_final": self.is_final,
            "files": self.digests,
        }
        return json.dumps({**description, "sha256": _digest(description)}, indent=2) + "\n"

    def arrays(self) -> dict[str, np.ndarray]:
        """Map the arrays, once they are known to be the ones that were written."""
        with exclusive(self.folder, note):
            for name, digest in self.digests.items():
                path = self.folder / name
                if not path.is_file() or digest_of_file(path) != digest:
                    raise ValueError(f"cannot resume: {path} is missing, or has changed")
            return {Path(name).stem: np.load(self.folder / name, "r") for name in self.digests}


def step_of(positions: list[Position]) -> int:
    """Return the step of the worker that is furthest. They differ only in a halted run."""
    return max(each.place.step for each in positions)


def folder_name(dataset: str, model: str, number: int = 1) -> str:
    return f"{Path(dataset).name}_{model}{f'_{number}' if number > 1 else ''}_checkpoint"


def folders_in(run: Path, dataset: str, model: str) -> list[Path]:
    """List the folders that `folder_name` could have named."""
    name = re.compile(re.escape(f"{Path(dataset).name}_{model}") + r"(_\d+)?_checkpoint")
    return [path for path in run.glob("*_checkpoint") if name.fullmatch(path.name)]


def free_folder(run: Path, dataset: str, model: str) -> Path:
    """Return the first folder in which a checkpoint would destroy nothing."""
    numbers = itertools.count(1)
    while True:
        folder = run / folder_name(dataset, model, next(numbers))
        with contextlib.suppress(ValueError):
            check_free(folder)
            return folder


def read(folder: Path) -> Checkpoint | None:
    """Read a folder's checkpoint, or return None if none was ever completed there."""
    if not folder.is_dir():
        return None
    with exclusive(folder, note):
        return _read(folder)


def check_free(folder: Path) -> None:
    """Fails if a new run's checkpoints would destroy something there."""
    earlier = read(folder)
    if earlier and not earlier.is_final:
        raise ValueError(
            f"{folder} holds a run that ended early, at step {earlier.step}. "
            "Add --resume to go on with it, or delete that folder to start again"
        )
    if not earlier and os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} is needed for checkpoints, and holds something else; move it")


def write(
    folder: Path,
    run: Run,
    positions: list[Position],
    validations: Validations,
    is_final: bool,
    arrays: Mapping[str, Content],
) -> None:
    def describe(digests: dict[str, str]) -> bytes:
        return (
            Checkpoint(folder, run, positions, validations, is_final, digests)
            .description()
            .encode()
        )

    files = {f"{name}.npy": array for name, array in arrays.items()}
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder, note):
        earlier = _read(folder)
        write_together(folder, {**files, _DESCRIPTION: describe})
        for name in earlier.digests.keys() - files.keys() if earlier else ():
            (folder / name).unlink(missing_ok=True)


def _read(folder: Path) -> Checkpoint | None:
    path = folder / _DESCRIPTION
    if not path.exists():
        return None
    try:
        return Checkpoint.described(folder, path.read_bytes())
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint's: {error}") from error


def _digest(description: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
