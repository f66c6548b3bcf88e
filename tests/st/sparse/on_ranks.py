"""What ranks do with tables. In a single process, the same functions give the values to expect."""

import copy
import itertools
import os
import tracemalloc
from pathlib import Path

import mindspore as ms
import numpy as np
import psutil
from mindspore import nn

import ms_optim
from ms_optim import sparse
from ms_optim.engine.ranks.job import ranks_met
from ms_optim.support.files import write_atomically
from tests import support
from tests.st.engine.ranks.cases import failure_of

ROWS, BATCH, STEPS = 41, 12, 6
CUTS = {1: [], 2: [5], 3: [2, 6]}  # The ranks' batches differ in size.
RULES = {"LazyAdam": ms_optim.LazyAdam, "SGD": ms_optim.SGD, "RowAdagrad": sparse.RowAdagrad}


def first_weights(width):
    return np.random.default_rng(0).normal(size=(ROWS, width)).astype(np.float32)


def embedding_of(kind, rule="LazyAdam", width=4, rate=0.05):
    weights = first_weights(width)
    if kind == "device":
        return sparse.Embedding(ROWS, width, embedding_table=weights, padding_idx=3)
    if kind == "host":
        table = sparse.HostTable(weights, RULES[rule], learning_rate=rate)
    else:
        table = sparse.DividedTable(
            weights.shape, RULES[rule], first_rows=weights.__getitem__, learning_rate=rate
        )
    return sparse.HostEmbedding(table, padding_idx=3)


class Loss(nn.Cell):
    """Two lookups. The ranks' losses average, or without `mean` add up, to the batch's."""

    def __init__(self, embedding, tied=False, mean=True, second=None):
        super().__init__()
        width = embedding.embedding_size
        self.embedding, self.factor = embedding, (ranks_met().count if mean else 1) / BATCH
        self.head = nn.Dense(width, ROWS, ms.Tensor(first_weights(width)[::-1] / width), "zeros")
        self.second = embedding_of(second, width=width) if second else embedding
        if tied:
            self.head.weight = embedding.embedding_table

    def construct(self, ids, targets):
        outputs = self.head(self.embedding(ids).sum(1) * self.second(ids[:, 0]))
        return ((outputs - targets) ** 2).sum() * (self.factor / ROWS)


def batch(step, poisoned_step=None):
    """This rank's part. In step 1 all rows have one owner, and only the last rank is poisoned."""
    generator, ranks = np.random.default_rng(step), ranks_met()
    ids = generator.integers(ROWS, size=(BATCH, 3), dtype=np.int32)
    ids -= ids % 6 if step == 1 else 0
    targets = generator.normal(size=(BATCH, ROWS)).astype(np.float32)
    if step == poisoned_step:
        targets[-1, 0] = np.inf
    return [ms.Tensor(np.split(each, CUTS[ranks.count])[ranks.own]) for each in (ids, targets)]


def built(kind, rule="LazyAdam", width=4, tied=False, mean=True, second=None, **options):
    loss = Loss(embedding_of(kind, rule, width), tied, mean, second)
    tables, others = sparse.split(loss.trainable_params())
    groups = [{"params": tables, "rule": RULES[rule]}, {"params": others}]
    return loss, ms_optim.SGD(groups, learning_rate=0.05, **options)


def outcome(loss, optimizer):
    embedding = loss.embedding.set_train(False)
    found = {"rows": embedding(ms.Tensor(np.arange(ROWS))).asnumpy()}
    found |= {"bias": loss.head.bias.asnumpy(), "steps": optimizer.global_step.asnumpy()}
    found["second rows"] = loss.second(ms.Tensor(np.arange(ROWS))).asnumpy()
    if isinstance(embedding, sparse.HostEmbedding):
        found["table steps"] = np.array(embedding.table.step)
    if "grad_norm" in optimizer._engine.scalars:
        found["norm"] = optimizer.grad_norm.asnumpy()
    return found


def train(kind, mode, poisoned_step=None, mean=True, stock=False, **options):
    ms.set_context(mode=support.MODES[mode])
    ms.set_auto_parallel_context(gradients_mean=mean)
    if poisoned_step is not None:
        options["loss_scale"] = ms_optim.DynamicLossScale(1024.0)
    loss, optimizer = built(kind, mean=mean, **options)
    step = (nn.TrainOneStepCell if stock else ms_optim.TrainStep)(loss, optimizer).set_train()
    for number in range(STEPS):
        step(*batch(number, poisoned_step))
    ms.set_context(mode=ms.PYNATIVE_MODE)
    found = outcome(loss, optimizer)
    if options.get("statistics"):
        numbers = optimizer.statistics()[loss.embedding.handle.name]
        found["statistics"] = np.array([numbers.weight_norm, numbers.update_norm])
    return found


