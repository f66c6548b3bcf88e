"""Reads a Monitor's tables into arrays."""

from __future__ import annotations

import csv
import json
import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from ms_optim.training.logs import PARAMETERS, STEPS, TENSORS, Table, from_cell

_TEXT = ("outcome", "largest_gradient")


@dataclass(frozen=True)
class Tensor:
    """A row of parameters.csv."""

    name: str
    group: str
    is_sparse: bool
    shape: tuple[int, ...]
    rounded_to: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Run:
    """A log. Its `details` have a row for each tensor, and a column for each `sampled` step."""

    steps: dict[str, np.ndarray]  # By column. An empty cell is NaN.
    has_loss: np.ndarray
    tensors: list[Tensor]
    sampled: np.ndarray  # The steps that have each tensor's statistics.
    details: dict[str, np.ndarray]
    is_logged: np.ndarray  # Not while a tensor was frozen.

    @cached_property
    def is_applied(self) -> np.ndarray:
        return self.steps["outcome"] == "applied"

    @cached_property
    def is_update(self) -> np.ndarray:
        """Which of the details are of a finite update that was applied."""
        is_applied = np.isin(self.sampled, self.steps["step"][self.is_applied])
        return is_applied & np.isfinite(self.details["update_norm"] + self.details["weight_norm"])

    @cached_property
    def relative_update(self) -> np.ndarray:
        """Each update's norm over its weight's, and NaN where there is no such ratio."""
        update, weight = self.details["update_norm"], self.details["weight_norm"]
        ratios = np.full(update.shape, np.nan)
        return np.divide(update, weight, out=ratios, where=self.is_update & (weight > 0))

    def names(self, chosen: np.ndarray) -> list[str]:
        return [self.tensors[row].name for row in np.flatnonzero(chosen)]


def _read(folder: Path, table: Table, take: Callable[[Sequence[str]], None]) -> None:
    path = folder / table.file
    if not path.is_file():
        raise ValueError(
            f"there is no {path}; name a folder that ms_optim.Monitor or `ms-optim run --monitor` "
            "has logged a step to"
        )
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        rows = csv.reader(line for line in file if line.endswith("\n"))  # The run may be writing.
        try:
            if tuple(next(rows, ())) != table.columns:
                raise ValueError(f"the columns must be {', '.join(table.columns)}")
            for row in rows:
                if len(row) != len(table.columns):
                    raise ValueError(f"expected {len(table.columns)} cells, got {len(row)}")
                take(row)
        except (ValueError, TypeError, csv.Error) as error:
            raise ValueError(f"{path}, line {max(rows.line_num, 1)}: {error}") from error


def _steps(folder: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
    rows: list[list[str | float]] = []
    has_loss: list[bool] = []

    def take(row: Sequence[str]) -> None:
        cells = zip(STEPS.columns, row)
        rows.append([from_cell(x) if name in _TEXT else float(x or "nan") for name, x in cells])
        has_loss.append(bool(row[STEPS.columns.index("loss")]))

    _read(folder, STEPS, take)
    if not rows:
        raise ValueError(f"{folder / STEPS.file} has no step yet")
    steps = {name: np.array(column) for name, column in zip(STEPS.columns, zip(*rows))}
    return {**steps, "step": steps["step"].astype(np.int64)}, np.array(has_loss)


def _tensors(folder: Path) -> list[Tensor]:
    tensors = []

    def take(row: Sequence[str]) -> None:
        name, group, kind, shape, rounded_to = map(from_cell, row)
        sides, dtype = tuple(map(int, json.loads(shape))), np.finfo(rounded_to).dtype.name
        tensors.append(Tensor(name, group, kind == "sparse", sides, dtype))

    _read(folder, PARAMETERS, take)
    return tensors


def read_run(folder: Path) -> Run:
    (steps, has_loss), tensors = _steps(folder), _tensors(folder)
    row_of = {each.name: row for row, each in enumerate(tensors)}
    places, values = array("q"), array("d")

    def take(row: Sequence[str]) -> None:
        if (tensor := row_of.get(from_cell(row[1]))) is not None:  # Or a resumed run has lost it.
            places.extend((int(row[0]), tensor))
            values.extend(map(float, row[2:]))

    _read(folder, TENSORS, take)
    fields = TENSORS.columns[2:]
    at, rows = np.array(places, np.int64).reshape(-1, 2).T
    sampled, columns = np.unique(at, return_inverse=True)
    details = np.full((len(fields), len(tensors), len(sampled)), np.nan)
    details[:, rows, columns] = np.array(values).reshape(-1, len(fields)).T
    is_logged = ~np.isnan(details[fields.index("nonfinite")])
    return Run(steps, has_loss, tensors, sampled, dict(zip(fields, details)), is_logged)
