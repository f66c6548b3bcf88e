"""What a step asks of an Ascend card. A stand-in counts the calls, and computes no numbers."""

import os
import subprocess
import sys

import mindspore as ms
import pytest
from mindspore import nn

import ms_optim
from tests import support

if support.DEVICE != "Ascend":
    pytest.skip("needs the stand-in for Ascend", allow_module_level=True)

from benchmarks import ascend
from ms_optim.replacing.classes import CLASSES, TORCH_STYLE_CLASSES

pytestmark = pytest.mark.filterwarnings("ignore:ms_optim is using its slower")
# Launches beyond the stock class's. Most are for noticing a write to a stock counter.
MORE_LAUNCHES = {"Adam": 43, "torch_style.AdamW": 20, "torch_style.Adam": 13}


def assert_stays_on_the_card(counts, mode):
    """MindSpore itself waits once at the end of a compiled Cell."""
    assert (counts["waits"], counts["d2h"], counts["h2d"]) == (int(mode == "graph"), 0, 0)


@pytest.mark.parametrize("name", [name for name in ascend.OWN if "ASGD" not in name])
def test_our_class_calls_one_op_for_each_tensor(name, mode):
    *classes, settings = ascend.OWN[name]
    ours, stock = (
        ascend.counts(ascend.builder(c, **settings), ascend.SMALL, mode) for c in classes
    )
    assert ours["launches"] - stock["launches"] <= MORE_LAUNCHES.get(name, 10)
    assert_stays_on_the_card(ours, mode)


@pytest.mark.parametrize("name", [name for name in ascend.EVERY if name not in ascend.ON_HOST])
def test_each_optimizer_and_option_stays_on_the_card(name, mode):
    build, shapes, dtype = ascend.EVERY[name](ascend.SMALL)
    assert_stays_on_the_card(ascend.counts(build, shapes, mode, dtype), mode)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("cls", [*CLASSES, *TORCH_STYLE_CLASSES], ids=lambda cls: cls.__qualname__)
def test_an_installed_class_is_the_stock_one(cls, dtype):
    weights = ascend.parameters_of(support.random_arrays(), dtype=dtype)
    assert type(ascend.builder(cls)(list(weights))) is cls._replaces


def test_a_new_network_trains_with_one_compilation_of_the_step():
    network = nn.Dense(4, 2)
    step = ms_optim.TrainStep(network, ms_optim.AdamW(network.trainable_params()), nn.MSELoss())
    batch = ms.ops.ones((3, 4)), ms.ops.ones((3, 2))
    step(*batch)
    compiled = support.compiled_graphs()
    step(*batch)
    assert support.compiled_graphs() <= compiled


SLICED = """
import mindspore as ms, numpy as np
from mindspore import nn

ms.set_device("Ascend")
ms.set_context(mode=ms.GRAPH_MODE)
ms.communication.init()
ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel", dataset_strategy="full_batch")
network = nn.Dense(64, 64, has_bias=False)
network.matmul.shard(((1, 1), (8, 1)))
optimizer = nn.AdamWeightDecay(network.trainable_params())
step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer)
step(*[ms.Tensor(np.ones((16, 64), np.float32))] * 2)
print("state:", optimizer.moments1[0].shape, flush=True)
"""


def test_a_script_with_sliced_weights_runs_as_rank_0_of_eight(tmp_path):
    (tmp_path / "train.py").write_text(SLICED)
    ranks = {"MS_SIMULATION_LEVEL": "1", "RANK_SIZE": "8", "RANK_ID": "0"}
    command = [sys.executable, "-m", "ms_optim", "run", "train.py"]
    done = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, **ranks}, capture_output=True, text=True
    )
    assert "state: (8, 64)" in done.stdout, done.stderr
    assert done.stderr.count("left mindspore.nn.AdamWeightDecay as it is: parallel_mode") == 1


def test_a_graph_from_before_add_param_group_is_refused():
    ms.set_context(mode=ms.GRAPH_MODE)
    optimizer = ms_optim.SGD(support.parameters())
    step = support.stepper(optimizer)
    step(support.gradient_arrays(0))
    optimizer.add_param_group({"params": [support.parameter([1.0])]})
    with pytest.raises(RuntimeError, match="build the training step again"):
        step(support.gradient_arrays(1))
