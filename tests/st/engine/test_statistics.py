"""`statistics=True`, against NumPy in float64."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from ms_optim import sparse
from ms_optim.compiler.statistics import DEPTH
from tests import regression, support
from tests.table import every_row

SHAPES = ((5, 7), (9,), (5, 7), (), (130, 130))
NAMES = [f"layer{number}.weight" for number in range(3)]


def wide(tensors):
    return [each.astype(np.float64) for each in support.values(tensors)]


def expected(gradients, before, after):
    with np.errstate(invalid="ignore"):
        return [
            (*(np.linalg.norm(np.ravel(x)) for x in (g, old, new - old)), (~np.isfinite(g)).sum())
            for g, old, new in zip(map(np.float64, gradients), before, after)
        ]


def check(optimizer, wanted):
    found = optimizer.statistics()
    assert list(found) == [each.name for each in optimizer.parameters]
    np.testing.assert_allclose(list(found.values()), wanted, rtol=1e-4, atol=0)


def check_steps(optimizer, steps=3, held=None):
    held = held or (lambda: wide(optimizer.parameters))
    step, shapes = support.stepper(optimizer), [each.shape for each in optimizer.parameters]
    for number in range(steps):
        arrays = support.gradient_arrays(number, shapes)
        gradients = [support.tensor(g, w.dtype) for g, w in zip(arrays, optimizer.parameters)]
        before = held()
        step(gradients)
        check(optimizer, expected(wide(gradients), before, held()))
    assert max(each.update_norm for each in optimizer.statistics().values()) > 0


@every_row
@pytest.mark.some(6)
def test_every_optimizer_matches_numpy(row, mode, backend):
    check_steps(row.build(support.parameters(), statistics=True, backend=backend))


@pytest.mark.some(2)
def test_a_users_rule_and_tensors_of_any_size(mode, backend):
    def normalized(F, p, g, lr=0.1):
        return p - lr * g / F.norm(g)

    params = support.parameters(SHAPES)
    check_steps(ms_optim.from_rule(normalized)(params, statistics=True, backend=backend))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (ms.float16, {}),
        (ms.float16, {"master_weights": False}),
        (ms.float16, {"master_bits": 24}),
        (ms.bfloat16, {"master_weights": False}),
        (ms.bfloat16, {"master_bits": 24, "state_dtype": "int8"}),
        (ms.float64, {}),
    ],
)
def test_the_update_is_the_one_that_was_stored(dtype, options, backend):
    params = support.parameters([(70, 70), (9,)], dtype)
    optimizer = ms_optim.Adam(params, 3e-4, statistics=True, backend=backend, **options)
    has_master = dtype != ms.float64 and options.get("master_weights", True)
    check_steps(optimizer, held=lambda: wide(optimizer.master_weights if has_master else params))


@pytest.mark.some(2)
def test_gradients_are_unscaled_averaged_and_not_clipped(mode, backend):
    options = {"loss_scale": 8, "accumulate": 2, "clip_norm": 0.5, "clip_value": 0.01}
    optimizer = ms_optim.AdamW(support.parameters(), statistics=True, backend=backend, **options)
    step, before = support.stepper(optimizer), wide(optimizer.parameters)
    first, second, third = map(support.gradient_arrays, range(3))
    step(first)
    assert optimizer.statistics() == {}
    step(second)
    step(third)
    mean = [(a + b) / 16 for a, b in zip(first, second)]
    check(optimizer, expected(mean, before, wide(optimizer.parameters)))
    [attempt] = optimizer.statistics_history()
    assert attempt.gradient_norm == pytest.approx(float(optimizer.grad_norm))
    assert (attempt.loss_scale, attempt.clip_factor * attempt.gradient_norm) == pytest.approx(
        (8, 0.5)
    )

    before = wide(optimizer.parameters)
    optimizer.flush()
    check(optimizer, expected([each / 8 for each in third], before, wide(optimizer.parameters)))


@pytest.mark.some(2)
def test_a_skipped_attempt_and_a_missing_gradient(mode, backend):
    optimizer = ms_optim.Lamb(
        support.parameters(), 0.1, statistics=True, skip_nonfinite=True, backend=backend
    )
    step, before = support.stepper(optimizer), wide(optimizer.parameters)
    first, _, third = support.gradient_arrays(0)
    third[0, :3] = np.nan, np.inf, -np.inf
    step([first, None, third])
    check(optimizer, expected([first, 0, third], before, before))
    assert optimizer.statistics()[NAMES[2]].nonfinite == 3 and optimizer.culprits() == NAMES[2:]
    step([first, None, first])
    check(optimizer, expected([first, 0, first], before, wide(optimizer.parameters)))
    history = [(a.step, a.global_step, a.outcome) for a in optimizer.statistics_history()]
    assert history == [(1, 0, "nonfinite"), (2, 1, "applied")] and optimizer.culprits() == []


def test_statistics_leave_the_fused_results_alone():
    plain, measured = (
        ms_optim.AdamW(support.parameters(SHAPES), clip_norm=1.0, statistics=on, backend="fused")
        for on in (False, True)
    )
    support.assert_same(support.run(measured, 3), support.run(plain, 3))
    support.assert_same(support.state_of(measured), support.state_of(plain))
    with pytest.raises(RuntimeError, match="statistics=True"):
        plain.statistics()


def test_a_reader_that_comes_now_and_then_misses_nothing(backend):
    rate = ms_optim.schedules.Schedule(lambda F, step: step / 1024)
    optimizer = ms_optim.SGD([support.parameter([0])], rate, statistics=True, backend=backend)
    read = []
    for step in range(1, DEPTH + 101):
        optimizer([support.tensor([step])])
        if step % 306 == 0:
            read += optimizer.statistics_history(after=len(read))
    found = [(a.step, a.statistics["w"].gradient_norm, a.learning_rates["0"]) for a in read]
    assert found == [(step, step, (step - 1) / 1024) for step in range(1, DEPTH + 101)]
    assert [each.step for each in optimizer.statistics_history()] == list(range(101, DEPTH + 101))


def test_the_history_outlasts_a_new_group():
    first, second = support.parameter([3], "first"), support.parameter([4], "second")
    optimizer = ms_optim.SGD([first], 1.0, statistics=True)
    optimizer([support.tensor([2])])
    optimizer.add_param_group({"params": [second], "name": "late", "lr": 0.5})
    optimizer([support.tensor([1]), support.tensor([6])])
    earlier, later = optimizer.statistics_history()
    assert earlier.statistics == {"first": (2, 3, 2, 0), "second": (0, 0, 0, 0)}
    assert later.statistics == {"first": (1, 1, 1, 0), "second": (6, 4, 3, 0)}
    assert later.learning_rates == {"0": 1, "1 late": 0.5}


@pytest.mark.parametrize(
    "option", ["release_gradients", pytest.param("offload", marks=support.gpu_only)]
)
def test_a_step_that_comes_in_turns(option):
    def history(is_on):
        network = regression.network()
        offload, release = (is_on and option == each for each in ("offload", "release_gradients"))
        optimizer = ms_optim.Adam(network.trainable_params(), statistics=True, offload=offload)
        step = ms_optim.TrainStep(network, optimizer, nn.MSELoss(), release_gradients=release)
        for _ in range(2):
            step(support.tensor(regression.INPUTS), support.tensor(regression.TARGETS))
        return [list(each.statistics.values()) for each in optimizer.statistics_history()]

    np.testing.assert_allclose(history(True), history(False), rtol=1e-4)


class Lookup(nn.Cell):
    def __init__(self, embedding):
        super().__init__()
        self.embedding, self.weight = embedding, support.parameter([2.0])

    def construct(self, ids, factors):
        return (self.embedding(ids) * factors).sum() + self.weight.sum()


@pytest.mark.some(3)
@pytest.mark.parametrize("place", ["device", "host"])
def test_a_table_is_measured_in_the_rows_that_were_looked_up(place, mode, backend):
    [start] = support.random_arrays([(12, 5)])
    if place == "host":
        table = sparse.HostTable(start.copy(), ms_optim.Adagrad, learning_rate=0.1, backend=backend)
        network, held = Lookup(sparse.HostEmbedding(table)), lambda: np.float64(table.weights)
    else:
        network = Lookup(sparse.Embedding(12, 5, embedding_table=start))
        held = lambda: wide([network.embedding.embedding_table])[0]  # noqa: E731
    options = {"accumulate": 2, "skip_norm": 50.0, "loss_scale": 4, "backend": backend}
    optimizer = ms_optim.Adagrad(network.trainable_params(), statistics=True, **options)
    [name] = [each.name for each in optimizer.parameters if each is not network.weight]
    step, wanted, named = ms_optim.TrainStep(network, optimizer), [], []
    for number, last in enumerate([1, np.inf, 1000, 1]):
        ids, before, gradient = np.array([number, 7, 7]), held(), np.zeros((12, 5))
        for factors in support.random_arrays([(3, 5)] * 2, number):
            factors[0, :2] *= last
            factors[0] = abs(factors[0])
            step(ms.Tensor(ids, ms.int32), support.tensor(factors))
            np.add.at(gradient, ids, factors / 2)
        wanted += expected([gradient], [before[ids[:2]]], [held()[ids[:2]]])
        named.append(optimizer.culprits())
    step(ms.Tensor(ids, ms.int32), support.tensor(factors))
    history = optimizer.statistics_history()
    np.testing.assert_allclose([each.statistics[name] for each in history], wanted, rtol=1e-4)
    assert [each.outcome for each in history] == ["applied", "nonfinite", "spike", "applied"]
    assert named == [[], [name], [name], []]


@pytest.mark.parametrize("option", ["skip_nonfinite", "statistics"])
def test_culprits_come_in_the_networks_order(option):
    network = regression.network()
    weights = network.trainable_params()
    groups = [{"params": weights[1::2]}, {"params": weights[::2]}]
    optimizer = ms_optim.SGD(groups, **{option: True})
    ms_optim.TrainStep(network, optimizer, nn.MSELoss())
    bad = ("0.weight", "0.bias", "2.bias")
    optimizer([w * (np.nan if w.name in bad else 1.0) for w in optimizer.parameters])
    assert optimizer.culprits() == list(bad)


def test_culprits_need_a_look_at_the_gradients():
    with pytest.raises(RuntimeError, match="skip_nonfinite=True"):
        ms_optim.SGD(support.parameters()).culprits()
