"""Callbacks that set the rate: ours, and MindSpore's."""

import json
import types

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn

import ms_optim
from ms_optim import schedules
from ms_optim.schedules import ReduceOnPlateau, plateau
from tests import support

BATCHES = 2


class Slope(nn.Cell):
    """Its output never changes and each weight's gradient is -1, so a weight sums its rates."""

    def __init__(self):
        super().__init__()
        self.weights = ms.ParameterTuple(support.parameter([0], name) for name in "abc")

    def construct(self, x):
        total = self.weights[0] + self.weights[1] + self.weights[2]
        return x + (ms.ops.stop_gradient(total) - total)


class Output(nn.LossBase):
    def construct(self, output, label):
        return output.mean()


def data(losses=(1.0,) * BATCHES):
    column = np.array(losses, np.float32).reshape(-1, 1)
    return ms.dataset.NumpySlicesDataset((column, column), ["x", "y"], shuffle=False).batch(1)


def grouped(network, backend="fused"):
    a, b, c = network.weights
    groups = [
        {"params": [a]},
        {"params": [b], "lr": 0.5},
        {"params": [c], "lr": schedules.constant(0.25)},
    ]
    return ms_optim.SGD(groups, 1.0, backend=backend)


def assert_scales(network, scales):
    """Each group has stepped by its own rate times each of the `scales`."""
    expected = [[rate * sum(scales)] for rate in (1, 0.5, 0.25)]
    support.assert_close(support.values(network.weights), expected)


def single(rate=1.0):
    return ms_optim.SGD([support.parameter([0])], rate)


@support.paths(("graph", "fused"), ("pynative", "primitive"))
@pytest.mark.parametrize("wrapped", [False, True], ids=["Model", "TrainStep"])
def test_a_plateau_lowers_every_group(wrapped, mode, backend):
    network = Slope()
    optimizer = grouped(network, backend)
    model = (
        ms.Model(ms_optim.TrainStep(network, optimizer, Output()))
        if wrapped
        else ms.Model(network, Output(), optimizer)
    )
    callback = ReduceOnPlateau(factor=0.5, patience=1)
    model.train(6, data([4.0, 2.0]), callbacks=callback)
    assert_scales(network, [1, 1, 1, 0.5, 0.5, 0.25] * BATCHES)
    assert callback.best == 3  # The epoch's mean, not its last batch.


@pytest.mark.parametrize("monitor", ["eval_loss", "mae"])
def test_it_reads_the_evaluations_of_fit(monitor):
    network = Slope()
    model = ms.Model(network, Output(), grouped(network), metrics={"mae"})
    callback = ReduceOnPlateau(monitor, "min", factor=0.5, patience=0)
    with pytest.warns(UserWarning, match="does not count an epoch without"):
        model.fit(5, data(), data([7.0]), valid_frequency=2, callbacks=callback)
    assert_scales(network, [1, 1, 1, 1, 0.5] * BATCHES)
    assert callback.best == {"eval_loss": 7, "mae": 0}[monitor]


def test_an_unknown_metric_is_named():
    network = Slope()
    model = ms.Model(network, Output(), grouped(network), metrics={"mae"})
    with pytest.raises(ValueError, match="one of 'mae', 'eval_loss', got 'acc'"):
        model.fit(1, data(), data(), callbacks=ReduceOnPlateau("acc", "max"))


@pytest.mark.parametrize(
    "arguments",
    [
        {"mode": "min", "patience": 2, "threshold": 0.05, "cooldown": 2},
        {"mode": "max", "patience": 1, "threshold": 0.05, "min_lr": 0.01},
        {"mode": "min", "patience": 0, "threshold": 0.1, "threshold_mode": "abs"},
    ],
)
def test_it_counts_as_torch_does_and_resumes(arguments):
    theirs = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(theirs, factor=0.7, eps=0, **arguments)
    ours = single()
    callback = ReduceOnPlateau(factor=0.7, optimizer=ours, **arguments)
    measures = 5 + np.cumsum(np.random.default_rng(0).normal(0, 0.2, 60))
    measures[20] = np.nan
    for measure in measures:
        scheduler.step(measure)
        callback.step(measure)
        assert float(ours.learning_rate) == pytest.approx(theirs.param_groups[0]["lr"], rel=1e-5)
        state = json.loads(json.dumps(callback.state_dict()))
        callback = ReduceOnPlateau(factor=0.7, optimizer=ours, **arguments)
        callback.load_state_dict(state)
    assert theirs.param_groups[0]["lr"] < 0.1


