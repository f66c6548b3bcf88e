"""Keeps a run whose tables are divided. Only rank 0 touches files, and no rank holds a whole table.

The rows pass through rank 0 a piece at a time, so the files are those of one process, and the other
machines need not see them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from ms_optim.checkpoints.row_shares import pieces_of
from ms_optim.engine.ranks.job import Ranks
from ms_optim.kge.saves.checkpoint import Checkpoint
from ms_optim.kge.saves.store import Save
from ms_optim.kge.training.keeping import BEST, Keeper, Tables
from ms_optim.support.transaction import Content, InPieces

_SAVING, _RESUMING = "saving the tables", "reading the checkpoint"


class DividedKeeper(Keeper):
    """A `Keeper` on every rank, for its own rows. `shapes` are the whole tables'."""

    def __init__(
        self,
        save: Save | None,
        keeps_best: bool,
        patience: int | None,
        ranks: Ranks,
        shapes: Mapping[str, tuple[int, int]],
    ) -> None:
        super().__init__(save, keeps_best, patience)
        self._ranks, self._shapes = ranks, shapes

    def _check_finite(self, tables: Mapping[str, np.ndarray], when: str) -> None:
        with self._ranks.together(_SAVING):
            super()._check_finite(tables, when)

    def _load(self, tables: Tables, resumed: Checkpoint) -> None:
        ranks = self._ranks
        with ranks.together(_RESUMING):
            saved = resumed.arrays() if ranks.own == 0 else {}
        for key in (Path(name).stem for name in resumed.digests):
            owner, _, part = key.partition(".")
            if owner == BEST:
                own = self._best[part] = np.zeros_like(tables[part].weights)
            else:
                own = tables[owner]._saved_array(part)
            if part == "step":
                own[...] = ranks.gather_objects(_RESUMING, int(saved.get(key, 0)))[0]
                continue
            for piece in self._pieces(key, own):
                whole = slice(piece.start * ranks.count, piece.stop * ranks.count)
                rows = saved[key][whole] if ranks.own == 0 else own[:0]
                parts = [rows[rank :: ranks.count] for rank in range(ranks.count)]
                received = ranks.all_to_all(_RESUMING, parts)[0]
                own[piece][: len(received)] = received

    def _stored(
        self, arrays: Mapping[str, np.ndarray], write: Callable[[Mapping[str, Content]], Path]
    ) -> Path:
        """On rank 0, write. The others send each piece that it asks for, until it has ended."""
        ranks = self._ranks
        if ranks.own:
            while "key" in (asked := ranks.gather_objects(_SAVING, dict[str, str]())[0]):
                self._send(arrays[asked["key"]], slice(int(asked["start"]), int(asked["stop"])))
            if "error" in asked:
                raise OSError(f"on rank 0: {asked['error']}")
            return Path(asked["folder"])
        try:
            folder = write({key: self._whole(key, own) for key, own in arrays.items()})
        except (OSError, ValueError) as error:
            ranks.gather_objects(_SAVING, {"error": str(error)})
            raise
        ranks.gather_objects(_SAVING, {"folder": str(folder)})
        return folder

    def _whole(self, key: str, own: np.ndarray) -> Content:
        if not own.ndim:  # A count, which all ranks have.
            return own
        shape = self._height(key), *own.shape[1:]
        return InPieces(shape, own.dtype, partial(self._fetched, key, own))

    def _fetched(self, key: str, own: np.ndarray) -> Iterator[np.ndarray]:
        ranks = self._ranks
        for piece in self._pieces(key, own):
            ranks.gather_objects(_SAVING, {"key": key, "start": piece.start, "stop": piece.stop})
            rows = np.stack(self._send(own, piece), axis=1).reshape(-1, *own.shape[1:])
            yield rows[: self._height(key) - piece.start * ranks.count]

    def _send(self, own: np.ndarray, piece: slice) -> list[np.ndarray]:
        padded = np.zeros((piece.stop - piece.start, *own.shape[1:]), own.dtype)
        padded[: len(own[piece])] = own[piece]
        return self._ranks.gather_on_first(padded, _SAVING)

    def _pieces(self, key: str, own: np.ndarray) -> Iterator[slice]:
        """Cut the rows of rank 0, which has the most."""
        return pieces_of((-(-self._height(key) // self._ranks.count), *own.shape[1:]))

    def _height(self, key: str) -> int:
        """A key is a table's name, or has it beside `best` or a state's name."""
        return self._shapes[key.removeprefix(f"{BEST}.").partition(".")[0]][0]
