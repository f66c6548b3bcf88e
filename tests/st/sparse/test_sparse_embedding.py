"""Sparse embeddings inside whole training steps."""

import copy
import gc
import subprocess
import sys
import weakref

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim import sparse
from tests import support

ROWS, WIDTH = 12, 5
START, DENSE = support.random_arrays([(ROWS, WIDTH), (WIDTH,)])
BOTH_MODES = support.paths(("pynative", "fused"), ("graph", "fused"))
ALL_PATHS = support.paths(
    *((mode, backend) for mode in support.MODES for backend in support.BACKENDS)
)


class Loss(nn.Cell):
    """Three lookups, two of them alike, and a dense weight."""

    def __init__(self, embedding=None):
        super().__init__()
        self.embedding = (
            sparse.Embedding(ROWS, WIDTH, embedding_table=START) if embedding is None else embedding
        )
        self.weight = support.parameter(DENSE, "weight")

    def construct(self, pairs, singles, scale):
        fit = ((self.embedding(pairs) * self.weight).sum(-1) - 1) ** 2
        return (
            fit.sum()
            + (self.embedding(singles) * scale).sum()
            + (self.embedding(singles) * scale).sum()
        )


def dense_twin():
    return Loss(nn.Embedding(ROWS, WIDTH, embedding_table=support.tensor(START)))


def batch(number, scale=0.5):
    generator = np.random.default_rng(number)
    ids = (
        ms.Tensor(generator.integers(ROWS - 1, size=shape), ms.int32) for shape in ((2, 2), (2,))
    )
    return *ids, support.tensor(scale)


def train(net, optimizer, batches):
    step = ms_optim.TrainStep(net, optimizer)
    for each in batches:
        step(*each)
    return support.values([net.embedding.embedding_table, net.weight])


