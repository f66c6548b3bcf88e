"""Master weights, stochastic rounding, loss scales and compressed state."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import support
from tests.support import assert_same, parameter, paths, state_of, stepper, tensor, values
from tests.table import every_row

LOW = pytest.mark.parametrize("dtype", [ms.float16, ms.bfloat16], ids=str)
COMPRESSED = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])
LARGE = ((64, 65), (9,))


@LOW
def test_small_updates_add_up(dtype, mode, backend):
    weight = parameter([1], dtype=dtype)
    optimizer = ms_optim.SGD([weight], 1e-4, backend=backend)
    step = stepper(optimizer)
    for _ in range(100):
        step([[1]])
    assert optimizer.master_weights[0].asnumpy() == pytest.approx([0.99], abs=1e-5)
    assert_same(values([weight]), values([tensor([0.99], dtype)]))


@LOW
@pytest.mark.parametrize("load", ["set_data", "load_param_into_net"])
def test_weights_set_later_are_not_overwritten(dtype, load, mode, backend):
    layer = ms.nn.Dense(1, 1, has_bias=False, dtype=dtype)
    step = stepper(ms_optim.SGD(layer.trainable_params(), 1, backend=backend))
    for new in (8, -3):
        if load == "set_data":
            layer.weight.set_data(tensor([[new]], dtype))
        else:
            ms.load_param_into_net(layer, {"weight": parameter([[new]], dtype=dtype)})
        step([[[1]]])
        assert values([layer.weight])[0].item() == new - 1


@pytest.mark.bfloat16
def test_weights_and_gradients_of_mixed_dtypes(mode, backend):
    dtypes = [ms.float32, ms.float16, ms.bfloat16]
    pairs = [(weight, gradient) for weight in dtypes for gradient in dtypes]
    params = [parameter([4] * 37, f"w{i}", dtype) for i, (dtype, _) in enumerate(pairs)]
    optimizer = ms_optim.SGD(params, 0.5, backend=backend)
    stepper(optimizer)([tensor([i] * 37, dtype) for i, (_, dtype) in enumerate(pairs)])
    assert [set(weight) for weight in values(params)] == [{4 - i / 2} for i in range(9)]
    assert len(optimizer.master_weights) == 6


@pytest.mark.bfloat16
def test_stochastic_rounding_is_unbiased_seeded_and_resumable(mode, backend):
    def run(steps, seed=0, start=None):
        weight = parameter(np.ones(5000) if start is None else start[0], dtype=ms.bfloat16)
        optimizer = ms_optim.SGD([weight], 1e-4, master_weights=False, seed=seed, backend=backend)
        if start:
            optimizer.load_state_dict(start[1])
        step = stepper(optimizer)
        for _ in range(steps):
            step([np.ones(5000)])
        return values([weight])[0], optimizer.state_dict()

    weights, state = run(100)
    assert not any(key.startswith("master") for key in state)
    assert weights.mean() == pytest.approx(0.99, abs=3e-4)  # 3.5 standard errors.
    assert weights.std() == pytest.approx((100 * 1e-4 * 2**-8) ** 0.5, rel=0.1)
    assert_same([run(60, start=run(40))[0]], [weights])
    assert not np.array_equal(run(100, seed=1)[0], weights)


def test_a_dynamic_scale_grows_falls_and_has_a_floor(mode, backend):
    config = ms_optim.DynamicLossScale(8, growth_interval=2, backoff_factor=0.25, min_scale=3)
    optimizer = ms_optim.SGD([parameter([0])], loss_scale=config, backend=backend)
    step, scales = stepper(optimizer), []
    for gradient in (1, 1, 1, np.inf, 1, np.nan, -np.inf, 1, 1):
        step([[gradient]])
        scales.append(float(optimizer.current_loss_scale))
    assert scales == [8, 16, 16, 4, 4, 3, 3, 3, 6]
    assert int(optimizer.skipped_steps) == 3


def test_clipping_by_value_hides_no_overflow_and_changes_no_gradient(mode, backend):
    weight = parameter([0, 0, 0])
    step = stepper(
        ms_optim.SGD([weight], 1, clip_value=2, loss_scale=4, skip_nonfinite=True, backend=backend)
    )
    gradient = tensor([4, -40, 12])
    assert step([gradient]) and not step([[np.inf, 0, 0]])
    assert weight.asnumpy().tolist() == [-1, 2, -2]
    assert gradient.asnumpy().tolist() == [4, -40, 12]


def test_a_window_counts_a_missing_gradient_as_zero(mode, backend):
    some, none = parameter([0], "some"), parameter([1], "none")
    step = stepper(ms_optim.SGD([some, none], 1, weight_decay=0.5, accumulate=2, backend=backend))
    step([[4], None])
    step([None, None])
    assert np.ravel(values([some, none])).tolist() == [-2, 1]


@pytest.mark.parametrize(
    ("state_dtype", "most"), [("float32", 8.001), ("bfloat16", 4.001), ("int8", 2.1)]
)
def test_bytes_of_state(state_dtype, most):
    optimizer = ms_optim.AdamW(support.parameters([(1000, 300)]), state_dtype=state_dtype)
    buffers = [each for each in optimizer._engine.backend.layout.buffers]
    assert sum(each.nbytes for each in buffers) / 300_000 <= most


@every_row
@pytest.mark.parametrize("state_dtype", [pytest.param("bfloat16", marks=pytest.mark.full), "int8"])
@pytest.mark.some(6)
def test_compressed_state_stays_close_and_resumes_exactly(row, state_dtype):
    try:
        optimizer = row.build(support.parameters(LARGE), state_dtype=state_dtype)
    except ValueError as error:
        assert f"cannot take state_dtype='{state_dtype}'" in str(error)
        return
    start, middle = support.random_arrays(LARGE), support.run(optimizer, 10)
    resumed = row.build(
        [parameter(w, f"layer{i}.weight") for i, w in enumerate(middle)], state_dtype=state_dtype
    )
    resumed.load_state_dict(optimizer.state_dict())
    weights = support.run(optimizer, 10, first=10)
    assert_same(support.run(resumed, 10, first=10), weights)
    exact = support.run(row.build(support.parameters(LARGE)), 20)
    assert np.linalg.norm(weights[0] - exact[0]) < 0.2 * np.linalg.norm(exact[0] - start[0])


@COMPRESSED
@paths(("pynative", "fused"), ("graph", "primitive"))
def test_a_slow_average_moves_although_each_change_is_below_one_code(state_dtype, mode, backend):
    optimizer = ms_optim.AdamW(
        support.parameters([(8192,)]), state_dtype=state_dtype, backend=backend
    )
    optimizer.exp_avg_sq[0].set_data(tensor(np.ones(8192)))
    step, gradient = stepper(optimizer), tensor(np.arange(8192) % 2)
    for _ in range(300):
        step([gradient])
    assert optimizer.exp_avg_sq[0].asnumpy()[::2].mean() == pytest.approx(0.999**300, rel=0.01)


@COMPRESSED
def test_checkpoints_load_across_formats(state_dtype, tmp_path):
    def build(dtype):
        return ms_optim.AdamW(support.parameters(LARGE), state_dtype=dtype, ema=0.9)

    exact, small, path = build("float32"), build(state_dtype), str(tmp_path / "a.ckpt")
    support.run(exact, 5)
    ms.save_checkpoint(exact, path)
    assert ms.load_param_into_net(small, ms.load_checkpoint(path)) == ([], [])
    for key, value in state_of(exact).items():
        if key in ("exp_avg.layer0.weight", "exp_avg_sq.layer0.weight"):
            half_a_step = 2.0**-4 if state_dtype == "int8" else 2.0**-8
            error = np.abs(state_of(small)[key] - value)
            assert error.any() and np.all(error <= half_a_step * np.abs(value) + 1e-5 * value.max())
        else:
            np.testing.assert_array_equal(state_of(small)[key], value, key)
    ms.save_checkpoint(small, path)
    ms.load_param_into_net(exact, ms.load_checkpoint(path))
    assert_same(state_of(exact), state_of(small))


def test_a_tiny_second_moment_is_not_rounded_to_zero():
    weight = parameter(np.zeros(4096))
    step = stepper(ms_optim.AdamW([weight], 1e-3, state_dtype="int8"))
    step([np.where(np.arange(4096) % 128, 1e-3, 1e3)])
    for _ in range(5):
        step([np.zeros(4096)])
    assert np.abs(weight.asnumpy()).max() < 6e-3 * 2


def test_unsafe_state_is_refused():
    with pytest.raises(ValueError, match=r"AdamW cannot take state_dtype='int8'.*vhat"):
        ms_optim.AdamW(support.parameters(LARGE), amsgrad=True, state_dtype="int8")


def test_the_loss_scale_stops_short_of_overflow(backend):
    scale = ms_optim.DynamicLossScale(2.0**125, growth_interval=1)
    optimizer = ms_optim.SGD(support.parameters(), loss_scale=scale, backend=backend)
    support.run(optimizer, 4)
    assert float(optimizer.current_loss_scale) == 2.0**126


def test_state_is_compressed_from_4096_elements_on():
    params = support.parameters([(4095,), (4096,)])
    optimizer = ms_optim.Momentum(params, 1, 0.9, state_dtype="int8")
    support.run(optimizer, 1)
    gradients = support.gradient_arrays(0, [(4095,), (4096,)])
    kept = support.values(optimizer.moments)
    assert [np.array_equal(*pair) for pair in zip(kept, gradients)] == [True, False]


@support.gpu_only
def test_bfloat16_weights_are_refused_where_mindspore_has_no_ops_for_them():
    with pytest.raises(TypeError, match="no bfloat16 kernels on GPU"):
        ms_optim.SGD(support.parameters(dtype=ms.bfloat16), backend="primitive")


def test_no_second_moment_in_a_block_falls_to_zero(backend):
    gradient = np.full(4096, 1e-7)
    gradient[::32] = 1
    optimizer = ms_optim.Adam(support.parameters([(4096,)]), state_dtype="int8", backend=backend)
    support.stepper(optimizer)([gradient])
    assert optimizer.moment2[0].asnumpy().min() > 0
