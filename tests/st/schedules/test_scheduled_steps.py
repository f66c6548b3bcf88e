"""Schedules as a step really applies them."""

import mindspore as ms
import numpy as np
import torch

import ms_optim
from ms_optim import schedules as s
from ms_optim.backends.fused import cache
from tests import support
from tests.configs import SCHEDULE_CASES

LATE = 2**24 + 1  # The first step that float32 cannot count.
GENERAL = [
    s.linear(0.1, 1, 9),
    s.polynomial(1, 0.1, 12, 0.7),
    s.exponential(1, LATE, 0.5, staircase=True),
    s.piecewise([2, 5, 6, LATE, LATE + 1], [1, 2, 3, 4, 5, 6], warmup=True),
    s.warmup_cosine(1, 3, 12, 0.1, 0.2, 2),
    s.warmup_stable_decay(1, 2, LATE + 2, 3, shape="sqrt"),
    s.inverse_sqrt(1, 4),
    s.one_cycle(1, 12, three_phase=True),
    s.cosine_restarts(1, 3, 0.1),
    s.cosine_restarts(1, 1, growth=2, cycle_decay=0.9),
    s.cosine_restarts(1, 2, growth=3),
    s.cyclic(0.1, 1, 2, 3),
    s.scale(s.join([0.5, s.linear(1, 2, 2)], [LATE]), 0.1),
]


def applied_rates(schedules, steps, backend):
    """How far a gradient of -1 moves a weight from 0: a row for each step."""
    weights = [support.parameter([0], f"w{index}") for index in range(len(schedules))]
    groups = [{"params": [weight], "lr": each} for weight, each in zip(weights, schedules)]
    del groups[0]["lr"]  # The optimizer's own rate takes another way than a group's.
    optimizer = ms_optim.SGD(groups, schedules[0], backend=backend)
    step, rows = support.stepper(optimizer), []
    for number in steps:
        optimizer.global_step = number
        for weight in weights:
            weight.set_data(support.tensor([0]))
        step([[-1]] * len(weights))
        rows.append(np.concatenate(support.values(weights)))
    return np.array(rows)


def test_object_detection_cases(mode, backend):
    cases = [case for case in SCHEDULE_CASES if not case.get("error")]
    steps = sorted({step for case in cases for step in case["steps"]})
    schedules = [ms_optim.config.learning_rate_from_text(case["text"]) for case in cases]
    for case, rates in zip(cases, applied_rates(schedules, steps, backend).T):
        np.testing.assert_allclose(
            rates[[steps.index(step) for step in case["steps"]]],
            case["expected"],
            rtol=2e-7,
            atol=1e-6 if "atol 1e-6" in case["source"] else 0,
            err_msg=case["name"],
        )


@support.paths(("pynative", "fused"), ("graph", "primitive"))
def test_a_step_applies_what_the_host_shows(mode, backend):
    steps = [*range(16), *range(LATE - 3, LATE + 4), 3**19 - 2, 3**19 - 1, 2**31 - 2]
    for schedule, rates in zip(GENERAL, applied_rates(GENERAL, steps, backend).T):
        np.testing.assert_allclose(
            rates, schedule(steps), rtol=2e-7, atol=1e-15, err_msg=repr(schedule)
        )


@support.paths(("graph", "fused"), ("pynative", "primitive"))
def test_any_setting_follows_its_groups_schedule(mode, backend):
    rate, decay = s.one_cycle(0.05, 20), s.linear(0.5, 0.1, 10)
    beta1, beta2 = s.one_cycle(0.85, 20, start=0.95, end=0.95), s.piecewise([8], [0.9, 0.99])
    own_rate = s.scale(rate, 0.1)
    first, *rest = support.parameters()
    groups = [{"params": [first], "lr": own_rate, "beta2": beta2}, {"params": rest}]
    ours = ms_optim.AdamW(groups, rate, beta1, weight_decay=decay, backend=backend)

    weights = [torch.nn.Parameter(torch.tensor(array)) for array in support.random_arrays()]
    theirs = torch.optim.AdamW([{"params": weights[:1]}, {"params": weights[1:]}])
    for step in range(25):
        for group, lr, second in zip(theirs.param_groups, (own_rate, rate), (beta2(step), 0.999)):
            group.update(lr=lr(step), betas=(beta1(step), second), weight_decay=decay(step))
        for weight, gradient in zip(weights, support.gradient_arrays(step)):
            weight.grad = torch.tensor(gradient)
        theirs.step()
    support.assert_close(support.run(ours, 25), [weight.detach().numpy() for weight in weights])


def test_a_changing_rate_compiles_nothing(mode, backend, monkeypatch):
    built, build = set(), cache.built
    monkeypatch.setattr(cache, "built", lambda *args: (built.add(object()), build(*args))[1])

    def compiled():
        """Each kernel that was loaded, and each graph of a Cell or of `jit`."""
        return built | support.compiled_graphs()

    before = compiled()
    schedule = s.warmup_cosine(1, 2, 8, 0.1, 0.1)
    optimizer = ms_optim.SGD([support.parameter([0])], schedule, backend=backend)
    step = support.stepper(optimizer)
    step([[-1]])
    at_first = compiled()
    assert len(at_first - before) >= 1 + ((mode, backend) == ("graph", "fused"))
    for number in range(1, 10):
        if number == 5:
            optimizer.rate_scale = 0.5
        step([[-1]])
    assert compiled() <= at_first
    moved = schedule(range(5)).sum() + schedule(range(5, 10)).sum() / 2
    support.assert_close(support.values(optimizer.parameters), [[moved]])


def test_a_checkpoint_resumes_the_schedule(tmp_path):
    def build():
        return ms_optim.SGD(support.parameters(), s.cosine_restarts(0.1, 3, growth=2))

    whole, first, second = build(), build(), build()
    support.run(first, 4)
    ms.save_checkpoint(first, str(tmp_path / "state.ckpt"))
    ms.load_param_into_net(second, ms.load_checkpoint(str(tmp_path / "state.ckpt")))
    support.assert_same(support.run(second, 7, first=4), support.run(whole, 11))