def train_with_torch(steps, build_sparse, build_dense):
    import torch

    table, weight = (torch.nn.Parameter(torch.tensor(each)) for each in (START, DENSE))
    optimizers = build_sparse([table]), build_dense([weight])
    for number in range(steps):
        pairs, singles = (
            torch.nn.functional.embedding(torch.tensor(ids.asnumpy()), table, sparse=True)
            for ids in batch(number)[:2]
        )
        ((((pairs * weight).sum(-1) - 1) ** 2).sum() + singles.sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [table.detach().numpy(), weight.detach().numpy()]


def sparse_adam_and_sgd(steps):
    import torch

    return train_with_torch(
        steps, lambda p: torch.optim.SparseAdam(p, lr=0.05), lambda p: torch.optim.SGD(p, lr=0.01)
    )


def lazy_adam_and_sgd(net, **options):
    tables, others = sparse.split(net.trainable_params())
    groups = [{"params": tables}, {"params": others, "rule": ms_optim.SGD, "lr": 0.01}]
    return ms_optim.LazyAdam(groups, 0.05, **options)


@ALL_PATHS
def test_lazy_adam_matches_torch_under_model_train(mode, backend):
    net, columns = Loss(), zip(*(support.values(batch(number)) for number in range(20)))
    data = ms.dataset.NumpySlicesDataset(tuple(map(np.stack, columns)), shuffle=False)
    optimizer = lazy_adam_and_sgd(net, backend=backend)
    ms.Model(net, optimizer=optimizer).train(1, data)
    weights = support.values([net.embedding.embedding_table, net.weight])
    support.assert_close(weights, sparse_adam_and_sgd(20))
    assert f"12 rows of 5; {backend}; LazyAdam, lr 0.05, 480 state bytes" in optimizer.explain()


@BOTH_MODES
def test_beside_a_stock_optimizer_and_twice_in_one_graph(mode, backend):
    class TwoSteps(nn.Cell):
        def __init__(self):
            super().__init__(auto_prefix=False)
            self.net = Loss()
            tables, others = sparse.split(self.net.trainable_params())
            self.rows = ms_optim.LazyAdam(tables, 0.05, backend=backend)
            self.dense = nn.SGD(others, 0.01)
            self.gradients = ms.grad(self.net, None, ms.ParameterTuple(tables + others))

        def construct(self, *inputs):
            for first in (0, 3):
                gradients = self.gradients(*inputs[first : first + 3])
                self.rows(gradients[:1])
                self.dense(gradients[1:])
            return self.net.embedding(ops.arange(ROWS)), self.net.weight * 1

    support.assert_close(support.values(TwoSteps()(*batch(0), *batch(1))), sparse_adam_and_sgd(2))


@ALL_PATHS
def test_repeats_across_lookups_are_summed_first(mode, backend):
    """Case 13 of the known faults."""

    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.table = sparse.Embedding(3, 1, embedding_table="ones")

        def construct(self, first, second):
            return (self.table(first)[:, 0] * ms.Tensor([1.0, 2.0])).sum() + 3 * self.table(
                second
            ).sum()

    net = Net()
    settings = {"accum": 0, "learning_rate": 0.1, "eps": 1e-10, "eps_in_root": False}
    optimizer = ms_optim.Adagrad(net.trainable_params(), backend=backend, **settings)
    nn.TrainOneStepCell(net, optimizer)(ms.Tensor([0, 2]), ms.Tensor([0]))
    outcome = support.values([net.table.embedding_table, optimizer.accum[0]])
    support.assert_close(outcome, [[[0.9], [1], [0.9]], [[16], [0], [4]]], 1e-6)


OPTIONS = {
    "schedule": lambda: {"learning_rate": [0.3, 0.1, 0.2], "maximize": True},
    "stock schedule": lambda: {"learning_rate": nn.ExponentialDecayLR(0.3, 0.5, 1)},
    "accumulate": lambda: {"accumulate": 2, "loss_scale": 8.0},
    "all safeguards": lambda: {
        "accumulate": 2,
        "clip_norm": 1.0,
        "loss_scale": ms_optim.DynamicLossScale(1024, 2),
    },
}


@BOTH_MODES
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, marks=() if case.startswith("all") else pytest.mark.full)
        for case in OPTIONS
    ],
)
def test_options_act_as_on_a_dense_table(case, mode, backend):
    """Adagrad leaves a row with a zero gradient alone, so its sparse and dense forms agree."""
    overflows = case == "all safeguards"
    batches = [batch(number, np.inf if overflows and number == 2 else 0.5) for number in range(8)]
    outcomes = []
    for net, build in ((Loss(), ms_optim.Adagrad), (dense_twin(), ms_optim.Adagrad)):
        optimizer = build(
            net.trainable_params(), **{"learning_rate": 0.3, **OPTIONS[case]()}, backend=backend
        )
        outcomes.append(train(net, optimizer, batches) + support.values(optimizer.accum))
        if overflows:
            assert optimizer.skipped_steps.asnumpy() == 1
            outcomes[-1] += support.values([optimizer.grad_norm])
    support.assert_close(*outcomes)


@BOTH_MODES
def test_a_lookup_in_a_branch_or_a_loop_and_a_table_not_looked_up(mode, backend):
    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.first = sparse.Embedding(4, 1, embedding_table="zeros")
            self.second = sparse.Embedding(4, 1, embedding_table="zeros")

        def construct(self, ids, times):
            total = ms.Tensor(0.0) * times
            if times > 2:
                total = total + 10 * self.second(ids).sum()
            while times > 0:
                total, times = total + self.first(ids).sum(), times - 1
            return total

    net = Net()
    optimizer = ms_optim.SGD(net.trainable_params(), 1, backend=backend)
    step = nn.TrainOneStepCell(net, optimizer)
    step(ms.Tensor([1]), ms.Tensor(2.0))
    step(ms.Tensor([2]), ms.Tensor(3.0))
    first, second = support.values([net.first.embedding_table, net.second.embedding_table])
    assert (first.ravel().tolist(), second.ravel().tolist()) == ([0, -2, -3, 0], [0, 0, -10, 0])


@BOTH_MODES
@pytest.mark.parametrize("wrong", [ROWS, pytest.param(-1, marks=pytest.mark.full)])
def test_an_id_out_of_range_is_an_error_and_writes_nothing(wrong, mode, backend):
    net = Loss()
    optimizer = ms_optim.LazyAdam(net.trainable_params(), backend=backend)
    before, (pairs, _, scale) = support.state_of(optimizer), batch(0)
    with pytest.raises((IndexError, RuntimeError), match=f"got {wrong}"):
        train(net, optimizer, [(pairs, ms.Tensor([0, wrong], ms.int32), scale)])
    support.assert_same(support.values([net.embedding.embedding_table, net.weight]), [START, DENSE])
    support.assert_same(support.state_of(optimizer), before)


