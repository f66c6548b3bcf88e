"""Where a worker finds the rows of a table, and where it sends their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from mindspore import Tensor, ops

from ms_optim import sparse
from ms_optim.backends.memory import to_numpy
from ms_optim.kge.models.scores import ModelSpec
from ms_optim.kge.training.optimizers import RowOptimizer

Lookup = tuple[np.ndarray, Tensor]  # Ids and their gradient rows, of which any more are padding.


def initial_tables(
    spec: ModelSpec,
    entities: int,
    relations: int,
    learning_rate: float,
    generator: np.random.Generator,
    optimizer: RowOptimizer | None = None,
) -> dict[str, sparse.HostTable]:
    """Make the first tables, in memory that the workers share."""
    tables, optimizer = {}, optimizer or RowOptimizer()
    for name, shape in spec.table_shapes(entities, relations).items():
        # Filled in place: pages of zeros cost nothing, so the table never exists twice.
        zeros = np.zeros(shape, np.float32)
        table = optimizer.table(sparse.HostTable, zeros, learning_rate, shared=True)
        first_weights(spec, name, generator, table.weights)
        tables[name] = table
    return tables


def first_weights(
    spec: ModelSpec, name: str, generator: np.random.Generator, rows: np.ndarray
) -> None:
    """Draw the next `rows` of a table in place."""
    generator.random(dtype=np.float32, out=rows)
    rows -= 0.5
    rows *= 2 * (1 if name.endswith("projection") else spec.initial_range)


class SharedRows:
    """Read and updated in the table that all workers share."""

    def __init__(self, table: sparse.HostTable) -> None:
        self.table = table

    def gather(self, ids: np.ndarray) -> Tensor:
        return Tensor.from_numpy(self.table.gather(ids))

    def update(self, *lookups: Lookup) -> None:
        """Apply all of the gradients as one update."""
        self.table.update(*_joined_on_host(lookups))

    def publish(self) -> None:
        """Put all of this worker's updates into the shared table."""
        self.table.flush()


class PrivateRows:
    """The rows that a worker owns stay with it. Any others go through the shared table."""

    def __init__(
        self,
        shared: sparse.HostTable,
        owned: np.ndarray,
        new_table: Callable[[np.ndarray], sparse.HostTable | sparse.DeviceTable],
        updates: int = 0,
    ) -> None:
        self.shared, self.owned = shared, owned
        # One spare row stands in for all the others, so that a batch need not be taken apart.
        self.spare = len(owned)
        self.slots = np.full(shared.shape[0], self.spare)
        self.slots[owned] = np.arange(len(owned))
        rows = shared.read_rows(np.append(owned, 0))
        self.table = new_table(rows["weights"])
        if updates:
            self.table.load_state_dict({**rows, "step": np.array(updates)})

    def gather(self, ids: np.ndarray) -> Tensor:
        slots = self.slots[ids]
        rows, others = self.table.gather(slots), slots == self.spare
        if isinstance(rows, np.ndarray):
            if others.any():
                rows[others] = self.shared.gather(ids[others])
            return Tensor.from_numpy(rows)
        if not others.any():
            return rows
        positions = Tensor(np.argwhere(others))
        return ops.tensor_scatter_update(rows, positions, Tensor(self.shared.gather(ids[others])))

    def update(self, *lookups: Lookup) -> None:
        on_device = isinstance(self.table, sparse.DeviceTable)
        ids, rows = (_joined_on_device if on_device else _joined_on_host)(lookups)
        slots = self.slots[ids]
        self.table.update(slots, rows)
        others = slots == self.spare
        if others.any():
            self.shared.update(ids[others], to_numpy(rows)[others])

    def publish(self) -> None:
        self.shared.write_rows(self.owned, self.table.read_rows(self.slots[self.owned]))


def _joined_on_host(lookups: Sequence[Lookup]) -> tuple[np.ndarray, np.ndarray]:
    parts = [rows.asnumpy()[: len(ids)] for ids, rows in lookups]
    if len(parts) == 1:
        return lookups[0][0], parts[0]
    return _all_ids(lookups), np.concatenate([rows.reshape(-1, rows.shape[-1]) for rows in parts])


def _joined_on_device(lookups: Sequence[Lookup]) -> tuple[np.ndarray, Tensor]:
    parts = [rows[: len(ids)] if rows.shape[0] > len(ids) else rows for ids, rows in lookups]
    if len(parts) == 1:
        return lookups[0][0], parts[0]
    return _all_ids(lookups), ops.concat([rows.reshape(-1, rows.shape[-1]) for rows in parts])


def _all_ids(lookups: Sequence[Lookup]) -> np.ndarray:
    return np.concatenate([ids.ravel() for ids, _ in lookups])
