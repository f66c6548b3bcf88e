"""Seeded random configurations: the fused backend against the primitive one."""

import random

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import support
from tests.table import ROWS

SHAPES = [(), (1,), (0,), (15,), (17,), (3, 5), (3, 5), (2, 3, 4, 5), (129, 33), (40000,)]
DTYPES = [ms.float32, ms.float32, ms.float16, ms.bfloat16]
OPTIONS = {
    "clip_norm": [0.5, 1e3],
    "clip_value": [0.3],
    "accumulate": [2, 3],
    "skip_nonfinite": [True],
    "loss_scale": [8.0, ms_optim.DynamicLossScale(4, growth_interval=2)],
    "ema": [0.9],
    "master_weights": [False],
    "maximize": [True],
    "state_dtype": ["bfloat16", "int8"],
}


def outcome(seed, backend):
    choose = random.Random(seed)
    row = choose.choice(
        [row for row in ROWS if row.name in ("ASGD", "AdamW", "Lamb", "LARS", "SGD")]
    )
    dtypes = [dtype for dtype in DTYPES if support.DEVICE == "CPU" or dtype != ms.bfloat16]
    shapes = [*choose.sample(SHAPES[:-2], 2), choose.choice(SHAPES[-2:])]
    arrays = support.random_arrays(shapes, seed)
    params = [
        support.parameter(array, f"w{i}", choose.choice(dtypes)) for i, array in enumerate(arrays)
    ]
    options = {
        name: choose.choice(values) for name, values in OPTIONS.items() if choose.random() < 0.45
    }
    groups = [
        {"params": params[:1], "lr": [0.01, 0.02]},
        {"params": params[1:], "weight_decay": 0.1},
    ]
    optimizer = row.build(groups, **options, backend=backend)
    ms.set_context(mode=choose.choice(list(support.MODES.values())))
    step, absent = support.stepper(optimizer), choose.randrange(6)
    guarded = "skip_nonfinite" in options or not isinstance(options.get("loss_scale", 1.0), float)
    for number in range(9):
        gradients = support.gradient_arrays(number, shapes)
        if guarded and number == 4:
            gradients[-1].flat[-1] = np.inf
        step([None if i == absent and number % 2 else g for i, g in enumerate(gradients)])
    return {**support.state_of(optimizer), **dict(enumerate(support.values(params)))}


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.full) for n in range(2, 40))]
)
def test_random_configuration(seed):
    fused, primitive = (outcome(seed, backend) for backend in support.BACKENDS)
    # MindSpore's Adam op rounds 0.999 to float32, so each of its steps is longer by 6.4e-6.
    by_adams_op = 9 * 0.03 * 6.4e-6 if "exp_avg_sq.w1" in fused else 0
    support.assert_backends_agree(fused, primitive, 1e-6 + by_adams_op)


@support.paths(("graph", "fused"))
def test_a_thousand_tensors_train(mode, backend):
    params = [support.parameter([i, 1], f"w{i}") for i in range(1000)]
    step = support.stepper(ms_optim.ASGD(params, 0.5, lambd=0, backend=backend))
    gradients = [support.tensor([2, i]) for i in range(1000)]
    step(gradients)
    step(gradients)
    assert np.array(support.values(params)).tolist() == [[i - 2, 1 - i] for i in range(1000)]
