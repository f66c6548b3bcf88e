"""What the engine promises, for each row of the table."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from tests import regression, support
from tests.support import assert_close, assert_same, paths, state_of, values
from tests.table import ROWS, every_row

EAGER = ("pynative", "fused")
DROP_INS = [row for row in ROWS if any(peer.stock_settings for peer in row.peers)]


def test_every_public_optimizer_is_a_row():
    exported = {name: getattr(ms_optim, name) for name in ms_optim.__all__}
    rules = {
        name
        for name, each in exported.items()
        if isinstance(each, type) and issubclass(each, ms_optim.Optimizer)
    }
    assert rules - {"Optimizer"} <= {row.name for row in ROWS if row.peers}


@every_row
@pytest.mark.some(6)
def test_trains_through_model(row, mode, backend):
    network = regression.network()
    before = regression.loss_of(network)
    optimizer = row.build(network.trainable_params(), backend=backend)
    ms.Model(network, nn.MSELoss(), optimizer).train(1, regression.batches(repeats=10))
    assert optimizer.backend == backend
    assert int(optimizer.global_step.asnumpy()[0]) == 40
    assert regression.loss_of(network) < 0.8 * before


@every_row
@paths(EAGER)
@pytest.mark.parametrize("dtype", [ms.float32, ms.float16], ids=str)
@pytest.mark.some(12)
def test_resumes_bit_for_bit(row, dtype, mode, backend, tmp_path):
    def build(seed):
        return row.build(support.parameters(dtype=dtype, seed=seed), backend=backend)

    unbroken, path = build(0), str(tmp_path / "run.ckpt")
    support.run(unbroken, 5)
    ms.save_checkpoint(unbroken, path)
    saved = state_of(unbroken)
    expected = support.run(unbroken, 7, first=5)

    resumed = build(1)
    assert ms.load_param_into_net(resumed, ms.load_checkpoint(path)) == ([], [])
    assert_same(state_of(resumed), saved)
    assert_same(support.run(resumed, 7, first=5), expected)
    assert_same(state_of(resumed), state_of(unbroken))


@pytest.mark.parametrize("row", DROP_INS, ids=lambda row: row.name)
@pytest.mark.parametrize("loader", ["load_param_into_net", "load_state_dict"])
def test_resumes_a_stock_checkpoint(row, loader, tmp_path):
    peer, path = next(each for each in row.peers if each.stock_settings), str(tmp_path / "s.ckpt")
    stock = getattr(nn, row.name)(support.parameters(), **peer.stock_settings)
    weights = support.run(stock, 15)
    ms.save_checkpoint(stock, path)
    params = [
        support.parameter(weight, each.name) for weight, each in zip(weights, stock.parameters)
    ]
    ours = row.build_with(params, **peer.settings)
    if loader == "load_state_dict":
        ours.load_state_dict(ms.load_checkpoint(path))
    else:
        assert ms.load_param_into_net(ours, ms.load_checkpoint(path))[1] == []
    assert_close(support.run(ours, 10, first=15), support.run(stock, 10, first=15))


@every_row
@paths(EAGER)
@pytest.mark.some(5)
def test_low_precision_weights_follow_float32(row, mode, backend):
    """Tiny and zero gradients too: their squares, and eps, underflow in float16."""
    start = values(support.parameters(dtype=ms.float16))
    low = row.build(support.parameters(dtype=ms.float16), backend=backend)
    wide = row.build(
        [support.parameter(w, f"layer{i}.weight") for i, w in enumerate(start)], backend=backend
    )
    steps = support.stepper(low), support.stepper(wide)
    for number in range(12):
        gradients = [g.astype(np.float16) for g in support.gradient_arrays(number)]
        gradients[1][:2] = 0, 2.0**-13
        for step in steps:
            step(gradients)
    assert_same(values(low.master_weights), values(wide.parameters))
    assert_same(values(low.parameters), [w.astype(np.float16) for w in values(wide.parameters)])
    assert all(np.isfinite(weight).all() for weight in values(low.parameters))
    assert not hasattr(wide, "master_weights")


@every_row
@paths(EAGER)
@pytest.mark.some(6)
def test_leaves_alone_what_has_no_gradient(row, mode, backend):
    decay = (
        {"weight_decay": 0.5} if "weight_decay" in row.build(support.parameters()).init_args else {}
    )
    params = support.parameters()
    params[2].requires_grad = False
    optimizer = row.build(params, backend=backend, **decay)
    step, start, before = support.stepper(optimizer), values(params), state_of(optimizer)
    for number in range(3):
        first, _, third = support.gradient_arrays(number)
        step([first, None, third])
    assert_same(values(params)[1:], start[1:])
    assert not np.array_equal(values(params)[0], start[0])
    common = {entry.key for entry in optimizer._engine.entries if entry.is_common}
    for key, value in state_of(optimizer).items():
        if key.endswith(("layer1.weight", "layer2.weight")) and key not in common:
            np.testing.assert_array_equal(value, before[key], key)
    assert [int(each) for each in optimizer.update_counts] == [3, 0, 0]


@every_row
@paths(EAGER)
@pytest.mark.parametrize("position", [0, 3])
@pytest.mark.some(6)
def test_an_empty_tensor_does_not_disturb_its_neighbours(row, position, mode, backend):
    params = support.parameters()
    params.insert(position, support.parameter(np.zeros(0), "empty"))
    step = support.stepper(row.build(params, backend=backend))
    for number in range(3):
        gradients = support.gradient_arrays(number)
        gradients.insert(position, np.zeros(0))
        step(gradients)
    del params[position]
    assert_same(values(params), support.run(row.build(support.parameters(), backend=backend), 3))


@every_row
@paths(EAGER)
@pytest.mark.some(5)
def test_safe_steps_equal_plain_ones_on_the_clipped_mean(row, mode, backend):
    """Scaled float16-sized gradients, in windows of two, some of which hold inf or NaN."""
    rates = [row.settings["learning_rate"] * 0.5**n for n in range(4)]
    safe = row.build(
        support.parameters(),
        learning_rate=rates,
        accumulate=2,
        clip_norm=1.0,
        loss_scale=ms_optim.DynamicLossScale(2.0**14, growth_interval=2),
        backend=backend,
    )
    plain = row.build(support.parameters(), learning_rate=rates, backend=backend)
    safe_step, plain_step = support.stepper(safe), support.stepper(plain)
    for window, poison in enumerate([None, (0, np.inf), None, (1, np.nan), None, None]):
        halves = [support.gradient_arrays(2 * window + half) for half in range(2)]
        scale, before, weights = (
            float(safe.current_loss_scale),
            state_of(safe),
            values(safe.parameters),
        )
        if poison:
            halves[poison[0]][1][4] = poison[1]
        assert not safe_step([support.tensor(g * scale) for g in halves[0]])
        assert_same(values(safe.parameters), weights)
        assert bool(safe_step([support.tensor(g * scale) for g in halves[1]])) is (poison is None)
        if poison:
            after = state_of(safe)
            assert after.pop("current_loss_scale") == before.pop("current_loss_scale") / 2
            assert after.pop("skipped_steps") == before.pop("skipped_steps") + 1
            del after["loss_scale_good_steps"], before["loss_scale_good_steps"]
            assert_same(after, before)
        else:
            mean = [(a + b) / 2 for a, b in zip(*halves)]
            norm = np.sqrt(sum(np.square(g, dtype=np.float64).sum() for g in mean))
            plain_step([g * np.float32(1 / norm) for g in mean])
            assert float(safe.grad_norm) == pytest.approx(norm, rel=1e-6)
        assert_close(values(safe.parameters), values(plain.parameters), 1e-6)
    assert int(safe.global_step.asnumpy()[0]) == 4


@every_row
@pytest.mark.some(5)
def test_counts_beyond_float32(row):
    optimizer = row.build(support.parameters())
    support.run(optimizer, 2)
    optimizer.load_state_dict({**optimizer.state_dict(), "global_step": np.array([2**24])})
    assert all(np.isfinite(weight).all() for weight in support.run(optimizer, 2))
    assert int(optimizer.global_step.asnumpy()[0]) == 2**24 + 2
