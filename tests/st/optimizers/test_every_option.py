"""Each optimizer with all options at once, in both modes and on both backends.

So every pair of optimizer, mode, backend and option meets in a run with --full.
"""

import itertools

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim.settings.options import MODIFIERS, OPTIONS
from tests import support
from tests.table import ROWS

SHAPES = [(6, 7), (4096,)]  # State is compressed from that size on.
TOGETHER = {
    "maximize": True,
    "grad_centralization": True,
    "cautious": True,
    "lookahead": 2,
    "lookahead_alpha": 0.75,
    "ema": 0.9,
    "ema_warmup": True,
    "ema_start": "zeros",
    "clip_norm": 9.0,
    "clip_value": 1.5,
    "accumulate": 2,
    "skip_nonfinite": True,
    "skip_spikes": True,
    "skip_norm": 1e4,
    "zclip": True,
    "statistics": True,
    "loss_scale": ms_optim.DynamicLossScale(4, growth_interval=2),
    "master_weights": False,
    "state_dtype": "int8",
    "seed": 3,
}
# An optimizer keeps one average, so some groups take the other kind.
OTHER_AVERAGE = {"ema": None, "swa_start": 1, "swa_every": 2}
OPPOSITES = [
    (("pynative", "fused"), ("graph", "primitive")),
    (("graph", "fused"), ("pynative", "primitive")),
]


def outcome(row, mode, backend):
    ms.set_context(mode=support.MODES[mode])
    matrix, vector = support.random_arrays(SHAPES)
    params = [support.parameter(matrix, "matrix", ms.float16), support.parameter(vector, "vector")]
    options = {name: value for name, value in TOGETHER.items() if name not in row.refuses}
    other = {name: value for name, value in OTHER_AVERAGE.items() if name not in row.refuses}
    groups = [{"params": params[:1], **other}, {"params": params[1:]}]
    optimizer = row.build(groups, **options, backend=backend)
    step = support.stepper(optimizer)
    for number in range(8):
        gradients = [4 * each for each in support.gradient_arrays(number, SHAPES)]
        if number == 3:
            gradients[1][-1] = np.inf
        step(gradients)
    assert (optimizer.backend, optimizer.global_step.asnumpy().item()) == (backend, 3)
    assert not np.allclose(support.values(params)[1], vector)
    return {**support.state_of(optimizer), **dict(enumerate(support.values(params)))}


def test_no_option_is_left_out():
    # Sharding needs several ranks, offload a GPU, and a split master `master_weights`.
    tested_elsewhere = {"backend", "shard", "offload", "master_bits", "compact_checkpoints"}
    tested_elsewhere.add("accumulate_dtype")  # It would round last-bit differences up.
    tested_elsewhere |= {"cautious_decay", "corrected_decay"}  # They need decoupled decay.
    tested_elsewhere |= {"qk_clip"}  # It needs a network.
    assert {*TOGETHER, *OTHER_AVERAGE, *tested_elsewhere} == {*OPTIONS, *MODIFIERS}


@pytest.mark.parametrize(
    ("row", "paths"),
    [
        pytest.param(
            row, paths, id=f"{row.name}-{turn}", marks=() if place % 2 == turn else pytest.mark.full
        )
        for (place, row), (turn, paths) in itertools.product(enumerate(ROWS), enumerate(OPPOSITES))
    ],
)
@pytest.mark.some(4)
def test_opposite_paths_agree(row, paths):
    fused, primitive = (outcome(row, *path) for path in paths)
    support.assert_backends_agree(fused, primitive)
