"""LBFGS against torch's, point by point."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import regression, support
from tests.support import assert_close, assert_same, state_of, values

SHAPES = ((4, 5), (10,))
START = [0.3 * array.astype(np.float64) - 1 for array in support.random_arrays(SHAPES)]


def rosenbrock(arrays):
    x = np.concatenate([array.reshape(-1) for array in arrays])
    valley, gradient = x[1:] - x[:-1] ** 2, np.zeros_like(x)
    gradient[:-1] = -400 * x[:-1] * valley - 2 * (1 - x[:-1])
    gradient[1:] += 200 * valley
    loss = np.sum(100 * valley**2 + (1 - x[:-1]) ** 2)
    return loss, [gradient[:20].reshape(4, 5), gradient[20:]]


def build(start=START, **settings):
    params = [ms.Parameter(ms.Tensor(array), name=f"w{i}") for i, array in enumerate(start)]
    return ms_optim.LBFGS(params, **settings)


def closure_of(optimizer, function=rosenbrock, visited=None):
    def closure():
        point = values(optimizer.parameters)
        if visited is not None:
            visited.append(point[1])
        loss, gradients = function(point)
        return ms.Tensor(loss), [ms.Tensor(gradient) for gradient in gradients]

    return closure


@pytest.mark.parametrize(
    ("rate", "steps", "settings"),
    [
        (0.1, 50, {"max_iter": 1}),
        (0.2, 10, {"max_iter": 5, "history_size": 3}),
        (1.0, 3, {"line_search_fn": "strong_wolfe", "history_size": 5}),
        (1e-3, 25, {"line_search_fn": "strong_wolfe", "max_iter": 2, "max_eval": 40}),
        (30.0, 5, {"line_search_fn": "strong_wolfe", "max_iter": 10, "max_eval": 100}),
    ],
)
def test_evaluates_the_points_that_torch_does(rate, steps, settings):
    import torch

    rate = float(np.float32(rate))
    ours, our_points, their_points = build(learning_rate=rate, **settings), [], []
    weights = [torch.nn.Parameter(torch.tensor(array)) for array in START]
    theirs = torch.optim.LBFGS(weights, rate, **settings)

    def their_closure():
        their_points.append(weights[1].detach().numpy().copy())
        loss, gradients = rosenbrock([weight.detach().numpy() for weight in weights])
        for weight, gradient in zip(weights, gradients):
            weight.grad = torch.tensor(gradient)
        return torch.tensor(loss)

    for _ in range(steps):
        loss = ours.step(closure_of(ours, visited=our_points))
        assert loss == pytest.approx(float(theirs.step(their_closure)), rel=1e-5)
    assert len(our_points) >= 50
    assert_close(our_points, their_points)
    assert_close(values(ours.parameters), [weight.detach().numpy() for weight in weights])
    assert int(ours.global_step.asnumpy()[0]) == steps


def test_stops_at_the_minimum():
    optimizer, visited = build(max_iter=1000, line_search_fn="strong_wolfe"), []
    optimizer.step(closure_of(optimizer, visited=visited))
    assert_close(values(optimizer.parameters), [np.ones(shape) for shape in SHAPES], 1e-3)
    assert len(visited) < 400


def test_fits_a_network(mode):
    network = regression.network()
    before, loss = regression.loss_of(network), ms.nn.WithLossCell(network, ms.nn.MSELoss())
    optimizer = ms_optim.LBFGS(network.trainable_params(), line_search_fn="strong_wolfe")
    gradient_of = ms.value_and_grad(loss, None, optimizer.parameters)
    batch = support.tensor(regression.INPUTS), support.tensor(regression.TARGETS)
    assert optimizer.step(lambda: gradient_of(*batch)) == pytest.approx(before, rel=1e-4)
    optimizer.step(lambda: gradient_of(*batch))
    assert regression.loss_of(network) < 0.01 * before


def test_resumes_bit_for_bit(tmp_path):
    settings = {"max_iter": 4, "history_size": 5, "line_search_fn": "strong_wolfe"}
    unbroken, path = build(**settings), str(tmp_path / "run.ckpt")
    for _ in range(3):
        unbroken.step(closure_of(unbroken))
    ms.save_checkpoint(unbroken.state_dict(), path)
    resumed = build(values(unbroken.parameters), learning_rate=0.5, **settings)
    assert resumed.load_state_dict(ms.load_checkpoint(path)) == ([], [])
    for each in (unbroken, resumed):
        each.step(closure_of(each))
    assert_same(values(resumed.parameters), values(unbroken.parameters))
    assert_same(state_of(resumed), state_of(unbroken))

    with pytest.raises(ValueError, match=r"no place for 'lbfgs\.start\.w1'"):
        build(START[:1]).load_state_dict(unbroken.state_dict())
    with pytest.raises(ValueError, match=r"no place for .*exp_avg"):
        resumed.load_state_dict(ms_optim.Lion(support.parameters()).state_dict())


class Quartic(ms.nn.Cell):
    def __init__(self, auto_prefix):
        super().__init__(auto_prefix)
        self.w = support.parameter([3, -2])
        self.optimizer = ms_optim.LBFGS([self.w], max_iter=2)

    def stepped(self):
        w, factors = self.w, ms.Tensor([1.0, 10.0])
        self.optimizer.step(lambda: ((factors * w**4).sum(), [4 * factors * w**3]))
        return values([w])


def by_file(first, second, folder):
    assert ms.load_param_into_net(second, support.through_a_file(first, folder)) == ([], [])


def by_file_of_the_optimizer(first, second, folder):
    by_file(first.optimizer, second.optimizer, folder)


def by_list(first, second, folder):
    by_file(list(first.get_parameters()), second, folder)


def by_state_dict(first, second, folder):
    second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("auto_prefix", [False, True])
@pytest.mark.parametrize("carry", [by_file, by_file_of_the_optimizer, by_list, by_state_dict])
def test_mindspores_ways_to_save_keep_the_history(carry, auto_prefix, mode, tmp_path):
    first, second, new = (Quartic(auto_prefix) for _ in range(3))
    start = first.stepped()
    carry(first, second, tmp_path)
    assert_same(resumed := second.stepped(), first.stepped())
    assert_close(resumed, [[2.3933, -0.9591]], 1e-4)
    carry(new, second, tmp_path)
    assert_same(second.stepped(), start)


def test_a_history_that_does_not_fit_loads_nothing(tmp_path):
    first, second = build(), build(START[:1])
    first.step(closure_of(first))
    with pytest.raises(ValueError, match=r"'lbfgs\.history' must have shape \(n, 2, 20\)"):
        ms.load_param_into_net(second, support.through_a_file(first, tmp_path))
    assert_same(values(second.parameters), START[:1])


def test_the_line_search_backs_away_from_nan():
    def barrier(arrays):
        with np.errstate(invalid="ignore"):
            return np.sum(arrays[0] - np.log(arrays[0])), [1 - 1 / arrays[0]]

    optimizer = build(
        [np.array([5.0])], learning_rate=100.0, max_eval=200, line_search_fn="strong_wolfe"
    )
    optimizer.step(closure_of(optimizer, barrier))
    assert_close(values(optimizer.parameters), [1.0], 1e-4)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (lambda loss, gradients: 1 / 0, ZeroDivisionError, "division"),
        (lambda loss, gradients: (loss * np.nan, gradients), FloatingPointError, r"loss \(nan\)"),
        (lambda loss, gradients: loss, TypeError, r"must return \(loss, gradients\)"),
        (lambda loss, gradients: (gradients[1], gradients), ValueError, "one number"),
        (lambda loss, gradients: (loss, gradients[:1]), ValueError, "expected 2 gradients, got 1"),
        (lambda loss, gradients: (loss, gradients[::-1]), ValueError, r"'w0' must have shape \(4"),
    ],
)
def test_a_step_that_fails_midway_changes_nothing(result, error, message):
    optimizer, visited = build(learning_rate=0.1, max_iter=5), []
    closure = closure_of(optimizer, visited=visited)
    optimizer.step(closure)
    weights, state = values(optimizer.parameters), state_of(optimizer)
    with pytest.raises(error, match=message):
        optimizer.step(lambda: closure() if len(visited) < 7 else result(*closure()))
    assert_same(values(optimizer.parameters), weights)
    assert_same(state_of(optimizer), state)


def test_leaves_alone_what_is_frozen_after_it_has_a_history():
    optimizer = build(learning_rate=0.1, max_iter=5)
    optimizer.step(closure_of(optimizer))
    optimizer.parameters[0].requires_grad = False
    before = values(optimizer.parameters)
    optimizer.step(closure_of(optimizer))
    assert_same(values(optimizer.parameters)[:1], before[:1])
    assert rosenbrock(values(optimizer.parameters))[0] < rosenbrock(before)[0]


def test_bad_input():
    for name, value in [
        ("learning_rate", -1.0),
        ("learning_rate", [0.1]),
        ("max_iter", 0),
        ("max_eval", 1.5),
        ("history_size", 0),
        ("tolerance_grad", -1.0),
        ("line_search_fn", "armijo"),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            build(**{name: value})
    weight = support.parameter([1.0])
    for params, message in [
        ([], "empty"),
        (weight, "must be a list"),
        ([{"params": [weight]}], "no groups"),
        ([weight, weight], "listed twice"),
        (support.parameters(dtype=ms.float16), "Float16"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            ms_optim.LBFGS(params)
    with pytest.raises(TypeError, match=r"step\(closure\)"):
        ms_optim.LBFGS([weight])((support.tensor([1.0]),))


@pytest.mark.parametrize(
    ("settings", "reason", "iterations"),
    [
        ({"max_iter": 3, "max_eval": 9}, "max_iter", 3),
        ({"max_iter": 1}, "max_iter", 1),
        ({"max_eval": 3}, "max_eval", 2),
        ({"tolerance_grad": 1e9}, "tolerance_grad", 0),
        ({"tolerance_change": 1.0}, "tolerance_change", 1),
    ],
)
def test_it_says_how_far_it_went_and_why_it_stopped(settings, reason, iterations):
    weight, calls = support.parameter([1, -2]), []

    def closure():
        calls.append(None)
        return (weight**4).sum(), [4 * weight**3]

    optimizer = ms_optim.LBFGS([weight], **settings)
    assert optimizer.explain() == "LBFGS after 0 steps"
    optimizer.step(closure)
    found = optimizer.stop_reason, optimizer.iterations, optimizer.evaluations
    assert found == (reason, iterations, len(calls)) and reason in optimizer.explain()