def test_its_state_travels_in_a_checkpoint(tmp_path):
    optimizer, path = single(), str(tmp_path / "state.ckpt")
    callback, resumed = ReduceOnPlateau(optimizer=optimizer), ReduceOnPlateau()
    for loss in (0.5, 2, 3):
        callback.step(loss)
    ms.save_checkpoint(optimizer, path, append_dict=callback.state_dict())
    resumed.load_state_dict(ms.load_checkpoint(path))
    assert (resumed.best, resumed.epochs_without_gain) == (0.5, 2)


def test_a_reduction_waits_while_the_schedule_is_at_zero():
    optimizer = single(schedules.piecewise([1, 3], [0, 1, 2]))
    callback, step = ReduceOnPlateau(patience=0, optimizer=optimizer), support.stepper(optimizer)
    assert [callback.step(1), callback.step(1)] == [False, False]
    step([[-1]])
    assert callback.step(1)
    for _ in range(3):
        step([[-1]])
    support.assert_close(support.values(optimizer.parameters), [[0.1 + 0.1 + 0.2]])


def test_processes_judge_by_their_common_mean(monkeypatch):
    callback = ReduceOnPlateau(optimizer=single())
    monkeypatch.setattr(plateau, "GlobalComm", types.SimpleNamespace(INITED=True))
    monkeypatch.setattr(plateau, "get_group_size", lambda: 2)
    monkeypatch.setattr(plateau.ops, "AllReduce", lambda: lambda own: own + 5)
    callback.step(1.0)
    assert callback.best == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ReduceOnPlateau("accuracy"), ValueError, "'accuracy' needs mode="),
        (lambda: ReduceOnPlateau(mode="auto"), ValueError, "got 'auto'"),
        (lambda: ReduceOnPlateau(factor=1), ValueError, r"in \(0, 1\), got 1"),
        (lambda: ReduceOnPlateau(patience=-1), ValueError, "at least 0, got -1"),
        (lambda: ReduceOnPlateau().step(1.0), ValueError, "needs optimizer="),
        (lambda: ReduceOnPlateau(optimizer=single()).step([1, 2]), ValueError, "one number"),
        (lambda: ReduceOnPlateau().load_state_dict({}), ValueError, "lacks 'plateau.best'"),
        (
            lambda: ReduceOnPlateau(optimizer=nn.SGD([support.parameter([0])], [0.1, 0.2])),
            TypeError,
            "SGD has no single learning_rate",
        ),
    ],
)
def test_bad_use(call, error, message):
    with pytest.raises(error, match=message):
        call()


STOCK_CALLBACKS = {
    "scheduler": lambda: ms.train.LearningRateScheduler(
        lambda rate, n: rate / 2 if n % 2 else rate
    ),
    "plateau": lambda: ms.train.ReduceLROnPlateau("loss", factor=0.5, patience=1),
}


@pytest.mark.parametrize(
    ("name", "rates"), [("scheduler", [1, 0.5, 0.5, 0.25]), ("plateau", [1, 1, 0.5, 0.25] * 2)]
)
def test_a_stock_callback_sets_the_one_rate(name, rates, mode, backend):
    network = Slope()
    optimizer = ms_optim.SGD(network.weights, 1.0, backend=backend)
    model = ms.Model(network, Output(), optimizer)
    model.train(len(rates) // BATCHES, data(), callbacks=STOCK_CALLBACKS[name]())
    assert support.numbers(network.weights) == support.near([sum(rates)] * 3)


@pytest.mark.parametrize(
    "build",
    [
        grouped,
        lambda network: ms_optim.SGD([{"params": network.weights, "lr": 0.5}]),
        lambda network: ms_optim.SGD(network.weights, schedules.constant(1)),
    ],
    ids=["scheduled groups", "groups", "schedule"],
)
@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("scheduler", AttributeError, "not one number.*set rate_scale"),
        ("plateau", ValueError, "does not support dynamic learning rate and group"),
    ],
)
def test_a_stock_callback_refuses_groups_and_schedules(name, error, message, build):
    network = Slope()
    model = ms.Model(network, Output(), build(network))
    with pytest.raises(error, match=message):
        model.train(1, data(), callbacks=STOCK_CALLBACKS[name]())


