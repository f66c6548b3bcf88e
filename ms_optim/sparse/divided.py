"""A host table whose rows are dealt out among the ranks of a job."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ms_optim.checkpoints import row_shares, shard_files
from ms_optim.checkpoints.row_shares import RowShare, pieces_of
from ms_optim.checkpoints.saved import StateError, require_match
from ms_optim.checkpoints.shard_files import Part
from ms_optim.engine.ranks.job import Ranks, ranks_of_job
from ms_optim.engine.ranks.rounds import Rounds, run
from ms_optim.settings import checks
from ms_optim.sparse.batches import Ids, check_gradients, gradient_array, id_array
from ms_optim.sparse.host import HostTable
from ms_optim.sparse.pages import zeros
from ms_optim.support.signals import signals_held

_STEP = ("table", "step")  # Its key in a save.


def by_owner(ids: np.ndarray, ranks: Ranks) -> list[np.ndarray]:
    """List, for each rank, the positions in `ids` of the rows that it holds."""
    owners = ids % ranks.count
    ends = np.cumsum(np.bincount(owners, minlength=ranks.count))
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])


class DividedTable:
    """A `HostTable` that is too large for one machine. Of `N` ranks, `id % N` holds row `id`.

    Every rank must build it and call its methods, in the same order. Each gives its own ids, which
    may be none. In a single process it holds all rows.

    The attribute `own` is the `HostTable` of this rank's rows, whose ids are the range `own_ids`.

    Args:
        shape: The number of rows, and their width.
        optimizer: The class whose rule updates a row, such as `ms_optim.Adagrad`.
        first_rows: Is given some of this rank's ids at a time, and returns their first weights.
            Without it they are zeros.
        backend: `"fused"`, `"primitive"` (NumPy here) or `"auto"`.
        **settings: The class's arguments. A schedule counts calls of `update`.

    Examples:
        >>> table = ms_optim.sparse.DividedTable(
        ...     (3, 2), ms_optim.SGD, first_rows=lambda ids: np.ones((len(ids), 2)), learning_rate=1
        ... )
        >>> table.update([0, 0], [[1, 0], [1, 1]])
        >>> print(table.gather([0, 1]).tolist())
        [[-1.0, 0.0], [1.0, 1.0]]
    """

    def __init__(
        self,
        shape: tuple[int, int],
        optimizer: type,
        *,
        first_rows: Callable[[np.ndarray], np.ndarray] | None = None,
        backend: str = "auto",
        **settings: object,
    ) -> None:
        self._ranks = ranks = ranks_of_job()
        with ranks.together("building a DividedTable"):
            self.shape = height, width = _checked_shape(shape)
            if local := sorted({"shared", "staleness"} & settings.keys()):
                raise TypeError(f"a DividedTable's ranks keep in step, so it takes no {local[0]!r}")
            self.own_ids = range(ranks.own, height, ranks.count)
            weights = zeros((max(len(self.own_ids), 1), width), "float32")  # No table is empty.
            self.own = HostTable(
                weights, optimizer, shared=False, staleness=0, backend=backend, **settings
            )
            if first_rows is not None:
                self._fill(first_rows)
        ranks.require_same(
            "building a DividedTable",
            (self.shape, self.own._facts),
            "all ranks must build a DividedTable alike",
        )
        name = f"a table of {height} by {width}"
        self._lookup, self._update = f"looking up rows in {name}", f"updating {name}"  # As tasks.

    def _fill(self, first_rows: Callable[[np.ndarray], np.ndarray]) -> None:
        weights = self._share("weights").rows
        for piece in pieces_of(weights.shape):
            rows = np.asarray(first_rows(np.asarray(self.own_ids[piece])))
            if rows.shape != weights[piece].shape:
                raise ValueError(
                    f"first_rows must return a row for each id, here of shape "
                    f"{weights[piece].shape}, got {rows.shape}"
                )
            weights[piece] = rows

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        if self._ranks != ranks_of_job():
            raise StateError(
                f"this pickle holds only the rows of rank {self._ranks.own} of "
                f"{self._ranks.count}; use the table's save() and load()"
            )

    @property
    def backend(self) -> str:
        """`"fused"` or `"primitive"`: which one runs."""
        return self.own.backend

    @property
    def step(self) -> int:
        """How many updates have been applied."""
        return self.own.step

    def gather(self, ids: Ids) -> np.ndarray:
        """Fetch a copy of the rows, of shape `ids.shape + (width,)`."""
        return run(self._ranks, self._lookup, self._gathering(ids))

    def update(self, ids: Ids, gradients: object) -> None:
        """Apply the rule once to each row that any rank names, given a gradient row for each id.

        The ranks' gradients are added. To average them, divide them by the number of ranks.
        """
        run(self._ranks, self._update, self._updating(ids, gradients))

    def _gathering(self, ids: Ids) -> Rounds[np.ndarray]:
        ids = id_array(ids, self.shape[0])
        distinct, places = np.unique(ids.astype(np.int64), return_inverse=True)
        shares = by_owner(distinct, self._ranks)
        asked = yield [(distinct[each] // self._ranks.count,) for each in shares]
        answers = yield [(self.own.gather(each),) for (each,) in asked]
        rows = np.empty((len(distinct), self.shape[1]), np.float32)
        for share, (answer,) in zip(shares, answers):
            rows[share] = answer
        return rows[places].reshape(*ids.shape, self.shape[1])

    def _updating(self, ids: Ids, gradients: object) -> Rounds[None]:
        ids, gradients = id_array(ids, self.shape[0]), gradient_array(gradients)
        check_gradients(gradients.shape, ids, self.shape[1])
        batch = self.own._rule.condensed(ids.reshape(-1), gradients.reshape(-1, self.shape[1]))
        self.own.update(*(yield from self._delivering(*batch)))

    def _delivering(self, ids: np.ndarray, rows: np.ndarray) -> Rounds[tuple[np.ndarray, ...]]:
        """Send rows to their owners. Return those that came, after their places in `own`."""
        places = ids.astype(np.int64) // self._ranks.count
        received = yield [(places[each], rows[each]) for each in by_owner(ids, self._ranks)]
        return tuple(map(np.concatenate, zip(*received)))

    def _share(self, name: str) -> RowShare:
        return RowShare(self.own_ids, self.own._saved_array(name)[: len(self.own_ids)])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Save the weights, the state and `step`. Each rank writes its own rows.

        Args:
            folder: One that all ranks see. Its earlier save stays until this one is complete.
        """
        self._ranks.require_same(
            "saving a table", (self.shape, self.step), "all ranks must save the same table"
        )
        parts = [part for name in self.own._rule.names for part in self._share(name).parts(name)]
        count = [Part(_STEP, (), 0, np.array(self.step))] if self._ranks.own == 0 else []
        shard_files.write(Path(folder), self._ranks, [*parts, *count])

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Load what `save` wrote on any number of ranks. If one rank cannot, none loads anything.

        Args:
            folder: As given to `save`.
        """
        shares = {name: self._share(name) for name in self.own._rule.names}
        with shard_files.read(Path(folder), self._ranks) as saved:
            with self._ranks.together("loading a table"):
                if _STEP not in saved:
                    raise StateError(f"{folder} is not from a table's save(); use load_shards()")
                found, step = row_shares.joined(saved), saved[_STEP].whole()
                missing, surplus = shares.keys() - found.keys(), found.keys() - shares.keys()
                require_match(sorted(missing), sorted(surplus), "the table")
                for name, share in shares.items():
                    share.check(name, found[name])
            with signals_held():
                for name, share in shares.items():
                    share.load(found[name])
                self.own._saved_array("step")[...] = step


def _checked_shape(shape: object) -> tuple[int, int]:
    if not isinstance(shape, (tuple, list)) or len(shape) != 2:
        found = shape if isinstance(shape, (tuple, list, int)) else type(shape).__name__
        raise TypeError(
            f"shape must be (rows, width), got {found}; the first weights come from first_rows"
        )
    positive = checks.integer(at_least=1)
    return positive("the number of rows", shape[0]), positive("the width", shape[1])
