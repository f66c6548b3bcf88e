"""The optimizers that look at whole matrices, beyond what peers and the shared tests cover."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from tests import support
from tests.support import assert_close, assert_same, parameter, paths, state_of, values
from tests.table.matrix import ROWS

EAGER, GRAPH = ("pynative", "fused"), ("graph", "fused")
ROW = {row.name: row for row in ROWS}


def each_of(*names):
    return pytest.mark.parametrize("row", [ROW[name] for name in names], ids=names)


@each_of("Muon", "Shampoo", "SOAP")
def test_a_kernel_moves_as_its_flattened_matrix(row):
    [start] = support.random_arrays([(9, 2, 2, 2)])
    params = [parameter(start, "kernel"), parameter(start.reshape(9, 8), "matrix")]
    step = support.stepper(row.build(params))
    for number in range(8):
        [gradient] = support.gradient_arrays(number, [start.shape])
        step([gradient, gradient.reshape(9, 8)])
    kernel, matrix = values(params)
    assert np.abs(kernel - start).max() > 0.01
    assert_close([kernel.reshape(9, 8)], [matrix], 1e-6)


@each_of(*ROW)
@paths(EAGER, GRAPH)
def test_matrices_of_a_batch_keep_their_own_clocks(row, mode, backend):
    """One starts late and so renews its preconditioner on other steps; another gets a NaN."""
    shapes = [(5, 6)] * 3
    together, alone = support.parameters(shapes), support.parameters(shapes)
    step = support.stepper(row.build(together, backend=backend))
    own_steps = [support.stepper(row.build([each], backend=backend)) for each in alone[:2]]
    for number in range(9):
        gradients = support.gradient_arrays(number, shapes)
        gradients[2][0, 0] = np.nan
        if number in (0, 4):
            gradients[1] = None
        step(gradients)
        for own_step, gradient in zip(own_steps, gradients):
            if gradient is not None:
                own_step([gradient])
    assert_close(values(together)[:2], values(alone)[:2])
    assert np.isnan(values(together)[2]).any()


@each_of(*ROW)
def test_zero_gradients_move_nothing_and_spoil_nothing(row):
    params = support.parameters([(5, 6), (0, 3), (1, 1), ()])
    optimizer, start = row.build(params, weight_decay=0.0), values(params)
    step = support.stepper(optimizer)
    for _ in range(6):
        step([np.zeros(each.shape) for each in params])
    assert_same(values(params), start)
    for before, after in zip(start, support.run(optimizer, 4)):
        assert np.all((after != before) & (np.abs(after - before) < 2))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Muon", {"adamw_eps": 1e-3, "eps": 1e-5}),
        ("SOAP", {"eps": 1e-3, "max_precondition_dim": 4}),
    ],
)
def test_vectors_and_chosen_groups_take_adamw_steps(name, settings):
    import torch

    shapes = [(4, 3), (9,), (5, 7)]
    shared = {"beta1": 0.8, "beta2": 0.9, "weight_decay": 0.2}
    embedding, *others = support.parameters(shapes)
    groups = [{"params": [embedding], "rule": ms_optim.AdamW, "eps": 1e-3, **shared}]
    optimizer = getattr(ms_optim, name)([*groups, {"params": others}], 0.01, **shared, **settings)
    expected, _ = support.run_torch(
        lambda params: torch.optim.AdamW(params, 0.01, (0.8, 0.9), 1e-3, 0.2), 20, shapes
    )
    count = 3 if name == "SOAP" else 2  # For SOAP both sides of the matrix are too long.
    assert_close(support.run(optimizer, 20)[:count], expected[:count])


@each_of("Shampoo", "SOAP")
def test_a_side_that_is_too_long_keeps_no_square(row):
    optimizer = row.build(support.parameters([(20_000, 3), (2, 10_000, 2)]))
    assert [each.shape for each in optimizer.right] == [(3, 3)]
    assert [each.shape for each in optimizer.left] == [(2, 2)]


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_shampoo_with_plain_sums_is_the_first_paper_at_any_scale(size):
    from scipy.linalg import fractional_matrix_power as power

    weight = parameter(np.zeros((4, 4)))
    step = support.stepper(
        ms_optim.Shampoo(
            [weight], 1.0, 0.0, beta2=1.0, graft=None, matrix_eps=1e-3, precondition_frequency=1
        )
    )
    left, right, expected = np.zeros((3, 4, 4))
    for number in range(5):
        [g] = support.gradient_arrays(number, [(4, 4)])
        step([g * size])
        left, right = left + g @ g.T, right + g.T @ g
        roots = [power(x + 1e-3 * np.linalg.norm(x, 2) * np.eye(4), -0.25) for x in (left, right)]
        expected -= roots[0] @ g @ roots[1]
    assert_close(values([weight]), [expected])


@each_of(*ROW)
@paths(GRAPH)
def test_trains_a_network_of_every_kind_of_layer(row, mode, backend):
    network = nn.SequentialCell(
        nn.Embedding(10, 4),
        nn.Conv2d(2, 6, 3),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dense(48, 3),
    )
    matrices = [each for each in network.trainable_params() if each.ndim > 1]
    for each, array in zip(matrices, support.random_arrays([each.shape for each in matrices])):
        each.set_data(support.tensor(0.1 * array))
    tokens = np.random.default_rng(0).integers(0, 10, (32, 2, 2), np.int32)
    inputs = ms.Tensor(tokens), ms.Tensor(tokens[:, 0, 0] % 3)
    optimizer = row.build(network.trainable_params(), backend=backend)
    step = ms_optim.TrainStep(network, optimizer, nn.CrossEntropyLoss()).set_train()
    losses = [float(step(*inputs)) for _ in range(30)]
    assert losses[-1] < 0.3 * losses[0]


@each_of("Shampoo", "SOAP")
def test_preconditioners_move_to_the_other_backend_and_mode(row):
    shapes = [(5, 6), (5, 6)]
    first = row.build(support.parameters(shapes), backend="fused")
    weights = support.run(first, 7)
    params = [parameter(weight, each.name) for weight, each in zip(weights, first.parameters)]
    second = row.build(params, backend="primitive")
    second.load_state_dict(first.state_dict())
    expected = support.run(first, 6, first=7)
    ms.set_context(mode=ms.GRAPH_MODE)
    assert_close(support.run(second, 6, first=7), expected)


def test_adafactor_has_the_stock_state():
    shapes = [(9,), (5, 7), (2, 3, 4)]
    stock, ours = (module.AdaFactor(support.parameters(shapes)) for module in (nn, ms_optim))
    for optimizer in (stock, ours):
        support.run(optimizer, 3)
    for name in ("exp_avg", "exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col"):
        own, theirs = getattr(ours, name), getattr(stock, name)
        assert [each.name for each in own] == [each.name for each in theirs]
        assert_close(*([x.ravel() for x in values(each)] for each in (own, theirs)))
    assert state_of(ours)["afactor_step"] == stock.step.asnumpy() == 3


def test_adafactor_leaves_the_unused_rows_of_an_embedding():
    table = parameter(np.ones((4, 3)))
    gradient = np.zeros((4, 3))
    gradient[1, :2] = 1e9
    support.stepper(ms_optim.AdaFactor([table]))([gradient])
    np.testing.assert_array_equal(np.sign(1 - table.asnumpy()), np.sign(gradient))


def test_adafactor_compression_halves_its_state():
    def state_bytes(compression):
        optimizer = ms_optim.AdaFactor(support.parameters([(8192,)]), compression=compression)
        return int(optimizer.explain().split()[-1].replace(",", ""))

    assert state_bytes(True) / state_bytes(False) == pytest.approx(0.5, abs=0.01)


def test_adafactor_needs_one_source_of_its_rate():
    with pytest.raises(ValueError, match="needs a learning_rate"):
        ms_optim.AdaFactor(support.parameters(), relative_step=False)
    with pytest.raises(ValueError, match=r"sets the rate itself, got learning_rate=0\.1"):
        ms_optim.AdaFactor([{"params": support.parameters(), "lr": 0.1}])


def test_a_call_that_only_accumulates_does_no_matrix_work(mode, backend):
    calls = []

    def noted(stack):
        calls.append(1)
        return stack

    op = ms.ops.Custom(noted, lambda shape: shape, lambda dtype: dtype, "pyfunc")
    op = op.set_device("CPU")

    def through_the_op(stack):
        return op(stack)

    def rule(F, p, g, lr=1.0):
        return p - lr * F.matrix(through_the_op, g)

    weight = support.parameter(np.zeros((2, 3)))
    optimizer = ms_optim.from_rule(rule)([weight], accumulate=3, backend=backend)
    step, counts = support.stepper(optimizer), []
    for number in range(7):
        counts.append((bool(step([np.full((2, 3), number)])), len(calls)))
    assert counts == [(number % 3 == 2, (number + 1) // 3) for number in range(7)]
    assert optimizer.flush() and set(weight.asnumpy().ravel()) == {-1 - 4 - 6}
