"""`ms-optim kge train` and `ms-optim kge eval`."""

from __future__ import annotations

import argparse
import functools

import numpy as np

from ms_optim.backends.fused.library import thread_count
from ms_optim.cli.kge_flags import REMEMBERED, add_evaluation_flags, add_training_flags
from ms_optim.cli.outputs import printable
from ms_optim.kge import runs, saved, store
from ms_optim.kge.display import note, say
from ms_optim.kge.graph import Graph, load_graph
from ms_optim.kge.jobs import Runtime, Timetable
from ms_optim.kge.manifest import CONFIG, Manifest, Record
from ms_optim.kge.objective import LossSpec
from ms_optim.kge.sampling import BatchShape
from ms_optim.kge.scores import ModelSpec
from ms_optim.kge.trainer import Recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    summary = "train embeddings, and validate, test and save them"
    add_training_flags(actions.add_parser("train", help=summary, description=summary))
    summary = "rank the test triples with saved embeddings"
    details = f"{summary}. Unless given, the model and --dataset are those in its config.json"
    add_evaluation_flags(actions.add_parser("eval", help=summary, description=details))


def run(arguments: argparse.Namespace) -> int:
    try:
        (_train if arguments.action == "train" else _evaluate)(arguments)
    except MemoryError as error:
        raise OSError(f"out of memory: {error}") from error
    return 0


def _train(flags: argparse.Namespace) -> None:
    negatives = flags.neg_sample_size
    recipe = Recipe(
        _model(flags),
        LossSpec(
            flags.adversarial_temperature if flags.neg_adversarial_sampling else None,
            flags.regularization_coef,
            flags.regularization_norm,
        ),
        BatchShape(flags.batch_size, _unless_off(flags.neg_chunk_size) or negatives, negatives),
        flags.lr,
        flags.async_update,
    )
    timetable = Timetable(
        flags.max_step,
        flags.log_interval,
        flags.eval_interval,
        _unless_off(flags.force_sync_interval),
    )
    if flags.save_emb and flags.save_path:
        raise ValueError("give --save_emb or --save_path, not both")
    folder = None if flags.no_save_emb else flags.save_emb or flags.save_path
    if folder:
        store.check_writable(folder)
    if flags.valid and flags.eval_interval > flags.max_step:
        note(f"--valid first runs at step {flags.eval_interval}, which is after --max_step")
    runtimes = _runtimes(flags)
    graph = _graph(flags)
    if flags.format.startswith("raw_udd"):
        store.leave_name_maps(graph, flags.data_path)
    evaluation = _evaluation(flags, [split for split in ("valid", "test") if getattr(flags, split)])
    save = functools.partial(_save, flags, _plan_save(flags, graph)) if folder else None
    runs.train(graph, recipe, timetable, evaluation, runtimes, flags.rel_part, flags.seed, save)


def _evaluate(flags: argparse.Namespace) -> None:
    folder, was_given_gamma = flags.model_path, flags.gamma is not None
    manifest = saved.open_folder(folder, note)
    record = _complete_from_config(flags, manifest)
    model, runtimes, graph = _model(flags), _runtimes(flags), _graph(flags)
    files = saved.find_tables(folder, manifest, flags.dataset, model, graph, note)
    numbering = graph.numbering_digest()
    if numbering and record.get("numbering") not in (None, numbering):
        raise ValueError(
            f"the tables in {folder} were trained with other ids for these names; "
            "give the same files as then, with their lines in the same order"
        )
    if model.name == "RotatE":
        _check_gamma(model.gamma, was_given_gamma, manifest, record)
    if manifest.records and not record:
        note(f"{folder / CONFIG} is about another model, so the flags and ids are not checked")
    runs.evaluate(graph, model, files, _evaluation(flags, ["test"]), runtimes, flags.seed)


