"""The questions that saved tables answer: the best triples, and the most similar rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from mindspore import Tensor

from ms_optim.kge.models.objective import softplus
from ms_optim.kge.models.scores import (
    TINY,
    Model,
    ModelSpec,
    Rows,
    TransEL1,
    TransEL2,
    root,
    row_sums,
)
from ms_optim.kge.ranking.search import Found, Search
from ms_optim.settings import checks


class _Dot(Model):
    def query(self, anchors: Tensor, relation: Rows, corrupts_heads: bool) -> Tensor:
        return anchors

    def scaled(self, products: Tensor, left_squares: Tensor, right_squares: Tensor) -> Tensor:
        return products

    def paired(self, queries: Tensor, answers: Tensor, relation: Rows) -> Tensor:
        squares = row_sums(queries * queries), row_sums(answers * answers)
        return self.scaled(Model.paired(self, queries, answers, relation), *squares)

    def against(self, queries: Tensor, candidates: Tensor, relation: Rows) -> Tensor:
        return self.scaled(
            Model.against(self, queries, candidates, relation),
            row_sums(queries * queries).expand_dims(2),
            row_sums(candidates * candidates).expand_dims(1),
        )


class _Cosine(_Dot):
    def scaled(self, products: Tensor, left_squares: Tensor, right_squares: Tensor) -> Tensor:
        return products / root(left_squares) / root(right_squares)


class _Jaccard(_Dot):
    def scaled(self, products: Tensor, left_squares: Tensor, right_squares: Tensor) -> Tensor:
        return products / (left_squares + right_squares - products + TINY)


# A translation by a relation of zeros leaves the distance between the two rows.
SIMILARITIES: dict[str, type[Model]] = {
    "cosine": _Cosine,
    "l2": TransEL2,
    "l1": TransEL1,
    "dot": _Dot,
    "ext_jaccard": _Jaccard,
}


# The first of each is the default.
TRIPLE_MODES = ("all", "triplet_wise", "batch_head", "batch_rel", "batch_tail")
PAIR_MODES = ("all", "pairwise", "batch_left")
SCORE_FUNCTIONS = ("none", "logsigmoid")

Ids = np.ndarray | None  # None stands for every id.


@dataclass(frozen=True)
class TripleQuery:
    model: ModelSpec
    heads: Ids
    relations: Ids
    tails: Ids
    k: int
    exec_mode: str
    score_func: str

    def __post_init__(self) -> None:
        checks.integer(at_least=1)("k", self.k)
        _check_choice("exec_mode", self.exec_mode, TRIPLE_MODES)
        _check_choice("score_func", self.score_func, SCORE_FUNCTIONS)
        if self.score_func == "logsigmoid" and self.model.name.startswith("Trans"):
            self.model.require_gamma("--score_func logsigmoid depends on --gamma")

    @property
    def asks_for_heads(self) -> bool:
        """Then the tails make the queries, which matters to a model with inverse relations."""
        if self.exec_mode in ("all", "batch_rel"):
            return self.heads is None and self.tails is not None
        return self.exec_mode == "batch_tail"

    def answer(self, tables: Sequence[np.ndarray]) -> Found:
        order = slice(None, None, -1 if self.asks_for_heads else 1)
        search, lists = self._search(tables), self._lists(tables)[order]
        if self.exec_mode == "triplet_wise":
            found = search.best_across(self.k, *_equally_long(lists))
        else:
            per = {"all": None, "batch_rel": "relation"}.get(self.exec_mode, "anchor")
            found = search.best_of_all(self.k, per, *lists)
        return Found(found.ids[:, order], self._shown(found.scores))

    def every_score(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """Score the lists read across. A list of one is repeated."""
        lists = self._lists(tables)
        longest = max(map(len, lists))
        lists = [np.resize(each, longest) if len(each) == 1 else each for each in lists]
        blocks = self._search(tables).scores_across(*_equally_long(lists))
        return self._shown(np.concatenate(list(blocks)))

    def _search(self, tables: Sequence[np.ndarray]) -> Search:
        model = self.model.build(with_margin=self.score_func == "logsigmoid")
        return Search(model, tables, self.asks_for_heads)

    def _lists(self, tables: Sequence[np.ndarray]) -> list[np.ndarray]:
        given = self.heads, self.relations, self.tails
        return list(map(_or_every_id, given, (tables[0], tables[1], tables[0])))

    def _shown(self, scores: np.ndarray) -> np.ndarray:
        """Turn scores into what is shown. It follows the choice: logsigmoid makes high ones tie."""
        return (-softplus(-scores) if self.score_func == "logsigmoid" else scores) + 0  # Not -0.0.


@dataclass(frozen=True)
class PairQuery:
    left: Ids
    right: Ids
    k: int
    exec_mode: str
    sim_func: str

    def __post_init__(self) -> None:
        checks.integer(at_least=1)("k", self.k)
        _check_choice("exec_mode", self.exec_mode, PAIR_MODES)
        _check_choice("sim_func", self.sim_func, list(SIMILARITIES))

    def answer(self, tables: Sequence[np.ndarray]) -> Found:
        (table,) = tables
        model = SIMILARITIES[self.sim_func](ModelSpec(self.sim_func, table.shape[1], gamma=0))
        search = Search(model, [table, np.zeros((1, 1), np.float32)], False)  # One idle relation.
        left, right = _or_every_id(self.left, table), _or_every_id(self.right, table)
        if self.exec_mode == "pairwise":
            _equally_long([left, right])
            found = search.best_across(self.k, left, np.zeros_like(left), right)
        else:
            per = "anchor" if self.exec_mode == "batch_left" else None
            found = search.best_of_all(self.k, per, left, np.zeros(1, np.int64), right)
        return Found(found.ids[:, ::2], found.scores + 0)


def _or_every_id(ids: Ids, table: np.ndarray) -> np.ndarray:
    return np.arange(len(table)) if ids is None else ids


def _equally_long(lists: list[np.ndarray]) -> list[np.ndarray]:
    if len(set(map(len, lists))) > 1:
        lengths = ", ".join(str(len(each)) for each in lists)
        raise ValueError(f"lists that are read across must be equally long, got lengths {lengths}")
    return lists


def _check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")
