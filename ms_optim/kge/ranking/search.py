"""The best few of very many scores, which are computed a block at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from mindspore import Tensor, nn

from ms_optim.kge.models.scores import Model, Rows
from ms_optim.kge.ranking.ranks import CandidateScores

_ELEMENTS_PER_BLOCK = 1 << 22
_ELEMENTS_PER_SCORE = 4  # Choosing among scores makes a few arrays of their size.


@dataclass(frozen=True)
class Found:
    ids: np.ndarray  # A row for each result.
    scores: np.ndarray

    def rows(self, names: Sequence[list[str] | None]) -> list[tuple[object, ...]]:
        """List the results: each column by its `names` if it has them, and then the score."""
        columns = [
            [each[index] for index in ids] if each else ids
            for ids, each in zip(self.ids.T.tolist(), names)
        ]
        # Through text, so that 0.1 does not show as 0.10000000149.
        return list(zip(*columns, map(float, self.scores.astype(str))))


class _PairedScores(CandidateScores):
    def compare(self, queries: Tensor, candidates: Tensor, rows: Rows) -> Tensor:
        return self.model.paired(queries, candidates, rows)


class Search:
    """Among triples of an anchor, a relation and an answer, which are also a result's columns.

    Equal scores keep the order of the lists, and NaN comes last.
    """

    def __init__(self, model: Model, tables: Sequence[np.ndarray], corrupts_heads: bool) -> None:
        self._model, self._corrupts_heads = model, corrupts_heads
        self._entities, self._by_relation = tables[0], model.of_side(tables[1:], corrupts_heads)
        self._dtype = np.float64 if model.subtracts_squares else np.float32
        self._most_queries = max(1, _ELEMENTS_PER_BLOCK // max(each.shape[1] for each in tables))

    def scores_across(self, *lists: np.ndarray) -> Iterator[np.ndarray]:
        """Score equally long lists that are read across, a block at a time."""
        cell = _PairedScores(self._model, self._corrupts_heads)
        size = _even_size(len(lists[0]), self._most_queries)
        for start in range(0, len(lists[0]), size):
            anchors, relations, answers = (each[start : start + size] for each in lists)
            rows = self._rows(self._entities, answers, size)
            yield self._scores(cell, rows, anchors, relations, size)[: len(anchors)]

    def best_across(self, k: int, *lists: np.ndarray) -> Found:
        best, start = _Best(1, k), 0
        for scores in self.scores_across(*lists):
            columns = best.columns(scores[None])
            best.add(scores[columns], start + columns)
            start += len(scores)
        return Found(np.stack([each[best.positions[0]] for each in lists], 1), best.scores[0])

    def best_of_all(self, k: int, per: str | None, *lists: np.ndarray) -> Found:
        """Find the best k combinations. `per` is "anchor" or "relation" for k of each, or None."""
        anchors, relations, answers = lists
        query_count = len(anchors) * len(relations)
        groups = {None: 1, "anchor": len(anchors), "relation": len(relations)}[per]
        members = query_count // groups

        def ids_of(queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if per == "relation":
                return anchors[queries % len(anchors)], relations[queries // len(anchors)]
            return anchors[queries // len(relations)], relations[queries % len(relations)]

        most_queries, width = self._block_shape(query_count, len(answers))
        depth = _even_size(members, most_queries)
        height = _even_size(groups, most_queries // depth)
        cell, ids, scores = CandidateScores(self._model, self._corrupts_heads), [], []
        for first_group in range(0, groups, height):
            firsts = members * np.arange(first_group, min(groups, first_group + height))[:, None]
            best = _Best(len(firsts), k)
            for first_answer in range(0, len(answers), width):
                block = answers[first_answer : first_answer + width]
                rows = self._rows(self._entities, block, width).expand_dims(0)
                for first in range(0, members, depth):
                    queries = (firsts + np.arange(first, min(members, first + depth))).ravel()
                    found = self._scores(cell, rows, *ids_of(queries), height * depth)[0]
                    found = found[: len(queries), : len(block)].reshape(len(firsts), -1)
                    columns = best.columns(found)
                    member, answer = np.divmod(columns, len(block))
                    positions = (first + member) * len(answers) + first_answer + answer
                    best.add(np.take_along_axis(found, columns, 1), positions)
            member, answer = np.divmod(best.positions, len(answers))
            ids.append(np.stack([*ids_of(firsts + member), answers[answer]], 2).reshape(-1, 3))
            scores.append(best.scores.ravel())
        return Found(np.concatenate(ids), np.concatenate(scores))

    def _block_shape(self, queries: int, answers: int) -> tuple[int, int]:
        """Near to square, unless one side is short."""
        row = self._entities.shape[1]
        pairs = _ELEMENTS_PER_BLOCK // (row if self._model.expands_pairs else _ELEMENTS_PER_SCORE)
        most = max(int(pairs**0.5), pairs // min(queries, self._most_queries))
        width = _even_size(answers, max(1, min(most, _ELEMENTS_PER_BLOCK // row)))
        return max(1, min(pairs // width, self._most_queries)), width

    def _rows(self, table: np.ndarray, ids: np.ndarray, size: int) -> Tensor:
        """Padded, so that one graph serves all blocks."""
        return Tensor.from_numpy(np.asarray(table[np.resize(ids, size)], self._dtype))

    def _scores(
        self, cell: nn.Cell, answers: Tensor, anchors: np.ndarray, relations: np.ndarray, size: int
    ) -> np.ndarray:
        rows = [self._rows(table, relations, size) for table in self._by_relation]
        scores = cell(answers, self._rows(self._entities, anchors, size), *rows)
        return scores.asnumpy().astype(np.float32)


class _Best:
    """The k highest so far in each row, best first."""

    def __init__(self, rows: int, k: int) -> None:
        self._k = k
        self.scores, self.positions = np.empty((rows, 0), np.float32), np.empty((rows, 0), np.int64)

    def columns(self, scores: np.ndarray) -> np.ndarray:
        """Return the columns of a block's own k highest."""
        costs, k = -scores, min(self._k, scores.shape[1])
        limits = np.partition(costs, k - 1)[:, k - 1 : k]
        rows, columns = np.nonzero(~(costs > limits))
        order = np.lexsort((costs[rows, columns], rows))
        return columns[order[np.searchsorted(rows, np.arange(len(costs)))[:, None] + np.arange(k)]]

    def add(self, scores: np.ndarray, positions: np.ndarray) -> None:
        scores, positions = np.hstack([self.scores, scores]), np.hstack([self.positions, positions])
        order = np.lexsort((positions, -scores))[:, : self._k]
        self.scores = np.take_along_axis(scores, order, 1)
        self.positions = np.take_along_axis(positions, order, 1)


def _even_size(count: int, most: int) -> int:
    """Return the size of the fewest equal blocks that cover `count`."""
    return -(-count // -(-count // most))
