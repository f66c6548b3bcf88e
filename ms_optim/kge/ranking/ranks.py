"""Ranks each triple's head and tail among the candidates. Ties and NaN count against the model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from mindspore import Tensor, nn

from ms_optim.backends.transfer import on_device
from ms_optim.kge.data.sampling import anchor_and_answer
from ms_optim.kge.data.triples import RELATION
from ms_optim.kge.models.scores import Model, Rows

_SCORES_HELD = 1 << 23
_ELEMENTS_PER_BLOCK = 1 << 22
_TRIPLES_PER_SAMPLE = 256


class KnownAnswers:
    """Lists, for each of `triples`, the entities that make a triple of `facts` on one side."""

    def __init__(self, triples: np.ndarray, facts: np.ndarray, corrupts_heads: bool) -> None:
        anchor, answer = anchor_and_answer(corrupts_heads)
        relations = 1 + max(facts[:, RELATION].max(initial=0), triples[:, RELATION].max(initial=0))
        asked, keys = (rows[:, anchor] * relations + rows[:, RELATION] for rows in (triples, facts))
        relevant = np.flatnonzero(np.isin(keys, asked))
        relevant = relevant[np.argsort(keys[relevant])]
        self._answers = facts[relevant, answer]
        self._starts = np.searchsorted(keys[relevant], asked, "left")
        self._ends = np.searchsorted(keys[relevant], asked, "right")

    def __getitem__(self, index: int) -> np.ndarray:
        return self._answers[self._starts[index] : self._ends[index]]


class Questions:
    """Triples to rank among `sample_size` random entities or all, less those that make `facts`.

    `by_degree` adds the other answers of a triple's batch to its candidates.
    """

    def __init__(
        self,
        triples: np.ndarray,
        facts: np.ndarray | None,
        sample_size: int | None = None,
        seed: int = 0,
        by_degree: bool = False,
    ) -> None:
        self.by_degree = by_degree
        self.triples, self.sample_size, self.seed = triples, sample_size, seed
        facts = triples[:0] if facts is None else facts
        self.known = {heads: KnownAnswers(triples, facts, heads) for heads in (False, True)}


def summarize(ranks: np.ndarray) -> dict[str, float]:
    hits = {f"HITS@{k}": float((ranks <= k).mean()) for k in (1, 3, 10)}
    return {"MRR": float((1 / ranks).mean()), "MR": float(ranks.mean()), **hits}


class CandidateScores(nn.Cell):
    def __init__(self, model: Model, corrupts_heads: bool) -> None:
        super().__init__()
        self.model, self.reversed = model, model.reverses(corrupts_heads)

    def construct(
        self,
        candidates: Tensor,
        anchors: Tensor,
        relations: Tensor,
        projections: Tensor | None = None,
    ) -> Tensor:
        rows = (relations, projections)
        return self.compare(self.model.query(anchors, rows, self.reversed), candidates, rows)

    def compare(self, queries: Tensor, candidates: Tensor, rows: Rows) -> Tensor:
        return self.model.against(queries.expand_dims(0), candidates, rows)


@dataclass(frozen=True)
class Block:
    start: int
    rows: Tensor


class Ranker:
    """Ranks the answers of triples.

    `tables` are read as they are at each call: the entities, then those indexed by relation.

    The candidates go to the device a block at a time; with `resident` they all stay there.
    """

    def __init__(
        self, model: Model, tables: list[np.ndarray], batch_size: int, resident: bool = False
    ) -> None:
        self.entities, *by_relation = tables
        self.by_relation = {heads: model.of_side(by_relation, heads) for heads in (False, True)}
        self.batch_size, self.resident = batch_size, resident
        self.entity_count = self.scored_at_once = len(self.entities)
        self.cells = {heads: CandidateScores(model, heads) for heads in (False, True)}
        width = self.entities.shape[1]
        per_candidate = batch_size * width if model.expands_pairs else max(batch_size, width)
        self.block_size = max(1, _ELEMENTS_PER_BLOCK // per_candidate)

    def ranks(
        self, questions: Questions, advance: Callable[[int], None] = lambda count: None
    ) -> np.ndarray:
        """(triples, 2): of the tail, and of the head. `advance` hears how many triples are done."""
        count, entity_count = len(questions.triples), self.entity_count
        sample_size = questions.sample_size or entity_count
        sampled = sample_size < entity_count
        group_size = self.batch_size * max(
            1, _SCORES_HELD // self.scored_at_once // self.batch_size
        )
        if sampled:
            group_size = _TRIPLES_PER_SAMPLE
            group_size += -group_size % self.batch_size if questions.by_degree else 0
        kept = list(self._blocks(self.entities)) if self.resident and not sampled else None
        generator = np.random.default_rng(questions.seed)
        ranks = np.empty((count, 2), np.int64)
        for start in range(0, count, group_size):
            group = np.arange(start, min(count, start + group_size))
            for side, heads in enumerate((False, True)):
                if sampled:
                    sample = generator.choice(entity_count, sample_size, replace=False)
                    ranks[group, side] = self._among_sample(questions, group, heads, sample)
                else:
                    blocks = iter(kept or self._blocks(self.entities))
                    ranks[group, side] = self._among_all(questions, group, heads, blocks)
            advance(len(group))
        return ranks

    def _rows_of(self, ids: np.ndarray) -> np.ndarray:
        return self.entities[ids]

    def _asked_in(self, triples: np.ndarray, heads: bool) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the triples, and tables in which their anchors and relations are found."""
        return triples, [self.entities, *self.by_relation[heads]]

    def _among_all(
        self, questions: Questions, group: np.ndarray, heads: bool, blocks: Iterator[Block]
    ) -> np.ndarray:
        triples = questions.triples[group]
        answers = triples[:, anchor_and_answer(heads)[1]]
        ahead = _not_behind(self._scores(triples, heads, blocks, len(self.entities)), answers)
        for row, index in zip(ahead, group):
            row[questions.known[heads][index]] = False
        ranks = 1 + np.count_nonzero(ahead, axis=1)
        return ranks + self._mates_ahead(ahead, answers, answers) if questions.by_degree else ranks

    def _among_sample(
        self, questions: Questions, group: np.ndarray, heads: bool, sample: np.ndarray
    ) -> np.ndarray:
        triples = questions.triples[group]
        answers = triples[:, anchor_and_answer(heads)[1]]
        # The answers are scored as candidates too: the same arithmetic keeps a tie exact.
        candidates = self._rows_of(np.concatenate([sample, answers]))
        scores = self._scores(triples, heads, self._blocks(candidates), len(candidates))
        columns = len(sample) + np.arange(len(group))
        ahead = _not_behind(scores, columns)
        for row, index, answer in zip(ahead[:, : len(sample)], group, answers):
            row &= ~np.isin(sample, questions.known[heads][index]) & (sample != answer)
        ranks = 1 + np.count_nonzero(ahead[:, : len(sample)], axis=1)
        return ranks + self._mates_ahead(ahead, answers, columns) if questions.by_degree else ranks

    def _mates_ahead(
        self, ahead: np.ndarray, answers: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Count, for each triple, its batch's other answers that rank ahead of its own."""
        counts = np.empty(len(answers), np.int64)
        for start in range(0, len(answers), self.batch_size):
            batch = slice(start, start + self.batch_size)
            is_other = answers[batch, None] != answers[batch]
            counts[batch] = np.count_nonzero(ahead[batch, columns[batch]] & is_other, axis=1)
        return counts

    def _blocks(self, candidates: np.ndarray) -> Iterator[Block]:
        """Cut candidates into blocks of one size, for one graph. The last may overlap."""
        size = -(-len(candidates) // -(-len(candidates) // self.block_size))
        for start in range(0, len(candidates), size):
            start = min(start, len(candidates) - size)
            rows = Tensor.from_numpy(candidates[None, start : start + size])
            yield Block(start, on_device(rows))

    def _scores(
        self, triples: np.ndarray, heads: bool, blocks: Iterator[Block], candidates: int
    ) -> np.ndarray:
        triples, (entities, *by_relation) = self._asked_in(triples, heads)
        padded = np.resize(triples, (-(-len(triples) // self.batch_size), self.batch_size, 3))
        scores = np.empty((*padded.shape[:2], candidates), np.float32)
        for block in blocks:
            columns = slice(block.start, block.start + block.rows.shape[1])
            for batch, batch_scores in zip(padded, scores):
                anchors = entities[batch[:, anchor_and_answer(heads)[0]]]
                rows = [anchors, *(table[batch[:, RELATION]] for table in by_relation)]
                result = self.cells[heads](block.rows, *map(Tensor.from_numpy, rows))
                batch_scores[:, columns] = result.asnumpy()[0]
        return scores.reshape(-1, candidates)[: len(triples)]


def _not_behind(scores: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """The other candidates that do not score below the answer, which a NaN never does."""
    rows = np.arange(len(scores))
    ahead = ~(scores < scores[rows, answers][:, None])
    ahead[rows, answers] = False
    return ahead