def train_with_model(kind, mode):
    ms.set_context(mode=support.MODES[mode])
    loss, optimizer = built(kind)
    batches = [[each.asnumpy() for each in batch(number)] for number in range(STEPS)]
    data = ms.dataset.NumpySlicesDataset(tuple(map(np.stack, zip(*batches))), shuffle=False)
    ms.Model(loss, optimizer=optimizer).train(1, data)
    ms.set_context(mode=ms.PYNATIVE_MODE)
    return outcome(loss, optimizer)


def train_with_the_mode_set_late(kind):
    was = ms.get_auto_parallel_context("parallel_mode")
    ms.set_auto_parallel_context(parallel_mode="stand_alone")
    loss, optimizer = built(kind)
    ms.set_auto_parallel_context(parallel_mode=was)
    step = ms_optim.TrainStep(loss, optimizer)
    for number in range(STEPS):
        step(*batch(number))
    return outcome(loss, optimizer)


def train_by_hand(kind, reduces, mode_is_set=True, jit=False):
    """`reduces` is "all", "dense" for all but the handle, or "op" for all with AllReduce."""
    ranks = ranks_met()
    if not mode_is_set:
        ms.reset_auto_parallel_context()
    loss, optimizer = built(kind, clip_norm=0.5)
    differentiate = ms.grad(loss, None, optimizer.parameters)
    reducer, skipped = nn.Identity(), int(reduces == "dense")
    if ranks.count > 1 and reduces == "op":
        reducer = lambda gradients: [ms.ops.AllReduce()(x) / ranks.count for x in gradients]  # noqa: E731
    elif ranks.count > 1:
        reducer = nn.DistributedGradReducer(optimizer.parameters[skipped:], mean=True)

    def step(ids, targets):
        gradients = differentiate(ids, targets)
        return optimizer(gradients[:skipped] + tuple(reducer(gradients[skipped:])))

    step = ms.jit(step) if jit else step
    for number in range(STEPS):
        step(*batch(number))
    return outcome(loss, optimizer)


def train_apart():
    """With no mode and no reducer, each rank trains a table of its own."""
    ms.reset_auto_parallel_context()
    embedding = sparse.Embedding(3, 1, embedding_table="zeros")
    step = ms_optim.TrainStep(embedding, ms_optim.SGD(embedding.trainable_params(), 1.0))
    step(ms.Tensor([ranks_met().own]))
    return embedding.embedding_table.asnumpy().ravel().tolist()


def step_by_hand(kind):
    """`row_gradients`, for an update of one's own. Rank 0 looks nothing up."""
    embedding, ranks = embedding_of(kind, "SGD", 1, 1.0), ranks_met()
    ids = ms.Tensor(np.array([0, 1, 1][: 3 * ranks.own and 3], np.int32))
    (gradient,) = ms.grad(lambda: embedding(ids).sum(), None, [embedding.handle])()
    embedding.table.update(*embedding.row_gradients(gradient))
    return (embedding.table.gather([0, 1, 2]) - first_weights(1)[:3]).ravel().tolist()


def resume(load=None, save=None, first=0, last=3, kind="divided"):
    """Three steps leave a window open."""
    loss, optimizer = built(kind, accumulate=2)
    if load:
        ms_optim.load_shards(load, optimizer, loss)
    step = ms_optim.TrainStep(loss, optimizer)
    for number in range(first, last):
        step(*batch(number))
    if save:
        ms_optim.save_shards(save, optimizer, loss)
    return outcome(loss, optimizer)


def update_directly(load=None, save=None, first=0, last=3, rows=ROWS):
    table = sparse.DividedTable((rows, 4), ms_optim.LazyAdam, learning_rate=0.1)
    if load:
        table.load(load)
    for number in range(first, last):
        ids, targets = (each.asnumpy() for each in batch(number))
        ids = ids[:, 0] % rows
        table.update(ids, table.gather(ids) - targets[:, :4])
    if save:
        table.save(save)
    return {"rows": table.gather(np.arange(rows)), "steps": np.array(table.step)}


