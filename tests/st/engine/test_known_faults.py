"""Faults that users have met in other libraries, with the right numbers.

test_every_optimizer.py guards the same kinds of fault for every rule.
"""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import support
from tests.support import parameter, stepper, tensor, values


def near(expected, tolerance=1e-6):
    return pytest.approx(np.asarray(expected), abs=tolerance, rel=0)


def test_asgd_counts_steps_for_each_tensor(mode, backend):
    a, b = parameter([1], "a"), parameter([1], "b")
    optimizer = ms_optim.ASGD([a, b], 0.5, lambd=0.2, alpha=0.75, t0=1, backend=backend)
    step = stepper(optimizer)
    for late in (None, None, [1], [1]):
        step([[1], late])
    assert np.ravel(values([a, b])) == near([-0.897048, -0.102747])
    assert np.ravel(values(optimizer.ax)) == near([-0.713466, -0.102747])
    assert np.ravel(values(optimizer.eta)) == near([0.388485, 0.436098])


def test_lamb_trusts_a_zero_norm(mode, backend):
    zero, still = parameter([0, 0], "zero"), parameter([1, 2], "still")
    stepper(ms_optim.Lamb([zero, still], 0.1, backend=backend))([[3, -4], [0, 0]])
    assert zero.asnumpy() == near([-0.1, 0.1])
    assert still.asnumpy().tolist() == [1, 2]


def test_lars_trusts_a_zero_norm(mode, backend):
    zero, still = parameter([0, 0], "zero"), parameter([1, 2], "still")
    stepper(ms_optim.LARS(ms_optim.SGD([zero, still], 0.1), backend=backend))([[3, -4], [0, 0]])
    assert zero.asnumpy() == near([-0.3, 0.4])
    assert still.asnumpy().tolist() == [1, 2]


def test_decay_needs_a_gradient(mode, backend):
    params = [parameter([1], name) for name in ("frozen", "absent", "zero")]
    params[0].requires_grad = False
    stepper(ms_optim.AdamW(params, 0.1, weight_decay=0.5, backend=backend))([[1], None, [0]])
    assert np.ravel(values(params)).tolist() == [1, 1, np.float32(0.95)]


def test_epsilon_does_not_underflow(mode, backend):
    weight = parameter([1, 1], dtype=ms.float16)
    stepper(ms_optim.AdamW([weight], 0.125, weight_decay=0, backend=backend))([[0, 2**-13]])
    assert weight.asnumpy().tolist() == [1, 0.875]


@pytest.mark.bfloat16
def test_counters_keep_counting(mode, backend):
    optimizer = ms_optim.Adam([parameter([1], dtype=ms.bfloat16)], backend=backend)
    step, gradient = stepper(optimizer), [tensor([1], ms.bfloat16)]
    for _ in range(300):
        step(gradient)
    assert optimizer.global_step.asnumpy().tolist() == [300]
    optimizer.global_step.set_data(ms.Tensor([2**24], ms.int32))
    step(gradient)
    step(gradient)
    assert optimizer.global_step.asnumpy().tolist() == [16_777_218]


@pytest.mark.parametrize(
    ("dtype", "unit"), [(ms.float16, 16000), (ms.float32, 1e30), (ms.bfloat16, 2.0**100)], ids=str
)
def test_the_norm_of_finite_gradients_is_finite(dtype, unit, mode, backend):
    weight = parameter([0, 0], dtype=dtype)
    optimizer = ms_optim.SGD([weight], 1, clip_norm=1, skip_nonfinite=True, backend=backend)
    assert stepper(optimizer)([[3 * unit, 4 * unit]])
    assert float(optimizer.grad_norm) == pytest.approx(5 * unit)
    assert values([weight])[0] == near([-0.6, -0.8], 2e-3 if dtype == ms.bfloat16 else 1e-3)


@pytest.mark.slow
def test_more_elements_than_32_bits_count(mode):
    size = 2**31 + 8
    weight = ms.Parameter(ms.Tensor(np.ones(1, np.float16)), name="w")
    weight.set_data(ms.Tensor.from_numpy(np.ones(size, np.float16)))
    optimizer = ms_optim.SGD([weight], 0.5, master_weights=False, clip_norm=1e9, backend="fused")
    stepper(optimizer)([ms.Tensor.from_numpy(np.ones(size, np.float16))])
    bits, half = weight.asnumpy().view(np.uint16), np.float16(0.5).view(np.uint16)
    assert bits.min() == bits.max() == half
    assert float(optimizer.grad_norm) == pytest.approx(size**0.5)


