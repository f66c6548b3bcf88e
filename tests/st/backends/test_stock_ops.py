"""Where a pass is one of MindSpore's optimizer ops, the primitive backend calls that op."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from ms_optim import devices
from ms_optim.backends.primitive import backend as primitive
from ms_optim.backends.primitive import stock_ops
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
    "amsgrad": ("AdamW", dict(amsgrad=True), {}),
    "dampened": ("SGD", dict(momentum=0.9, dampening=0.5), {}),
    "guarded": ("AdamW", dict(skip_nonfinite=True), {}),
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


@pytest.mark.parametrize("case", ["adamw", "amsgrad"])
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
    [op] = [each for each in stock_ops.stock_ops_of(devices.CPU) if each.make is ms.ops.Adam]

    def without_the_root(p, g, s):
        op.formula(p, g, s)
        return s.kept * p - s.lr * s.m / (s.v + s.eps)

    wrong = stock_ops.StockOp(**{**vars(op), "formula": without_the_root})
    monkeypatch.setattr(primitive, "stock_ops_of", lambda device: [wrong])
    assert not ops_called(build("adamw", "primitive"))
