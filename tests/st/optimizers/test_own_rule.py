"""`from_rule`: a user's function becomes an optimizer with all that the built-in ones have."""

import inspect
import math

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim import State, TraceError, from_rule
from tests import regression, support
from tests.support import assert_close, assert_same, paths, state_of, values


def rms_prop(F, p, g, v, buffer, lr=0.01, alpha=0.99, eps=1e-8, momentum=0):
    """RMSprop as torch has it."""
    v = alpha * v + (1 - alpha) * g**2
    buffer = momentum * buffer + g / (F.sqrt(v) + eps)
    return p - lr * buffer, v, buffer


RmsProp = from_rule(
    rms_prop, [State("v", compress="nonnegative"), "buffer"], bounds={"alpha": (0, 1)}
)


@paths(("pynative", "fused"), ("graph", "primitive"))
def test_a_rule_matches_torch(mode, backend):
    import torch

    ours = RmsProp(support.parameters(), 0.003, alpha=0.9, momentum=0.5, backend=backend)
    theirs, _ = support.run_torch(lambda p: torch.optim.RMSprop(p, 0.003, 0.9, momentum=0.5), 50)
    assert_close(support.run(ours, 50), theirs)
    assert ours.backend == backend


@paths(("graph", "fused"))
def test_a_rule_trains_through_model_with_groups_schedules_and_options(mode, backend):
    network = regression.network()
    before = regression.loss_of(network)
    groups = ms_optim.group_by_name(network.trainable_params(), {"bias": {"alpha": [0.5, 0.9]}})
    optimizer = RmsProp(groups, [0.02, 0.01], clip_norm=1.0, ema=0.5, backend=backend)
    ms.Model(network, nn.MSELoss(), optimizer).train(1, regression.batches(repeats=10))
    with optimizer.averaged():
        assert regression.loss_of(network) < 0.5 * before


def test_a_rule_resumes_in_half_precision_and_serves_a_group():
    def build():
        first, *rest = support.parameters(dtype=ms.float16)
        groups = [{"params": [first], "rule": RmsProp, "momentum": 0.9}, {"params": rest}]
        return ms_optim.SGD(groups, 0.01)

    unbroken, resumed = build(), build()
    for weight, array in zip(resumed.parameters, support.run(unbroken, 3)):
        weight.set_data(support.tensor(array, ms.float16))
    resumed.load_state_dict(unbroken.state_dict())
    assert_same(support.run(resumed, 3, first=3), support.run(unbroken, 3, first=3))
    assert state_of(resumed)["v.layer0.weight"].dtype == np.float32


def test_the_class_looks_like_a_built_in_one():
    assert (RmsProp.__name__, RmsProp.__doc__) == ("RmsProp", rms_prop.__doc__)
    assert str(inspect.signature(RmsProp)) == (
        "(params, learning_rate=0.01, *, alpha=0.99, eps=1e-08, momentum=0, **options)"
    )
    with pytest.raises(ValueError, match=r"alpha must be in \[0, 1\), got 1"):
        RmsProp(support.parameters(), alpha=1)
    with pytest.raises(TypeError, match="'alpah'; did you mean 'alpha'"):
        RmsProp(support.parameters(), alpah=0.5)


def test_every_kind_of_setting_and_state():
    def rule(F, p, g, total, mean, t, lr, start, limit=None, scale="none", on=True):
        g = g if limit is None else F.clip(g, -limit, limit)
        total = total + F.total(F.dot(g, g))
        p = p - lr * (g / F.sqrt(total) if scale == "norm" and on else g)
        return p, total, mean + (p - mean) / t

    states = [State("total", init="start", per="step"), State("mean", compress="never")]
    built = from_rule(rule, states, average=lambda F, mean: mean, name="Norm")
    weights = [support.parameter([0.0], name) for name in "ab"]
    optimizer = built(weights, 1.0, start=11, limit=4, scale="norm")
    support.stepper(optimizer)([[3.0], [100.0]])
    assert_close(values(weights), [-3 / 6, -4 / 6], 1e-6)
    support.stepper(optimizer)([[0.0], [-4.0]])
    with optimizer.averaged():
        assert_close(values(weights), [-0.5, -4 / 6 + 2 / math.sqrt(52)], 1e-6)
    with pytest.raises(TypeError, match="'start'"):
        built(weights, 1.0)
    with pytest.raises(TypeError, match="scale must be a string, got 2"):
        built(weights, 1.0, start=0, scale=2)


