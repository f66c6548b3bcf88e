"""Sums along axes, and state that has one number for each row or column."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim import State, TraceError
from tests import support
from tests.support import paths

# Rows shorter than a vector and longer than a chunk, several chunks to a column, and sides of 1.
SHAPES = [(5, 7), (5, 7), (3, 17000), (700, 33), (70, 600), (3, 130, 70), (40, 50, 3, 3), (6, 1)]
SHAPES += [(4, 3, 1, 1), (9,), (), (0, 4)]


def mixed(F, p, g, rows, columns, lr=0.1):
    old, rows = rows, 0.5 * rows + F.mean(g * g, -1)
    columns = 0.5 * columns + F.sum(g, -2)
    centered = g - F.mean(g, slice(1, None))
    step = centered * rows / F.mean(rows, -2) + F.where(columns > 0, old, F.sum(rows, -1) / 1e4)
    return p - lr * (step + F.mean(columns)), rows, columns


Mixed = ms_optim.from_rule(mixed, [State("rows", axis=-1), State("columns", axis=-2)])


def in_numpy(p, gradients):
    shape, rows, columns = p.shape, 0, 0
    for g in (each.astype(np.float64) for each in gradients):
        centered = g - g.mean(tuple(range(1, g.ndim)), keepdims=True)
        g = np.atleast_2d(g)
        old, rows = rows, 0.5 * rows + (g * g).mean(-1, keepdims=True)
        columns = 0.5 * columns + g.sum(-2, keepdims=True)
        step = centered * rows / rows.mean(-2, keepdims=True)
        p = p - 0.1 * (step + np.where(columns > 0, old, rows * g.shape[-1] / 1e4) + columns.mean())
    return p.reshape(shape), rows.ravel(), columns.ravel()


@pytest.mark.parametrize("dtype", [ms.float32, ms.float64], ids=str)
@paths(("pynative", "fused"), ("graph", "primitive"))
def test_sums_along_axes_are_numpys(dtype, mode, backend):
    optimizer = Mixed(support.parameters(SHAPES, dtype), backend=backend)
    start, step = support.values(optimizer.parameters), support.stepper(optimizer)
    gradients = [support.gradient_arrays(number, SHAPES) for number in range(2)]
    for each in gradients:
        step(each)
    for index, weight in enumerate(optimizer.parameters[:-1]):
        expected = in_numpy(start[index], [each[index] for each in gradients])
        found = weight, optimizer.rows[index], optimizer.columns[index]
        for ours, exact in zip(support.values(found), expected):
            np.testing.assert_allclose(
                ours.ravel(), exact.ravel(), 2e-5, 2e-5 * np.abs(exact).max()
            )
    assert optimizer.columns[6].shape == (40, 50, 3)


@pytest.mark.parametrize("name", ["CAME", "AdaFactor", "SGD"])
def test_they_need_no_op_and_no_copy_of_a_tensor(name):
    [weight] = support.parameters([(2048, 512)])
    options = {"grad_centralization": name == "SGD", "backend": "fused"}
    backend = getattr(ms_optim, name)([weight], **options)._engine.backend
    [launch] = backend.launches
    kept = [each for slot, each in backend.layout.buckets[0].buffers.items() if slot.temporary]
    assert not launch.has_outputs and 0 < sum(each.size for each in kept) < weight.size / 12


def test_small_state_follows_full_state():
    def run(**options):
        return support.run(ms_optim.CAME(support.parameters([(90, 70)]), 1e-3, **options), 10)[0]

    start, full, small = support.random_arrays([(90, 70)])[0], run(), run(state_dtype="int8")
    assert 0 < np.linalg.norm(small - full) < 0.05 * np.linalg.norm(full - start)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda F, g: g, "one number along the axes"),
        (lambda F, g: F.mean(g, 0), "one number along the axes"),
        (lambda F, g: F.mean(g, (0, 2)), "must be neighbours"),
        (lambda F, g: F.mean(g, 1.0), "whole number"),
    ],
)
def test_mistakes_are_named(value, message):
    def rule(F, p, g, rows, lr=0.1):
        return p - lr * rows, value(F, g)

    with pytest.raises(TraceError, match=message):
        ms_optim.from_rule(rule, [State("rows", axis=-1)])(support.parameters([(2, 3, 4)]))
