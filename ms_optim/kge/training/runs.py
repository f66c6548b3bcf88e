"""A whole training or evaluation: plans the workers' jobs, runs them and saves the result."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np

from ms_optim.engine.ranks.job import Ranks
from ms_optim.kge.console import note, say
from ms_optim.kge.data.graph import Graph
from ms_optim.kge.data.triples import RELATION
from ms_optim.kge.models.scores import ModelSpec
from ms_optim.kge.ranking.ranks import Questions
from ms_optim.kge.ranking.search import Found
from ms_optim.kge.saves.checkpoint import Position
from ms_optim.kge.saves.manifest import TableFile
from ms_optim.kge.training.display import Figures, RankingDisplay, TrainingDisplay
from ms_optim.kge.training.divided import divided_tables, run_in_step
from ms_optim.kge.training.interrupts import Interrupts
from ms_optim.kge.training.jobs import (
    EvaluationJob,
    Halted,
    Intervals,
    Paused,
    QueryJob,
    Ranked,
    Ranking,
    Runtime,
    Stepped,
    Trained,
    TrainingJob,
)
from ms_optim.kge.training.keeping import Keeper
from ms_optim.kge.training.placement import initial_tables
from ms_optim.kge.training.team import run_jobs
from ms_optim.kge.training.trainer import Recipe, Share

# Each use of randomness has a stream of its own, so that asking for one changes no other.
_STREAMS = ("tables", "partition", "valid", "test", "batches")


@dataclass(frozen=True)
class Evaluation:
    batch_size: int
    fraction: float
    filtered: bool
    sample_sizes: dict[str, int | None]  # For each split that is to be ranked; None for all.
    by_degree: bool = False


def train(
    graph: Graph,
    recipe: Recipe,
    intervals: Intervals,
    evaluation: Evaluation,
    runtimes: list[Runtime],
    by_relation: bool,
    seed: int,
    keeper: Keeper,
    ranks: Ranks | None = None,
) -> tuple[list[np.ndarray], Figures]:
    """Gives the tables that were kept, and any test's figures.

    With `ranks`, they train as one worker, and each gives only its own rows.
    """
    workers, generator = len(runtimes), _generator(seed, "partition")
    shares = share_out(graph.train, workers, by_relation, generator, graph.importance)
    _describe(shares, recipe, ranks.count if ranks else 1)
    valid, test = (
        _questions(graph, split, evaluation, workers, seed) for split in ("valid", "test")
    )
    counts, generator = (graph.entity_count, graph.relation_count), _generator(seed, "tables")
    if ranks:
        divided = divided_tables(recipe, *counts, generator)
        tables = {name: table.own for name, table in divided.items()}
    else:
        rate = recipe.learning_rate
        tables = initial_tables(recipe.model, *counts, rate, generator, recipe.optimizer)
    weights = {name: table.weights for name, table in tables.items()}
    starts = keeper.restore(tables, workers)
    first_meeting = max(each.place.step + each.has_met for each in starts)
    jobs = [
        TrainingJob(
            runtime,
            recipe,
            intervals,
            shares[index],
            np.random.SeedSequence([seed, _STREAMS.index("batches"), index]),
            evaluation.batch_size,
            valid[index] if valid else None,
            test[index] if test else None,
            starts[index],
            first_meeting,
        )
        for index, runtime in enumerate(runtimes)
    ]
    training = TrainingDisplay(intervals, [each.place.step for each in starts])
    ranking = RankingDisplay(workers, {"Valid": _count(valid), "Test": _count(test)})
    unfinished = set(range(workers))
    paused: dict[int, Position] = {}
    halted: dict[int, Position] = {}
    interrupts = Interrupts()

    def listen(worker: int, event: Stepped | Paused | Halted | Trained | Ranking | Ranked) -> bool:
        if isinstance(event, Stepped):
            # From the first step on there is something to lose. But MindSpore ends a rank that
            # waits for a dead one with SIGTERM, so there a handler would make the job hang.
            if keeper.saves and not ranks:
                interrupts.hold()
            training.show(worker, event)
        elif isinstance(event, Paused):
            paused[worker] = event.position
            if len(paused) == workers:
                keeper.paused(tables, [paused.pop(k) for k in range(workers)], event.is_final)
        elif isinstance(event, Halted):
            halted[worker] = event.position
            if len(halted) == workers and unfinished:
                training.close()
                keeper.halted(tables, [halted[k] for k in range(workers)])
        elif isinstance(event, Trained):
            unfinished.remove(worker)
            if not unfinished:
                training.close()
                keeper.finish(weights)  # Before the test, which can be long enough to be cut off.
                interrupts.close()
        elif ranking.show(event) and isinstance(event, Ranked) and event.step is not None:
            keeper.validated(tables, event.step, ranking.figures[event.split]["MRR"])
        return interrupts.is_pending

    with contextlib.closing(interrupts), contextlib.closing(training), contextlib.closing(ranking):
        if ranks:
            run_in_step(jobs[0], divided, listen, keeper.should_stop)
        else:
            run_jobs(jobs, tables, listen, runtimes[0].environment(), keeper.should_stop)
    if halted:  # The caller has a handler of its own, which returned.
        raise InterruptedError("a signal ended the training early")
    return list(weights.values()), ranking.figures.get("Test", {})


def evaluate(
    graph: Graph,
    model: ModelSpec,
    files: list[TableFile],
    evaluation: Evaluation,
    runtimes: list[Runtime],
    seed: int,
) -> Figures:
    test = _questions(graph, "test", evaluation, len(runtimes), seed)
    jobs = [
        EvaluationJob(runtime, model, files, evaluation.batch_size, questions)
        for runtime, questions in zip(runtimes, test)
    ]
    ranking = RankingDisplay(len(jobs), {"Test": _count(test)})

    def listen(worker: int, event: Ranking | Ranked) -> None:
        ranking.show(event)

    with contextlib.closing(ranking):
        run_jobs(jobs, None, listen, runtimes[0].environment())
    return ranking.figures["Test"]


def answer(job: QueryJob) -> Found:
    reports: dict[int, Found] = {}
    run_jobs([job], None, reports.__setitem__, job.runtime.environment())
    return reports[0]


def share_out(
    triples: np.ndarray,
    workers: int,
    by_relation: bool,
    generator: np.random.Generator,
    importance: np.ndarray | None = None,
) -> list[Share]:
    divide = divide_by_relation if by_relation else divide_at_random
    if importance is not None:  # A fourth column leads each triple back to its weight.
        triples = np.column_stack([triples, np.arange(len(triples))])
    parts = divide(triples, workers, generator)
    if not all(map(len, parts)):
        raise ValueError(
            f"{len(triples)} training triples are too few for --num_proc {workers}; lower it"
        )
    owned = owned_relations(parts) if by_relation else [None] * workers
    return [
        Share(part[:, :3], relations, None if importance is None else importance[part[:, 3]])
        for part, relations in zip(parts, owned)
    ]


def _generator(seed: int, stream: str) -> np.random.Generator:
    return np.random.default_rng([seed, _STREAMS.index(stream)])


def _describe(shares: list[Share], recipe: Recipe, ranks: int) -> None:
    for shape in dict.fromkeys(recipe.batch.fitted_to(len(share.triples)) for share in shares):
        if shape.size != recipe.batch.size:
            note(
                f"--batch_size {recipe.batch.size} becomes {shape.size}: a batch is whole chunks "
                f"of {shape.chunk}, and no more than a worker's triples"
            )
        if (chunks := shape.size // shape.chunk) < ranks:
            note(
                f"a batch has work for only {chunks} of the {ranks} ranks; "
                f"give --batch_size {shape.chunk * ranks} or a multiple"
            )
    for index, share in enumerate(shares):
        if share.owned_relations is not None:
            say(
                f"Worker {index} has {len(share.triples)} triples, "
                f"and owns {len(share.owned_relations)} relations"
            )


def _questions(
    graph: Graph, split: str, evaluation: Evaluation, workers: int, seed: int
) -> list[Questions]:
    """Return each worker's part of a split, or nothing if the split is not to be ranked."""
    if split not in evaluation.sample_sizes:
        return []
    triples, generator = getattr(graph, split), _generator(seed, split)
    if not len(triples):
        raise ValueError(
            f"the data set has no {split} triples to rank; add {split}.txt to its folder, "
            f"or a {split.upper()} file to --data_files TRAIN VALID TEST"
        )
    if evaluation.fraction < 1:
        count = int(round(len(triples) * evaluation.fraction, 6))  # 100 * 0.29 is below 29.
        if not count:
            note(f"--eval_percent {evaluation.fraction} leaves no {split} triple, so one is ranked")
        triples = triples[generator.choice(len(triples), max(1, count), replace=False)]
    facts = graph.all_triples() if evaluation.filtered else None
    size, by_degree = evaluation.sample_sizes[split], evaluation.by_degree
    return [
        Questions(part, facts, size, int(generator.integers(1 << 62)), by_degree)
        for part in np.array_split(triples, workers)
    ]


