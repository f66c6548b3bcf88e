"""One training on all ranks of a job: the steps of a lone worker, with tables and batches divided.

Every rank draws the whole of each batch, and differentiates some of its chunks. The owner of a row
then gets what one process would have applied to it. So the result does not depend on the count of
ranks, beyond rounding, and a checkpoint is that of a lone worker.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from mindspore import Tensor

from ms_optim import sparse
from ms_optim.checkpoints.row_shares import pieces_of
from ms_optim.engine.ranks.rounds import run, side_by_side
from ms_optim.kge.data.sampling import Batch
from ms_optim.kge.models.objective import penalty_of, penalty_slope
from ms_optim.kge.ranking.divided import DividedRanker
from ms_optim.kge.ranking.ranks import Ranker
from ms_optim.kge.training.jobs import TrainingJob
from ms_optim.kge.training.placement import first_weights
from ms_optim.kge.training.team import Link
from ms_optim.kge.training.trainer import Recipe, Share, Trainer
from ms_optim.sparse.batches import summed_batch

_TASK = "training"


def divided_tables(
    recipe: Recipe, entities: int, relations: int, generator: np.random.Generator
) -> dict[str, sparse.DividedTable]:
    """Make the tables that one process would: a rank draws every row, and keeps its own."""
    tables = {}
    for name, shape in recipe.model.table_shapes(entities, relations).items():
        table = recipe.optimizer.table(sparse.DividedTable, shape, recipe.learning_rate)
        ids = table.own_ids
        for piece in pieces_of(shape):
            rows = np.empty((piece.stop - piece.start, shape[1]), np.float32)
            first_weights(recipe.model, name, generator, rows)
            own = rows[(ids.start - piece.start) % ids.step :: ids.step]
            table.own.weights[len(range(ids.start, piece.start, ids.step)) :][: len(own)] = own
        tables[name] = table
    return tables


class DividedTrainer(Trainer):
    """Takes the steps of a `Trainer` together with the other ranks.

    The penalty counts once for an entity that several ranks use, so the rows' owners add it.
    """

    def __init__(
        self, recipe: Recipe, tables: Mapping[str, sparse.DividedTable], share: Share
    ) -> None:
        self._penalized = recipe.loss
        plain = replace(recipe, loss=replace(recipe.loss, regularization_coef=0))
        super().__init__(plain, {name: table.own for name, table in tables.items()}, share)
        self._entities, *by_relation = tables.values()
        self._by_relation = {x: self.model.of_side(by_relation, x) for x in (False, True)}
        self._ranks, self.entity_count = self._entities._ranks, self._entities.shape[0]

    def step(self, batch: Batch) -> None:
        part, weight = self._part_of(batch)
        lookups, inputs = self._lookups(part), self._inputs(part)
        gradients = [np.zeros((0, table.shape[1]), np.float32) for table, _ in lookups]
        if weight:
            found = zip(lookups, self._gradients(part, inputs))
            flat = (
                rows.asnumpy().reshape(-1, each.shape[1])[: len(x)] for (each, x), rows in found
            )
            gradients = [rows * np.float32(weight) for rows in flat]
        sent = [table._delivering(ids, rows) for (table, ids), rows in zip(lookups, gradients)]
        received = run(self._ranks, _TASK, side_by_side(sent))
        if len(received[0][0]):  # A batch has one gradient for each of its distinct entities.
            places, summed, _ = summed_batch(*received[0])
            received[0] = places, summed.astype(np.float32)
        for (table, _), (places, rows) in zip(lookups[:3], received):
            if self._penalized.penalty_factor:
                rows += penalty_slope(self._penalized, table.own.gather(places))
        if not self.in_turn:  # The entities and the negatives make one update.
            lookups = lookups[1:]
            received[:2] = [tuple(map(np.concatenate, zip(*received[:2])))]
        for (table, _), (places, rows) in zip(lookups, received):
            table.own.update(places, rows)

    def loss(self, batch: Batch) -> float:
        part, weight = self._part_of(batch)
        inputs, ranks = self._inputs(part), self._ranks
        own = self._loss(part, inputs) * weight if weight else 0.0
        for table, ids in self._lookups(batch)[:3] if self._penalized.penalty_factor else ():
            places = ids[ids % ranks.count == ranks.own] // ranks.count
            own += penalty_of(self._penalized, table.own.gather(places))
        return float(ranks.sum(_TASK, own))

    def _part_of(self, batch: Batch) -> tuple[Batch, float]:
        """Return this rank's chunks, and their share of the batch's mean."""
        chunks, ranks = len(batch.negatives), self._ranks
        start, stop = (-(-chunks * each // ranks.count) for each in (ranks.own, ranks.own + 1))
        return batch.part(start, stop), (stop - start) / chunks

    def _lookups(self, batch: Batch) -> list[tuple[sparse.DividedTable, np.ndarray]]:
        """List the tables and flat ids of the entities, the negatives, and then the relations."""
        by_relation = self._by_relation[batch.corrupts_heads]
        entities = [(self._entities, ids.reshape(-1)) for ids in (batch.entities, batch.negatives)]
        return [*entities, *((table, batch.relations) for table in by_relation)]

    def _rows(self, batch: Batch, entities: np.ndarray) -> list[Tensor]:
        ids = np.append(entities, batch.negatives)
        by_relation = self._by_relation[batch.corrupts_heads]
        fetches = [table._gathering(batch.relations) for table in by_relation]
        fetch = side_by_side([self._entities._gathering(ids), *fetches])
        rows, *relations = run(self._ranks, _TASK, fetch)
        negatives = rows[len(entities) :].reshape(*batch.negatives.shape, rows.shape[1])
        return list(map(Tensor.from_numpy, (rows[: len(entities)], negatives, *relations)))


@dataclass(frozen=True)
class _DividedJob(TrainingJob):
    divided: Mapping[str, sparse.DividedTable] = field(default_factory=dict)

    def trainer_and_ranker(self, tables: Mapping[str, sparse.HostTable]) -> tuple[Trainer, Ranker]:
        model, whole = self.recipe.model.build(), list(self.divided.values())
        return DividedTrainer(self.recipe, self.divided, self.share), DividedRanker(
            model, whole, self.eval_batch_size
        )


def run_in_step(
    job: TrainingJob,
    tables: Mapping[str, sparse.DividedTable],
    listen: Callable[..., object],
    should_stop: Callable[[], bool],
) -> None:
    """Run a lone worker's job in this process, as every other rank does."""
    job.runtime.set_mode()
    link = _LinkInStep(listen, should_stop)
    own = {name: table.own for name, table in tables.items()}
    _DividedJob(**vars(job), divided=tables).train(own, link)


class _LinkInStep(Link):
    """Each rank listens to itself. All hear the same, but for the progress."""

    def __init__(self, listen: Callable[..., object], should_stop: Callable[[], bool]) -> None:
        self._listen, self._should_stop = listen, should_stop

    def report(self, event: object) -> None:
        self._listen(0, event)

    def barrier(self) -> bool:
        return self._should_stop()
