"""Where a pass is one of MindSpore's optimizer ops, the primitive backend calls that op."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from ms_optim import devices
from ms_optim.backends.primitive import matched, stock_ops
from tests import support

SHAPES = ((130, 128), (9,), (16385,))
FALLING = ms_optim.schedules.piecewise([2, 4], [1e-2, 0.0, 1e-3])
ADAM = {"CPU": "Adam", "GPU": "AdamWeightDecay"}
MOMENTUM = {"CPU": "ApplyMomentum", "GPU": "SGD"}
# An optimizer, its settings, and the op: by device, where that differs.
CASES = {
    "sgd": ("SGD", {}, "SGD"),
    "sgd_with_all": ("SGD", dict(momentum=0.9, nesterov=True, weight_decay=0.1), "SGD"),
    "momentum": ("Momentum", dict(momentum=0.9, weight_decay=0.1), MOMENTUM),
    "nesterov": ("Momentum", dict(momentum=0.9, use_nesterov=True, loss_scale=8), "SGD"),
    "adam": ("Adam", dict(weight_decay=0.1, clip_value=1.0), ADAM),
    "adamw": ("AdamW", dict(weight_decay=0.1), ADAM),
    "bert": ("AdamWeightDecay", dict(weight_decay=0.1), ADAM),
    "adamax": ("AdaMax", {}, "ApplyAdaMax"),
    "adagrad": ("Adagrad", {}, {"CPU": "ApplyAdagrad"}),
    "adadelta": ("Adadelta", {}, "ApplyAdadelta"),
    "rmsprop": ("RMSProp", dict(momentum=0.5), {"GPU": "ApplyRMSProp"}),
    "slow_average": ("AdamW", dict(beta2=0.99999), {}),
    "amsgrad": ("AdamW", dict(amsgrad=True), "ApplyAdamWithAmsgradV2"),
    "dampened": ("SGD", dict(momentum=0.9, dampening=0.5), {}),
    "guarded": ("AdamW", dict(skip_nonfinite=True), ADAM),
}


def build(case, backend, params=None):
    name, settings, _ = CASES[case]
    params = params or support.parameters(SHAPES)
    return getattr(ms_optim, name)(params, learning_rate=FALLING, **settings, backend=backend)


def ops_called(optimizer):
    held = vars(optimizer._engine.backend.step).values()
    names = {each.name for each in held if isinstance(each, ms.ops.Primitive)}
    return {name for name in names if name.startswith(("Apply", "Adam", "SGD"))} - {
        "ApplyGradientDescent"
    }


@pytest.mark.parametrize("case", CASES)
def test_the_op_is_found_and_gives_the_fused_result(case, mode):
    fused, ours = build(case, "fused"), build(case, "primitive")
    wanted = CASES[case][2]
    wanted = wanted if isinstance(wanted, str) else wanted.get(support.DEVICE)
    assert ops_called(ours) == {wanted} - {None}
    support.assert_close(support.run(ours, 6), support.run(fused, 6))
    expected = support.state_of(fused)
    for key, value in support.state_of(ours).items():
        np.testing.assert_allclose(value, expected[key], 5e-5, 1e-6, err_msg=key)


@pytest.mark.some(5)
@pytest.mark.parametrize("case", [case for case in CASES if CASES[case][2] and case != "rmsprop"])
def test_a_skipped_update_goes_through_the_op_and_changes_nothing(case):
    name, settings, _ = CASES[case]
    fused, ours = (
        ms_optim.create(
            name, support.parameters(SHAPES), **settings, learning_rate=0.01, clip_norm=9, backend=b
        )
        for b in support.BACKENDS
    )
    assert bool(ops_called(ours)) is bool(ops_called(build(case, "primitive")))
    bad = support.gradient_arrays(9, SHAPES)
    bad[0][3, 4], bad[1][0] = np.nan, np.inf
    for steps in (0, 2):  # At first the moments are 0, and so is what Adam divides by.
        for optimizer in (fused, ours):
            weights, state = support.run(optimizer, steps), support.state_of(optimizer)
            assert not support.stepper(optimizer)(bad)
            support.assert_same(support.values(optimizer.parameters), weights)
            skips = {"skipped_steps": state["skipped_steps"] + np.int32(1)}
            support.assert_same(support.state_of(optimizer), {**state, **skips})
    support.assert_close(support.run(ours, 2), support.run(fused, 2))


def test_each_groups_decay_goes_into_the_op(mode):
    def grouped(backend):
        first, *rest = support.parameters(SHAPES)
        groups = [{"params": [first], "weight_decay": 0.1}, {"params": rest, "lr": 0.5}]
        return ms_optim.SGD(groups, 0.1, momentum=0.9, backend=backend)

    fused, ours = map(grouped, support.BACKENDS)
    held = vars(ours._engine.backend.step).values()
    assert {each.weight_decay for each in held if isinstance(each, ms.ops.SGD)} == {0, 0.1}
    support.assert_close(support.run(ours, 3), support.run(fused, 3))


@pytest.mark.parametrize("way", ["pynative", "graph", "jit"])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_torch_style_class_calls_the_op_and_follows_its_groups(name, way):
    def changes(turn):
        value = 0.5 + turn / 10
        return {"betas": (value, 0.99)} if name == "AdamW" else {"momentum": value}

    def trained(backend):
        optimizer = getattr(ms_optim.torch_style, name)(
            support.parameters(SHAPES), 0.01, **changes(0), backend=backend
        )
        cell, called = support.CompiledStep(optimizer), []

        @ms.jit
        def jitted(a, b, c):
            return cell(a, b, c)

        step = jitted if way == "jit" else cell
        for turn in range(5):
            optimizer.param_groups[0].update(changes(turn), weight_decay=0.1 * (turn > 0))
            step(*map(support.tensor, support.gradient_arrays(turn, SHAPES)))
            called.append(backend == "primitive" and bool(ops_called(optimizer)))
        return support.values(optimizer.parameters), called

    ms.set_context(mode=support.MODES.get(way, ms.PYNATIVE_MODE))
    (expected, _), (weights, called) = map(trained, support.BACKENDS)
    support.assert_close(weights, expected)
    # A number that keeps changing is read in each step, and Adam's op cannot take such a beta.
    assert called == [True, True, True, name == "SGD", name == "SGD"]


def test_a_step_from_python_follows_memory_that_moves_without_compiling_each_time():
    weight = support.parameter(np.zeros(100))
    optimizer = ms_optim.SGD([weight], 1.0, backend="primitive")
    for turn in range(6):
        before = support.compiled_graphs()
        weight.set_data(support.tensor(np.full(100, turn)))
        optimizer.learning_rate.set_data(ms.Tensor(turn / 2, ms.float32))
        optimizer((support.tensor(np.ones(100)),))
        assert set(weight.asnumpy()) == {turn / 2}
        assert turn < 3 or not support.compiled_graphs() - before


@pytest.mark.parametrize("case", ["adamw", "momentum"])
def test_a_run_moves_between_the_backends_and_between_their_steps(case):
    gradients = support.gradient_arrays(9, SHAPES)

    def finish(optimizer):
        support.stepper(optimizer)([None, *gradients[1:]])
        return support.run(optimizer, 2, first=4)

    for first, second in (support.BACKENDS, support.BACKENDS[::-1]):
        earlier = build(case, first)
        middle = support.run(earlier, 4)
        params = [support.parameter(w, p.name) for w, p in zip(middle, earlier.parameters)]
        later = build(case, second, params)
        later.load_state_dict(earlier.state_dict())
        support.assert_close(finish(later), finish(earlier))


@pytest.mark.parametrize("case", ["adamw", "slow_average"])
def test_a_gradient_may_be_its_own_weight_or_another(case, mode):
    class Step(nn.Cell):
        def __init__(self, optimizer):
            super().__init__(auto_prefix=False)
            self.optimizer = optimizer

        def construct(self):
            a, b, c = self.optimizer.parameters
            return self.optimizer((b, a, c))

    fused, ours = (
        build(case, backend, support.parameters([(70000,)] * 3)) for backend in support.BACKENDS
    )
    for optimizer in (fused, ours):
        Step(optimizer)()
    support.assert_close(support.values(ours.exp_avg), support.values(fused.exp_avg))


def test_a_wrong_description_of_an_op_finds_no_match(monkeypatch):
    """So the match follows from the mathematics, and not from the optimizer's name."""
    op = next(each for each in stock_ops.stock_ops_of(devices.CPU) if each.make is ms.ops.Adam)

    def without_the_root(p, g, s):
        op.formula(p, g, s)
        return s.kept * p - s.lr * s.m / (s.v + s.eps)

    wrong = stock_ops.StockOp(**{**vars(op), "formula": without_the_root})
    monkeypatch.setattr(matched, "stock_ops_of", lambda device: [wrong])
    assert not ops_called(build("adamw", "primitive"))
