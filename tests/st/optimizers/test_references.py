"""Stored reference runs; each file in tests/data names its source."""

import json

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from tests import support
from tests.support import ROOT

DATA = ROOT / "tests/data"
ASGD = json.loads((DATA / "asgd_2021.json").read_text())
LAMB = json.loads((DATA / "lamb.json").read_text())


class TwoLayers(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc1, self.relu, self.fc2 = nn.Dense(8, 4), nn.ReLU(), nn.Dense(4, 1)
        for parameter in self.get_parameters():
            parameter.set_data(support.tensor(ASGD["initial"][parameter.name]))

    def construct(self, x):
        return self.fc2(self.relu(self.fc1(x)))


@pytest.mark.parametrize("name", ASGD["cases"])
def test_asgd_reproduces_the_reference(name, mode, backend):
    case, network = ASGD["cases"][name], TwoLayers()
    named = network.parameters_dict()
    params = network.trainable_params()
    if case["groups"]:
        params = [{**g, "params": [named[key] for key in g["params"]]} for g in case["groups"]]
    optimizer = ms_optim.ASGD(params, **case["arguments"], backend=backend)
    step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss(reduction="sum")), optimizer)
    losses = [
        float(step(support.tensor(np.full((2, 8), i)), support.tensor(np.full((2, 1), i + 1))))
        for i in range(20)
    ]
    assert optimizer.backend == backend
    assert np.allclose(case["losses"], losses, atol=1e-5, rtol=case["loss_rtol"])
    assert isinstance(optimizer.ax, ms.ParameterTuple)
    for average, key in zip(optimizer.ax, named):
        assert np.allclose(average.asnumpy(), case["ax"][key], atol=1e-5)


def test_asgd_averages_as_torch_does(mode, backend):
    import torch

    optimizer = ms_optim.ASGD(support.parameters(), 0.05, lambd=0.01, t0=10, backend=backend)
    last = support.run(optimizer, 50)
    _, peer = support.run_torch(lambda p: torch.optim.ASGD(p, lr=0.05, lambd=0.01, t0=10), 50)
    averages = [state["ax"].numpy() for state in peer.state.values()]
    assert np.abs(averages[0] - last[0]).max() > 0.05
    support.assert_close(support.values(optimizer.ax), averages)
    with optimizer.averaged():
        support.assert_close(support.values(optimizer.parameters), averages)
    support.assert_same(support.values(optimizer.parameters), last)


def bert_optimizer(case, backend):
    hyper = dict(LAMB["hyper"])
    params = [support.parameter(value, name) for name, value in LAMB["initial_params"].items()]
    options = {"clip_norm": case["clip_global_norm"], "backend": backend}
    if case["optimizer"] == "lamb":
        return ms_optim.Lamb(params, hyper.pop("lr"), **hyper, **options)
    del hyper["exclude_from_weight_decay"]
    groups = [{"params": params[:1]}, {"params": params[1:], "weight_decay": 0}]
    return ms_optim.AdamWeightDecay(groups, hyper.pop("lr"), **hyper, **options)


def assert_at(optimizer, expected):
    actual = {"params": optimizer.parameters, "m": optimizer.moments1, "v": optimizer.moments2}
    for key in actual.keys() & expected.keys():
        for ours, theirs in zip(support.values(actual[key]), expected[key].values()):
            rtol = support.with_adams_op(1e-5, optimizer.backend) if key == "v" else 1e-5
            np.testing.assert_allclose(ours, theirs, rtol, atol=1e-9 if key == "v" else 1e-7)


@pytest.mark.parametrize("case", LAMB["cases"], ids=lambda c: c["optimizer"])
def test_bert_optimizers_reproduce_the_reference(case, mode, backend):
    optimizer = bert_optimizer(case, backend)
    step = support.stepper(optimizer)
    for gradients, expected in zip(LAMB["grads"], case["steps"]):
        step(gradients.values())
        assert_at(optimizer, expected)
        if case["clip_global_norm"]:
            assert float(optimizer.grad_norm) == pytest.approx(expected["global_norm"], rel=1e-6)


def test_bias_correction_moves_with_the_step_and_survives_a_resume(backend, tmp_path):
    ms.set_context(mode=ms.GRAPH_MODE)
    case = LAMB["cases"][0]
    first = bert_optimizer(case, backend)
    support.stepper(first)(LAMB["grads"][0].values())
    ms.save_checkpoint(first, str(tmp_path / "lamb.ckpt"))

    def resumed(**changes):
        optimizer = bert_optimizer(case, backend)
        ms.load_param_into_net(
            optimizer, {**ms.load_checkpoint(str(tmp_path / "lamb.ckpt")), **changes}
        )
        step = support.stepper(optimizer)
        for gradients in LAMB["grads"][1:]:
            step(gradients.values())
        return optimizer

    assert_at(resumed(), case["steps"][2])
    zero = ms.Parameter(np.zeros(1, np.int32))
    with pytest.raises(AssertionError):
        counts = {each.name: zero for each in first.update_counts}
        assert_at(resumed(**counts), case["steps"][2])
