"""Bad input raises at once, names its cause and changes nothing."""

import re

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import support
from tests.support import assert_same, state_of, tensor, values
from tests.table import ROWS, every_row

NAN = float("nan")
BAD_FOR_ALL = [
    ("learning_rate", -0.1),
    ("learning_rate", NAN),
    ("learning_rate", float("inf")),
    ("learning_rate", "fast"),
    ("learning_rate", []),
    ("backend", "cuda"),
    ("clip_norm", 0),
    ("clip_value", -1.0),
    ("accumulate", 0),
    ("accumulate", 2.5),
    ("loss_scale", 0.0),
    ("skip_nonfinite", "no"),
    ("state_dtype", "int4"),
    ("ema", 1.5),
    ("ema_warmup", True),
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_bad_settings_are_named_and_quoted(row):
    for name, value in [*BAD_FOR_ALL, *row.bad_settings]:
        with pytest.raises((ValueError, TypeError), match=name) as caught:
            row.build(support.parameters(), **{name: value})
        quoted = value[0] if isinstance(value, list) and value else value
        assert str(quoted) in str(caught.value)


@every_row
def test_bad_parameters(row):
    weight = support.parameter([1.0], "fc.weight")
    counts = ms.Parameter(np.ones(2, np.complex64), name="counts")
    for params, error, message in [
        ([], ValueError, "at least one parameter"),
        ([{"params": []}], ValueError, "at least one parameter"),
        (None, TypeError, "params must be a list"),
        (weight, TypeError, "params must be a list"),
        ([weight, weight], ValueError, "'fc.weight' is listed twice"),
        ([{"params": [weight]}, {"params": [weight]}], ValueError, "'fc.weight' is listed twice"),
        ([weight, support.parameter([2.0], "fc.weight")], ValueError, "two parameters are named"),
        ([weight, counts], TypeError, "'counts' must be float32.*Complex64"),
        ([tensor([1.0])], TypeError, "must hold Parameters, got Tensor"),
        ([weight, {"params": []}], TypeError, "a mix"),
        ([{"lr": 0.1}], KeyError, "'params'"),
        ([{"params": [weight], "lrr": 0.1}], KeyError, "'lrr'; did you mean 'lr'"),
        ([{"params": [weight], "lr": -1}], ValueError, "lr of group 0 .* -1"),
        ([{"params": [weight], "lr": [0.1, NAN]}], ValueError, r"lr of group 0\[1\] .* nan"),
        ([{"params": [weight], "clip_norm": 1}], KeyError, "whole optimizer"),
        ([{"params": [weight]}, {"order_params": []}], ValueError, "order_params.*fc.weight"),
    ]:
        with pytest.raises(error, match=message):
            row.build(params)
    with pytest.raises(TypeError, match="'clip_nrom'; did you mean 'clip_norm'"):
        row.build([weight], clip_nrom=1.0)


def bad_gradients():
    good = [tensor(array) for array in support.gradient_arrays(0)]
    return [
        (good[:2], "expected 3 gradients.*got 2"),
        (good + good[:1], "expected 3 gradients.*got 4"),
        (
            [*good[:2], tensor(np.ones((7, 5)))],
            re.escape("'layer2.weight' must have shape (5, 7), got (7, 5)"),
        ),
        ([*good[:2], tensor(1.0)], "'layer2.weight' must have shape"),
        (
            [*good[:2], ms.Tensor(np.ones((5, 7), np.int32))],
            "'layer2.weight' must be float32.*[iI]nt32",
        ),
        ([*good[:2], 1.0], "'layer2.weight' must be a dense Tensor"),
    ]


def assert_refused(optimizer, step, cases):
    support.run(optimizer, 1)
    weights, state = values(optimizer.parameters), state_of(optimizer)
    for gradients, message in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            step(gradients)
    assert_same(values(optimizer.parameters), weights)
    assert_same(state_of(optimizer), state)


@every_row
def test_bad_gradients(row):
    optimizer = row.build(support.parameters())
    elsewhere = [ms.mint.empty(shape, device="meta") for shape in support.SHAPES]
    assert_refused(
        optimizer,
        optimizer,
        [
            *bad_gradients(),
            (tensor(np.ones((3, 5, 7))), "must be a tuple"),
            ([np.ones(shape, np.float32) for shape in support.SHAPES], "dense Tensor.*ndarray"),
            (elsewhere, f"'layer0.weight' must be on {support.DEVICE}, got device 'meta'"),
        ],
    )


def test_bad_gradients_in_a_graph(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MindSpore leaves a dump of each graph that fails.
    optimizer = ms_optim.Adam(support.parameters(), backend=backend)

    @ms.jit
    def step(*gradients):
        return optimizer(gradients)

    assert_refused(optimizer, lambda gradients: step(*gradients), bad_gradients())


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.set_data(tensor(np.ones(3))),
        lambda weight: weight.set_dtype(ms.float16),
    ],
)
def test_a_weight_that_changed_form_is_never_written(change, backend):
    optimizer = ms_optim.SGD(support.parameters(), backend=backend)
    support.run(optimizer, 1)
    change(optimizer.parameters[1])
    with pytest.raises(ValueError, match=r"'layer1\.weight' was Float32 of shape \(9,\)"):
        optimizer([tensor(array) for array in support.gradient_arrays(0)])


def test_settings_cannot_be_changed_to_no_effect():
    optimizer = ms_optim.Adam(support.parameters())
    with pytest.raises(AttributeError, match="beta1 is fixed"):
        ms_optim.AdamW(support.parameters()).beta1 = 0.5
    with pytest.raises(AttributeError, match="clip_norm is fixed"):
        optimizer.clip_norm = 1.0
    with pytest.raises(AttributeError, match="there is no lr; set learning_rate"):
        optimizer.lr = 0.5
    with pytest.raises(ValueError, match=r"learning_rate must be in .* -1"):
        optimizer.learning_rate = -1
    with pytest.raises(AttributeError, match="grad_norm is kept only with clip_norm"):
        _ = optimizer.grad_norm
    with pytest.raises(ValueError, match="keeps no average"), optimizer.averaged():
        pass


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("initial", 0.5),
        ("growth_interval", 0),
        ("growth_factor", 0.5),
        ("backoff_factor", 1.0),
        ("min_scale", 0),
    ],
)
def test_bad_loss_scale(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*{value}"):
        ms_optim.DynamicLossScale(**{name: value})
