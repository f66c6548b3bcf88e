"""Measures the traffic and the time of a step on a table under data parallelism.

    msrun --worker_num=2 --local_worker_num=2 --master_addr=127.0.0.1 --join=True \
        benchmarks/tables_on_ranks.py [--rows 1000000] [--width 32] [--batch 4096]

Each rank looks up uniform ids of its own, and Adagrad updates the table. The bytes are those that
the loopback interface carried, divided by the ranks, so nothing else may use it meanwhile. The
last case is a step of `kge train` on random triples, with as many entities as the table has rows.
"""

import argparse
import itertools
import time

import mindspore as ms
import numpy as np
import psutil
from mindspore import nn

import ms_optim
from ms_optim import sparse
from ms_optim.engine.ranks.job import join
from ms_optim.kge.data.sampling import BatchShape, batches
from ms_optim.kge.models.objective import LossSpec
from ms_optim.kge.models.scores import ModelSpec
from ms_optim.kge.training.divided import DividedTrainer, divided_tables
from ms_optim.kge.training.trainer import Recipe, Share

STEPS, RELATIONS, NEGATIVES = 10, 1000, 256


def measure(ranks, name, step, steps=STEPS):
    def now():
        ranks.barrier("measuring")
        return np.array([psutil.net_io_counters(True)["lo"].bytes_sent, time.perf_counter()])

    step()
    start = now()
    for _ in range(steps):
        step()
    sent, seconds = (now() - start) / steps
    if ranks.own == 0:
        print(
            f"| {name} | {sent / ranks.count / 1e6:.2f} MB | {seconds * 1e3:.0f} ms |", flush=True
        )


def table_step(embedding, batch, generator):
    optimizer = ms_optim.Adagrad(embedding.trainable_params(), learning_rate=0.1)
    step = ms_optim.TrainStep(embedding, optimizer, nn.MSELoss()).set_train()
    targets = ms.Tensor(np.ones((batch, embedding.embedding_size), np.float32))
    return lambda: step(
        ms.Tensor(generator.integers(embedding.vocab_size, size=batch, dtype=np.int32)), targets
    ).asnumpy()


def graph_step(entities, width, batch):
    generator = np.random.default_rng(0)
    triples = generator.integers([entities, RELATIONS, entities], size=(20 * batch, 3))
    shape = BatchShape(batch, NEGATIVES, NEGATIVES)
    recipe = Recipe(ModelSpec("DistMult", width, 12.0), LossSpec(1.0, 2e-6, 3), shape, 0.1)
    tables = divided_tables(recipe, entities, RELATIONS, generator)
    trainer = DividedTrainer(recipe, tables, Share(triples))
    stream = batches(triples, entities, shape, generator)
    return lambda: trainer.step(next(stream))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--batch", type=int, default=4096, help="ids or triples of each rank")
    options = parser.parse_args()
    ms.set_device("CPU")
    ranks, shape = join(), (options.rows, options.width)
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.DATA_PARALLEL, gradients_mean=True)
    generator = np.random.default_rng(ranks.own)
    kinds = {
        "sparse.Embedding": lambda: sparse.Embedding(*shape, embedding_table="zeros"),
        "DividedTable": lambda: sparse.HostEmbedding(sparse.DividedTable(shape, ms_optim.Adagrad)),
    }
    dense = table_step(nn.Embedding(*shape, embedding_table="zeros"), options.batch, generator)
    measure(ranks, "nn.Embedding, PyNative", dense, steps=1)
    del dense
    for (name, build), mode in itertools.product(kinds.items(), ("PyNative", "graph")):
        ms.set_context(mode=ms.GRAPH_MODE if mode == "graph" else ms.PYNATIVE_MODE)
        measure(ranks, f"{name}, {mode}", table_step(build(), options.batch, generator))
    measure(ranks, "kge train", graph_step(*shape, options.batch * ranks.count))


if __name__ == "__main__":
    main()
