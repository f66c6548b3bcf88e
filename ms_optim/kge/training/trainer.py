"""One worker's training steps: gather rows, differentiate, update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from mindspore import Tensor

from ms_optim import sparse
from ms_optim.kge.data.sampling import Batch, BatchShape
from ms_optim.kge.models.fused import fused_gradients
from ms_optim.kge.models.objective import BatchScores, LossSpec, RowGradients, loss_value
from ms_optim.kge.models.scores import ModelSpec
from ms_optim.kge.training.optimizers import RowOptimizer
from ms_optim.kge.training.placement import PrivateRows, SharedRows


@dataclass(frozen=True)
class Recipe:
    model: ModelSpec
    loss: LossSpec
    batch: BatchShape
    learning_rate: float
    async_update: bool = False
    optimizer: RowOptimizer = field(default_factory=RowOptimizer)


@dataclass(frozen=True)
class Share:
    """A worker's triples and, under relation partitioning, the relations that only it has."""

    triples: np.ndarray
    owned_relations: np.ndarray | None = None
    importance: np.ndarray | None = None


class Trainer:
    """Takes a worker's steps. With `on_device`, rows that are not shared are in a `DeviceTable`.

    With `alone`, no row needs to be shared, so that all tables are private. A run that resumes
    gives the `private_updates()` that it had.
    """

    def __init__(
        self,
        recipe: Recipe,
        tables: dict[str, sparse.HostTable],
        share: Share,
        on_device: bool = False,
        alone: bool = False,
        private_updates: Mapping[str, int] | None = None,
    ) -> None:
        def new_table(rows: np.ndarray) -> sparse.HostTable | sparse.DeviceTable:
            if on_device:
                return recipe.optimizer.table(sparse.DeviceTable, rows, recipe.learning_rate)
            return recipe.optimizer.table(sparse.HostTable, rows, recipe.learning_rate)

        def place(name: str, table: sparse.HostTable) -> SharedRows | PrivateRows:
            if alone:
                owned = np.arange(table.shape[0])
            elif name != "entity" and share.owned_relations is not None:
                owned = share.owned_relations
            else:
                return SharedRows(table)
            updates = private_updates.get(name, table.step) if private_updates else table.step
            return PrivateRows(table, owned, new_table, updates)

        self.in_turn = recipe.optimizer.takes_lookups_in_turn
        if recipe.async_update:
            tables["entity"].staleness = 2 if self.in_turn else 1  # The updates of one step.
        self.entity_count, self.loss_spec = tables["entity"].shape[0], recipe.loss
        self.tables = {name: place(name, table) for name, table in tables.items()}
        self.entities, *by_relation = self.tables.values()
        self.model = model = recipe.model.build()
        sides, loss = (False, True), recipe.loss
        self.by_relation = {heads: model.of_side(by_relation, heads) for heads in sides}
        self.scores = {heads: BatchScores(model, heads, loss.by_degree) for heads in sides}
        self.gradients = {
            heads: fused_gradients(recipe.model.name, loss, scores.reversed)
            or RowGradients(scores, loss)
            for heads, scores in self.scores.items()
        }

    def step(self, batch: Batch) -> None:
        entities, negatives, *relations = self._gradients(batch, self._inputs(batch))
        lookups = (batch.entities, entities), (batch.negatives, negatives)
        if self.in_turn:
            for lookup in lookups:
                self.entities.update(lookup)
        else:
            self.entities.update(*lookups)
        for table, gradient in zip(self.by_relation[batch.corrupts_heads], relations):
            table.update((batch.relations, gradient))

    def loss(self, batch: Batch) -> float:
        return self._loss(batch, self._inputs(batch))

    def _gradients(self, batch: Batch, inputs: list[Tensor]) -> Sequence[Tensor]:
        loss = self.loss_spec
        places = batch.places(loss.by_degree) if loss.is_cross_entropy else None
        differentiate = self.gradients[batch.corrupts_heads]
        return differentiate(*inputs, _tensor(batch.importance), _tensor(places))

    def _loss(self, batch: Batch, inputs: list[Tensor]) -> float:
        scores = [each.asnumpy() for each in self.scores[batch.corrupts_heads](*inputs)]
        rows = [each.asnumpy() for each in inputs[2:5]]
        return loss_value(self.loss_spec, batch, scores, rows, self.model.is_complex)

    def publish(self) -> None:
        for table in self.tables.values():
            table.publish()

    def private_updates(self) -> dict[str, int]:
        """The shared tables do not count these, and a rule such as LazyAdam's depends on them."""
        tables = self.tables.items()
        return {name: rows.table.step for name, rows in tables if isinstance(rows, PrivateRows)}

    def _inputs(self, batch: Batch) -> list[Tensor]:
        # Padded to the most distinct entities that a batch can have, so that one graph serves all.
        padded = np.zeros(min(2 * len(batch.relations), self.entity_count), np.int64)
        padded[: len(batch.entities)] = batch.entities
        entities, negatives, relations, *projections = self._rows(batch, padded)
        return [
            Tensor.from_numpy(batch.anchors),
            Tensor.from_numpy(batch.answers),
            entities,
            negatives,
            relations,
            projections[0] if projections else None,
            _tensor(batch.kept),
        ]

    def _rows(self, batch: Batch, entities: np.ndarray) -> list[Tensor]:
        """Gather these entities, the batch's negatives, and its rows of each relation table."""
        rows = [self.entities.gather(entities), self.entities.gather(batch.negatives)]
        return rows + [x.gather(batch.relations) for x in self.by_relation[batch.corrupts_heads]]


def _tensor(array: np.ndarray | None) -> Tensor | None:
    return None if array is None else Tensor.from_numpy(array)
