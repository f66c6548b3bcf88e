"""A sparse table is frozen, tied, grouped and clipped as the weight of `nn.Embedding` is."""

import copy
import pickle
import re

import mindspore as ms
import numpy as np
import pytest
from mindspore import amp, nn, ops

import ms_optim
from ms_optim import sparse
from ms_optim.config import optimizer_from_pipeline
from tests import support
from tests.support import near
from tests.table import every_row

FIRST = ms.Tensor([0], ms.int32)


def column(*numbers):
    return np.array(numbers, np.float32)[:, None]


def on_device(*rows):
    return sparse.Embedding(len(rows), 1, embedding_table=column(*rows))


def on_host(*rows, rate=0.1):
    return sparse.HostEmbedding(sparse.HostTable(column(*rows), ms_optim.SGD, learning_rate=rate))


both_kinds = pytest.mark.parametrize("kind", [on_device, on_host])


def rows_of(embedding):
    return embedding.embedding_table.asnumpy().ravel().tolist()


def fit(network, optimizer, **options):
    """One batch, of the id 0, under plain `Model`."""
    data = ms.dataset.NumpySlicesDataset((np.zeros((1, 1), np.int32),), shuffle=False)
    ms.Model(network, optimizer=optimizer, **options).train(1, data)


class Sum(nn.Cell):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding
        self.bias = support.parameter([0], "bias")

    def construct(self, ids):
        return self.embedding(ids).sum() + self.bias.sum()


class Tied(nn.Cell):
    def __init__(self):
        super().__init__()
        self.head = nn.Dense(1, 3, ms.Tensor(column(1, 2, 3)), has_bias=False)
        self.embedding = on_device(1, 2, 3)
        self.tie()

    def tie(self):
        self.head.weight = self.embedding.embedding_table

    def construct(self, ids):
        return self.head(self.embedding(ids)).sum()


class TiedInReverse(Tied):
    def tie(self):
        self.embedding.embedding_table = self.head.weight


class Untied(Tied):
    def tie(self):
        pass


class Direct(Sum):
    def __init__(self, kind=on_device):
        super().__init__(kind(1, 2, 3))

    def construct(self, ids):
        return ops.matmul(self.embedding(ids), self.embedding.embedding_table.T).sum()


class Subclass(sparse.Embedding):
    pass


class InAList(Sum):
    def __init__(self):
        super().__init__(on_device(1, 2, 3))
        self.tables = [self.embedding.embedding_table]

    def construct(self, ids):
        return (self.embedding(ids) * self.tables[0]).sum()


class Captured(Sum):
    def __init__(self):
        super().__init__(on_device(1, 2, 3))
        self.tables = {"words": self.embedding.embedding_table}
        self.embedding.embedding_table.requires_grad = True

    def construct(self, ids):
        return (self.embedding(ids) * self.tables["words"]).sum()


class AsAnAttribute(Sum):
    def __init__(self):
        super().__init__(on_device(1, 2, 3))
        self.table = self.embedding.embedding_table

    def construct(self, ids):
        return (self.embedding(ids) * self.table).sum()


DENSE_USES = {
    "tied": Tied,
    "in reverse": TiedInReverse,
    "direct": Direct,
    "of a subclass": lambda: Direct(lambda *rows: Subclass(3, 1, embedding_table=column(*rows))),
    "on the host": lambda: Direct(on_host),
    "in a list": InAList,
    "captured": Captured,
}


@pytest.mark.parametrize("use", DENSE_USES)
def test_a_table_gets_the_gradient_of_its_dense_uses(use, mode, backend):
    network = DENSE_USES[use]()
    fit(network, ms_optim.SGD(network.trainable_params(), 0.1, backend=backend))
    assert rows_of(network.embedding) == near([0.3, 1.9, 2.9])


def test_a_direct_use_counts_once_when_the_table_is_listed_too(mode):
    network = Direct()
    network.embedding.embedding_table.requires_grad = True
    fit(network, ms_optim.SGD(network.trainable_params(), 0.1))
    assert rows_of(network.embedding) == near([0.3, 1.9, 2.9])