VIEWS = {
    "transposed": lambda: tensor([[1, 2], [3, 4], [5, 6]]).T,
    "strided": lambda: tensor([[1, 0, 3, 0, 5, 0], [2, 0, 4, 0, 6, 0]])[:, ::2],
    "offset": lambda: tensor([[9, 9, 9], [1, 3, 5], [2, 4, 6]])[1:],
    "from a transposed array": lambda: ms.Tensor.from_numpy(np.float32([[1, 2], [3, 4], [5, 6]]).T),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_read_in_their_own_order(view, mode, backend):
    plain, viewed = parameter(np.zeros((2, 3)), "plain"), parameter(np.zeros((2, 3)), "viewed")
    optimizer = ms_optim.SGD([plain, viewed], 1, backend=backend)
    viewed.set_data(view())
    gradient = view()
    stepper(optimizer)([gradient, ms.ops.broadcast_to(tensor([1, 2, 3]), (2, 3))])
    assert plain.asnumpy().tolist() == [[-1, -3, -5], [-2, -4, -6]]
    assert viewed.asnumpy().tolist() == [[0, 1, 2], [1, 2, 3]]
    assert gradient.asnumpy().tolist() == [[1, 3, 5], [2, 4, 6]]


@pytest.mark.parametrize("shape", [(0,), (3, 0)])
def test_empty_tensors_first_and_last(shape, mode, backend):
    empty, weight = np.zeros(shape), parameter([1])
    params = [parameter(empty, "first"), weight, parameter(empty, "last")]
    stepper(ms_optim.AdamW(params, 0.1, weight_decay=0, backend=backend))([empty, [1], empty])
    assert weight.asnumpy() == near([0.9])


def test_an_overflow_does_not_advance_the_schedule(mode, backend):
    weight = parameter([1])
    optimizer = ms_optim.AdamW(
        [weight],
        [0.1, 0.05, 0.025],
        weight_decay=0,
        backend=backend,
        loss_scale=ms_optim.DynamicLossScale(1024),
    )
    step = stepper(optimizer)
    applied = [bool(step([[g * float(optimizer.current_loss_scale)]])) for g in (1, np.inf, 2)]
    assert applied == [True, False, True]
    assert weight.asnumpy() == near([0.851741])
    assert (int(optimizer.global_step.asnumpy()[0]), int(optimizer.skipped_steps)) == (2, 1)


def test_decay_and_bias_correction_run_once_in_a_window(mode, backend):
    weight = parameter([1])
    step = stepper(ms_optim.AdamW([weight], 0.1, weight_decay=0.5, accumulate=2, backend=backend))
    for gradient, expected in zip((1, 3, -4, 2), (1, 0.85, 0.85, 0.780866)):
        step([[gradient]])
        assert weight.asnumpy() == near([expected])


def reloaded(optimizer, build, path):
    ms.save_checkpoint(optimizer, str(path))
    fresh = build()
    ms.load_param_into_net(fresh, ms.load_checkpoint(str(path)))
    return fresh


def test_loading_keeps_float32_state(mode, backend, tmp_path):
    def build():
        return ms_optim.Adam([parameter([1], dtype=ms.float16)], backend=backend)

    optimizer = build()
    stepper(optimizer)([[2**-13]])
    [second] = values(reloaded(optimizer, build, tmp_path / "a.ckpt").moment2)
    support.assert_same([second], values(optimizer.moment2))
    assert second == pytest.approx([1.490116e-11], rel=1e-6, abs=0)


def test_loading_keeps_the_master(mode, backend, tmp_path):
    def build():
        return ms_optim.SGD([parameter([1], dtype=ms.float16)], 1, backend=backend)

    optimizer = build()
    for _ in range(3):
        stepper(optimizer)([[2**-13]])
        optimizer = reloaded(optimizer, build, tmp_path / "a.ckpt")
    assert optimizer.master_weights[0].asnumpy().tolist() == [0.9996337890625]
    assert optimizer.parameters[0].asnumpy().tolist() == [0.99951171875]


HALVING = {
    "list": lambda: [1, 1, 0.5, 0.5, 0.25],
    "ours": lambda: ms_optim.schedules.Schedule(lambda F, step: 0.5 ** (step // 2), "halving"),
    "stock": lambda: ms.nn.ExponentialDecayLR(1.0, 0.5, 2, is_stair=True),
}


@pytest.mark.parametrize("rate", HALVING.values(), ids=HALVING)
@pytest.mark.parametrize("in_group", [False, True])
@support.paths(("pynative", "fused"), ("graph", "fused"), ("graph", "primitive"))
def test_the_rate_is_right_after_resuming(rate, in_group, mode, backend, tmp_path):
    def build():
        if in_group:
            return ms_optim.SGD([{"params": [parameter([0])], "lr": rate()}], backend=backend)
        return ms_optim.SGD([parameter([0])], rate(), backend=backend)

    optimizer = build()
    for steps, expected in ((3, -2.5), (2, -3.25)):
        optimizer = reloaded(optimizer, build, tmp_path / "a.ckpt")
        step = stepper(optimizer)
        for _ in range(steps):
            step([[1]])
        assert optimizer.parameters[0].asnumpy().tolist() == [expected]
