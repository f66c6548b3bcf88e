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


def as_rank_0_of_eight(script, folder, *runner):
    (folder / "train.py").write_text(script)
    ranks = {"MS_SIMULATION_LEVEL": "1", "RANK_SIZE": "8", "RANK_ID": "0"}
    command, environment = [sys.executable, *runner, "train.py"], {**os.environ, **ranks}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_script_with_sliced_weights_runs_as_rank_0_of_eight(tmp_path):
    done = as_rank_0_of_eight(SLICED, tmp_path, "-m", "ms_optim", "run")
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


SHARDED = """
import os
from unittest import mock
import mindspore as ms, ms_optim
from mindspore import nn, ops

ms.set_device("Ascend")
ms.communication.init()
ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
scatter = ops.ReduceScatter()
for mode in (ms.PYNATIVE_MODE, ms.GRAPH_MODE):
    ms.set_context(mode=mode)
    network = nn.SequentialCell([nn.Dense(1024, 1024) for _ in range(2)])
    optimizer = ms_optim.AdamW(network.trainable_params(), clip_norm=1.0, shard=True)
    step = ms_optim.TrainStep(network, optimizer, nn.MSELoss())
    watched = mock.Mock(side_effect=scatter)
    with mock.patch.object(ops, "ReduceScatter", lambda: watched):
        step(*[ops.ones((4, 1024))] * 2)
    sent = sum(call.args[0].size for call in watched.call_args_list)
    print("sent:", round(sent / sum(each.size for each in optimizer.parameters), 1), flush=True)
os._exit(0)
"""


def test_a_sharded_step_runs_as_rank_0_of_eight_with_reduce_scatter(tmp_path):
    done = as_rank_0_of_eight(SHARDED, tmp_path)
    assert done.stdout.count("sent: 1.0\n") == 2, done.stdout + done.stderr
