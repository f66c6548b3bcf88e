"""Steps that update parameters during the backward pass."""

import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from tests import support

RATE = ms_optim.schedules.linear(0.02, 0.01, 6)
CASES = {
    "AdamW": dict(ema=0.9, clip_value=0.1, loss_scale=8, weight_decay=0.1),
    "NAdam": dict(accumulate=2),
    "Lamb": dict(weight_decay=0.1, lookahead=2),
    "CAME": dict(weight_decay=0.1),
}


class Network(nn.Cell):
    """It uses one layer twice and one never, and has a frozen one."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.frozen, self.unused = (nn.Dense(6, 6) for _ in range(4))
        for number, weight in enumerate(self.get_parameters()):
            weight.set_data(ms.Tensor(support.random_arrays([weight.shape], number)[0] / 2))

    def construct(self, x):
        x = self.twice(self.frozen(self.twice(self.first(x)).tanh()))
        return x.square().mean(), x


def train(name, release, **options):
    network = Network()
    optimizer = ms_optim.create(name, network.trainable_params(), learning_rate=RATE, **options)
    network.frozen.weight.requires_grad = False
    step = ms_optim.TrainStep(network, optimizer, release_gradients=release)
    losses = [step(ms.Tensor(support.gradient_arrays(n, [(3, 6)])[0]))[0] for n in range(6)]
    optimizer(tuple(support.tensor(np.ones(each.shape)) for each in optimizer.parameters))
    arrays = support.values([*losses, *optimizer.parameters])
    return {**support.state_of(optimizer), **dict(enumerate(arrays))}


@pytest.mark.parametrize("name", CASES)
def test_the_run_is_the_same(name, backend):
    released, plain = (train(name, each, **CASES[name], backend=backend) for each in (True, False))
    (support.assert_same if backend == "fused" else support.assert_backends_agree)(released, plain)


def test_a_matrix_rule_warns_of_its_cost():
    with pytest.warns(UserWarning, match="repeats its work on whole matrices"):
        support.assert_backends_agree(train("Muon", True), train("Muon", False))


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("AdamW", {"clip_norm": 1.0}, "clip_norm needs all gradients"),
        ("AdamW", {"loss_scale": ms_optim.DynamicLossScale()}, "skip_nonfinite"),
        ("Prodigy", {}, "Prodigy needs all gradients"),
    ],
)
def test_what_needs_all_gradients_is_refused(name, options, reason):
    with pytest.raises(ValueError, match=reason):
        train(name, True, **options)


def test_a_graph_is_refused():
    ms.set_context(mode=ms.GRAPH_MODE)
    with pytest.raises(ValueError, match="use PYNATIVE_MODE"):
        train("AdamW", True)


PEAK = """
import sys, mindspore as ms, ms_optim
from ms_optim.bench import measure
ms.set_device(sys.argv[1])
layers = ms.nn.SequentialCell([ms.nn.Dense(1000, 1000, has_bias=False) for _ in range(32)])
layers.init_parameters_data()
x = ms.ops.ones((1, 1000))
layers(x).asnumpy()
optimizer = ms_optim.SGD(layers.trainable_params(), 1e-3)
steps = [ms_optim.TrainStep(layers, optimizer, ms.nn.MSELoss(), release_gradients=each)
         for each in (True, False)]
if sys.argv[1] == "GPU":  # There the first step brings the state to the device.
    steps[0](x, x).asnumpy()
before = measure.reset_peak()
for step in steps:
    step(x, x).asnumpy()
    ms.runtime.synchronize()
    print("peak", (measure.peak() - before) / 128e6)
"""


@pytest.mark.long
def test_most_gradients_never_exist_at_once():
    command = [sys.executable, "-c", PEAK, support.DEVICE]
    done = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True, check=True)
    released, plain = (float(line[5:]) for line in done.stdout.splitlines() if line[:4] == "peak")
    assert released < 0.4 and plain > 0.9
