"""Schedules on the host, against torch, optax and their papers."""

import copy
import json
import math
import pickle

import numpy as np
import pytest
import torch

from ms_optim import schedules as s
from tests.support import ROOT

OPTAX = json.loads((ROOT / "tests/data/optax_schedules.json").read_text())

# Ours, the name of torch's, its optimizer's rate, its arguments, and the steps that it defines.
TORCH = [
    (s.linear(0.25, 1.0, 30), "LinearLR", 1, {"start_factor": 0.25, "total_iters": 30}, 50),
    (s.polynomial(2, 0, 30, 2.5), "PolynomialLR", 2, {"total_iters": 30, "power": 2.5}, 50),
    (s.exponential(2, 1, 0.9), "ExponentialLR", 2, {"gamma": 0.9}, 50),
    (s.exponential(2, 7, 0.5, staircase=True), "StepLR", 2, {"step_size": 7, "gamma": 0.5}, 50),
    (s.piecewise([3, 20], [1, 0.1, 0.01]), "MultiStepLR", 1, {"milestones": [3, 20]}, 50),
    (s.warmup_cosine(1, 0, 40, end=0.1), "CosineAnnealingLR", 1, {"T_max": 40, "eta_min": 0.1}, 41),
    (
        s.cosine_restarts(1, 7, 0.1),
        "CosineAnnealingWarmRestarts",
        1,
        {"T_0": 7, "eta_min": 0.1},
        50,
    ),
    *(
        (
            s.cosine_restarts(1, period, growth=growth),
            "CosineAnnealingWarmRestarts",
            1,
            {"T_0": period, "T_mult": growth},
            1200,
        )
        for period, growth in [(1, 2), (5, 3), (1, 10)]
    ),
    *(
        (
            s.one_cycle(2, 47, fraction, shape=shape, three_phase=three),
            "OneCycleLR",
            1,
            {
                "max_lr": 2,
                "total_steps": 47,
                "pct_start": fraction,
                "anneal_strategy": theirs,
                "three_phase": three,
            },
            47,
        )
        for shape, theirs in [("cosine", "cos"), ("linear", "linear")]
        for fraction, three in [(0.3, False), (0.3, True), (0.0, False)]
    ),
    *(
        (
            s.cyclic(0.1, 1, 4, 7, **ours),
            "CyclicLR",
            1,
            {"base_lr": 0.1, "max_lr": 1, "step_size_up": 4, "step_size_down": 7, **theirs},
            50,
        )
        for ours, theirs in [
            ({}, {}),
            ({"cycle_decay": 0.5}, {"mode": "triangular2"}),
            ({"step_decay": 0.95}, {"mode": "exp_range", "gamma": 0.95}),
        ]
    ),
]


def torch_values(name, rate, arguments, steps, key="lr"):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=rate, momentum=0.9)
    scheduler, values = getattr(torch.optim.lr_scheduler, name)(optimizer, **arguments), []
    for _ in range(steps):
        values.append(optimizer.param_groups[0][key])
        optimizer.step()
        scheduler.step()
    return values


def assert_values(schedule, steps, expected, tolerance=1e-12):
    np.testing.assert_allclose(schedule(steps), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("ours", "name", "rate", "arguments", "steps"), TORCH)
def test_agrees_with_torch(ours, name, rate, arguments, steps):
    assert_values(ours, range(steps), torch_values(name, rate, arguments, steps))


def test_one_cycle_gives_torchs_momentum():
    theirs = torch_values("OneCycleLR", 1, {"max_lr": 1, "total_steps": 40}, 40, "momentum")
    assert_values(s.one_cycle(0.85, 40, start=0.95, end=0.95), range(40), theirs)


def described(description):
    if isinstance(description, list):
        return [described(each) for each in description]
    if not isinstance(description, dict):
        return description
    arguments = {key: described(value) for key, value in description.items()}
    return getattr(s, arguments.pop("name"))(**arguments)


@pytest.mark.parametrize("case", OPTAX["cases"], ids=lambda case: case["schedule"]["name"])
def test_agrees_with_optax(case):
    assert_values(described(case["schedule"]), OPTAX["steps"], case["values"])


def test_inverse_sqrt_is_the_transformers_schedule():
    steps = np.arange(1, 20_000)
    paper = 512**-0.5 * np.minimum(steps**-0.5, steps * 4000**-1.5)
    assert_values(s.inverse_sqrt((512 * 4000) ** -0.5, 4000), steps, paper)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (s.piecewise([4, 6], [0, 1, 0.5], warmup=True), {0: 0, 3: 0.75, 4: 1, 5: 1, 6: 0.5}),
        (s.piecewise([], [0.3]), {0: 0.3, 9: 0.3}),
        (s.piecewise([0, 2], [9, 1, 2]), {0: 1, 2: 2}),
        (s.exponential(1, 1, 0.5, burnin_steps=2, burnin=0), {1: 0, 2: 1, 3: 0.5}),
        (s.warmup_cosine(1, 2, 10, hold_steps=4), {1: 0.5, 2: 1, 6: 1, 8: 0.5, 10: 0}),
        (s.warmup_cosine(1, 4, 4, end=0.1), {3: 0.75, 4: 1, 5: 0.1}),
        (s.warmup_stable_decay(1, 2, 10, 4, shape="sqrt"), {1: 0.5, 6: 1, 7: 0.5, 10: 0}),
        (s.warmup_stable_decay(1, 0, 10, 3, shape="cosine"), {0: 1, 7: 1, 8: 0.75}),
        (s.inverse_sqrt(1, 0, timescale=10), {0: 1, 30: 0.5}),
        (s.scale(s.linear(0, 1, 4), 0.1), {2: 0.05}),
        (s.scale(s.linear(0, 1, 4), s.exponential(1, 1, 0.5)), {2: 0.125}),
        (s.join([1, s.inverse_sqrt(2, 0, timescale=1)], [5]), {4: 1, 5: 2, 8: 1}),
        (s.linear(0, 1, 1e3), {500: 0.5}),
        (s.Schedule(lambda F, step: 1 / (1 + step)), {3: 0.25}),
    ],
    ids=repr,
)
def test_worked_values(schedule, expected):
    assert_values(schedule, list(expected), list(expected.values()))


