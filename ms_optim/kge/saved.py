"""Opens saved embeddings, and only those that belong together."""

from __future__ import annotations

from argparse import ArgumentTypeError, Namespace
from dataclasses import replace
from pathlib import Path

from ms_optim.kge import plans
from ms_optim.kge.console import note
from ms_optim.kge.data.graph import Graph
from ms_optim.kge.data.lines import excerpt
from ms_optim.kge.data.numbering import Names, read_dictionary
from ms_optim.kge.flags import REMEMBERED
from ms_optim.kge.saves.manifest import (
    CONFIG,
    MAPS,
    Manifest,
    TableFile,
    map_name,
    read_manifest,
    table_name,
)
from ms_optim.kge.saves.maps import map_of, names_in
from ms_optim.support.transaction import digest_of, digest_of_file, exclusive

_EXAMPLES = 3


class SavedModel:
    """The one in `--model_path` that the flags mean. It completes them from `config.json`."""

    def __init__(self, flags: Namespace) -> None:
        self.folder = folder = flags.model_path
        if not folder.is_dir():
            raise FileNotFoundError(
                f"--model_path {folder} is not a folder; give the one that training printed"
            )
        with exclusive(folder, note):
            self._manifest = read_manifest(folder)
            _check_is_a_run(folder)
        wanted = (
            getattr(flags, x) if x in flags.given else None for x in ("model_name", "dataset")
        )
        self._record = self._manifest.record_of(*wanted)
        for name in REMEMBERED.keys() & self._record.keys() - flags.given:
            try:
                setattr(flags, name, REMEMBERED[name][0](str(self._record[name])))
            except ArgumentTypeError as error:
                raise ValueError(f"{folder / CONFIG}: {name} {error}") from None
        self.dataset = flags.dataset
        self.spec = replace(plans.model(flags), gamma_fault=self._gamma_fault(flags))
        self._check_reciprocal()

    def tables(self, graph: Graph | None = None) -> list[TableFile]:
        """Their files, once they are known to fit the model and any graph."""
        with exclusive(self.folder, note):
            if read_manifest(self.folder) != self._manifest:
                raise ValueError(
                    f"{self.folder} was saved again while this run started; run it again"
                )
            files = {table: self._file(table) for table in self.spec.table_shapes(0, 0)}
            counts = files["entity"].shape[0], files["relation"].shape[0]
            counts = (graph.entity_count, graph.relation_count) if graph else counts
            for table, shape in self.spec.table_shapes(*counts).items():
                self._check(files[table], shape)
        numbering = graph.numbering_digest() if graph else None
        if numbering and self._record.get("numbering") not in (None, numbering):
            raise ValueError(
                f"the tables in {self.folder} were trained with other ids for these names; "
                "give the same files as then, with their lines in the same order"
            )
        if self.spec.name == "RotatE":
            self.spec.require_gamma("RotatE's angles depend on --gamma")
        if self._manifest.records and not self._record:
            note(f"{self.folder / CONFIG} is about another model, so flags and ids are not checked")
        return list(files.values())

    def names(self, files: list[TableFile], *maps: Path | None) -> list[Names | None]:
        """Read the entities' and the relations' names from `maps`, or else from any saved ones."""
        return [
            read_names(kind, file, self.folder / map_name(self.dataset, name), given)
            for kind, file, given, name in zip(("entity", "relation"), files, maps, MAPS)
        ]

    def _gamma_fault(self, flags: Namespace) -> str | None:
        if "gamma" in self._record:
            trained = float(str(self._record["gamma"]))
            is_same = trained == flags.gamma
            return None if is_same else f"which was {trained} in training, got {flags.gamma}"
        if "gamma" in flags.given:
            return None
        if self._manifest.records:
            return f"which {CONFIG} does not record for it; give the training's"
        return f"and there is no {CONFIG} to record it; give the training's"

    def _check_reciprocal(self) -> None:
        """Refuse to rank heads with other relations than those that were trained for it."""
        inverse = self.folder / table_name(self.dataset, self.spec.name, "inverse_relation")
        if self._record.get("reciprocal") is False and self.spec.reciprocal:
            raise ValueError(
                f"the model in {self.folder} was trained without --reciprocal; drop it"
            )
        if "reciprocal" not in self._record and not self.spec.reciprocal and inverse.exists():
            raise ValueError(
                f"{inverse} is from a run with --reciprocal, and no {CONFIG} says whether the "
                "other tables are. Give --reciprocal if so, or else move that file"
            )

    def _file(self, table: str) -> TableFile:
        path = self.folder / table_name(self.dataset, self.spec.name, table)
        if not path.exists():
            present = ", ".join(sorted(each.name for each in self.folder.glob("*.npy")))
            raise FileNotFoundError(
                f"{path} is missing; check --dataset and --model_name. "
                f"The folder holds {present or 'no table'}"
            )
        return TableFile.at(path)

    def _check(self, file: TableFile, shape: tuple[int, int]) -> None:
        path, found = file.path, file.shape
        if found != shape:
            cause = "the data set" if found[0] != shape[0] else "--hidden_dim, -de and -dr"
            raise ValueError(f"{path} has shape {found}, and {shape} is needed; check {cause}")
        if path.name in self._manifest.digests and not self._manifest.wrote(path):
            raise ValueError(
                f"{path} is not the table that was saved with {CONFIG}: it is another run's, "
                f'or has changed. To use it anyway, delete its entry under "files" there'
            )


