"""DistMult triples a second: `ms-optim kge train`'s step beside the same algorithm in plain torch.

    python benchmarks/kge.py [--mode pynative|graph] [--rounds N]

Both draw their batches from the same sampler, which is timed with them, and must end with the same
tables. They take turns, and the median round counts. Torch runs with one thread and with all,
and the faster is reported. Ours is set up as the command sets up a lone worker. The exit status
is 1 if ours is less than 1.4 times as fast in any case.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from ms_optim.backends.fused.library import thread_count
from ms_optim.kge.data.sampling import BatchShape, batches
from ms_optim.kge.models.objective import LossSpec
from ms_optim.kge.models.scores import ModelSpec
from ms_optim.kge.training.jobs import Runtime
from ms_optim.kge.training.placement import initial_tables
from ms_optim.kge.training.trainer import Recipe, Share, Trainer

ENTITIES, RELATIONS, TRIPLES = 14_951, 1_345, 483_142  # FB15k's counts; the triples are random.
LEARNING_RATE, PENALTY = 0.1, 2e-6
# Batch size, negatives, width, and steps in a round.
CASES = ((128, 16, 100, 400), (1024, 128, 256, 60), (1024, 256, 400, 30))
CHECKED_STEPS = 4
LEAST_SPEEDUP = 1.4


class PlainTorch:
    def __init__(self, entities, relations):
        self.entities, self.relations = torch.tensor(entities), torch.tensor(relations)
        self.entity_state = torch.zeros(len(entities))
        self.relation_state = torch.zeros(len(relations))

    def step(self, batch):
        lookups = [
            (self.entities, self.entity_state, torch.from_numpy(batch.entities)),
            (self.entities, self.entity_state, torch.from_numpy(batch.negatives).flatten()),
            (self.relations, self.relation_state, torch.from_numpy(batch.relations)),
        ]
        rows = [table.index_select(0, ids).requires_grad_() for table, _, ids in lookups]
        entities, negatives, relations = rows
        queries = entities.index_select(0, torch.from_numpy(batch.anchors)) * relations
        positive = (queries * entities.index_select(0, torch.from_numpy(batch.answers))).sum(-1)
        chunked = (len(batch.negatives), -1, queries.shape[1])
        negative = torch.bmm(queries.view(chunked), negatives.view(chunked).transpose(1, 2))
        weighted = torch.softmax(negative.detach(), -1) * logsigmoid(-negative)
        loss = -(logsigmoid(positive).mean() + weighted.sum(-1).mean()) / 2
        (loss + PENALTY * sum(each.abs().pow(3).sum() for each in rows)).backward()
        for (table, state, ids), each in zip(lookups, rows):
            state.index_add_(0, ids, each.grad.square().mean(1))
            rates = -LEARNING_RATE / (state[ids].sqrt() + 1e-10)
            table.index_add_(0, ids, each.grad * rates.unsqueeze(1))


def measure(mode, rounds, size, negatives, width, steps):
    """Gives the median triples a second of ours, and of torch."""
    spec, shape = ModelSpec("DistMult", width, 12.0), BatchShape(size, negatives, negatives)
    recipe = Recipe(spec, LossSpec(1.0, PENALTY, 3), shape, LEARNING_RATE)
    cores = thread_count()
    Runtime(mode, None, False, cores).start()
    generator = np.random.default_rng(0)
    triples = generator.integers((ENTITIES, RELATIONS, ENTITIES), size=(TRIPLES, 3))
    tables = initial_tables(spec, ENTITIES, RELATIONS, LEARNING_RATE, generator)
    ours = Trainer(recipe, tables, Share(triples))
    theirs = PlainTorch(tables["entity"].weights, tables["relation"].weights)
    stream = batches(triples, ENTITIES, shape, generator)

    for batch in itertools.islice(stream, CHECKED_STEPS):
        ours.step(batch)
        theirs.step(batch)
    np.testing.assert_allclose(tables["entity"].weights, theirs.entities, atol=1e-4)
    np.testing.assert_allclose(tables["relation"].weights, theirs.relations, atol=1e-4)

    def rate(trainer):
        time.sleep(0.2)  # Lets the other's idle threads stop spinning.
        start = time.perf_counter()
        for batch in itertools.islice(stream, steps):
            trainer.step(batch)
        return steps * size / (time.perf_counter() - start)

    our_rates, torch_rates = [], {threads: [] for threads in {1, cores}}
    for _ in range(rounds):
        our_rates.append(rate(ours))
        for threads, rates in torch_rates.items():
            torch.set_num_threads(threads)
            rates.append(rate(theirs))
    return statistics.median(our_rates), max(map(statistics.median, torch_rates.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=("pynative", "graph"), default="graph")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    print("| Batch | Negatives | Width | ms_optim, triples/s | torch, triples/s | Ratio |")
    print("|---|---|---|---|---|---|")
    ratios = []
    for case in CASES:
        # A process each, because MindSpore fixes its number of threads at the first op.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            ours, theirs = process.submit(measure, arguments.mode, arguments.rounds, *case).result()
        ratios.append(ours / theirs)
        cells = (*case[:3], f"{ours:,.0f}", f"{theirs:,.0f}", f"{ratios[-1]:.2f}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    return 0 if min(ratios) >= LEAST_SPEEDUP else 1


if __name__ == "__main__":
    sys.exit(main())
