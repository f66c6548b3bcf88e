"""Each way to choose a card. The simulated GPU is then the fourth, and refuses the other three."""

import os
import subprocess
import sys

import pytest

from tests import support

pytestmark = support.gpu_only
pytest.importorskip("gpu_sim")

TRAINING = """
import ms_optim

for mode in ms.PYNATIVE_MODE, ms.GRAPH_MODE:
    ms.set_context(mode=mode)
    table = ms_optim.sparse.Embedding(3, 1, embedding_table="ones")
    layer = ms.nn.Dense(1, 1, weight_init="ones", has_bias=False)
    network = ms.nn.SequentialCell(table, layer)
    optimizer = ms_optim.SGD(network.trainable_params(), 0.25, backend="fused")
    ms.nn.TrainOneStepCell(network, optimizer)(ms.Tensor([1, 1]))
    offloaded = ms_optim.Momentum(layer.trainable_params(), 0.25, 0.9, offload=True)
    ms.nn.TrainOneStepCell(layer, offloaded)(ms.Tensor([[1.0]]))
    print(*table.embedding_table.asnumpy().ravel(), *layer.weight.asnumpy().ravel())
"""


@pytest.mark.core
@pytest.mark.parametrize(
    ("choice", "variables"),
    [
        ("ms.set_context(device_target='GPU', device_id=3)", {}),
        ("ms.set_device('GPU')", {"DEVICE_ID": "3"}),
        ("ms.set_device('GPU', 3)", {}),
    ],
    ids=["set_context", "DEVICE_ID", "set_device"],
)
def test_a_table_a_layer_and_offloaded_state_train_on_mindspores_card(choice, variables):
    done = subprocess.run(
        [sys.executable, "-c", f"import mindspore as ms\n{choice}\n{TRAINING}"],
        env={**os.environ, "GPU_SIM_CARD": "3", **variables},
        cwd=support.ROOT,
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == ["1.0 0.5 1.0 0.25"] * 2, done.stderr