def save_for_ever(folder):
    """After each save, a rank writes its process id and the step beside the folder."""
    loss, optimizer = built("divided", second="device")
    step, note = (
        ms_optim.TrainStep(loss, optimizer),
        Path(folder).with_suffix(f".{ranks_met().own}"),
    )
    for number in itertools.count():
        step(*batch(number))
        ms_optim.save_shards(folder, optimizer, loss)
        write_atomically(note, f"{os.getpid()} {number + 1}".encode())


def memory(folder, rows=1 << 19, width=32):
    """Shares of the whole table with Adagrad's state: that a rank keeps, and that saving adds."""
    whole, process = 2 * 4 * rows * width, psutil.Process()

    def build(rows):
        def ones(ids):
            return np.ones((len(ids), width), np.float32)

        table = sparse.DividedTable((rows, width), ms_optim.Adagrad, first_rows=ones)
        return sparse.HostEmbedding(table)

    build(8).table.update([0], np.ones((1, width)))
    before = process.memory_info().rss
    table = build(rows).table
    held = process.memory_info().rss - before
    tracemalloc.start()
    table.save(folder)
    table.load(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {"held": held / whole, "saving and loading": peak / whole}


def misuse(folder):
    """Each failure, and then proof that the ranks are still in step and the table whole."""
    own, folder = ranks_met().own, Path(folder)
    loss, optimizer = built("divided")
    table, before = loss.embedding.table, outcome(loss, optimizer)
    update_directly(save=folder / "damaged")
    if own == 0:
        path = next((folder / "damaged").glob("*/rank-1-*"))
        path.write_bytes(path.read_bytes().replace(b"NUMPY", b"NUMPI"))
        first_weights(4).tofile(folder / "mapped")
    ranks_met().barrier("damaging a shard")
    found = {
        "bad id": failure_of(table.gather, [ROWS * own]),
        "other call": failure_of(table.gather, [0])
        if own
        else failure_of(table.update, [0], np.ones((1, 4))),
        "other shape": failure_of(sparse.DividedTable, (9 + own, 2), ms_optim.SGD),
        "other rate": failure_of(sparse.DividedTable, (9, 2), ms_optim.SGD, learning_rate=own + 1),
        "damaged": failure_of(table.load, folder / "damaged"),
        "read": failure_of(lambda: loss.embedding.embedding_table.asnumpy()),
        "save a Cell": failure_of(ms.save_checkpoint, loss, str(folder / f"{own}.ckpt")),
        "save a list": failure_of(
            ms.save_checkpoint, list(loss.get_parameters()), str(folder / f"{own}.ckpt")
        ),
        "copy": failure_of(copy.deepcopy, loss),
    }
    mapped = np.memmap(folder / "mapped", np.float32, "r+", shape=(ROWS, 4))
    for name, weights, rate in (("one file", mapped, 1), ("host rate", mapped.copy(), 1 + own)):
        on_host = Loss(
            sparse.HostEmbedding(sparse.HostTable(weights, ms_optim.SGD, learning_rate=rate))
        )
        step = ms_optim.TrainStep(on_host, ms_optim.SGD(on_host.trainable_params(), 0.1))
        found[name] = failure_of(step, *batch(0))
    unlike = sparse.Embedding(ROWS, 4, embedding_table=first_weights(4) + own)
    step = ms_optim.TrainStep(unlike, ms_optim.SGD(unlike.trainable_params(), 0.1))
    found["other weights"] = failure_of(step, batch(0)[0])
    ms.set_context(mode=ms.GRAPH_MODE)
    found["no ids in a graph"] = (
        loss.embedding(ms.Tensor(np.zeros(own, np.int32))).asnumpy().tolist()
    )
    found["bad id in a graph"] = failure_of(
        lambda: loss.embedding(ms.Tensor([ROWS * own])).asnumpy()
    )
    ms.set_context(mode=ms.PYNATIVE_MODE)
    found["is whole"] = np.array_equal(before["rows"], outcome(loss, optimizer)["rows"])
    ms.set_auto_parallel_context(parallel_mode="stand_alone")
    found["no mode"] = failure_of(lambda: ms_optim.TrainStep(*built("divided"))(*batch(0)))
    found["reduced by hand"] = failure_of(train_by_hand, "device", "op", mode_is_set=False)
    return found
