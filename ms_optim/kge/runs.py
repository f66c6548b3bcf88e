"""A whole training or evaluation: plans the workers' jobs, runs them and saves the result."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ms_optim.kge import partition
from ms_optim.kge.display import RankingDisplay, TrainingDisplay, note, say
from ms_optim.kge.graph import Graph
from ms_optim.kge.jobs import (
    EvaluationJob,
    Ranked,
    Ranking,
    Runtime,
    Stepped,
    Timetable,
    Trained,
    TrainingJob,
)
from ms_optim.kge.placement import initial_tables
from ms_optim.kge.ranking import Questions
from ms_optim.kge.saved import TableFile
from ms_optim.kge.scores import ModelSpec
from ms_optim.kge.team import run_jobs
from ms_optim.kge.trainer import Recipe, Share

# Each use of randomness has a stream of its own, so that asking for one changes no other.
_STREAMS = ("tables", "partition", "valid", "test", "batches")


@dataclass(frozen=True)
class Evaluation:
    batch_size: int
    fraction: float
    filtered: bool
    sample_sizes: dict[str, int | None]  # For each split that is to be ranked; None for all.


def train(
    graph: Graph,
    recipe: Recipe,
    timetable: Timetable,
    evaluation: Evaluation,
    runtimes: list[Runtime],
    by_relation: bool,
    seed: int,
    save: Callable[[dict[str, np.ndarray]], None] | None,
) -> None:
    workers = len(runtimes)
    shares = share_out(graph.train, workers, by_relation, _generator(seed, "partition"))
    _describe(shares, recipe)
    valid, test = (
        _questions(graph, split, evaluation, workers, seed) for split in ("valid", "test")
    )
    tables = initial_tables(
        recipe.model,
        graph.entity_count,
        graph.relation_count,
        recipe.learning_rate,
        _generator(seed, "tables"),
    )
    jobs = [
        TrainingJob(
            runtime,
            recipe,
            timetable,
            shares[index],
            np.random.SeedSequence([seed, _STREAMS.index("batches"), index]),
            evaluation.batch_size,
            valid[index] if valid else None,
            test[index] if test else None,
        )
        for index, runtime in enumerate(runtimes)
    ]
    training = TrainingDisplay(workers, timetable)
    ranking = RankingDisplay(workers, {"Valid": _count(valid), "Test": _count(test)})
    unfinished = set(range(workers))

    def listen(worker: int, event: Stepped | Trained | Ranking | Ranked) -> None:
        if isinstance(event, Stepped):
            training.show(worker, event)
        elif isinstance(event, Trained):
            unfinished.remove(worker)
            if not unfinished:
                training.close()
                weights = {name: table.weights for name, table in tables.items()}
                _check_finite(weights)
                if save:  # Before the test, which can be long enough to be interrupted.
                    save(weights)
        else:
            ranking.show(event)

    with contextlib.closing(training), contextlib.closing(ranking):
        run_jobs(jobs, tables, listen, runtimes[0].environment())


def evaluate(
    graph: Graph,
    model: ModelSpec,
    files: list[TableFile],
    evaluation: Evaluation,
    runtimes: list[Runtime],
    seed: int,
) -> None:
    test = _questions(graph, "test", evaluation, len(runtimes), seed)
    jobs = [
        EvaluationJob(runtime, model, files, evaluation.batch_size, questions)
        for runtime, questions in zip(runtimes, test)
    ]
    with contextlib.closing(RankingDisplay(len(jobs), {"Test": _count(test)})) as ranking:
        run_jobs(jobs, None, lambda worker, event: ranking.show(event), runtimes[0].environment())


def share_out(
    triples: np.ndarray, workers: int, by_relation: bool, generator: np.random.Generator
) -> list[Share]:
    divide = partition.by_relation if by_relation else partition.at_random
    parts = divide(triples, workers, generator)
    if not all(map(len, parts)):
        raise ValueError(f"{len(triples)} training triples are too few for --num_proc {workers}")
    if not by_relation:
        return [Share(part) for part in parts]
    return [Share(*both) for both in zip(parts, partition.owned_relations(parts))]


def _check_finite(tables: dict[str, np.ndarray]) -> None:
    """The loss is sampled before an update, and from a few rows."""
    for name, table in tables.items():
        if not np.isfinite([table.min(), table.max()]).all():
            raise ValueError(
                f"the {name} table is not finite after training; lower --lr or --gamma"
            )


def _generator(seed: int, stream: str) -> np.random.Generator:
    return np.random.default_rng([seed, _STREAMS.index(stream)])


def _describe(shares: list[Share], recipe: Recipe) -> None:
    for shape in dict.fromkeys(recipe.batch.fitted_to(len(share.triples)) for share in shares):
        if shape.size != recipe.batch.size:
            note(
                f"--batch_size {recipe.batch.size} becomes {shape.size}: a batch is whole chunks "
                f"of {shape.chunk}, and no more than a worker's triples"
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
    """Each worker's part of a split; an empty list if the split is not to be ranked."""
    if split not in evaluation.sample_sizes:
        return []
    triples, generator = getattr(graph, split), _generator(seed, split)
    if not len(triples):
        raise ValueError(f"the data set has no {split} triples to rank")
    if evaluation.fraction < 1:
        count = int(len(triples) * evaluation.fraction)
        if not count:
            note(f"--eval_percent {evaluation.fraction} leaves no {split} triple, so one is ranked")
        triples = triples[generator.integers(len(triples), size=max(1, count))]
    facts = graph.all_triples() if evaluation.filtered else None
    return [
        Questions(part, facts, evaluation.sample_sizes[split], int(generator.integers(1 << 62)))
        for part in np.array_split(triples, workers)
    ]


def _count(parts: list[Questions]) -> int:
    return sum(len(part.triples) for part in parts)
