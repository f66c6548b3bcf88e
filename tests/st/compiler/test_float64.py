"""float64 parameters, with float64 state."""

import mindspore as ms
import numpy as np
import pytest
import torch

import ms_optim
from tests import support
from tests.table import ROWS

SHAPES = ((5, 7), (37,), (5, 7))
QUICK = ("ASGD", "Lamb", "Muon", "Prodigy")
# Ours and torch's, with the settings that make them one.
PEERS = {
    "AdamW": (dict(weight_decay=0.1), "AdamW", dict(weight_decay=0.1)),
    "Adam": (dict(eps_after_correction=True), "Adam", {}),
    "Momentum": (dict(momentum=0.9), "SGD", dict(momentum=0.9)),
    "RAdam": ({}, "RAdam", {}),
}


def arrays(seed, shapes=SHAPES):
    generator = np.random.default_rng(seed)
    return [generator.normal(size=shape) for shape in shapes]


def doubles(values=None):
    listed = arrays(0) if values is None else values
    return [ms.Parameter(ms.Tensor(each), f"w{i}") for i, each in enumerate(listed)]


def run(optimizer, steps, first=0):
    step = support.stepper(optimizer)
    for number in range(first, first + steps):
        pairs = zip(arrays(number + 1), optimizer.parameters)
        step([ms.Tensor(each, weight.dtype) for each, weight in pairs])
    return support.values(optimizer.parameters)


@pytest.mark.parametrize("name", PEERS)
def test_steps_equal_torchs_to_the_last_digits(name, mode, backend):
    ours, kind, theirs = PEERS[name]
    options = {"clip_norm": 2.0, "accumulate": 2, "backend": backend}
    optimizer = getattr(ms_optim, name)(doubles(), 0.01, **ours, **options)
    weights = [torch.nn.Parameter(torch.tensor(each)) for each in arrays(0)]
    peer = getattr(torch.optim, kind)(weights, 0.01, **theirs)
    for number in range(1, 20, 2):
        means = [(a + b) / 2 for a, b in zip(arrays(number), arrays(number + 1))]
        norm = np.sqrt(sum((each**2).sum() for each in means))
        for weight, mean in zip(weights, means):
            weight.grad = torch.tensor(mean * 2 / norm)
        peer.step()
    support.assert_close(run(optimizer, 20), [each.detach().numpy() for each in weights], 1e-13)


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, id=row.name, marks=() if row.name in QUICK else pytest.mark.full)
        for row in ROWS
    ],
)
def test_every_optimizer_keeps_float64_state_and_resumes(row, backend, tmp_path):
    optimizer = row.build(doubles(), ema=0.9, backend=backend)
    middle = run(optimizer, 3)
    narrow = row.build(doubles([each.astype(np.float32) for each in arrays(0)]))
    if row.name != "SOAP":  # Its first basis is arbitrary where the statistics have low rank.
        support.assert_close(middle, run(narrow, 3), 5e-3 if row.name == "Shampoo" else 1e-4)
    dtypes = {entry.dtype for entry in optimizer._engine.entries}
    assert dtypes == {"float64", "int32"}
    resumed = row.build(doubles(middle), ema=0.9, backend=backend)
    resumed.load_state_dict(support.through_a_file(optimizer.state_dict(), tmp_path))
    support.assert_same(run(resumed, 2, first=3), run(optimizer, 2, first=3))


def test_precisions_mix_and_a_tiny_step_counts(mode, backend):
    params = doubles([np.ones(3), np.ones(3), np.ones(3, np.float32)])
    optimizer = ms_optim.SGD(params, 2.0**-40, ema=0.5, skip_nonfinite=True, backend=backend)
    gradients = [np.ones(3), np.ones(3, np.float16), np.ones(3, np.float32)]
    support.stepper(optimizer)(list(map(ms.Tensor, gradients)))
    assert [each[0] for each in support.values(params)] == [1 - 2.0**-40, 1 - 2.0**-40, 1]
    with optimizer.averaged():
        assert params[0].asnumpy()[0] == 1 - 2.0**-41


def test_a_training_step_keeps_the_loss_in_float64():
    optimizer = ms_optim.SGD(doubles(), loss_scale=4)
    assert float(optimizer.scale_loss(ms.Tensor(1 + 2.0**-40, ms.float64))) == 4 + 2.0**-38


def test_float64_is_refused_where_it_would_be_rounded(mode, backend):
    with pytest.raises(ValueError, match="'w0' is float64, and so is its state"):
        ms_optim.AdamW(doubles(), state_dtype="int8")
    step = support.stepper(ms_optim.SGD([support.parameter([1.0])], backend=backend))
    step([[1.0]])
    with pytest.raises(ValueError, match="float64 for a float64 parameter"):
        step([ms.Tensor(np.ones(1))])
