"""Trained tables, and the answers that they give."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ms_optim.kge.data.numbering import Names
from ms_optim.kge.models.scores import ModelSpec
from ms_optim.kge.ranking.queries import Ids, PairQuery, TripleQuery
from ms_optim.kge.ranking.search import Found

Item = str | int
Items = Item | Iterable[Item]

_TRIPLE = ("entity", "relation", "entity")


class Triple(NamedTuple):
    """A result of `Embeddings.top_k`.

    Examples:
        >>> from ms_optim import kge
        >>> kge.Triple("virus", "causes", "disease", 4.2).tail
        'disease'
    """

    head: Item
    relation: Item
    tail: Item
    score: float


class Pair(NamedTuple):
    """A result of `Embeddings.most_similar`.

    Examples:
        >>> from ms_optim import kge
        >>> kge.Pair("virus", "bacterium", 0.9).right
        'bacterium'
    """

    left: Item
    right: Item
    score: float


class Embeddings:
    """What `train` and `load` give. It computes on MindSpore's current device, in its mode.

    An entity or a relation is a name (`str`) or an id (`int`), and an argument is one of them or
    several. Results have names if any argument has one, and otherwise ids.

    The last four arguments are attributes too.

    Args:
        model: The score function and its widths.
        tables: Arrays with a row for each id. The first two are `entities` and `relations`.
        entity_names: The names by id, or None if the data had only ids.
        relation_names: The same for the relations.
        folder: Where the tables are saved, or None.
        test_figures: MRR, MR and HITS@k after `train(test=True)`; otherwise empty.

    Examples:
        >>> from ms_optim import kge
        >>> np.save("toy_TransE_entity.npy", [[0, 0], [3, 4], [6, 8]])
        >>> np.save("toy_TransE_relation.npy", [[6, 8]])
        >>> model = kge.load(".", dataset="toy", hidden_dim=2)
        >>> model.score(0, 0, [0, 1]).tolist()
        [-10.0, -5.0]
        >>> model.most_similar(1, k=1, sim_func="dot")
        [Pair(left=1, right=2, score=50.0)]
    """

    def __init__(
        self,
        model: ModelSpec,
        tables: Iterable[np.ndarray],
        entity_names: list[str] | None,
        relation_names: list[str] | None,
        folder: Path | None,
        test_figures: Mapping[str, float] | None = None,
    ) -> None:
        self._model, self._tables = model, list(tables)
        self.entities, self.relations = self._tables[:2]
        self.entity_names, self.relation_names = entity_names, relation_names
        self.folder, self.test_figures = folder, dict(test_figures or {})
        self._kinds = {
            "entity": _Kind("entity", self.entities, entity_names),
            "relation": _Kind("relation", self.relations, relation_names),
        }

    def score(
        self, heads: Items, relations: Items, tails: Items, *, score_func: str = "none"
    ) -> np.ndarray:
        """A score for each triple of the lists read across. A single item is repeated."""
        (head_ids, relation_ids, tail_ids), _ = self._ids(_TRIPLE, heads, relations, tails)
        query = TripleQuery(
            self._model, head_ids, relation_ids, tail_ids, 1, "triplet_wise", score_func
        )
        return query.every_score(self._tables)

    def top_k(
        self,
        heads: Items | None = None,
        relations: Items | None = None,
        tails: Items | None = None,
        k: int = 10,
        *,
        exec_mode: str = "all",
        score_func: str = "none",
    ) -> list[Triple]:
        """The best triples, as from `ms-optim kge predict`. None stands for every id."""
        (head_ids, relation_ids, tail_ids), by_name = self._ids(_TRIPLE, heads, relations, tails)
        query = TripleQuery(self._model, head_ids, relation_ids, tail_ids, k, exec_mode, score_func)
        return list(map(Triple._make, self._rows(_TRIPLE, query.answer(self._tables), by_name)))

    def most_similar(
        self,
        left: Items | None = None,
        right: Items | None = None,
        k: int = 10,
        *,
        table: str = "entity",
        exec_mode: str = "all",
        sim_func: str = "cosine",
    ) -> list[Pair]:
        """The closest rows of "entity" or "relation", as from `ms-optim kge emb_sim`."""
        if table not in self._kinds:
            raise ValueError(f"table must be 'entity' or 'relation', got {table!r}")
        (left_ids, right_ids), by_name = self._ids((table, table), left, right)
        query = PairQuery(left_ids, right_ids, k, exec_mode, sim_func)
        found = query.answer([self._kinds[table].table])
        return list(map(Pair._make, self._rows((table, table), found, by_name)))

    def _ids(self, kinds: Iterable[str], *given: Items | None) -> tuple[list[Ids], bool]:
        """Also gives whether there was a name among them."""
        lists = [None if each is None else _listed(each) for each in given]
        ids = [None if each is None else self._kinds[x].ids(each) for x, each in zip(kinds, lists)]
        return ids, any(isinstance(item, str) for each in lists for item in each or ())

    def _rows(self, kinds: Iterable[str], found: Found, by_name: bool) -> list[tuple[object, ...]]:
        return found.rows([self._kinds[kind].names if by_name else None for kind in kinds])


class _Kind:
    def __init__(self, title: str, table: np.ndarray, names: list[str] | None) -> None:
        self.title, self.table, self.names = title, table, names

    @functools.cached_property
    def _by_name(self) -> Names:
        return Names(self.title, names=self.names or ())

    def ids(self, items: list[Item]) -> np.ndarray:
        if not items:
            raise ValueError(f"expected at least one {self.title}, got none")
        return np.array([self._id_of(item) for item in items], np.int64)

    def _id_of(self, item: Item) -> int:
        if isinstance(item, str):
            if (found := self._by_name.find(item)) is not None:
                return found
            cause = "" if self.names else ": these tables have ids only"
            raise ValueError(f"there is no {self.title} {item!r}{cause}")
        if isinstance(item, bool) or not isinstance(item, (int, np.integer)):
            raise TypeError(f"each {self.title} must be a name or an integer id, got {item!r}")
        if not 0 <= item < len(self.table):
            raise ValueError(f"{self.title} ids go from 0 to {len(self.table) - 1}, got {item}")
        return operator.index(item)


def _listed(items: Items) -> list[Item]:
    if isinstance(items, bytes):  # It would pass for a list of ids.
        raise TypeError(f"a name must be a str, got {items!r}")
    return [items] if isinstance(items, str) or not isinstance(items, Iterable) else [*items]
