"""`F.matrix` in a user's rule: state of its own shape, several results, and mistakes."""

import numpy as np
import pytest

import ms_optim
from ms_optim import State, TraceError
from tests import support
from tests.support import assert_close, paths, values

QUICK = ("pynative", "fused"), ("graph", "fused"), ("graph", "primitive")
SHAPES = ((3, 4), (2, 5), (3, 4))


def _shifted(g, last, before_last):
    return before_last, g, last


def delayed(F, p, g, last, before_last, lr=0.1):
    """Every result is one of the inputs, whose memory the step goes on to overwrite."""
    oldest, last, before_last = F.matrix(
        _shifted, g, last, before_last, like=(g, last, before_last)
    )
    return p - lr * oldest, last, before_last


@paths(*QUICK)
def test_results_see_the_state_from_before_the_step(mode, backend):
    states = [State(name, shape=lambda shape: shape) for name in ("last", "before_last")]
    optimizer = ms_optim.from_rule(delayed, states)(support.parameters(SHAPES), backend=backend)
    used = zip(*(support.gradient_arrays(number, SHAPES) for number in range(3)))
    expected = [w - 0.1 * sum(gs) for w, gs in zip(support.random_arrays(SHAPES), used)]
    assert_close(support.run(optimizer, 5), expected)


def _add_rows(rows, g, weight):
    return (rows + weight.reshape(-1, 1) * g.sum(2),)


def _over_rows(g, rows, count):
    return g / rows.expand_dims(2) * count.reshape(-1, 1, 1)


def by_rows(F, p, g, t, rows, lr=0.1):
    [rows] = F.matrix(_add_rows, rows, g * g, 2.0, like=[rows])
    return p - lr * F.matrix(_over_rows, g, rows, t), rows


@paths(*QUICK)
def test_calls_chain_and_skip_a_tensor_without_gradient(mode, backend):
    rule = ms_optim.from_rule(by_rows, [State("rows", init=0.5, shape=lambda shape: shape[:1])])
    optimizer = rule(support.parameters(SHAPES), backend=backend)
    step, weights = support.stepper(optimizer), support.random_arrays(SHAPES)
    rows, counts = [np.full(shape[0], 0.5) for shape in SHAPES], [0, 0, 0]
    for number in range(4):
        gradients = support.gradient_arrays(number, SHAPES)
        if number == 1:
            gradients[2] = None
        step(gradients)
        for index, g in enumerate(gradients):
            if g is not None:
                counts[index] += 1
                rows[index] += 2 * (g * g).sum(1)
                weights[index] -= 0.1 * g / rows[index][:, None] * counts[index]
    assert_close(values(optimizer.parameters), weights)
    assert_close(values(optimizer.rows), rows)


def _transposed(g):
    return g.swapaxes(1, 2)


def test_a_result_of_the_wrong_shape_is_refused(mode, monkeypatch, tmp_path):
    def wrong(F, p, g, lr=0.1):
        return p - lr * F.matrix(_transposed, g)

    monkeypatch.chdir(tmp_path)  # MindSpore leaves a report of the failed compile.
    optimizer = ms_optim.from_rule(wrong)(support.parameters([(3, 4)]))
    with pytest.raises(ValueError, match=r"_transposed must return .*\(1, 3, 4\).*\(1, 4, 3\)"):
        support.run(optimizer, 1)
    support.assert_same(values(optimizer.parameters), support.random_arrays([(3, 4)]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda F, g: F.matrix(g), "a function and at least one value"),
        (lambda F, g: F.matrix(_transposed, g, like=g), "one value for each result"),
        (lambda F, g: F.matrix(_transposed, g, like=[F.sum(g)]), "shaped as the parameter"),
        (lambda F, g: F.matrix(_transposed, g, settings=[F.sum(g)]), "fixed Python values"),
    ],
)
def test_a_malformed_call_is_explained(call, message):
    def wrong(F, p, g, lr=0.1):
        return p - lr * call(F, g)

    with pytest.raises(TraceError, match=message):
        ms_optim.from_rule(wrong)(support.parameters())
