"""Runs of `TrainStep` that send gradients by an exchange. Alone, they give the values to expect."""

from unittest import mock

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import ms_optim
from ms_optim.engine.ranks import job, messages
from tests import support
from tests.st.engine.ranks import cases
from tests.st.engine.ranks.cases import failure_of, place


class Run:
    """A network, its optimizer and its step, with this rank's part of each batch."""

    def __init__(self, name="AdamW", mode="pynative", seed=0, loss="mean", **options):
        ms.set_context(mode=support.MODES[mode])
        self.network, self.loss = cases.Network(seed), nn.MSELoss(loss)
        settings = {"learning_rate": 0.01, **options}
        weights = self.network.trainable_params()[:: settings.pop("order", 1)]
        frozen = settings.pop("frozen", None)
        for each in weights:
            each.requires_grad = each.name != frozen
        self.optimizer = getattr(ms_optim, name)(weights, **settings)
        self.step, self.calls = None, 0

    def batch(self):
        generator, (rank, ranks) = np.random.default_rng(self.calls), place()
        self.calls += 1
        words = generator.integers(cases.WORDS, size=(cases.BATCH, 8), dtype=np.int32)
        targets = generator.normal(size=(cases.BATCH, 3)).astype(np.float32)
        return [ms.Tensor(np.split(column, ranks)[rank]) for column in (words, targets)]

    def train(self, calls):
        self.step = self.step or ms_optim.TrainStep(self.network, self.optimizer, self.loss)
        for _ in range(calls):
            self.step(*self.batch())
        return self

    def gradients(self, batch):
        whole = nn.WithLossCell(self.network, self.loss)
        return ms.value_and_grad(whole, None, self.optimizer.parameters)(*batch)

    def reducer(self):
        weights = self.optimizer.parameters
        return nn.DistributedGradReducer(weights, mean=True) if place()[1] > 1 else tuple

    def train_by_hand(self, calls, reduce=None):
        reduce = reduce or self.reducer()
        for _ in range(calls):
            self.optimizer(reduce(self.gradients(self.batch())[1]))
        return self

    def outcome(self):
        return cases.outcome(self.optimizer)


def fit(calls=4, largest_message=1000, **arguments):
    """Small messages cut the larger tensors, and put the smaller ones into several buckets."""
    if arguments.get("loss") == "sum":
        ms.set_auto_parallel_context(gradients_mean=False)
    if arguments.get("loss_scale") == "dynamic":
        arguments["loss_scale"] = ms_optim.DynamicLossScale(1024, growth_interval=1)
    with mock.patch.object(messages, "LARGEST_MESSAGE", largest_message):
        return Run(**arguments).train(calls).outcome()


def fit_as_on_a_device():
    """Takes the padded route, with the ReduceScatter that the CPU lacks built from an AllReduce."""
    rank, ranks = place()

    def scattered(message):
        return ops.AllReduce()(message).reshape(ranks, -1)[rank]

    def padded(layer, parts):
        return job.reduce_scatter_padded(parts, layer.own)

    with (
        mock.patch.object(ops, "ReduceScatter", lambda: scattered),
        mock.patch.object(job.Ranks, "reduce_scatter", padded),
    ):
        return fit(shard=True, backend="primitive", calls=2)


def interrupted_windows(folder, shard):
    """Each window is met half open: by a save, a flush, a frozen layer and a direct call."""
    options = {"shard": shard, "accumulate": 3, "loss_scale": 8.0, "name": "Momentum"}
    first = Run(momentum=0.9, **options).train(2)
    ms_optim.save_shards(folder, first.optimizer)
    run = Run(seed=1, momentum=0.9, **options).train(1)
    ms_optim.load_shards(folder, run.optimizer)
    run.calls = first.calls
    run.train(3).optimizer.flush()
    run.train(1).network.layers[0].weight.requires_grad = False
    run.train(2).network.layers[0].weight.requires_grad = True
    run.train(2).optimizer([ops.zeros_like(each) for each in run.optimizer.parameters])
    state = run.train(1).optimizer.state_dict()
    run.train(1).optimizer.load_state_dict(state)
    return run.train(2).outcome()


class _Awkward(nn.Cell):
    """Has a recomputed layer that it uses twice, one that it leaves out, and keyword inputs."""

    def __init__(self):
        super().__init__()
        self.inner, self.unused = cases.Network(), nn.Dense(2, 2, "ones", "ones")
        self.inner.layers[0].recompute()

    def construct(self, words, targets):
        hidden = self.inner.layers[0](self.inner.embedding(words).sum(1))
        return {"loss": ((self.inner.layers(hidden) - targets) ** 2).mean()}


