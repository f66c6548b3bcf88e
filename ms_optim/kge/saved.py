"""Opens saved embeddings, and only those that belong together."""

from __future__ import annotations

from argparse import ArgumentTypeError, Namespace
from pathlib import Path

from ms_optim.kge import plans
from ms_optim.kge.console import note
from ms_optim.kge.data.graph import Graph
from ms_optim.kge.data.numbering import Names, read_dictionary
from ms_optim.kge.flags import REMEMBERED
from ms_optim.kge.saves.manifest import CONFIG, MAPS, TableFile, map_name, read_manifest, table_name
from ms_optim.support.transaction import exclusive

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
        self._given = flags.given
        wanted = (
            getattr(flags, x) if x in flags.given else None for x in ("model_name", "dataset")
        )
        self._record = self._manifest.record_of(*wanted)
        for name in REMEMBERED.keys() & self._record.keys() - flags.given:
            try:
                setattr(flags, name, REMEMBERED[name][0](str(self._record[name])))
            except ArgumentTypeError as error:
                raise ValueError(f"{folder / CONFIG}: {name} {error}") from None
        self.dataset, self.spec = flags.dataset, plans.model(flags)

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
            self.check_gamma("RotatE's angles depend on --gamma")
        if self._manifest.records and not self._record:
            note(f"{self.folder / CONFIG} is about another model, so flags and ids are not checked")
        return list(files.values())

    def names(self, files: list[TableFile], *maps: Path | None) -> list[Names | None]:
        """Read the entities' and the relations' names from `maps`, or else from any saved ones."""
        found = []
        for kind, file, given, name in zip(("entity", "relation"), files, maps, MAPS):
            saved = self.folder / map_name(self.dataset, name)
            found.append(
                read_names(given or saved, kind, file) if given or saved.exists() else None
            )
        return found

    def check_gamma(self, fact: str) -> None:
        gamma = self.spec.gamma
        if self._record.get("gamma", gamma) != gamma:
            raise ValueError(f"{fact}, which was {self._record['gamma']} in training, got {gamma}")
        if "gamma" in self._record or "gamma" in self._given:
            return
        if self._manifest.records:
            raise ValueError(f"{fact}, which {CONFIG} does not record for it; give the training's")
        note(f"{fact}; there is no {CONFIG}, so it is taken to be {gamma}")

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


def read_names(path: Path, kind: str, table: TableFile) -> Names:
    names = read_dictionary(path, kind, None, note)
    if len(names) != table.shape[0]:
        raise ValueError(
            f"{path} has {len(names)} names, and {table.path} has {table.shape[0]} rows; "
            "give the map that was saved with that table"
        )
    return names


def saved_map_of(table: Path) -> Path | None:
    """The names of the rows, if a save beside the table has them."""
    for record in read_manifest(table.parent).records:
        dataset, model = str(record.get("dataset")), str(record.get("model_name"))
        for kind, name in zip(("entity", "relation", "inverse_relation"), (*MAPS, MAPS[1])):
            path = table.with_name(map_name(dataset, name))
            if table.name == table_name(dataset, model, kind) and path.exists():
                return path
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