@pytest.mark.parametrize(
    "schedule",
    [
        s.linear(1, 0.3, 100),
        s.polynomial(1, 0.3, 100, 0.5),
        s.piecewise([100], [1, 0.3]),
        s.warmup_cosine(1, 10, 100, end=0.3),
        s.warmup_stable_decay(1, 10, 100, 20, end=0.3),
        s.one_cycle(1, 101, end=0.3),
        s.one_cycle(1, 101, end=0.3, three_phase=True),
    ],
    ids=repr,
)
def test_the_last_value_holds_exactly(schedule):
    assert schedule(99) != 0.3
    assert schedule([100, 101, 200, 2**31 - 1]).tolist() == [0.3] * 4


@pytest.mark.parametrize("count", [1, 2, 3, 4, 7, 8, 9, 1000])
def test_piecewise_finds_every_piece(count):
    boundaries = np.cumsum(np.random.default_rng(count).integers(1, 4, count))
    steps = np.arange(boundaries[-1] + 3)
    found = s.piecewise(boundaries, range(count + 1))(steps)
    np.testing.assert_array_equal(found, np.searchsorted(boundaries, steps, side="right"))


@pytest.mark.parametrize(("period", "growth"), [(1, 2), (10, 3), (7, 1.5), (1000, 1.01), (1, 1.2)])
def test_every_restart_falls_on_its_step(period, growth):
    cycles = range(1, int(25 / math.log(growth)))
    exact = [period * (growth**cycle - 1) / (growth - 1) for cycle in cycles]
    starts = np.array([math.floor(each + 0.5) for each in exact if 3 < each < 2**31])
    schedule = s.cosine_restarts(1, period, growth=growth)
    assert np.all(schedule(starts) == 1)
    assert np.all(schedule(starts[1:][np.diff(starts) > 1] - 1) < 0.51)


def test_a_number_gives_a_float_and_a_sequence_an_array():
    assert type(s.constant(2)(5)) is float
    assert s.constant(2)([1, 2]).tolist() == [2, 2]
    with pytest.raises(ValueError, match="a step must be 0 or more, got -1"):
        s.constant(2)(-1)


@pytest.mark.parametrize(
    "schedule",
    [
        *(case[0] for case in TORCH),
        s.inverse_sqrt(1, 4),
        s.warmup_stable_decay(1, 2, 30, 5),
        s.scale(s.join([0.5, s.linear(0, 1, 9)], [3]), 0.1),
    ],
    ids=repr,
)
def test_survives_printing_copying_and_pickling(schedule):
    printed = eval(repr(schedule), vars(s).copy())
    for again in (printed, copy.deepcopy(schedule), pickle.loads(pickle.dumps(schedule))):
        np.testing.assert_array_equal(again(range(60)), schedule(range(60)))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: s.constant("1"), TypeError, "value must be a number, got '1'"),
        (lambda: s.constant(math.nan), ValueError, "value must be finite, got nan"),
        (lambda: s.linear(0, 1, 0), ValueError, "steps must be at least 1, got 0"),
        (lambda: s.linear(0, 1, 2.5), ValueError, "steps must be a whole number, got 2.5"),
        (lambda: s.polynomial(1, 0, 5, 0), ValueError, "power must be above 0, got 0"),
        (lambda: s.exponential(1, 0, 0.5), ValueError, "decay_steps must be at least 1, got 0"),
        (lambda: s.exponential(1, 5, -1), ValueError, "factor must be at least 0, got -1"),
        (lambda: s.exponential(1, 5, 1, burnin=0.1), ValueError, "needs burnin_steps"),
        (lambda: s.exponential(1, 5, 1, "no"), TypeError, "staircase must be True or False"),
        (lambda: s.piecewise([5, 5], [1, 2, 3]), ValueError, "must increase, got 5 after 5"),
        (lambda: s.piecewise([5], [1]), ValueError, "1 boundaries need 2 values, got 1"),
        (lambda: s.piecewise([-1], [1, 2]), ValueError, r"boundaries\[0\] must be at least 0"),
        (lambda: s.piecewise(5, [1, 2]), TypeError, "boundaries must be a list, got 5"),
        (lambda: s.piecewise([0], [1, 2], True), ValueError, "first boundary above 0"),
        (lambda: s.warmup_cosine(1, 11, 10), ValueError, "exceed total_steps, got 11 and 10"),
        (lambda: s.warmup_stable_decay(1, 5, 10, 6), ValueError, r"got 5 \+ 6 and 10"),
        (lambda: s.warmup_stable_decay(1, 1, 9, 2, shape="cos"), ValueError, "got 'cos'"),
        (lambda: s.inverse_sqrt(1, 0), ValueError, "timescale must be given"),
        (lambda: s.one_cycle(1, 9, 0.6, three_phase=True), ValueError, "at most 0.5, got 0.6"),
        (lambda: s.cosine_restarts(1, 5, growth=0.5), ValueError, "at least 1, got 0.5"),
        (lambda: s.cyclic(0, 1, 5, 0), ValueError, "fall_steps must be at least 1, got 0"),
        (lambda: s.join([1, 2], []), ValueError, "0 boundaries need 1 schedules, got 2"),
        (lambda: s.scale(abs, 2), TypeError, "schedule must be a number or one of"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
