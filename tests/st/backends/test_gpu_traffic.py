"""What a step asks of the GPU in the steady state, by the counters of the simulated one."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim import sparse
from ms_optim.bench.contenders import our_optimizer
from tests import support

pytestmark = support.gpu_only
gpu_sim = pytest.importorskip("gpu_sim")

SHAPES = [(64, 64)] * 54 + [(64,)] * 107
GUARDED = {"clip_norm": 1.0, "loss_scale": ms_optim.DynamicLossScale(4)}
COPIES = ("h2d_copies", "d2h_copies", "d2d_copies")


def traffic(step, *inputs):
    """Launches, copies, and the waits beyond the one that ends any call in graph mode."""
    for _ in range(3):
        step(*inputs)
        ms.runtime.synchronize()
    with gpu_sim.counting() as added:
        step(*inputs)
    own_wait = ms.get_context("mode") == ms.GRAPH_MODE
    return added["launches"], sum(added[name] for name in COPIES), added["syncs"] - own_wait


# Two launches for each pass: its scalars, and its elements. A step that may skip also answers.
@pytest.mark.parametrize(
    ("name", "options", "launches"),
    [
        ("ASGD", {}, 2),
        ("AdamW", GUARDED, 5),
        ("AdamW", {"statistics": True}, 3),
        ("AdamW", {**GUARDED, "statistics": True, "skip_spikes": True, "zclip": True}, 6),
        ("Lamb", {}, 4),
        ("AdamW", {"state_dtype": "int8"}, 2),
        ("AdamW", {"learning_rate": ms_optim.schedules.linear(0.1, 0, 9), "ema": 0.9}, 2),
    ],
)
def test_a_dense_step(name, options, launches, mode):
    options = {"learning_rate": 0.1, **options}
    optimizer = ms_optim.create(name, support.parameters(SHAPES), backend="fused", **options)
    gradients = [ops.neg(ms.Tensor(each)) for each in support.gradient_arrays(0, SHAPES)]
    assert traffic(support.stepper(optimizer), gradients) == (launches, 0, 0)


def test_a_step_with_a_missing_gradient():
    optimizer = ms_optim.AdamW(support.parameters(), backend="fused")
    first, _, third = map(support.tensor, support.gradient_arrays(0))
    assert traffic(optimizer, (first, None, third)) == (2, 0, 0)


def test_many_tensors_take_one_more_launch_for_each_440_addresses():
    shapes = [(3,)] * 500
    optimizer = ms_optim.SGD(support.parameters(shapes), 1, backend="fused")
    gradients = [support.tensor([index, 0, 1]) for index in range(500)]
    assert traffic(optimizer, gradients) == (4, 0, 0)
    moved = np.array(support.random_arrays(shapes)) - support.values(optimizer.parameters)
    support.assert_close(moved, 4 * np.array(support.values(gradients)))


@pytest.mark.parametrize("name", ["Muon", "AdaFactor"])
def test_a_matrix_step_neither_waits_nor_uses_the_host(name, mode):
    step = support.stepper(ms_optim.create(name, support.parameters(), backend="fused"))
    gradients = list(map(support.tensor, support.gradient_arrays(0)))
    assert traffic(step, gradients)[2] == 0
    with gpu_sim.counting() as added:
        step(gradients)
    assert added["h2d_copies"] == added["d2h_copies"] == 0


class RowsStep(nn.Cell):
    def __init__(self, **options):
        super().__init__()
        self.embedding = sparse.Embedding(50, 8)
        weights = self.embedding.trainable_params()
        self.optimizer = ms_optim.LazyAdam(weights, backend="fused", **options)
        differentiate = ops.GradOperation(get_by_list=True, sens_param=True)
        self.gradients = differentiate(self.embedding, self.optimizer.parameters)

    def construct(self, ids, slopes):
        return self.optimizer(self.gradients(ids, slopes))


@pytest.mark.parametrize("options", [{}, {**GUARDED, "accumulate": 2}, {"statistics": True}])
def test_a_sparse_embedding_keeps_its_rows_on_the_device(options, mode):
    step, ids = RowsStep(**options), ms.Tensor([3, 7, 3], ms.int32) * 1
    launches, copies, waits = traffic(step, ids, support.tensor(np.ones((3, 8))))
    assert (copies, waits) == (0, 0)
    assert launches <= (14 if options else 10)
    assert np.flatnonzero(step.optimizer.moment1[0].asnumpy().any(1)).tolist() == [3, 7]


def test_a_sparse_embedding_reuses_its_memory():
    step, ids = RowsStep(), ms.Tensor([3, 7, 3], ms.int32) * 1
    slopes = support.tensor(np.ones((3, 8)))
    traffic(step, ids, slopes)
    with gpu_sim.counting() as added:
        for _ in range(40):
            step(ids, slopes).asnumpy()
    assert added["allocations"] == 0


@pytest.mark.parametrize("name", ["Momentum", "SGD", "Adam", "AdamWeightDecay", "RMSProp"])
def test_a_primitive_step_launches_one_stock_op_for_each_tensor(name, mode):
    def launches(count):
        shapes = SHAPES[-count:]
        optimizer = our_optimizer(name, support.parameters(shapes), backend="primitive")
        gradients = [ops.neg(ms.Tensor(each)) for each in support.gradient_arrays(0, shapes)]
        return traffic(support.stepper(optimizer), gradients)[0]

    assert launches(24) - launches(4) == 20
