"""A training step as a MindIR file."""

import json
import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from tests import support

STEPS = 6
CASES = {
    "plain": lambda params, **more: ms_optim.AdamW(params, 1e-2, **more),
    "options": lambda params, **more: ms_optim.Lamb(
        params,
        ms_optim.schedules.piecewise([4], [1e-2, 1e-3]),
        clip_norm=0.5,
        accumulate=2,
        loss_scale=ms_optim.DynamicLossScale(4, growth_interval=2),
        state_dtype="int8",
        **more,
    ),
    "matrices": lambda params, **more: ms_optim.Muon(params, 1e-2, **more),
}
ELSEWHERE = """
import json, sys
sys.modules["ms_optim"] = None
import mindspore as ms, numpy as np
ms.set_device(sys.argv[1])
ms.set_context(mode=ms.GRAPH_MODE)
inputs = [ms.Tensor(each) for each in np.load("inputs.npz").values()]
steps = {name: ms.nn.GraphCell(ms.load(f"{name}.mindir")) for name in sys.argv[3:]}
losses = {n: [float(step(*inputs)) for _ in range(int(sys.argv[2]))] for n, step in steps.items()}
json.dump(losses, open("losses.json", "w"))
"""


def training_step(case, backend):
    ms.set_seed(0)
    network = nn.SequentialCell(nn.Dense(200, 100), nn.Tanh(), nn.Dense(100, 2))
    optimizer = CASES[case](network.trainable_params(), backend=backend)
    if case == "plain":
        return nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer)
    return ms_optim.TrainStep(network, optimizer, nn.MSELoss())


def test_an_exported_step_trains_alike_in_a_process_without_the_library(tmp_path, backend):
    ms.set_context(mode=ms.GRAPH_MODE)
    arrays, expected = support.random_arrays([(4, 200), (4, 2)]), {}
    np.savez(tmp_path / "inputs.npz", *arrays)
    inputs = list(map(ms.Tensor, arrays))
    for case in CASES:
        step = training_step(case, backend)
        keys = list(step.parameters_dict())
        for _ in range(2 if case == "plain" else 1):  # A second file has the later state.
            step(*inputs)
            ms.export(step, *inputs, file_name=str(tmp_path / case), file_format="MINDIR")
        assert list(step.parameters_dict()) == keys
        expected[case] = [float(step(*inputs)) for _ in range(STEPS)]
        assert len(set(expected[case])) > 2
    command = [sys.executable, "-c", ELSEWHERE, support.DEVICE, str(STEPS), *CASES]
    subprocess.run(command, cwd=tmp_path, check=True)
    losses = json.loads((tmp_path / "losses.json").read_text())
    assert losses == {case: pytest.approx(each, rel=1e-5) for case, each in expected.items()}


def test_a_script_exports_its_training_graph_after_install(tmp_path, mode, installed):
    network, inputs = nn.Dense(3, 2), list(map(ms.Tensor, support.random_arrays([(4, 3), (4, 2)])))
    optimizer = nn.Momentum(network.trainable_params(), 0.1, 0.9)
    step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer)
    ms.export(step, *inputs, file_name=str(tmp_path / "step"), file_format="MINDIR")
    expected = [float(step(*inputs)) for _ in range(3)]
    assert optimizer.backend == "fused" and len(set(expected)) == 3
    ms.set_context(mode=ms.GRAPH_MODE)
    loaded = nn.GraphCell(ms.load(str(tmp_path / "step.mindir")))
    assert [float(loaded(*inputs)) for _ in range(3)] == pytest.approx(expected, rel=1e-5)


def test_a_step_with_a_sparse_embedding_says_what_to_change(tmp_path):
    ms.set_context(mode=ms.GRAPH_MODE)
    table = ms_optim.sparse.Embedding(5, 2)
    optimizer = ms_optim.LazyAdam(table.trainable_params(), backend="primitive")
    step, path = ms_optim.TrainStep(table, optimizer, nn.MSELoss()), str(tmp_path / "step")
    with pytest.raises(ValueError, match=r"use nn\.Embedding"):
        ms.export(step, ms.Tensor([1]), ms.ops.ones((1, 2)), file_name=path, file_format="MINDIR")