def _count(parts: list[Questions]) -> int:
    return sum(len(part.triples) for part in parts)


def divide_at_random(
    triples: np.ndarray, parts: int, generator: np.random.Generator
) -> list[np.ndarray]:
    return np.array_split(generator.permutation(triples), parts)


def divide_by_relation(
    triples: np.ndarray, parts: int, generator: np.random.Generator
) -> list[np.ndarray]:
    """Give each relation, the largest first, to the emptiest part, spilling into the next."""
    shuffled = generator.permutation(triples)
    grouped = shuffled[np.argsort(shuffled[:, RELATION], kind="stable")]
    counts = np.bincount(triples[:, RELATION])
    ends = np.cumsum(counts)
    capacity = len(triples) // parts + 1
    sizes, part_of = np.zeros(parts, np.int64), np.empty(len(triples), np.int64)
    for relation in np.argsort(-counts, kind="stable"):
        start, end = ends[relation] - counts[relation], ends[relation]
        while start < end:
            emptiest = sizes.argmin()
            taken = min(end - start, capacity - sizes[emptiest])
            part_of[start : start + taken] = emptiest
            sizes[emptiest] += taken
            start += taken
    return [grouped[part_of == part] for part in range(parts)]


def owned_relations(parts: list[np.ndarray]) -> list[np.ndarray]:
    """List, for each part, the relations that no other part has, in order."""
    held = [np.unique(part[:, RELATION]) for part in parts]
    holders = np.bincount(np.concatenate(held))
    return [relations[holders[relations] == 1] for relations in held]