def branching(F, p, g, lr=0.1):
    if g > 0:  # fault
        return p - lr
    return p


def unknown_function(F, p, g, lr=0.1):
    return p - lr * F.sqr(g)  # fault


def with_math(F, p, g, lr=0.1):
    return p - math.sqrt(lr) * g  # fault


def with_numpy(F, p, g, lr=0.1):
    return p - lr * np.sign(g)  # fault


def with_mindspore(F, p, g, lr=0.1):
    return p - lr * ops.sqrt(g)  # fault


def with_method(F, p, g, lr=0.1):
    return p - lr * g.abs()  # fault


def with_builtin(F, p, g, lr=0.1):
    return p - lr * max(g, 0)  # fault


def with_index(F, p, g, lr=0.1):
    return p - lr * g[0]  # fault


def with_typo(F, p, g, lr=0.1):
    return p - lr * gg  # fault  # noqa: F821


def returning_too_much(F, p, g, lr=0.1):  # fault
    return p - lr * g, g


@pytest.mark.parametrize(
    ("rule", "advice"),
    [
        (branching, "use F.where"),
        (unknown_function, "did you mean F.sqrt"),
        (with_math, "use the functions of F"),
        (with_numpy, "np.sign"),
        (with_mindspore, "ops.sqrt"),
        (with_method, "abs"),
        (with_builtin, "F.maximum"),
        (with_index, "subscriptable"),
        (with_typo, "'gg'"),
        (returning_too_much, r"must return \(p\)"),
    ],
)
def test_an_error_points_to_its_line(rule, advice):
    lines, first = inspect.getsourcelines(rule)
    [line] = [first + offset for offset, text in enumerate(lines) if "# fault" in text]
    for modifiers in ({}, {"cautious": True, "grad_centralization": True, "ema": 0.9}):
        with pytest.raises(TraceError, match=advice) as caught:
            from_rule(rule)(support.parameters(), **modifiers)
        assert f"{rule.__name__} ({__file__}, line {line})" in str(caught.value)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (abs, {}, "must be a Python function"),
        (lambda p, g, lr: p, {}, "must take F as its first"),
        (lambda F, p, g: p, {}, "must take 'lr'"),
        (lambda F, p, g, learning_rate: p, {}, "the rate is 'lr'"),
        (lambda F, p, g, lr, ema: p, {}, "'ema', which every optimizer uses"),
        (lambda F, p, g, lr, **rest: p, {}, r"cannot take \*\*rest"),
        (lambda F, p, g, lr, betas=(0.9, 0.99): p, {}, r"betas.* \(0\.9, 0\.99\)"),
        (lambda F, p, g, lr: p, {"states": ["m"]}, "must take 'm'"),
        (lambda F, p, g, lr, m: p, {"states": "m"}, "states must be a list"),
        (lambda F, p, g, lr, m: p, {"states": ["m", "m"]}, "a name of its own"),
        (lambda F, p, g, lr, explain: p, {"states": ["explain"]}, "has an attribute 'explain'"),
        (lambda F, p, g, lr, m: p, {"states": [State("m", "m0")]}, "'m0', which is no numeric"),
        (lambda F, p, g, lr, beta=0.9: p, {"bounds": {"bta": (0, 1)}}, "did you mean 'beta'"),
        (lambda F, p, g, lr, beta=0.9: p, {"bounds": {"beta": 1}}, r"\(low, high\), got 1"),
        (lambda F, p, g, lr, beta=2: p, {"bounds": {"beta": (0, 1)}}, "default of beta .* got 2"),
        (lambda F, p, g, lr: p, {"name": None}, "name must be an identifier"),
    ],
)
def test_bad_definitions(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_rule(function, **{"name": "Mine", **arguments})


def test_state_cannot_share_a_name_with_a_modifier_s():
    def rule(F, p, g, slow_weights, lr=0.1):
        return p - lr * g, slow_weights

    with pytest.raises(ValueError, match="'slow_weights' has the name of a modifier's"):
        from_rule(rule, ["slow_weights"])(support.parameters(), lookahead=5)