def test_a_direct_use_in_a_jit_function_that_ran_before():
    network = Direct()
    optimizer = ms_optim.SGD(network.trainable_params(), 0.1)

    @ms.jit
    def forward(ids):
        return network(ids)

    assert forward(FIRST) == 6
    optimizer(ms.grad(forward, None, optimizer.parameters)(FIRST))
    assert rows_of(network.embedding) == near([0.3, 1.9, 2.9])


def test_a_step_can_assign_to_the_table_and_read_its_shape(mode):
    class Halving(nn.TrainOneStepCell):
        def construct(self, ids):
            self.optimizer(self.grad_no_sens(self.network, self.weights)(ids))
            table = self.network.embedding.embedding_table
            return ops.assign(table, table / 2)

    class Shaped(Sum):
        def construct(self, ids):
            return self.embedding(ids).sum() * self.embedding.embedding_table.shape[0]

    network = Shaped(on_device(1, 2))
    Halving(network, ms_optim.SGD(network.trainable_params(), 0.1, weight_decay=1.0))(FIRST)
    assert rows_of(network.embedding) == near([0.35, 1])


def test_two_sparse_embeddings_share_a_table(mode, backend):
    class Both(Sum):
        def __init__(self):
            super().__init__(on_device(1, 2))
            self.other = on_device(5, 5)
            self.other.embedding_table = self.embedding.embedding_table

        def construct(self, ids):
            return (self.embedding(ids) + self.other(ids) + self.other(ids + 1)).sum()

    network = copy.deepcopy(Both())
    fit(network, ms_optim.SGD(network.trainable_params(), 0.1, backend=backend))
    assert rows_of(network.embedding) == rows_of(network.other) == near([0.8, 1.9])


