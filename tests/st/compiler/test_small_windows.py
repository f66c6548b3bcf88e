"""`accumulate_dtype`: accumulated gradients in bfloat16."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import support

SHAPES = [(8192,), (9,)]


def built(**options):
    params = [support.parameter(np.zeros(shape), f"w{n}") for n, shape in enumerate(SHAPES)]
    return ms_optim.SGD(params, 1, **{"accumulate_dtype": "bfloat16", **options})


def test_small_gradients_are_not_lost_beside_a_large_one(mode, backend):
    optimizer = built(accumulate=65, backend=backend)
    step = support.stepper(optimizer)
    for value in (1, *[2**-10] * 64):  # Rounded to the nearest, the sum would stay 1.
        step([np.full(shape, value) for shape in SHAPES])
    large, small = (-65 * each for each in support.values(optimizer.parameters))
    assert large.mean() == pytest.approx(1.0625, abs=1e-3) and small == pytest.approx(1.0625)
    assert 0.015 < large.std() < 0.025  # Of 63 roundings that are independent: 0.0205.


def test_the_sum_takes_half_the_bytes():
    sums = [e for e in built(accumulate=2)._engine.entries if e.attribute == "accumulated"]
    assert [each.bytes for each in sums] == [2 * 8192, 4 * 9]


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_gradient_that_is_not_finite_outlasts_the_rounding(bad, backend):
    optimizer = built(accumulate=3, clip_norm=1, backend=backend)
    step = support.stepper(optimizer)
    for value in (bad, 1, 1, 1, 1, 1):
        step([np.full(SHAPES[0], value), None])
    assert optimizer.skipped_steps == 1 and optimizer.global_step == 1
    assert np.linalg.norm(support.values(optimizer.parameters)[0]) == pytest.approx(1, 1e-5)


@pytest.mark.parametrize("is_compact", [False, True])
def test_an_open_window_resumes_with_the_same_bits(is_compact, tmp_path):
    whole, first, second = (built(accumulate=4, compact_checkpoints=is_compact) for _ in range(3))
    support.run(first, 6)
    ms.load_param_into_net(second, support.through_a_file(first, tmp_path))
    support.assert_same(support.run(second, 2, first=6), support.run(whole, 8))
    exact = support.run(built(accumulate=4, accumulate_dtype="float32"), 8)
    support.assert_close(support.values(whole.parameters), exact, 0.02)


def test_it_is_refused_where_it_cannot_apply():
    with pytest.raises(ValueError, match="accumulate_dtype needs accumulate"):
        built()
    wide = [support.parameter([1], dtype=ms.float64)]
    with pytest.raises(ValueError, match="leave accumulate_dtype out"):
        ms_optim.SGD(wide, accumulate=2, accumulate_dtype="bfloat16")
