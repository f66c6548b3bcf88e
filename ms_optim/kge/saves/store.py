"""Saves embeddings under DGL-KE's file names, and over nothing but an earlier save."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from ms_optim.kge.console import note
from ms_optim.kge.data.graph import Graph
from ms_optim.kge.saves.manifest import (
    CONFIG,
    MAPS,
    Manifest,
    Record,
    is_about,
    map_name,
    read_manifest,
    table_name,
)
from ms_optim.kge.saves.maps import map_of
from ms_optim.support.transaction import Content, drafts_in, exclusive, write_together


class OccupiedError(ValueError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(
            f"cannot save in {path.parent}: {path.name} {cause}. Move it, or choose another folder"
        )


def name_maps(graph: Graph) -> dict[str, bytes]:
    """Lines of an id and a name, by file name; none if the graph has only ids."""
    return {
        file: map_of(names)
        for file, names in zip(MAPS, (graph.entity_names, graph.relation_names))
        if names is not None
    }


def leave_name_maps(graph: Graph, folder: Path) -> None:
    """Write the maps beside the data, where DGL-KE's tools look, but never over another file."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with exclusive(folder, note):
            missing = {}
            for name, text in name_maps(graph).items():
                path = folder / name
                if not os.path.lexists(path):
                    missing[name] = text
                elif not path.is_file() or path.read_bytes() != text:
                    note(f"{path} has other ids than this run, and is left as it is")
            if missing:
                write_together(folder, missing)
    except OSError as error:
        note(f"could not write {' and '.join(MAPS)} in {folder}: {error}")


def check_writable(folder: Path) -> None:
    """Fails before the training, and not after it."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OSError(
            f"cannot save in {folder}: {existing}: {error.strerror}. "
            "Choose another folder, or give --no_save_emb"
        ) from error


class Save:
    """One run's save, in `folder` or else in a new one under `parent`.

    `inputs` are the files that the run was given.
    """

    def __init__(
        self,
        flags: Record,
        graph: Graph,
        tables: Iterable[str],
        inputs: Iterable[Path],
        folder: Path | None,
        parent: Path,
    ) -> None:
        self.folder, self._parent = folder, parent
        self.model, self.dataset = str(flags["model_name"]), str(flags["dataset"])
        self._record = {**flags, "numbering": graph.numbering_digest()}
        self._graph, self._inputs = graph, {os.path.realpath(path) for path in inputs}
        self._tables = {table: table_name(self.dataset, self.model, table) for table in tables}

    def check(self) -> None:
        """Fails before the training if something is in the way."""
        if self.folder and self.folder.is_dir():
            with exclusive(self.folder, note):
                self._claim(self.folder)

    def own_folder(self) -> Path:
        """A numbered one is made only now, so that a run that fails early leaves none."""
        self.folder = self.folder or self._new_folder(self._parent)
        return self.folder

    def write(self, tables: Mapping[str, Content]) -> Path:
        """Gives the folder that it used."""
        files: dict[str, Content] = {self._tables[table]: tables[table] for table in tables}
        for name, text in name_maps(self._graph).items():
            files[map_name(self.dataset, name)] = text
        folder = self.own_folder()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            with exclusive(folder, note):
                config = partial(self._claim(folder).after_saving, self._record)
                write_together(folder, {**files, CONFIG: config})
        except OccupiedError as error:  # It came during the training, which should not be lost.
            note(f"{error}. This run gets a folder of its own")
            self.folder = self._new_folder(folder)
            return self.write(tables)
        except OSError as error:
            raise OSError(f"cannot save in {folder}: {error}") from error
        return folder

    def _new_folder(self, parent: Path) -> Path:
        """Make a folder whose number is the count of the earlier ones, or the next that is free."""
        parent.mkdir(parents=True, exist_ok=True)
        prefix = f"{self.model}_{Path(self.dataset).name}_"
        earlier = [path for path in parent.iterdir() if path.name.startswith(prefix)]
        for path in earlier:
            _tidy(path)
        numbers = itertools.count(len(earlier))
        while True:
            folder = parent / f"{prefix}{next(numbers)}"
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                return folder

    def _claim(self, folder: Path) -> Manifest:
        """What the folder holds, once it is known that saving destroys only this model's save."""
        config = folder / CONFIG
        manifest = Manifest()
        with contextlib.suppress(ValueError):
            manifest = read_manifest(folder) if config.is_file() else manifest
        if os.path.lexists(config) and (config.is_symlink() or not manifest.is_ours):
            raise OccupiedError(config, "is not from `ms-optim kge train`, or is damaged")
        maps = [folder / map_name(self.dataset, name) for name in MAPS]
        has_names = self._record["numbering"] is not None
        for path in [
            *(folder / name for name in self._tables.values()),
            *(maps if has_names else ()),
        ]:
            if os.path.lexists(path) and (path.is_symlink() or not manifest.wrote(path)):
                raise OccupiedError(
                    path, f"is not from a save that {CONFIG} records, or has changed since"
                )
        for path in filter(Path.is_file, maps):
            self._check_map(path, manifest, has_names)
        return manifest

    def _check_map(self, path: Path, manifest: Manifest, has_names: bool) -> None:
        """Refuse to replace a map that an input or another model of the data set needs."""
        is_input = os.path.realpath(path) in self._inputs
        if not has_names:
            if path.name in manifest.digests and not is_input:
                raise OccupiedError(path, "names an earlier run's ids, and this run has no names")
            return
        if is_input:
            raise OccupiedError(path, "is one of --data_files")
        for record in manifest.records:
            model = str(record.get("model_name"))
            if (
                model != self.model
                and is_about(record, None, self.dataset)
                and record.get("numbering") != self._record["numbering"]
                and path.with_name(table_name(self.dataset, model, "entity")).exists()
            ):
                raise OccupiedError(path, f"has other ids, which the {model} tables there need")


def _tidy(folder: Path) -> None:
    """Clear a killed save's draft from a numbered folder, which no later save would enter."""
    try:
        if folder.is_dir() and drafts_in(folder):
            with exclusive(folder, note):
                pass
    except OSError as error:
        note(str(error))
