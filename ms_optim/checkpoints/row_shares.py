"""Arrays whose rows are dealt out among the ranks, in a folder of shards.

A rank saves its rows in pieces, each named after its ids, as in `table[1:9:2]`. A piece is read
whole, so it is small, and a rank reads only the pieces that hold rows of its own.
"""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ms_optim.checkpoints.saved import StateError, Unread
from ms_optim.checkpoints.shard_files import Key, Part

SECTION = "rows"
PIECE_ELEMENTS = 1 << 20
_PIECE = re.compile(r"(.*)\[(\d+):(\d+):(\d+)\]", re.DOTALL)


def pieces_of(shape: tuple[int, ...]) -> Iterator[slice]:
    """Cut an array's rows into runs that take little memory."""
    length = max(1, PIECE_ELEMENTS // math.prod(shape[1:]))
    return (slice(start, min(start + length, shape[0])) for start in range(0, shape[0], length))


@dataclass(frozen=True)
class RowShare:
    """A rank's `rows` of an array. They are those of `ids`, whose `stop` is the array's height."""

    ids: range
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.ids.stop, *self.rows.shape[1:])

    def parts(self, name: str) -> Iterator[Part]:
        for piece in pieces_of(self.rows.shape):
            ids, rows = self.ids[piece], self.rows[piece]
            yield Part((SECTION, f"{name}[{ids[0]}:{ids[-1] + 1}:{ids.step}]"), rows.shape, 0, rows)

    def check(self, name: str, saved: Unread) -> None:
        """Read all that `load` will, which finds any damage. It may be too large to keep."""
        if saved.shape != self.shape:
            raise StateError(f"{name!r} must have shape {self.shape}, got {saved.shape}")
        for _ in self._found_in(saved):
            pass

    def load(self, saved: Unread) -> None:
        for places, rows in self._found_in(saved):
            self.rows[places] = rows

    def _found_in(self, saved: Unread) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        pieces = saved.pieces if isinstance(saved, _SavedRows) else [(range(self.ids.stop), saved)]
        for ids, piece in pieces:
            places, rest = np.divmod(np.arange(ids.start, ids.stop, ids.step), self.ids.step)
            if (is_own := rest == self.ids.start).any():
                yield places[is_own], piece.whole()[is_own]


def share_in(parameter: object) -> RowShare | None:
    """Return the rows that a Parameter shows, if it is one of a divided table's."""
    return getattr(parameter, "row_share", None)


@dataclass
class _SavedRows(Unread):
    pieces: list[tuple[range, Unread]]


def joined(saved: Mapping[Key, Unread]) -> dict[str, Unread]:
    """Return the arrays that were saved in pieces, by name."""
    found: dict[str, list[tuple[range, Unread]]] = defaultdict(list)
    for (section, key), piece in saved.items():
        if section == SECTION and (match := _PIECE.fullmatch(key)):
            found[match[1]].append((range(*map(int, match.groups()[1:])), piece))
    arrays: dict[str, Unread] = {}
    for name, pieces in found.items():
        shape = (sum(len(ids) for ids, _ in pieces), *pieces[0][1].shape[1:])
        arrays[name] = _SavedRows(shape, functools.partial(_read_run, shape, pieces), pieces)
    return arrays


def _read_run(shape: tuple[int, ...], pieces: list[tuple[range, Unread]], run: slice) -> np.ndarray:
    whole = None
    for ids, piece in pieces:
        rows = piece.whole()
        whole = np.empty(shape, rows.dtype) if whole is None else whole
        whole[ids.start : ids.stop : ids.step] = rows
    assert whole is not None
    return whole.reshape(-1)[run]
