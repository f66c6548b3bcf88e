"""Loads a knowledge graph from any of DGL-KE's layouts."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ms_optim.kge import download
from ms_optim.kge.rows import LineError
from ms_optim.kge.triples import (
    HEAD,
    RELATION,
    TAIL,
    Numbering,
    TripleFile,
    count_lines,
    read_dictionary,
    read_stated_count,
    read_triples,
)
from ms_optim.settings.checks import nearest

Note = Callable[[str], None]

SPLITS = ("train", "valid", "test")
_EXAMPLES = 3
# In a graph with fewer triples per relation than this, a triple that stands alone is no surprise.
_TRIPLES_PER_RELATION_TO_SPOT_A_HEADER = 3


@dataclass(frozen=True)
class Graph:
    """Each split is an (n, 3) array of head, relation and tail ids, and is empty if absent."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    entity_count: int
    relation_count: int
    entity_names: list[str] | None = None
    relation_names: list[str] | None = None

    def all_triples(self) -> np.ndarray:
        return np.concatenate([self.train, self.valid, self.test])

    def numbering_digest(self) -> str | None:
        """Differs between two graphs in which a name has different ids."""
        if self.entity_names is None or self.relation_names is None:
            return None
        text = "\n".join([*self.entity_names, "", *self.relation_names])
        return hashlib.sha256(text.encode()).hexdigest()


@dataclass(frozen=True)
class _Layout:
    entities: Numbering
    relations: Numbering
    order: str
    splits: dict[str, Path]


def load_graph(
    data_path: Path,
    dataset: str,
    note: Note,
    data_format: str = "built_in",
    data_files: Sequence[str] | None = None,
    delimiter: str | None = None,
) -> Graph:
    if data_format in ("built_in", "1"):
        if data_files:
            raise ValueError("--data_files needs --format raw_udd_hrt (names) or udd_hrt (ids)")
        layout = _built_in(_folder_of(data_path, dataset, note), delimiter)
    else:
        layout = _user_defined(data_format, [data_path / name for name in data_files or ()])
    entities, relations = layout.entities, layout.relations
    files = {
        split: read_triples(path, layout.order, delimiter, entities, relations, note)
        for split, path in layout.splits.items()
    }
    if not len(files["train"].triples):
        raise ValueError(f"{files['train'].path} holds no triples")
    train, valid, test = (
        files[split].triples if split in files else np.empty((0, 3), np.int64) for split in SPLITS
    )
    graph = Graph(
        train, valid, test, len(entities), len(relations), entities.names(), relations.names()
    )
    if entities.listed_in is None:
        _refuse_unknown_headers(graph, list(files.values()))
    _report_untrained(graph, note)
    return graph


def _folder_of(data_path: Path, dataset: str, note: Note) -> Path:
    folder = data_path / dataset
    if (folder / "train.txt").exists():
        return folder
    if folder.is_dir() and any(folder.iterdir()):
        raise FileNotFoundError(f"{folder} has no train.txt")
    if dataset not in download.PUBLIC:
        present = {path.parent.name for path in data_path.glob("*/train.txt")}
        names = {name.lower(): name for name in (*download.PUBLIC, *present)}
        hint = f"did you mean {names[dataset.lower()]!r}?" if dataset.lower() in names else None
        raise FileNotFoundError(
            f"no data set {dataset!r}: put train.txt, valid.txt and test.txt in "
            f"{folder.absolute()}, or name another; {hint or nearest(dataset, names.values())}"
        )
    download.download(dataset, folder, note)
    return folder


def _built_in(folder: Path, delimiter: str | None) -> _Layout:
    def numbering(kind: str, name: str) -> Numbering:
        path = folder / name
        return read_dictionary(path, kind, delimiter) if path.exists() else Numbering(kind)

    splits = {split: path for split in SPLITS if (path := folder / f"{split}.txt").exists()}
    if folder.name == "Freebase" and (folder / "entity2id.txt").exists():
        entities = read_stated_count(folder / "entity2id.txt", "entity")
        relations = read_stated_count(folder / "relation2id.txt", "relation")
        return _Layout(entities, relations, "htr", splits)
    return _Layout(
        numbering("entity", "entities.dict"), numbering("relation", "relations.dict"), "hrt", splits
    )


def _user_defined(data_format: str, paths: list[Path]) -> _Layout:
    match = re.fullmatch(r"(raw_)?udd_([hrt]{3})", data_format)
    if not match or len(set(match.group(2))) != 3:
        raise ValueError(
            "--format must be built_in, raw_udd_hrt or udd_hrt, with h, r and t in the order of "
            f"the columns, got {data_format!r}"
        )
    raw, order = match.groups()
    maps = 0 if raw else 2
    if not 1 <= len(paths) - maps <= len(SPLITS):
        raise ValueError(
            f"--format {data_format} needs --data_files {'' if raw else 'ENTITIES RELATIONS '}"
            f"TRAIN [VALID [TEST]], got {len(paths)} files"
        )
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing (--data_files are under --data_path)")
    splits = dict(zip(SPLITS, paths[maps:]))
    if raw:
        return _Layout(Numbering("entity"), Numbering("relation"), order, splits)
    return _Layout(
        count_lines(paths[0], "entity"), count_lines(paths[1], "relation"), order, splits
    )


def _refuse_unknown_headers(graph: Graph, files: list[TripleFile]) -> None:
    """A header in words that the reader does not know would otherwise pass for a triple."""
    files = [file for file in files if len(file.triples)]
    rest = np.concatenate([file.triples[1:] for file in files])
    if len(rest) < _TRIPLES_PER_RELATION_TO_SPOT_A_HEADER * graph.relation_count:
        return
    for file in files:
        head, relation, tail = file.triples[0]
        if relation in rest[:, RELATION] or np.isin(rest[:, [HEAD, TAIL]], [head, tail]).any():
            continue
        raise LineError(
            file.path,
            file.first_line,
            "this looks like a header, since no other triple uses any of its names. Delete it or "
            "change it to head, relation, tail; if it is a triple, move it down a line",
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