def _complete_from_config(flags: argparse.Namespace, manifest: Manifest) -> Record:
    """Gives the saved settings, which are none if the folder has no record of this model."""
    record = manifest.record_of(flags.model_name, flags.dataset)
    for name, (check, default) in REMEMBERED.items():
        if getattr(flags, name) is None:
            try:
                setattr(flags, name, check(record.get(name, default)))
            except argparse.ArgumentTypeError as error:
                raise ValueError(f"{flags.model_path / CONFIG}: {name} {error}") from None
    return record


def _check_gamma(gamma: float, was_given: bool, manifest: Manifest, record: Record) -> None:
    fact = "RotatE's angles depend on --gamma"
    if record.get("gamma", gamma) != gamma:
        raise ValueError(f"{fact}, which was {record['gamma']} in training, got {gamma}")
    if "gamma" in record or was_given:
        return
    if manifest.records:
        raise ValueError(f"{fact}, which {CONFIG} does not record for it; give the training's")
    note(f"{fact}; there is no {CONFIG}, so it is taken to be {gamma}")


def _plan_save(flags: argparse.Namespace, graph: Graph) -> store.Save:
    config = {
        key: value for key, value in vars(flags).items() if key not in ("action", "subcommand")
    }
    tables = _model(flags).table_shapes(graph.entity_count, graph.relation_count)
    inputs = [flags.data_path / name for name in flags.data_files or ()]
    save = store.Save(config, graph, tables, inputs)
    if flags.save_emb:
        save.check(flags.save_emb)
    return save


def _save(flags: argparse.Namespace, save: store.Save, tables: dict[str, np.ndarray]) -> None:
    if flags.save_emb:
        folder = save.write(flags.save_emb, tables)
    else:
        folder = save.write_in_new_folder(flags.save_path, tables)
    say(printable(f"Saved in {folder}"))


def _unless_off(value: int) -> int | None:
    return None if value == -1 else value


def _model(flags: argparse.Namespace) -> ModelSpec:
    return ModelSpec(
        flags.model_name, flags.hidden_dim, flags.gamma, flags.double_ent, flags.double_rel
    )


def _graph(flags: argparse.Namespace) -> Graph:
    delimiter = "\t" if flags.delimiter == "\\t" else flags.delimiter  # As a shell passes '\t'.
    graph = load_graph(
        flags.data_path, flags.dataset, note, flags.format, flags.data_files, delimiter
    )
    say(
        f"{graph.entity_count} entities, {graph.relation_count} relations; {len(graph.train)} "
        f"train, {len(graph.valid)} valid and {len(graph.test)} test triples"
    )
    return graph


def _evaluation(flags: argparse.Namespace, splits: list[str]) -> runs.Evaluation:
    sizes = {
        split: _unless_off(
            vars(flags).get(f"neg_sample_size_{split}") or flags.neg_sample_size_eval
        )
        for split in splits
    }
    return runs.Evaluation(
        flags.batch_size_eval, flags.eval_percent, not flags.no_eval_filter, sizes
    )


def _runtimes(flags: argparse.Namespace) -> list[Runtime]:
    gpus = [_unless_off(number) for number in flags.gpu]
    on_cpu, workers, mixed = None in gpus, flags.num_proc, flags.mix_cpu_gpu
    if on_cpu and len(gpus) > 1:
        raise ValueError(f"--gpu -1 means the CPU and must stand alone, got {flags.gpu}")
    if workers < len(gpus):
        workers = len(gpus)
        note(f"--num_proc becomes {workers}, one for each GPU")
    if on_cpu and mixed:
        note("without --gpu the tables are in host memory anyway, so --mix_cpu_gpu changes nothing")
    shares_tables = flags.action == "train" and (workers > 1 or flags.async_update)
    if not on_cpu and not mixed and shares_tables:
        mixed = True
        note("--mix_cpu_gpu is on, since several workers and --async_update need host tables")
    threads = flags.num_thread or max(1, thread_count() // workers)
    return [Runtime(flags.mode, gpus[k % len(gpus)], mixed, threads) for k in range(workers)]