@pytest.mark.parametrize("build", [AsAnAttribute, Captured])
@pytest.mark.parametrize("copier", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_keeps_its_ties(build, copier):
    network = build()
    twin, optimizer = copier((network, ms_optim.SGD(network.trainable_params(), 0.1)))
    fit(twin, optimizer)
    assert rows_of(twin.embedding) == near([0.3, 1.9, 2.9])
    assert rows_of(network.embedding) == [1, 2, 3]


def test_a_tie_after_the_optimizer_needs_train_step(mode, backend):
    network = Untied()
    optimizer = ms_optim.LazyAdam(network.embedding.trainable_params(), 0.1, backend=backend)
    state = optimizer.state_dict()
    Tied.tie(network)
    with pytest.raises(ValueError, match=r"shares the embedding_table .* after tying"):
        fit(network, optimizer)
    ms_optim.TrainStep(network, optimizer)(FIRST)
    assert rows_of(network.embedding) == near([0.9, 1.9, 2.9])
    assert optimizer.load_state_dict(state) == ([], [])


def test_ties_that_cannot_work_are_refused():
    network = Tied()
    with pytest.raises(ValueError, match=r"give this optimizer 'embedding\.handle' too"):
        ms_optim.SGD(network.head.trainable_params())
    groups = [{"params": [network.head.weight], "lr": 1}, {"params": [network.embedding.handle]}]
    with pytest.raises(ValueError, match="in groups with different settings"):
        ms_optim.SGD(groups)
    with pytest.raises(ValueError, match=r"float32 of shape \(2, 1\), got Float32 of shape \(3, 1"):
        on_device(1, 2).embedding_table = network.head.weight
    with pytest.raises(ValueError, match="the same padding_idx"):
        sparse.Embedding(3, 1, padding_idx=0).embedding_table = network.head.weight
    network.embedding = on_host(1, 2, 3)
    with pytest.raises(TypeError, match="lies on the host"):
        TiedInReverse.tie(network)
    network.tie()
    with pytest.raises(ValueError, match="a host table cannot be shared"):
        fit(network, ms_optim.SGD(network.trainable_params()))


def test_listing_a_table_does_not_make_it_dense():
    network = Sum(on_device(1, 1))
    network.everything = ms.ParameterTuple(network.get_parameters())
    network.listed = list(network.get_parameters())
    fit(network, ms_optim.SGD(network.get_parameters(), 0.1, weight_decay=1.0))
    assert rows_of(network.embedding) == near([0.8, 1])


@both_kinds
@pytest.mark.parametrize("name", ["embedding_table", "handle"])
def test_a_table_that_is_frozen_first_is_not_trained(kind, name, mode, backend):
    network = Sum(kind(1, 1))
    getattr(network.embedding, name).requires_grad = False
    assert [each.name for each in network.trainable_params()] == ["bias"]
    fit(network, ms_optim.LazyAdam(network.trainable_params(), 0.1, backend=backend))
    assert rows_of(network.embedding) == [1, 1]


@both_kinds
@pytest.mark.parametrize("thawed", ["embedding_table", "handle"])
@pytest.mark.parametrize("frozen", ["embedding_table", "handle"])
def test_either_parameter_freezes_and_thaws_within_a_run(kind, frozen, thawed):
    network = Sum(kind(1, 1))
    step = nn.TrainOneStepCell(network, ms_optim.SGD(network.trainable_params(), 0.1))
    step(FIRST)
    getattr(network.embedding, frozen).requires_grad = False
    step(FIRST)
    assert rows_of(network.embedding) == near([0.9, 1])
    getattr(network.embedding, thawed).requires_grad = True
    step(FIRST)
    assert rows_of(network.embedding) == near([0.8, 1])
    assert [each.name for each in network.trainable_params()] == ["bias", "embedding.handle"]


@pytest.mark.parametrize("name", ["embedding_table", "handle"])
def test_a_tied_table_is_frozen_and_thawed_whole(name, mode):
    network = Tied()
    getattr(network.embedding, name).requires_grad = False
    assert not network.trainable_params()
    getattr(network.embedding, name).requires_grad = True
    fit(network, ms_optim.SGD(network.trainable_params(), 0.1))
    assert rows_of(network.embedding) == near([0.3, 1.9, 2.9])


def test_a_table_is_no_bias(mode, backend):
    network = Sum(on_device(1, 1, 1))
    groups = ms_optim.group_no_decay(network.trainable_params())
    optimizer = ms_optim.AdamW(groups, 0.1, weight_decay=0.5, backend=backend)
    differentiate = ops.GradOperation(get_by_list=True, sens_param=True)
    gradients = differentiate(network, optimizer.parameters)(ms.Tensor([0, 1]), ms.Tensor(0.0))
    support.stepper(optimizer)(gradients)
    assert rows_of(network.embedding) == near([0.95, 0.95, 1])


GROUPINGS = {
    "no decay": lambda params, _: ms_optim.group_no_decay(params, also="embedding_table"),
    "name": lambda params, _: ms_optim.group_by_name(params, {"_table$": {"lr": 0.3}}),
    "depth": lambda params, _: ms_optim.group_by_depth(params, ["embedding_table"], 0.5),
    "cell": lambda params, network: ms_optim.group_by_depth(params, [network.embedding], 0.5),
}


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_the_helpers_group_a_table_as_a_dense_one(grouping, is_tied):
    outcomes = []
    for embedding in (on_device(2), nn.Embedding(1, 1, embedding_table=ms.Tensor(column(2)))):
        network = Sum(embedding)
        if is_tied:
            network.shared = embedding.embedding_table
        groups = GROUPINGS[grouping](network.trainable_params(), network)
        fit(network, ms_optim.SGD(groups, 0.1, weight_decay=0.5))
        outcomes.append(rows_of(embedding))
    assert outcomes[0] == near(outcomes[1]) and outcomes[0] != near([1.8])


def test_a_config_freezes_a_table_by_its_name(tmp_path):
    path, network = tmp_path / "pipeline.config", Sum(on_device(1))
    rate = "learning_rate { constant_learning_rate { learning_rate: 1 } }"
    optimizer = f"optimizer {{ momentum_optimizer {{ {rate} }} }}"
    path.write_text(f"train_config {{ {optimizer} freeze_variables: 'embedding_table' }}")
    fit(network, optimizer_from_pipeline(path, network.trainable_params(), "tf1"))
    assert rows_of(network.embedding) == [1] and network.bias.asnumpy() == near([-1])


@pytest.mark.parametrize("rate", [0.01, [0.01, 0.01]])
def test_a_host_table_takes_the_rate_of_its_group(rate, mode, backend):
    table = sparse.HostTable(column(1), ms_optim.SGD, learning_rate=0.5, backend=backend)
    embedding = sparse.HostEmbedding(table)
    optimizer = ms_optim.SGD([{"params": [embedding.handle], "lr": rate}], backend=backend)
    fit(embedding, optimizer)
    assert rows_of(embedding) == near([0.99])
    optimizer.rate_scale = 2
    fit(embedding, optimizer)
    assert rows_of(embedding) == near([0.97])
    table.update([0], [[1]])
    assert rows_of(embedding) == near([0.47])


@pytest.mark.parametrize(
    ("group", "options", "named"),
    [
        ({"lr_scale": 0.1}, {}, '"lr_scale"'),
        ({"weight_decay": 0.1}, {}, "weight_decay=0.1"),
        ({"momentum": 0.9}, {}, "momentum=0.9"),
        ({"rule": ms_optim.Adagrad}, {}, "the rule Adagrad"),
        ({}, {"maximize": True}, "maximize=True"),
        ({}, {"ema": 0.9}, "ema=0.9"),
    ],
)
def test_a_host_table_refuses_settings_that_it_would_not_follow(group, options, named):
    params = on_host(1, rate=0.5).trainable_params()
    with pytest.raises(
        ValueError, match=f"host table, which has its own rate and rule, so {named}"
    ):
        ms_optim.SGD([{"params": params, **group}], 0.1, **options)


def test_a_host_table_takes_a_group_that_agrees_with_it(mode, backend):
    network = Sum(on_host(1, rate=0.5))
    tables, others = sparse.split(network.trainable_params())
    groups = [{"params": tables, "weight_decay": 0, "ema": None}, {"params": others}]
    fit(network, ms_optim.AdamW(groups, ema=0.9, backend=backend))
    assert rows_of(network.embedding) == [0.5]


class Editing(nn.Cell):
    """A step whose gradient is 100 for the first row, before `edit`."""

    def __init__(self, edit, backend):
        super().__init__(auto_prefix=False)
        self.edit, self.network = edit, Sum(on_device(0, 0))
        self.optimizer = ms_optim.SGD(self.network.trainable_params(), 1, backend=backend)
        differentiate = ops.GradOperation(get_by_list=True, sens_param=True)
        self.differentiate = differentiate(self.network, self.optimizer.parameters)

    def construct(self, ids):
        gradients = self.differentiate(ids, ms.Tensor(100.0))
        return self.optimizer(self.edit(gradients, self.network.embedding.handle))


def by_global_norm(gradients, handle):
    return ops.clip_by_global_norm(gradients, 1.0)


def by_a_loose_norm(gradients, handle):
    return ops.clip_by_global_norm(gradients, 1e9)


def scaled_and_clipped(gradients, handle):
    return gradients[0], ops.clip_by_norm(gradients[1] * 1000, 1.0)


def clipped_under_a_loss_scale(gradients, handle):
    return ops.clip_by_global_norm((gradients[0] * 65536, gradients[1] * 65536), 65536.0)


def by_largest_element(gradients, handle):
    return gradients[0], gradients[1] / gradients[1].abs().max()


def by_value(gradients, handle):
    return ops.clip_by_value(gradients, -1.0, 1.0)


def from_below(gradients, handle):
    return ops.clip_by_value(gradients, -1.0)


def to_signs(gradients, handle):
    return gradients[0], ops.sign(gradients[1])


def with_noise(gradients, handle):
    return gradients[0], gradients[1] + 0.01


def with_decay(gradients, handle):
    return gradients[0], gradients[1] + 1e-4 * handle


def through_float16(gradients, handle):
    return gradients[0], gradients[1].half().float()


EDITS = [by_global_norm, by_a_loose_norm, by_largest_element, by_value, from_below, to_signs]
AFTER_A_FACTOR = [scaled_and_clipped, clipped_under_a_loss_scale]


@pytest.mark.parametrize("edit", [*EDITS, *AFTER_A_FACTOR, with_noise, with_decay, through_float16])
def test_an_edit_that_cannot_reach_the_rows_is_refused(edit, mode, backend):
    step = Editing(edit, backend)
    with pytest.raises(RuntimeError, match="pass clip_norm"):
        step(FIRST).asnumpy()
        rows_of(step.network.embedding)  # A GPU reports it here.
    assert rows_of(step.network.embedding) == [0, 0] and not step.network.bias.asnumpy().any()


@pytest.mark.parametrize("factor", [1 / 3, -1.0, 1e-6, 2.0**-40])
def test_a_factor_reaches_the_rows(factor, mode, backend):
    def scaled(gradients, handle):
        return gradients[0], gradients[1] * factor

    step = Editing(scaled, backend)
    step(FIRST)
    assert rows_of(step.network.embedding) == pytest.approx([-100 * factor, 0], rel=1e-6, abs=0)


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_zeros_of_one_sign_are_the_gradient_of_an_unused_table(zero, mode, backend):
    embedding = on_device(1, 1)
    optimizer = ms_optim.SGD(embedding.trainable_params(), 1, backend=backend)
    support.stepper(optimizer)([np.full(embedding.handle.shape, zero)])
    assert rows_of(embedding) == [1, 1]


def test_clip_norm_sees_the_rows(mode, backend):
    embedding = on_device(0, 0)
    optimizer = ms_optim.SGD(embedding.trainable_params(), 1, clip_norm=1, backend=backend)
    nn.TrainOneStepCell(embedding, optimizer, sens=100.0)(FIRST)
    assert rows_of(embedding) == near([-1, 0])


@pytest.mark.parametrize("slope", [1.0, np.inf, np.nan])
def test_a_check_for_overflow_sees_the_rows(slope, mode):
    embedding, slopes = on_device(0, 0), np.ones((300, 1))
    slopes[200] = slope
    differentiate = ops.GradOperation(get_by_list=True, sens_param=True)
    weights, ids = ms.ParameterTuple(embedding.trainable_params()), ops.zeros(300, ms.int32)
    for given, is_finite in ((slopes, slope == 1), (np.ones((300, 1)), True)):
        gradients = differentiate(embedding, weights)(ids, support.tensor(given))
        assert bool(amp.all_finite(gradients)) == is_finite


@pytest.mark.parametrize("level", ["O2", "O3", "auto"])
def test_mixed_precision_leaves_the_tickets_alone(level, mode):
    network = Sum(on_device(1, 1))
    fit(
        network,
        ms_optim.SGD(network.trainable_params(), 0.5),
        amp_level=level,
        loss_scale_manager=None,
    )
    assert rows_of(network.embedding) == [0.5, 1]


@every_row
@pytest.mark.parametrize("has_dense", [False, True])
def test_every_optimizer_trains_a_table_or_says_why_not(row, has_dense):
    """A row that each step looks up moves as a dense parameter with its values does."""
    [start] = support.random_arrays([(2, 4)])
    network = Sum(sparse.Embedding(2, 4, embedding_table=start))
    params = network.trainable_params() if has_dense else network.embedding.trainable_params()
    try:
        optimizer = row.build(params)
    except ValueError as error:
        assert re.search(r"cannot update a table row by row|would miss '.*_table'", str(error))
        return
    twins = [support.parameter([0], "bias"), support.parameter(start[:1], "row")][-len(params) :]
    reference, step = row.build(twins), nn.TrainOneStepCell(network, optimizer)
    for _ in range(3):
        step(FIRST)
        reference([ops.ones_like(each) for each in twins])
    table = network.embedding.embedding_table.asnumpy()
    assert (table[0] != start[0]).all() and (table[1] == start[1]).all()
    ours = [network.bias.asnumpy(), table[:1]][-len(params) :]
    support.assert_close(ours, support.values(twins))
