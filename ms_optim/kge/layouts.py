"""What each `--format` means: which files, in what syntax, with which ids."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ms_optim.kge import download, ntriples, openke
from ms_optim.kge.lines import Note
from ms_optim.kge.numbering import (
    Names,
    Numbering,
    count_lines,
    read_dictionary,
    read_stated_count,
)
from ms_optim.kge.triples import Syntax, delimited
from ms_optim.settings.checks import nearest

SPLITS = ("train", "valid", "test")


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
) -> Layout:
    if data_files and data_format in ("built_in", "1", "openke"):
        raise ValueError(
            "--data_files needs --format raw_udd_hrt (names), udd_hrt (ids) or ntriples"
        )
    if delimiter and data_format in ("ntriples", "openke"):
        raise ValueError(f"--format {data_format} has its own delimiters, so drop --delimiter")
    paths = [data_path / name for name in data_files]
    if data_format in ("built_in", "1"):
        return _built_in(_folder_of(data_path, dataset, note), delimiter, note)
    if data_format == "openke":
        return _openke(data_path / dataset, note)
    if data_format == "ntriples":
        splits = _given_splits(data_format, paths)
        return Layout(Names("entity"), Names("relation"), ntriples.read_statements, splits)
    return _user_defined(data_format, paths, delimiter, note)


def _folder_of(data_path: Path, dataset: str, note: Note) -> Path:
    folder = data_path / dataset
    if (folder / "train.txt").exists():
        return folder
    if folder.is_dir() and any(folder.iterdir()):
        advice = "; for train2id.txt, use --format openke" * (folder / "train2id.txt").exists()
        raise FileNotFoundError(f"{folder} has no train.txt{advice}")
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


def _built_in(folder: Path, delimiter: str | None, note: Note) -> Layout:
    def numbering(kind: str, name: str) -> Names:
        path = folder / name
        return read_dictionary(path, kind, delimiter, note) if path.exists() else Names(kind)

    splits = _present_splits(folder, ".txt")
    if folder.name == "Freebase" and (folder / "entity2id.txt").exists():
        return Layout(
            read_stated_count(folder / "entity2id.txt", "entity", note),
            read_stated_count(folder / "relation2id.txt", "relation", note),
            delimited("htr", delimiter),
            splits,
        )
    entities = numbering("entity", "entities.dict")
    relations = numbering("relation", "relations.dict")
    syntax = delimited("hrt", delimiter)
    return Layout(entities, relations, syntax, splits, has_free_columns=not entities.listed_in)


def _openke(folder: Path, note: Note) -> Layout:
    for name in ("entity2id.txt", "relation2id.txt", "train2id.txt"):
        if not (folder / name).exists():
            raise FileNotFoundError(f"{folder / name} is missing; check --data_path and --dataset")
    return Layout(
        openke.read_map(folder / "entity2id.txt", "entity", note),
        openke.read_map(folder / "relation2id.txt", "relation", note),
        openke.read_statements,
        _present_splits(folder, "2id.txt"),
    )


def _user_defined(data_format: str, paths: list[Path], delimiter: str | None, note: Note) -> Layout:
    match = re.fullmatch(r"(raw_)?udd_([hrt]{3})", data_format)
    if not match or len(set(match.group(2))) != 3:
        raise ValueError(
            "--format must be built_in, ntriples, openke, or raw_udd_hrt or udd_hrt with h, r and "
            f"t in the order of the columns, got {data_format!r}"
        )
    raw, order = match.groups()
    syntax = delimited(order, delimiter)
    if raw:
        splits = _given_splits(data_format, paths)
        return Layout(Names("entity"), Names("relation"), syntax, splits, has_free_columns=True)
    splits = _given_splits(data_format, paths, "ENTITIES", "RELATIONS")
    entities = count_lines(paths[0], "entity", note)
    return Layout(entities, count_lines(paths[1], "relation", note), syntax, splits)


def _present_splits(folder: Path, ending: str) -> dict[str, Path]:
    return {split: path for split in SPLITS if (path := folder / f"{split}{ending}").exists()}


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