def read_names(kind: str, table: TableFile, saved: Path | None, given: Path | None) -> Names | None:
    """Read the names of a table's rows from the `given` map, or else from the `saved` one."""
    manifest = read_manifest(saved.parent) if saved else Manifest()
    digest = manifest.digests.get(saved.name) if saved else None
    if given and given.is_file() and digest and digest_of_file(given) == digest:
        return _read_map(given, kind, table, is_as_saved=True)
    own = None
    if saved and saved.exists():
        own = _read_map(saved, kind, table, manifest.wrote(saved))
        _check_is_recorded(own, saved, digest)
    if given is None:
        return own
    names = _read_map(given, kind, table, is_as_saved=False)
    if own is None:
        _check_is_recorded(names, given, digest)
        return names
    for index, name in enumerate(names.names()):  # Other names for the same rows are welcome.
        if (trained := own.find(name)) not in (None, index):
            raise ValueError(
                f"{given} gives {excerpt(name)} the id {index}, which was {trained} in the "
                f"training; drop that map, so that {saved} is used"
            )
    return names


def _read_map(path: Path, kind: str, table: TableFile, is_as_saved: bool) -> Names:
    exact = names_in(path.read_bytes()) if is_as_saved else None
    names = Names(kind, path, exact) if exact else read_dictionary(path, kind, None, note)
    if len(names) != table.shape[0]:
        raise ValueError(
            f"{path} has {len(names)} names, and {table.path} has {table.shape[0]} rows; "
            "give the map that was saved with that table"
        )
    return names


def _check_is_recorded(names: Names, path: Path, digest: str | None) -> None:
    if digest and digest_of(map_of(names.names())) != digest:
        raise ValueError(
            f"{path} does not have the names that were saved with {CONFIG}: it is another run's, "
            'or has changed. To use it anyway, delete the map\'s entry under "files" there'
        )


def saved_map_of(table: Path) -> Path | None:
    """Return where the names of the rows would be, if the table is part of a save."""
    for record in read_manifest(table.parent).records:
        dataset, model = str(record.get("dataset")), str(record.get("model_name"))
        for kind, name in zip(("entity", "relation", "inverse_relation"), (*MAPS, MAPS[1])):
            if table.name == table_name(dataset, model, kind):
                return table.with_name(map_name(dataset, name))
    return None


def has_part(table: TableFile, path: Path) -> bool:
    """Whether `path` is one of the files that were saved in the table's folder."""
    folder, path = table.path.parent, path.resolve()
    return path.parent.samefile(folder) and path.name in (CONFIG, *read_manifest(folder).digests)


def _check_is_a_run(folder: Path) -> None:
    if any(folder.glob("*.npy")):
        return
    if runs := sorted(str(path.parent) for path in folder.glob(f"*/{CONFIG}")):
        examples = ", ".join(runs[-_EXAMPLES:])
        raise ValueError(f"--model_path must be one run's folder, such as {examples}")
    if any(folder.glob("*_checkpoint")):
        raise ValueError(f"{folder} has only a checkpoint; finish its run with --resume {folder}")