def test_a_graph_takes_no_ids_but_not_ids_of_dynamic_shape():
    ms.set_context(mode=ms.GRAPH_MODE)
    embedding = sparse.Embedding(2, 1, embedding_table="zeros")
    step = nn.TrainOneStepCell(embedding, ms_optim.LazyAdam(embedding.trainable_params()))
    step(ms.Tensor(np.zeros(0, np.int32)))
    assert not embedding.embedding_table.asnumpy().any()
    step.set_inputs(ms.Tensor(shape=[None], dtype=ms.int32))
    with pytest.raises(ValueError, match="dynamic shapes"):
        step(ms.Tensor([1], ms.int32))


@pytest.mark.parametrize("host", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_step_under_jit(host, backend):
    net = on_the_host(backend=backend) if host else Loss()
    optimizer = lazy_adam_and_sgd(net, backend=backend)
    differentiate = ms.grad(net, None, optimizer.parameters)

    @ms.jit
    def step(pairs, singles, scale):
        return optimizer(differentiate(pairs, singles, scale))

    for number in range(3):
        step(*batch(number))
    weights = support.values([net.embedding.embedding_table, net.weight])
    support.assert_close(weights, sparse_adam_and_sgd(3))


def on_the_host(**options):
    table = sparse.HostTable(START.copy(), ms_optim.LazyAdam, learning_rate=0.05, **options)
    return Loss(sparse.HostEmbedding(table))


@BOTH_MODES
def test_a_host_table_trains_as_one_on_the_device(mode, backend):
    net = on_the_host(backend=backend)
    optimizer = ms_optim.SGD(net.trainable_params(), 0.01, loss_scale=4.0, backend=backend)
    support.assert_close(train(net, optimizer, map(batch, range(20))), sparse_adam_and_sgd(20))


def test_evaluating_and_saving_wait_for_a_host_table(mode, tmp_path, monkeypatch):
    embedding, ids = on_the_host(staleness=5).embedding, ms.Tensor([0])
    table, late = embedding.table, []
    monkeypatch.setattr(table._backlog, "submit", lambda apply, *each: late.append((apply, each)))

    def shorten_to(length):
        while len(late) > length:
            apply, arguments = late.pop(0)
            apply(*arguments)

    monkeypatch.setattr(table._backlog, "shorten_to", shorten_to)
    table.update([0], np.ones((1, WIDTH)))
    support.assert_close(embedding.set_train(True)(ids).asnumpy(), START[:1])
    support.assert_close(embedding.set_train(False)(ids).asnumpy(), START[:1] - 0.05)
    table.update([0], np.ones((1, WIDTH)))
    ms.save_checkpoint(embedding, str(tmp_path / "a.ckpt"))
    saved = ms.load_checkpoint(str(tmp_path / "a.ckpt"))["embedding.embedding_table"]
    support.assert_close(saved.asnumpy()[:1], START[:1] - 0.1)


@BOTH_MODES
@pytest.mark.parametrize(
    "way", ["file", "host file", pytest.param("state_dict", marks=pytest.mark.full)]
)
def test_resumes_bit_for_bit(way, mode, backend, tmp_path):
    def build():
        net = on_the_host() if way == "host file" else Loss()
        optimizer = ms_optim.Adam(net.trainable_params(), [0.3, 0.2, 0.1], backend=backend)
        return ms_optim.TrainStep(net, optimizer)

    first, second, path = build(), build(), str(tmp_path / "step.ckpt")
    for number in range(2):
        first(*batch(number))
    if way == "state_dict":
        second.network.load_state_dict(first.network.state_dict())
        second.optimizer.load_state_dict(first.optimizer.state_dict())
    else:
        ms.save_checkpoint(first, path)
        assert ms.load_param_into_net(second, ms.load_checkpoint(path)) == ([], [])
    for number in range(2, 5):
        first(*batch(number))
        second(*batch(number))
    support.assert_same(*(support.values(list(step.get_parameters())) for step in (first, second)))


def test_resumes_the_checkpoint_of_a_dense_stock_embedding(tmp_path):
    stock, net, path = dense_twin(), Loss(), str(tmp_path / "stock.ckpt")
    step = nn.TrainOneStepCell(stock, nn.LazyAdam(stock.trainable_params()))
    step(*batch(0))
    ms.save_checkpoint(step, path)
    optimizer = ms_optim.LazyAdam(net.trainable_params())
    optimizer.load_state_dict(ms.load_checkpoint(path))
    support.assert_same(support.values(optimizer.moment2), support.values(step.optimizer.moment2))


NO_DENSE_GRADIENT = """
import sys
import mindspore as ms, numpy as np, ms_optim
ms.set_context(mode=int(sys.argv[1]))

def peak_after_training(rows):
    embedding = ms_optim.sparse.Embedding(rows, 64, embedding_table=np.zeros((rows, 64), "f4"))
    step = ms.nn.TrainOneStepCell(embedding, ms_optim.LazyAdam(embedding.trainable_params()))
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")
    before = memory("VmRSS")
    step(ms.Tensor([1, rows - 1])).asnumpy()
    assert embedding.embedding_table.asnumpy()[-1].all()
    return memory("VmHWM") - before

def memory(name):
    return 1024 * int(open("/proc/self/status").read().split(name + ":")[1].split()[0])

peak_after_training(4)
print(peak_after_training(2_000_000))
"""


@pytest.mark.skipif(support.DEVICE != "CPU", reason="about the host's memory")
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
@pytest.mark.parametrize("name", ["graph", pytest.param("pynative", marks=pytest.mark.full)])
def test_no_dense_gradient_is_made(name, tmp_path):
    """A step on a table of 512 MB takes far less than that."""
    script = tmp_path / "peak.py"
    script.write_text(NO_DENSE_GRADIENT)
    command = [sys.executable, script, str(support.MODES[name])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout.split()[-1]) < 128e6


def test_gradients_of_your_own(mode):
    net = Loss()
    [gradient] = ms.grad(net, None, ms.ParameterTuple([net.embedding.handle]))(*batch(0))
    twin = dense_twin()
    [expected] = ms.grad(twin, None, ms.ParameterTuple([twin.embedding.embedding_table]))(*batch(0))
    ids, rows = net.embedding.row_gradients(gradient * 0.5)
    summed = np.zeros_like(START)
    np.add.at(summed, ids, rows)
    support.assert_close([summed], [expected.asnumpy() * 0.5])
    with pytest.raises(RuntimeError, match="used once"):
        net.embedding.row_gradients(gradient)


def test_a_gradient_that_was_never_applied_is_forgotten():
    net = Loss()
    optimizer = lazy_adam_and_sgd(net)
    ms.grad(net, None, optimizer.parameters)(*batch(99))
    support.assert_close(train(net, optimizer, [batch(0)]), sparse_adam_and_sgd(1))
    for _ in range(32):
        optimizer((None, None))
    assert not net.embedding._mailbox._letters


def test_a_gradient_holds_1023_lookups():
    embedding = sparse.Embedding(1, 1, embedding_table=0)
    optimizer = ms_optim.SGD(embedding.trainable_params(), 1)
    differentiate = ms.grad(embedding, None, optimizer.parameters)
    optimizer([sum(differentiate(ms.Tensor([0]))[0] for _ in range(1023))])
    assert embedding.embedding_table.asnumpy().item() == -1023


def test_too_many_lookups_are_an_error():
    embedding = sparse.Embedding(1, 1)
    ids, zeros = np.zeros(1, np.int64), np.zeros((1, 1), np.float32)
    tickets = sum(embedding._mailbox.post(ids, zeros, zeros) for _ in range(1025))
    with pytest.raises(RuntimeError, match="at most 1023 lookups"):
        embedding.row_gradients(tickets)


def test_padding_frozen_tables_and_missing_gradients_stay_as_they_are():
    net = Loss(sparse.Embedding(ROWS, WIDTH, embedding_table=START, padding_idx=2))
    optimizer = ms_optim.LazyAdam(net.trainable_params(), 0.1, weight_decay=0.1)
    inputs = ms.Tensor([[2, 1], [2, 2]]), ms.Tensor([2]), support.tensor(1)
    table, _ = train(net, optimizer, [inputs])
    assert not table[2].any() and (table[1] != START[1]).all()
    gradients = ms.grad(net, None, optimizer.parameters)(*inputs)
    optimizer(
        (None, gradients[1])
        if optimizer.parameters[0] is net.embedding.handle
        else (gradients[0], None)
    )
    net.embedding.handle.requires_grad = False
    optimizer(gradients)
    support.assert_same([net.embedding.embedding_table.asnumpy()], [table])


def test_row_adagrad_as_an_optimizer_and_a_table_added_later():
    net, later = Loss(), sparse.Embedding(2, 2, embedding_table=np.array([[1, 2], [5, 5]], "f4"))
    with pytest.raises(ValueError, match="sparse embeddings only, got the parameter 'weight'"):
        sparse.RowAdagrad(net.trainable_params())
    optimizer = sparse.RowAdagrad([net.embedding.handle], learning_rate=0.5)
    optimizer(ms.grad(net, None, optimizer.parameters)(*batch(0)))
    [accum] = support.values(optimizer.accum)
    optimizer.add_param_group({"params": later.trainable_params(), "lr": 0.1})
    weigh = support.tensor([[3, 4], [1, 0]])
    optimizer(
        ms.grad(lambda ids: later(ids) * weigh, None, optimizer.parameters)(ms.Tensor([0, 0]))
    )
    support.assert_close(
        support.values([later.embedding_table, *optimizer.accum]),
        [[[0.88906, 1.88906], [5, 5]], accum, [13, 0]],
    )
    assert accum.any()


def test_setting_the_rate_reaches_the_rows():
    embedding = sparse.Embedding(1, 1, embedding_table="zeros")
    optimizer = ms_optim.SGD(embedding.trainable_params(), 1)
    optimizer.learning_rate = 0.25
    nn.TrainOneStepCell(embedding, optimizer)(ms.Tensor([0]))
    assert embedding.embedding_table.asnumpy().item() == -0.25


def test_a_stock_optimizer_is_told_that_it_cannot_train_a_table():
    net = Loss()
    with pytest.raises(RuntimeError, match="outside ms_optim was given a sparse embedding"):
        step = nn.TrainOneStepCell(net, nn.Momentum(net.trainable_params(), 0.1, 0.9))
        for number in range(2):
            step(*batch(number))
        net.embedding.embedding_table.asnumpy()  # A GPU reports it here.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clip_value": 1.0}, "clip_value=1.0 does not work on the sparse embedding"),
        ({"state_dtype": "int8"}, "state_dtype='int8' does not work"),
        ({"ema": 0.9}, r"averaged\(\) would miss 'embedding.embedding_table'"),
        ({"grad_centralization": True}, "more than one row"),
    ],
)
def test_options_that_rows_cannot_honour_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ms_optim.LazyAdam(Loss().trainable_params(), **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"vocab_size": 0}, ValueError, "vocab_size must be at least 1, got 0"),
        ({"embedding_size": 2.0}, TypeError, "integer, got 2.0"),
        ({"padding_idx": 3}, ValueError, "below vocab_size, 3, got 3"),
        ({"embedding_table": START}, ValueError, r"shape \(3, 2\), got \(12, 5\)"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sparse.Embedding(**{"vocab_size": 3, "embedding_size": 2, **arguments})


@pytest.mark.parametrize("build", [Loss, on_the_host])
def test_a_deep_copy_trains_alone(build):
    net = build()
    twin = copy.deepcopy(net)
    support.assert_close(train(twin, lazy_adam_and_sgd(twin), [batch(0)]), sparse_adam_and_sgd(1))
    support.assert_same(support.values([net.embedding.embedding_table]), [START])


def test_a_table_is_freed_with_its_network():
    net = on_the_host()
    train(net, lazy_adam_and_sgd(net), [batch(0)])
    table = weakref.ref(net.embedding.table)
    del net
    gc.collect()
    assert table() is None
