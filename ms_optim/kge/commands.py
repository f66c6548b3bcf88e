"""Training and evaluation from their flags, for the command and for Python alike."""

from __future__ import annotations

from argparse import Namespace

from ms_optim.engine.ranks.job import Ranks, is_under_msrun
from ms_optim.kge import launching, plans, resuming, saved
from ms_optim.kge.console import note, say
from ms_optim.kge.data.graph import Graph, load_graph
from ms_optim.kge.ranking.embeddings import Embeddings
from ms_optim.kge.saves import checkpoint, store
from ms_optim.kge.training import runs
from ms_optim.kge.training.display import Figures
from ms_optim.kge.training.keeping import Keeper
from ms_optim.kge.training.keeping_on_ranks import DividedKeeper
from ms_optim.support.transaction import require_posix


def train(flags: Namespace) -> Embeddings:
    launching.refuse_msrun("kge.train()", "give msrun the command python -m ms_optim kge train")
    return _train(flags, None)


def train_as_launched(flags: Namespace) -> None:
    """Train alone or, under msrun, as one of its ranks."""
    _train(flags, launching.meet(flags) if is_under_msrun() else None)


def _train(flags: Namespace, job: Ranks | None) -> Embeddings:
    """In a `job`, only rank 0 reads and writes runs, and the result has only this rank's rows."""
    require_posix()
    ranks = job or Ranks()
    if job:
        launching.check_flags(flags, job)
    with ranks.together("checking the flags"):
        _check_saving(flags)
    resumed = resuming.find(flags, ranks) if flags.resume else None
    if not resumed:  # A run that resumes keeps the settings that it had.
        vars(flags).update(plans.optimizer_flags(flags, flags.optimizer, flags.model_name))
    elif job:
        launching.check_flags(flags, job)
    folder = resumed.folder.parent if resumed else flags.save_emb
    recipe, intervals = plans.recipe(flags), plans.intervals(flags)
    splits = [split for split in ("valid", "test") if getattr(flags, split)]
    evaluation, runtimes = plans.evaluation(flags, splits), plans.runtimes(flags, trains=True)
    saves_here = not flags.no_save_emb and ranks.own == 0
    with ranks.together("reading the data"):
        if saves_here:
            store.check_writable(folder or flags.save_path)
        graph = _graph(flags)
        if flags.format.startswith("raw_udd") and ranks.own == 0:
            store.leave_name_maps(graph, flags.data_path)

    config = {name: value for name, value in vars(flags).items() if name != "given"}
    tables = recipe.model.table_shapes(graph.entity_count, graph.relation_count)
    inputs = [flags.data_path / name for name in flags.data_files or ()]
    save = store.Save(config, graph, tables, inputs, folder, flags.save_path)
    kept = None if flags.no_save_emb else save, not flags.no_keep_best, flags.early_stop
    keeper = DividedKeeper(*kept, job, tables) if job else Keeper(*kept)
    if job:
        launching.check_graph(graph, job)
        if not (flags.no_save_emb or flags.checkpoint_interval):
            note("under msrun, a job that is stopped keeps only what --checkpoint_interval wrote")
    with ranks.together("preparing to save"):
        if saves_here:
            save.check()
        if not flags.no_save_emb:
            run = checkpoint.Run(resuming.recorded(flags), graph.digest(), len(runtimes))
            keeper.use_checkpoints(run, resumed, saves_here and bool(flags.checkpoint_interval))

    recipe = plans.for_graph(recipe, graph.entity_count)
    weights, figures = runs.train(
        graph, recipe, intervals, evaluation, runtimes, flags.rel_part, flags.seed, keeper, job
    )
    names = graph.entity_names, graph.relation_names
    return Embeddings(recipe.model, weights, *names, keeper.saved_in, figures)


def evaluate(flags: Namespace) -> Figures:
    model = saved.SavedModel(flags)
    evaluation, runtimes = plans.evaluation(flags, ["test"]), plans.runtimes(flags, trains=False)
    graph = _graph(flags)
    files = model.tables(graph)
    return runs.evaluate(graph, model.spec, files, evaluation, runtimes, flags.seed)


def _check_saving(flags: Namespace) -> None:
    if flags.save_emb and "save_path" in flags.given:
        raise ValueError("give --save_emb or --save_path, not both")
    if flags.no_save_emb and (flags.checkpoint_interval or flags.resume):
        raise ValueError("checkpoints are kept in the run's folder, so drop --no_save_emb")


def _graph(flags: Namespace) -> Graph:
    delimiter = "\t" if flags.delimiter == "\\t" else flags.delimiter  # As a shell passes '\t'.
    graph = load_graph(
        flags.data_path,
        flags.dataset,
        note,
        flags.format,
        flags.data_files,
        delimiter,
        flags.has_edge_importance,
        flags.sha256,
    )
    say(
        f"{graph.entity_count} entities, {graph.relation_count} relations; {len(graph.train)} "
        f"train, {len(graph.valid)} valid and {len(graph.test)} test triples"
    )
    return graph
