"""Ranks answers among entities that are divided among a job's ranks, each of which scores its own.

Here a *rank* is a process, as in `msrun`, and a triple's result is its *place*.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ms_optim import sparse
from ms_optim.engine.ranks.rounds import run, side_by_side
from ms_optim.kge.data.sampling import anchor_and_answer
from ms_optim.kge.data.triples import RELATION
from ms_optim.kge.models.scores import Model
from ms_optim.kge.ranking.ranks import Block, Questions, Ranker

_TASK = "ranking triples"


class DividedRanker(Ranker):
    """A `Ranker` that all ranks call with the same questions. All get the same result."""

    def __init__(self, model: Model, tables: list[sparse.DividedTable], batch_size: int) -> None:
        entities, *by_relation = tables
        super().__init__(model, [table.own.weights for table in tables], batch_size)
        self._entities, self._ranks, self.entity_count = (
            entities,
            entities._ranks,
            entities.shape[0],
        )
        self._by_relation = {heads: model.of_side(by_relation, heads) for heads in (False, True)}
        self.scored_at_once = -(-self.entity_count // self._ranks.count)

    def _rows_of(self, ids: np.ndarray) -> np.ndarray:
        return self._entities.gather(ids)

    def _asked_in(self, triples: np.ndarray, heads: bool) -> tuple[np.ndarray, list[np.ndarray]]:
        anchor, renumbered = anchor_and_answer(heads)[0], triples.copy()
        anchors, renumbered[:, anchor] = np.unique(triples[:, anchor], return_inverse=True)
        relations, renumbered[:, RELATION] = np.unique(triples[:, RELATION], return_inverse=True)
        fetches = [table._gathering(relations) for table in self._by_relation[heads]]
        fetch = side_by_side([self._entities._gathering(anchors), *fetches])
        return renumbered, run(self._ranks, _TASK, fetch)

    def _among_all(
        self, questions: Questions, group: np.ndarray, heads: bool, blocks: Iterator[Block]
    ) -> np.ndarray:
        triples, ranks, held = questions.triples[group], self._ranks, len(self._entities.own_ids)
        answers, rows = triples[:, anchor_and_answer(heads)[1]], np.arange(len(group))

        def columns(ids: np.ndarray) -> np.ndarray:
            """Other ranks' entities get the last column, which is never ahead."""
            return np.where(ids % ranks.count == ranks.own, ids // ranks.count, held)

        scores = self._scores(triples, heads, blocks, len(self.entities))
        is_own, at = columns(answers) < held, columns(answers)
        # Its owner has scored an answer as a candidate: the same arithmetic keeps a tie exact.
        true = ranks.sum(_TASK, np.where(is_own, scores[rows, at * is_own], 0))
        ahead = np.zeros((len(group), held + 1), bool)
        ahead[:, :held] = ~(scores[:, :held] < true.astype(np.float32)[:, None])
        ahead[rows, at] = False
        for row, index in zip(ahead, group):
            row[columns(questions.known[heads][index])] = False
        counts = np.count_nonzero(ahead, axis=1)
        if questions.by_degree:
            counts += self._mates_ahead(ahead, answers, at)
        return 1 + ranks.sum(_TASK, counts).astype(np.int64)
