"""The runs whose files stand under `format_1/` and `format_2/`, as each release saved them.

Never write those folders again: they stand for what users have stored. A new format gets a folder
of its own, from a checkout of its release:

    PYTHONPATH=CHECKOUT python tests/data/releases.py tests/data/format_N

This file uses public names only, so that every release can run it. A run takes `BEFORE` steps, is
saved as `NAME.ckpt`, and takes `AFTER` more. `expected.npz` samples the weights after those.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn

import ms_optim
from ms_optim import schedules, sparse

BEFORE, AFTER, SAMPLE = 5, 4, 64
ROWS, WIDTH = 6, 3
TRIPLES = [f"e{n} r{n % 2} e{(3 * n + 1) % 7}" for n in range(7)]
KGE_DATA = ["--dataset", "toy", "--format", "raw_udd_hrt", "--data_files", *["toy.txt"] * 3]


def normal(shape, seed):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def weights(seed, shapes=((3, 4), (5,), (2, 2)), dtype=ms.float32):
    arrays = (normal(shape, 10 * seed + n) for n, shape in enumerate(shapes))
    return [ms.Parameter(ms.Tensor(each, dtype), f"w{n}") for n, each in enumerate(arrays)]


def groups(seed, first, second):
    a, b, c = weights(seed)
    return [{"params": [a], **first}, {"params": [b], **second}, {"params": [c]}]


@dataclass
class Run:
    """An optimizer that is given seeded gradients. The second weight misses the first one."""

    optimizer: nn.Optimizer
    midway: object = None  # What the user did to it after two steps.

    @property
    def cell(self):
        return self.optimizer

    def step(self, number):
        gradients = [
            None if (number, n) == (0, 1) else ms.Tensor(normal(p.shape, 99 * number + n), p.dtype)
            for n, p in enumerate(self.optimizer.parameters)
        ]
        self.optimizer(tuple(gradients))

    def saved(self):
        return self.cell

    def result(self):
        arrays = (each.asnumpy().astype(np.float32) for each in self.optimizer.parameters)
        return np.concatenate([each.ravel()[:SAMPLE] for each in arrays])


class ClosureRun(Run):
    def step(self, number):
        params = self.optimizer.parameters
        self.optimizer.step(lambda: (sum((p**4).sum() for p in params), [4 * p**3 for p in params]))

    def saved(self):
        return {**self.optimizer.state_dict(), **{p.name: p for p in self.optimizer.parameters}}


class TableRun(Run):
    """An embedding and a Dense layer under `TrainStep`."""

    def __init__(self, seed, embedding, optimizer):
        head = nn.Dense(WIDTH, 1, ms.Tensor(normal((1, WIDTH), seed)), "zeros")
        self.network = nn.SequentialCell(embedding, head)
        self.optimizer = optimizer(self.network.trainable_params())
        self.train = ms_optim.TrainStep(self.network, self.optimizer, nn.MSELoss())

    @property
    def cell(self):
        return self.train

    def step(self, number):
        ids = np.random.default_rng(number).integers(ROWS, size=4, dtype=np.int32)
        self.train(ms.Tensor(ids), ms.Tensor(normal((4, 1), number)))

    def result(self):
        listed = self.network[0].embedding_table, self.network[1].weight
        return np.concatenate([each.asnumpy().ravel() for each in listed])


def for_tables(cls):
    return sparse.lazy(cls) if hasattr(sparse, "lazy") else cls


def embedding(seed):
    return sparse.Embedding(ROWS, WIDTH, embedding_table=normal((ROWS, WIDTH), seed))


def host_embedding(seed):
    table = sparse.HostTable(normal((ROWS, WIDTH), seed), ms_optim.Adam, learning_rate=0.1)
    return sparse.HostEmbedding(table)


def assign_rate(optimizer):
    optimizer.learning_rate = 0.03


def plateau(optimizer):
    callback = schedules.ReduceOnPlateau(factor=0.3, patience=0, optimizer=optimizer)
    assert [callback.step(1.0), callback.step(1.0)] == [False, True]


def installed(seed):
    ms_optim.install()
    try:
        return Run(nn.Momentum(weights(seed), np.linspace(0.1, 0.01, 9).tolist(), 0.9))
    finally:
        ms_optim.uninstall()


def torch_style(seed):
    def change(optimizer):
        optimizer.param_groups[1].update(lr=0.03, betas=(0.5, 0.9))

    return Run(ms_optim.torch_style.AdamW(groups(seed, {"lr": 0.2}, {}), lr=0.1), change)


def small(seed, dtype=ms.float32, **options):
    return Run(ms_optim.AdamW(weights(seed, [(4096,)], dtype), 0.01, **options))


def with_rates(rate, first, second, midway):
    return lambda seed: Run(ms_optim.Momentum(groups(seed, first, second), rate, 0.9), midway)


FALLING = schedules.linear(0.1, 0.01, 10)
OF_FORMAT_1 = {
    "adam": lambda seed: Run(ms_optim.Adam(weights(seed), 0.1, use_amsgrad=True)),
    "int8": lambda seed: small(seed, state_dtype="int8"),
    "bfloat16": lambda seed: small(seed, state_dtype="bfloat16"),
    "assigned_rate": with_rates(0.1, {}, {}, assign_rate),
    "assigned_groups": with_rates(0.1, {"lr": 0.2}, {"lr_scale": 0.5}, assign_rate),
    "assigned_schedule": with_rates(FALLING, {"lr": 0.2}, {"lr_scale": 0.5}, assign_rate),
    "assigned_mixed": with_rates(0.1, {"lr": FALLING}, {"lr": [0.3, 0.2]}, assign_rate),
    "plateau_groups": with_rates(0.1, {"lr": FALLING}, {"lr": 0.2}, plateau),
    "plateau_list": with_rates([0.1, 0.08, 0.06, 0.05], {"lr": 0.2}, {}, plateau),
    "lbfgs": lambda seed: ClosureRun(ms_optim.LBFGS(weights(seed), 0.2, max_iter=2)),
    "lazy_adam": lambda seed: TableRun(seed, embedding(seed), lambda p: ms_optim.LazyAdam(p, 0.1)),
    "table_adamw": lambda seed: TableRun(
        seed, embedding(seed), lambda p: for_tables(ms_optim.AdamW)(p, 0.1, clip_norm=0.5)
    ),
    "table_accumulated": lambda seed: TableRun(
        seed, embedding(seed), lambda p: for_tables(ms_optim.Adagrad)(p, accumulate=BEFORE)
    ),
    "host_table": lambda seed: TableRun(
        seed, host_embedding(seed), lambda p: for_tables(ms_optim.AdamW)(p, 0.1)
    ),
}
OF_FORMAT_2 = {
    **OF_FORMAT_1,
    "compact": lambda seed: small(
        seed, ms.float16, state_dtype="int8", master_bits=24, compact_checkpoints=True
    ),
    "installed": installed,
    "torch_style": torch_style,
}


def before(run):
    for number in range(BEFORE):
        if number == 2 and run.midway:
            run.midway(run.optimizer)
        run.step(number)


def after(run):
    for number in range(BEFORE, 2 * BEFORE if isinstance(run, TableRun) else BEFORE + AFTER):
        run.step(number)
    return run.result()


def sharded(seed):
    given = groups(seed, {"lr": 0.2}, {"lr_scale": 0.5})
    return Run(ms_optim.Adam(given, FALLING, ema=0.5, shard=True), assign_rate)


def row_table(seed):
    return sparse.HostTable(normal((ROWS, WIDTH), seed), sparse.RowAdagrad, learning_rate=0.1)


def update_rows(table, number):
    table.update([number % ROWS, 1, 1], normal((3, WIDTH), number))
    return table.weights.copy()


def kge(folder, *arguments):
    command = [sys.executable, "-m", "ms_optim", "kge", *arguments]
    subprocess.run(command, cwd=folder, check=True)


def record_shards(folder):
    """On each of two ranks."""
    ms.communication.init()
    before(run := sharded(0))
    ms_optim.save_shards(folder / "shards", run.optimizer)
    result = after(run)
    if ms.communication.get_rank() == 0:
        np.save(folder / "shards.npy", result)


def record_knowledge_graph(folder, can_resume):
    (folder / "toy.txt").write_text("".join(line.replace(" ", "\t") + "\n" for line in TRIPLES))
    flags = ["--model", "ComplEx", "--data_path", ".", *KGE_DATA, "--hidden_dim", "4"]
    flags += ["--batch_size", "4", "--neg_sample_size", "2", "--lr", "0.1"]
    kge(folder, "train", *flags, "--max_step", "40", "--save_emb", "save")
    if can_resume:
        kge(folder, "train", *flags, "--max_step", "20", "--checkpoint_interval", "20")


def record(folder):
    is_second = hasattr(ms_optim, "torch_style")
    expected = {}
    for name, build in (OF_FORMAT_2 if is_second else OF_FORMAT_1).items():
        before(run := build(0))
        ms.save_checkpoint(run.saved(), str(folder / f"{name}.ckpt"))
        expected[name] = after(run)
    update_rows(table := row_table(0), 0)
    np.savez(folder / "row_table.npz", **table.state_dict())
    np.savez(folder / "expected.npz", row_table=update_rows(table, 1), **expected)
    ranks = ["msrun", "--worker_num=2", "--local_worker_num=2", "--join=True", "--log_dir=logs"]
    subprocess.run([*ranks, __file__, str(folder)], check=True)
    (folder / "kge").mkdir()
    record_knowledge_graph(folder / "kge", can_resume=is_second)


if __name__ == "__main__":
    ms.set_device("CPU")
    target = Path(sys.argv[1]).resolve()
    target.mkdir(exist_ok=True)
    (record_shards if "MS_ROLE" in os.environ else record)(target)
