"""`ema=`: a moving average of the weights."""

import mindspore as ms
import numpy as np
import pytest
import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

import ms_optim
from ms_optim import schedules
from tests import support
from tests.table import every_row


def averages(optimizer):
    with optimizer.averaged():
        return support.values(optimizer.parameters)


def trajectory(optimizer, steps):
    """The weights before the first step, and after each."""
    step, weights = support.stepper(optimizer), [support.values(optimizer.parameters)]
    for number in range(steps):
        step(support.gradient_arrays(number))
        weights.append(support.values(optimizer.parameters))
    return weights


def average_of(weights, decay_at, from_zeros=False):
    mean = [each.astype(np.float64) * (not from_zeros) for each in weights[0]]
    for t, latest in enumerate(weights[1:], 1):
        mean = [old - (1 - decay_at(t)) * (old - new) for old, new in zip(mean, latest)]
    return mean


@support.paths(("pynative", "fused"), ("graph", "primitive"))
def test_it_is_torchs_average_and_leaves_training_alone(mode, backend):
    optimizer = ms_optim.AdamW(support.parameters(), 0.1, ema=0.9, backend=backend)
    weights = trajectory(optimizer, 20)
    theirs = [torch.tensor(each) for each in weights[0]]
    for latest in weights[1:]:
        get_ema_multi_avg_fn(0.9)(theirs, [torch.tensor(each) for each in latest], None)
    support.assert_close(averages(optimizer), [each.numpy() for each in theirs], 1e-6)
    support.assert_same(support.values(optimizer.parameters), weights[-1])
    plain = ms_optim.AdamW(support.parameters(), 0.1, backend=backend)
    support.assert_close(weights[-1], support.run(plain, 20), support.with_adams_op(1e-6, backend))


@support.paths(("graph", "fused"), ("pynative", "primitive"))
def test_tensorflow_2s_form(mode, backend):
    optimizer = ms_optim.SGD(
        support.parameters(), ema=0.4, ema_warmup=True, ema_start="zeros", backend=backend
    )
    expected = average_of(trajectory(optimizer, 7), lambda t: min(0.4, (1 + t) / (10 + t)), True)
    support.assert_close(averages(optimizer), expected, 1e-6)


@pytest.mark.full
@every_row
def test_every_optimizer_takes_it(row):
    optimizer = row.build(support.parameters(), ema=0.8)
    expected = average_of(trajectory(optimizer, 5), lambda t: 0.8)
    support.assert_close(averages(optimizer), expected, 1e-6)


def test_a_group_has_its_own_decay_or_none():
    a, b, c = support.parameters()
    decay = schedules.linear(0.5, 0.9, 4)
    groups = [{"params": [a]}, {"params": [b], "ema": decay}, {"params": [c], "ema": None}]
    optimizer = ms_optim.SGD(groups, ema=0.7)
    weights = trajectory(optimizer, 6)
    expected = [
        average_of(weights, lambda t: 0.7)[0],
        average_of(weights, lambda t: decay(t - 1))[1],
        weights[-1][2],
    ]
    support.assert_close(averages(optimizer), expected, 1e-6)


def test_it_starts_from_weights_that_were_loaded_later():
    weight = support.parameter([0])
    optimizer = ms_optim.SGD([weight], 1, ema=0.75)
    weight.set_data(support.tensor([8]))
    support.assert_close(averages(optimizer), [[8]])
    support.stepper(optimizer)([[4]])
    support.assert_close(averages(optimizer), [[7]])


def test_it_moves_only_with_the_weights():
    optimizer = ms_optim.SGD(
        [support.parameter([8])], 1, ema=0.75, accumulate=2, skip_nonfinite=True
    )
    step = support.stepper(optimizer)
    for gradient in (4, 4, np.inf, 1, 4):
        step([[gradient]])
    support.assert_close(averages(optimizer), [[7]])


def test_it_is_checkpointed(tmp_path):
    def build():
        return ms_optim.SGD(support.parameters(), ema=0.9, ema_warmup=True, ema_start="zeros")

    whole, first, second = build(), build(), build()
    support.run(whole, 6)
    support.run(first, 3)
    ms.save_checkpoint(first, str(tmp_path / "state.ckpt"))
    ms.load_param_into_net(second, ms.load_checkpoint(str(tmp_path / "state.ckpt")))
    support.run(second, 3, first=3)
    support.assert_same(averages(second), averages(whole))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ema": 1.5}, "got 1.5"),
        ({"ema_warmup": True}, "needs ema"),
        ({"ema": 0.9, "ema_start": "ones"}, "got 'ones'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ms_optim.SGD(support.parameters(), **options)
