"""`ms-optim kge predict` and `emb_sim`, with DGL-KE's flags and output files."""

from __future__ import annotations

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from ms_optim.backends.fused.library import thread_count
from ms_optim.cli.outputs import check_file, write_whole
from ms_optim.kge import saved
from ms_optim.kge.console import note
from ms_optim.kge.data.lists import read_list
from ms_optim.kge.data.numbering import Ids, Names, Numbering
from ms_optim.kge.data.rows import as_field, quoted
from ms_optim.kge.flag_kinds import COUNT, DEVICE, Flags, one_of, unless_off
from ms_optim.kge.flags import MODES, add_name_maps, add_saved_model
from ms_optim.kge.ranking.queries import (
    PAIR_MODES,
    SCORE_FUNCTIONS,
    SIMILARITIES,
    TRIPLE_MODES,
    PairQuery,
    TripleQuery,
)
from ms_optim.kge.ranking.queries import Ids as IdList
from ms_optim.kge.saves.manifest import TableFile
from ms_optim.kge.training import runs
from ms_optim.kge.training.jobs import QueryJob, Runtime

_TRIPLE_FORMATS = ("h_r_t", "h_r_*", "h_*_t", "*_r_t", "h_*_*", "*_r_*", "*_*_t", "*_*_*")
_PAIR_FORMATS = ("l_r", "l_*", "*_r", "*")
_FORMULA = r"\s*[-=+@\uff1d\uff0b\uff0d\uff20]"  # How one starts, in full width too.
_AS_FORMULA = re.compile(f"'*{_FORMULA}")
_WITH_FORMULA = re.compile(f'[,;]"?{_FORMULA}')


def add_prediction_flags(parser: ArgumentParser) -> None:
    flags = _add_query(parser, _TRIPLE_FORMATS, TRIPLE_MODES)
    flags.value(
        "--bcast", one_of("head", "rel", "tail"), None, "older spelling of --exec_mode batch_X", "X"
    )
    text = "the score with gamma = 0, or the logsigmoid of that with the trained gamma"
    flags.choice("--score_func", SCORE_FUNCTIONS, text)
    add_saved_model(parser)
    add_name_maps(parser)


def add_similarity_flags(parser: ArgumentParser) -> None:
    flags = _add_query(parser, _PAIR_FORMATS, PAIR_MODES)
    flags.value("--emb_file", Path, None, "the saved _entity.npy or _relation.npy (required)")
    flags.choice(
        "--sim_func", list(SIMILARITIES), "the similarity; l1 and l2 are minus the distance"
    )
    flags.value("--mfile", Path, None, "ids and names (default: the saved map)", "FILE")


def predict(flags: Namespace) -> None:
    if flags.bcast and "exec_mode" in flags.given:
        raise ValueError("give --bcast or --exec_mode, not both")
    maps = flags.entity_mfile, flags.rel_mfile
    _check_query(flags, maps)
    model = saved.SavedModel(flags)
    files = model.tables()
    names = model.names(files, *maps) if flags.raw_data else [None, None]
    entities = _numbering(flags, "entity", files[0], names[0], "--entity_mfile")
    relations = _numbering(flags, "relation", files[1], names[1], "--rel_mfile")
    columns = {"head": entities, "rel": relations, "tail": entities}
    heads, relation_ids, tails = _lists(flags, list(columns.values()))
    mode = f"batch_{flags.bcast}" if flags.bcast else flags.exec_mode
    query = TripleQuery(model.spec, heads, relation_ids, tails, flags.topK, mode, flags.score_func)
    _answer(flags, query, files, columns, maps)


def find_similar(flags: Namespace) -> None:
    if flags.emb_file is None:
        raise ValueError("give --emb_file, a saved table such as DATASET_MODEL_entity.npy")
    _check_query(flags, [flags.mfile])
    file = TableFile.at(flags.emb_file)
    names = None
    if flags.raw_data:
        names = saved.read_names("item", file, saved.saved_map_of(file.path), flags.mfile)
    rows = _numbering(flags, "item", file, names, "--mfile")
    left, right = _lists(flags, [rows, rows])
    query = PairQuery(left, right, flags.topK, flags.exec_mode, flags.sim_func)
    _answer(flags, query, [file], {"left": rows, "right": rows}, [flags.mfile])


def _add_query(parser: ArgumentParser, formats: Sequence[str], modes: Sequence[str]) -> Flags:
    flags = Flags(parser, "query")
    flags.choice("--format", formats, "a letter for each list that is given, * for every id")
    flags.value("--data_files", Path, None, "those lists, with one id on a line", nargs="+")
    flags.switch("--raw_data", "the lists and the output have names in place of ids")
    combined = "the best K of every combination, of the lists read across, or for each listed item"
    flags.choice("--exec_mode", modes, combined)
    flags.value("--topK", COUNT, 10, "results to keep; for each item in a batch_ mode", "K")
    flags.value("--output", Path, Path("result.tsv"), "the file of results", "FILE")
    flags.value("--gpu", DEVICE, -1, "the GPU; -1: CPU")
    flags.choice("--mode", MODES, "MindSpore's mode")
    return flags


def _check_query(flags: Namespace, maps: Sequence[Path | None]) -> None:
    needed, given = sum(map(str.isalpha, flags.format)), len(flags.data_files or ())
    if needed != given:
        raise ValueError(
            f"--format {flags.format} needs {needed} --data_files, got {given}; "
            "give a file for each letter, or put * in a letter's place to try every id"
        )
    if any(maps) and not flags.raw_data:
        raise ValueError("a map of names is used only with --raw_data; add that, or drop the map")
    check_file(flags.output)


def _numbering(
    flags: Namespace, kind: str, file: TableFile, names: Names | None, map_flag: str
) -> Numbering:
    if flags.raw_data and names is None:
        raise ValueError(f"no names were saved with {file.path}, so --raw_data needs {map_flag}")
    return names or Ids(kind, file.path, file.shape[0])


def _lists(flags: Namespace, numberings: list[Numbering]) -> list[IdList]:
    paths = iter(flags.data_files or ())
    letters = ["*", "*"] if flags.format == "*" else flags.format.split("_")
    return [
        None if letter == "*" else read_list(next(paths), numbering, note)
        for letter, numbering in zip(letters, numberings)
    ]


def _answer(
    flags: Namespace,
    query: TripleQuery | PairQuery,
    files: list[TableFile],
    columns: dict[str, Numbering],
    maps: Sequence[Path | None],
) -> None:
    output = flags.output
    inputs = [*(flags.data_files or ()), *filter(None, maps), *(file.path for file in files)]
    if output.is_file() and (any(map(output.samefile, inputs)) or saved.has_part(files[0], output)):
        raise ValueError(
            f"--output {output} is one of the inputs, or a part of their save; name another file"
        )
    runtime = Runtime(flags.mode, unless_off(flags.gpu), False, thread_count())
    found = runs.answer(QueryJob(runtime, query, files))
    rows = [(*columns, "score"), *found.rows([each.names() for each in columns.values()])]
    write_whole(output, "".join("\t".join(map(_cell, row)) + "\n" for row in rows).encode())
    note(f"wrote {len(rows) - 1} results to {output}")


def _cell(value: object) -> str:
    """Spell a result's field so that no spreadsheet takes a name for a formula."""
    if not isinstance(value, str):
        return str(value)
    name = f"'{value}" if _AS_FORMULA.match(value) else value
    # A spreadsheet may split at commas and semicolons too.
    return quoted(name) if _WITH_FORMULA.search(name) else as_field(name)
