"""Loads a knowledge graph from its files, and checks it as a whole."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ms_optim.kge.data import download
from ms_optim.kge.data.headers import role_of
from ms_optim.kge.data.layouts import BUILT_IN, SPLITS, Layout, find_layout
from ms_optim.kge.data.lines import LineError, Note
from ms_optim.kge.data.triples import HEAD, RELATION, TAIL, TripleFile, read_triples

_EXAMPLES = 3
# In a graph with fewer triples per relation than this, a triple that stands alone is no surprise.
_TRIPLES_PER_RELATION_TO_SPOT_A_HEADER = 3


@dataclass(frozen=True)
class Graph:
    """A knowledge graph's triples and names.

    Each split is an (n, 3) array of head, relation and tail ids, and is empty if absent.
    """

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    entity_count: int
    relation_count: int
    entity_names: list[str] | None = None
    relation_names: list[str] | None = None
    importance: np.ndarray | None = None  # Of each training triple.

    def all_triples(self) -> np.ndarray:
        return np.concatenate([self.train, self.valid, self.test])

    def numbering_digest(self) -> str | None:
        """Differs between two graphs in which a name has different ids."""
        if self.entity_names is None or self.relation_names is None:
            return None
        text = "\n".join([*self.entity_names, "", *self.relation_names])
        return hashlib.sha256(text.encode()).hexdigest()

    def digest(self) -> str:
        """Return a digest of all that a training depends on."""
        counts = self.entity_count, self.relation_count, len(self.train), len(self.valid)
        state = hashlib.sha256(repr((counts, self.numbering_digest())).encode())
        for array in (self.train, self.valid, self.importance):
            if array is not None and array.size:
                state.update(np.ascontiguousarray(array).data)
        return state.hexdigest()


def load_graph(
    data_path: Path,
    dataset: str,
    note: Note,
    data_format: str = "built_in",
    data_files: Sequence[str] | None = None,
    delimiter: str | None = None,
    weighted: bool = False,
    sha256: str | None = None,
) -> Graph:
    def count_download(folder: Path) -> download.Counts:
        def unsaid(text: str) -> None:
            """Drop a note. It would name a scratch folder, and comes again from the real one."""

        graph = _read(find_layout(folder.parent, folder.name, unsaid, "built_in", (), None), unsaid)
        return graph.entity_count, graph.relation_count

    is_built_in = data_format in BUILT_IN and not data_files
    if is_built_in and download.is_needed(data_path, dataset):
        download.download(dataset, data_path / dataset, note, count_download, sha256)
    elif sha256:
        note("--sha256 is checked only in a download, and this data needs none")
    files = data_files or ()
    return _read(
        find_layout(data_path, dataset, note, data_format, files, delimiter, weighted), note
    )


def _read(layout: Layout, note: Note) -> Graph:
    entities, relations = layout.entities, layout.relations
    files = {
        split: read_triples(path, layout.syntax, entities, relations, note)
        for split, path in layout.splits.items()
    }
    if not len(files["train"].triples):
        raise ValueError(f"{files['train'].path} holds no triples")
    train, valid, test = (
        files[split].triples if split in files else np.empty((0, 3), np.int64) for split in SPLITS
    )
    names, importance = (entities.names(), relations.names()), files["train"].importance
    graph = Graph(train, valid, test, len(entities), len(relations), *names, importance)
    if layout.has_free_columns:
        _refuse_unknown_headers(graph, list(files.values()))
        _refuse_swapped_columns(graph, files["train"])
    _report_untrained(graph, note)
    return graph


def _refuse_unknown_headers(graph: Graph, files: list[TripleFile]) -> None:
    """Refuse a header in words that the reader does not know, which would pass for a triple."""
    assert graph.relation_names is not None
    suspects = [file for file in files if len(file.triples) and not file.has_header]
    triples = graph.all_triples()
    if len(triples) - len(files) < _TRIPLES_PER_RELATION_TO_SPOT_A_HEADER * graph.relation_count:
        return
    for file in suspects:
        head, relation, tail = first = file.triples[0]
        has_relation = triples[:, RELATION] == relation
        if (triples[has_relation] != first).any():  # Joined files repeat their header.
            continue
        has_known_end = np.isin(triples[~has_relation][:, [HEAD, TAIL]], [head, tail]).any()
        if not has_known_end or head == tail or role_of(graph.relation_names[relation]):
            raise LineError(
                file.path,
                file.first_line,
                "this looks like a header, since no other triple has its relation. Change it to "
                "head, relation, tail; if it is a triple, put that header above it",
            )


def _refuse_swapped_columns(graph: Graph, train: TripleFile) -> None:
    """Refuse relations that are read as tails. The first FB15k and WN18 have them last."""
    assert graph.entity_names is not None and graph.relation_names is not None
    heads, tails = (np.unique(graph.train[:, column]) for column in (HEAD, TAIL))
    if train.has_header or len(tails) >= graph.relation_count or np.isin(tails, heads).any():
        return
    also_heads = {graph.entity_names[head] for head in heads}.intersection(graph.relation_names)
    if 2 * len(also_heads) > graph.relation_count:
        raise LineError(
            train.path,
            train.first_line,
            "most relations are also heads, and no tail is, so those two columns seem swapped. "
            "Give their order in a header such as head, tail, relation, or in --format raw_udd_htr",
        )


def _report_untrained(graph: Graph, note: Note) -> None:
    for kind, columns, count, names in (
        ("entities", [HEAD, TAIL], graph.entity_count, graph.entity_names),
        ("relations", [RELATION], graph.relation_count, graph.relation_names),
    ):
        trained = np.zeros(count, bool)
        trained[graph.train[:, columns]] = True
        for split in ("valid", "test"):
            ids = getattr(graph, split)[:, columns]
            unseen = np.unique(ids[~trained[ids]])
            if len(unseen):
                examples = [repr(names[i] if names else int(i)) for i in unseen[:_EXAMPLES]]
                note(
                    f"{kind} that appear in the {split} split but never in train: {len(unseen)} "
                    f"({', '.join(examples)}{', ...' if len(unseen) > _EXAMPLES else ''}). Their "
                    f"{(~trained[ids]).any(axis=1).sum()} triples are ranked like the rest"
                )
