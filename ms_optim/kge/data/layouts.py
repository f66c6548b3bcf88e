"""What each `--format` means: which files, in what syntax, with which ids."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ms_optim.kge.data import ntriples, openke
from ms_optim.kge.data.lines import Note
from ms_optim.kge.data.numbering import (
    Names,
    Numbering,
    count_lines,
    read_dictionary,
    read_stated_count,
)
from ms_optim.kge.data.triples import Syntax, delimited

SPLITS = ("train", "valid", "test")
BUILT_IN = ("built_in", "1")


@dataclass(frozen=True)
class Layout:
    entities: Numbering
    relations: Numbering
    syntax: Syntax
    splits: dict[str, Path]
    has_free_columns: bool = False  # Any three words would pass for a triple.


def find_layout(
    data_path: Path,
    dataset: str,
    note: Note,
    data_format: str,
    data_files: Sequence[str],
    delimiter: str | None,
    weighted: bool = False,
) -> Layout:
    if data_files and data_format in (*BUILT_IN, "openke"):
        raise ValueError(
            "--data_files needs --format raw_udd_hrt (names), udd_hrt (ids) or ntriples"
        )
    if delimiter and data_format in ("ntriples", "openke"):
        raise ValueError(f"--format {data_format} has its own delimiters, so drop --delimiter")
    if weighted and data_format in ("ntriples", "openke"):
        raise ValueError(f"--format {data_format} has no weights, so drop --has_edge_importance")
    paths = [data_path / name for name in data_files]
    if data_format in BUILT_IN:
        return _built_in(data_path / dataset, delimiter, weighted, note)
    if data_format == "openke":
        return _openke(data_path / dataset, note)
    if data_format == "ntriples":
        splits = _given_splits(data_format, paths)
        return Layout(Names("entity"), Names("relation"), ntriples.read_statements, splits)
    return _user_defined(data_format, paths, delimiter, weighted, note)


def plain_or_packed(path: Path) -> Path:
    """Find a file. `train.txt.gz` stands in for a missing `train.txt`."""
    packed = path.with_name(f"{path.name}.gz")
    return packed if packed.exists() and not path.exists() else path


def _built_in(folder: Path, delimiter: str | None, weighted: bool, note: Note) -> Layout:
    def numbering(kind: str, name: str) -> Names:
        path = plain_or_packed(folder / name)
        return read_dictionary(path, kind, delimiter, note) if path.exists() else Names(kind)

    splits = _present_splits(folder, ".txt")
    entity_map, relation_map = _openke_maps(folder)
    if folder.name == "Freebase" and entity_map.exists():
        return Layout(
            read_stated_count(entity_map, "entity", note),
            read_stated_count(relation_map, "relation", note),
            delimited("htr", delimiter, weighted),
            splits,
        )
    entities = numbering("entity", "entities.dict")
    relations = numbering("relation", "relations.dict")
    syntax = delimited("hrt", delimiter, weighted)
    return Layout(entities, relations, syntax, splits, has_free_columns=not entities.listed_in)


def _openke(folder: Path, note: Note) -> Layout:
    entity_map, relation_map = _openke_maps(folder)
    for path in (entity_map, relation_map, plain_or_packed(folder / "train2id.txt")):
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing; check --data_path and --dataset")
    return Layout(
        openke.read_map(entity_map, "entity", note),
        openke.read_map(relation_map, "relation", note),
        openke.read_statements,
        _present_splits(folder, "2id.txt"),
    )


def _openke_maps(folder: Path) -> list[Path]:
    return [plain_or_packed(folder / f"{kind}2id.txt") for kind in ("entity", "relation")]


def _user_defined(
    data_format: str, paths: list[Path], delimiter: str | None, weighted: bool, note: Note
) -> Layout:
    match = re.fullmatch(r"(raw_)?udd_([hrt]{3})", data_format)
    if not match or len(set(match.group(2))) != 3:
        raise ValueError(
            "--format must be built_in, ntriples, openke, or raw_udd_hrt or udd_hrt with h, r and "
            f"t in the order of the columns, got {data_format!r}"
        )
    raw, order = match.groups()
    syntax = delimited(order, delimiter, weighted)
    if raw:
        splits = _given_splits(data_format, paths)
        return Layout(Names("entity"), Names("relation"), syntax, splits, has_free_columns=True)
    splits = _given_splits(data_format, paths, "ENTITIES", "RELATIONS")
    entities = count_lines(paths[0], "entity", note)
    return Layout(entities, count_lines(paths[1], "relation", note), syntax, splits)


def _present_splits(folder: Path, ending: str) -> dict[str, Path]:
    paths = {split: plain_or_packed(folder / f"{split}{ending}") for split in SPLITS}
    return {split: path for split, path in paths.items() if path.exists()}


def _given_splits(data_format: str, paths: list[Path], *maps: str) -> dict[str, Path]:
    if not 1 <= len(paths) - len(maps) <= len(SPLITS):
        wanted = " ".join([*maps, "TRAIN [VALID [TEST]]"])
        raise ValueError(
            f"--format {data_format} needs --data_files {wanted}, got {len(paths)} files"
        )
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} is missing (--data_files are under --data_path)")
    return dict(zip(SPLITS, paths[len(maps) :]))
