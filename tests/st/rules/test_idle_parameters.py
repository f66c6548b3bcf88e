"""Averages and estimates with frozen layers, master weights and a rate of 0."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests.support import near, numbers, parameter, stepper


@pytest.mark.parametrize(
    ("option", "average"), [({"ema": 0.5}, 0.0625), ({"swa_start": 0}, 0)], ids=["ema", "swa"]
)
def test_an_idle_parameters_average_goes_on(option, average, mode, backend):
    a, b = parameter([1], "a"), parameter([1], "b")
    optimizer = ms_optim.SGD([a, b], 1, backend=backend, **option)
    stepper(optimizer)([[1], [1]])
    a.requires_grad = False
    step = stepper(optimizer)
    for gradient in ([1], None, None):
        step([[1], gradient])
    with optimizer.averaged():
        assert numbers([a, b]) == near([average, -0.8125 if average else -0.75])
    assert numbers([a, b]).tolist() == [0, -1]


@pytest.mark.parametrize(
    ("name", "settings", "gradient"),
    [
        ("ScheduleFreeSGD", {"learning_rate": 1, "momentum": 0.1}, 2**-12),
        ("ScheduleFreeAdamW", {"learning_rate": 2**-12, "beta1": 0.2}, 1),
    ],
)
def test_schedule_free_averages_come_from_the_masters(name, settings, gradient, mode, backend):
    weight = parameter([1], dtype=ms.float16)
    optimizer = getattr(ms_optim, name)([weight], backend=backend, **settings)
    step = stepper(optimizer)
    for _ in range(3):
        step([[gradient]])
    with optimizer.averaged(), optimizer.averaged():
        assert numbers([weight]) == 0.99951171875


@pytest.mark.parametrize("key", ["lr", "lr_scale"])
def test_a_group_at_rate_0_is_no_part_of_prodigys_estimate(key, mode, backend):
    a, b = parameter([0], "a"), parameter([0], "b")
    groups = [{"params": [a]}, {"params": [b], key: 0}]
    step = stepper(ms_optim.Prodigy(groups, safeguard_warmup=True, backend=backend))
    for _ in range(20):
        step([a.asnumpy() - 1, [100]])
    assert numbers([a, b]) == near([1.28622, 0], 1e-3)


def test_the_sign_of_nan_is_nan(mode, backend):
    weight = parameter([1, 1, 1])
    Sign = ms_optim.from_rule(lambda F, p, g, lr=0.1: p - lr * F.sign(g), name="Sign")
    stepper(Sign([weight], backend=backend))([[-2, 0, np.nan]])
    np.testing.assert_allclose(weight.asnumpy(), [1.1, 1, np.nan], 1e-6)