def reduced(optimizer, times, **arguments):
    callback = ReduceOnPlateau(patience=0, optimizer=optimizer, **arguments)
    return [callback.step(1) for _ in range(times + 1)][1:]


def rates_in_use(optimizer):
    before = support.numbers(optimizer.parameters)
    support.stepper(optimizer)([[1]] * len(before))
    used = before - support.numbers(optimizer.parameters)
    assert support.numbers(optimizer.get_lr()) == support.near(used, 1e-7)
    return used


@pytest.mark.parametrize(
    ("rate", "by"), [(0.1, "plateau"), ([0.1], "plateau"), (0.1, "assignment")]
)
def test_a_group_that_joins_has_the_rate_that_it_is_given(rate, by, mode, backend):
    optimizer = ms_optim.SGD([support.parameter([0])], rate, backend=backend)
    if by == "plateau":
        reduced(optimizer, 1)
    else:
        optimizer.learning_rate = 0.01
    for name, own in (("a", {"lr": 0.05}), ("b", {"lr": [0.05]}), ("c", {"lr_scale": 2})):
        optimizer.add_param_group({"params": [support.parameter([0], name)], **own})
    assert rates_in_use(optimizer) == support.near([0.01, 0.05, 0.05, 0.02], 1e-7)


@pytest.mark.parametrize(
    ("default", "own", "times", "expected"),
    [
        (0.1, [None, 0.01], 3, [0.001, 0.001]),
        (0.001, [0.5], 1, [0.05]),
        (0, [None, 0.5, [0.002]], 1, [0, 0.05, 0.001]),
    ],
)
def test_a_plateau_lowers_each_group_to_its_floor(default, own, times, expected, mode, backend):
    groups = [
        {"params": [support.parameter([0], f"w{index}")], **({"lr": rate} if rate else {})}
        for index, rate in enumerate(own)
    ]
    optimizer = ms_optim.SGD(groups, default, backend=backend)
    assert reduced(optimizer, times, min_lr=0.001) == [True, True, False][:times]
    resumed = ms_optim.SGD(groups, default, backend=backend)
    resumed.load_state_dict(optimizer.state_dict())
    assert rates_in_use(resumed) == support.near(expected, 1e-7)


def test_get_lr_gives_a_new_value_for_the_next_update(mode, backend):
    def build():
        return ms_optim.SGD([support.parameter([0])], schedules.linear(1, 0, 4), backend=backend)

    optimizer, kept = build(), []
    step = support.stepper(optimizer)
    for _ in range(3):
        kept.append(optimizer.get_lr())
        step([[1]])
    assert support.numbers(kept).tolist() == [1, 0.75, 0.5]
    optimizer = build()
    ms.ops.assign(optimizer.global_step, ms.Tensor([2], ms.int32))
    assert optimizer.get_lr() == 0.5
    optimizer.rate_scale = 0.25
    assert optimizer.get_lr() == 0.125


@pytest.mark.parametrize("is_list", [True, False])
def test_the_rate_can_be_called_with_a_step(is_list, mode, backend):
    rate = [0.1, 0.2, 0.3] if is_list else nn.ExponentialDecayLR(0.1, 0.5, 1)
    optimizer = ms_optim.Momentum([support.parameter([0])], rate, 0.9, backend=backend)
    support.run(optimizer, 2)
    logged = optimizer.learning_rate(optimizer.global_step - 1)
    assert logged.asnumpy() == support.near([0.2 if is_list else 0.05])