def awkward(mode):
    ms.set_context(mode=support.MODES[mode])
    network, batch = _Awkward(), Run(mode=mode).batch
    optimizer = ms_optim.SGD(network.trainable_params(), 0.01, weight_decay=0.1, shard=True)
    step = ms_optim.TrainStep(network, optimizer)
    for _ in range(2):
        words, targets = batch()
        step(words, targets=targets)
    return cases.outcome(optimizer)


def thawing(**options):
    """A layer that was frozen when the optimizer was built starts to train within a window."""
    run = Run(frozen="layers.0.weight", accumulate=2, clip_norm=0.5, **options).train(3)
    run.network.layers[0].weight.requires_grad = True
    return run.train(3).outcome()


def window_of_another_rank(folder):
    """Every rank saves within a window, and then loads rank 0's file."""
    run, path = Run(accumulate=2).train(1), f"{folder}/window.ckpt"
    if place()[0] == 0:
        ms.save_checkpoint(run.optimizer, path)
    job.ranks_of_job().barrier("waiting for the file")
    return failure_of(run.optimizer.load_state_dict, ms.load_checkpoint(path))


def sends(**arguments):
    """The elements that go into a sum over the ranks in each of four calls."""
    run, sent = Run(**arguments).train(0), []
    scatter, reduce = job.Ranks.reduce_scatter, nn.DistributedGradReducer.__call__

    def counting(function):
        def counted(owner, tensors):
            sent[-1] += sum(each.size for each in tensors if each is not None)
            return function(owner, tensors)

        return counted

    with (
        mock.patch.object(job.Ranks, "reduce_scatter", counting(scatter)),
        mock.patch.object(nn.DistributedGradReducer, "__call__", counting(reduce)),
    ):
        for _ in range(4):
            sent.append(0)
            run.train(1)
    return [each / sum(weight.size for weight in run.optimizer.parameters) for each in sent]


def _sliced(seed):
    """A shared tensor, and one whose rows lie on the ranks unevenly. Gradients grow by the row."""
    shared, rows = support.random_arrays([(4, 3), (6, 5)], seed)
    rank, ranks = place()
    rows = rows * np.arange(1, 7, dtype=np.float32)[:, None]
    return shared, np.split(rows, [1, 4][: ranks - 1])[rank]


def _with_slices(name, seed=0, **options):
    shared, own = _sliced(seed)
    weights = [support.parameter(shared, "shared"), support.parameter(own, "sliced")]
    weights[1].layerwise_parallel = True
    return getattr(ms_optim, name)(weights, **options)


def slices(folder, name, mode, **options):
    """The last rank's slice has an inf in the second step, and the run resumes from shards."""
    ms.set_context(mode=support.MODES[mode])
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.HYBRID_PARALLEL)
    optimizer = _with_slices(name, **options)
    for number in range(1, 5):
        if number == 4:
            ms_optim.save_shards(folder, optimizer)
            optimizer = _with_slices(name, seed=9, **options)
            ms_optim.load_shards(folder, optimizer)
        gradients = _sliced(number)
        if number == 2 and place()[0] == place()[1] - 1:
            gradients[1][-1, -1] = np.inf
        support.stepper(optimizer)(gradients)
    numbers = support.numbers([optimizer.grad_norm, optimizer.skipped_steps])
    return {"weights": support.values(optimizer.parameters), "numbers": numbers}


def refused_slices():
    late = cases.build("AdamW", shard=False)
    late.parameters[0].layerwise_parallel = True
    return {
        **{name: failure_of(_with_slices, name) for name in ("Muon", "AdaFactor", "Shampoo")},
        "shard": failure_of(_with_slices, "AdamW", shard=True),
        "LBFGS": failure_of(_with_slices("LBFGS").step, lambda: None),
        "late": failure_of(support.run, late, 1),
    }


def lbfgs(loss):
    """The closure reduces the gradients, and returns its rank's own loss."""
    ms.set_auto_parallel_context(gradients_mean=loss == "mean")
    run = Run("LBFGS", loss=loss, learning_rate=1.0, max_iter=4, line_search_fn="strong_wolfe")
    batch, weights = run.batch(), run.optimizer.parameters
    reduce = nn.DistributedGradReducer(weights) if place()[1] > 1 else tuple

    def closure():
        own, gradients = run.gradients(batch)
        return own, reduce(gradients)

    first = run.optimizer.step(closure)
    return {"weights": [*support.values(weights), first], "state": {}}


def broadcast(by_hand, **options):
    ms.set_auto_parallel_context(parameter_broadcast=place()[1] > 1)
    run = Run(seed=place()[0], **options)
    return (run.train_by_hand(2) if by_hand else run.train(2)).outcome()
