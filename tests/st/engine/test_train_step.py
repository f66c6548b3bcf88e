"""`TrainStep`, `flush` and `update_bn`: the rest of a training step."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from ms_optim import sparse
from tests.support import near, numbers, parameter, stepper, tensor


def column(*items):
    return tensor(np.reshape(items, (-1, 1)))


class Summed(nn.Cell):
    def __init__(self, layers):
        super().__init__(auto_prefix=False)
        self.layers = layers

    def construct(self, x):
        return (self.layers(x) ** 2).sum()


def normalizing(**options):
    layer = nn.BatchNorm1d(1)
    optimizer = ms_optim.SGD(layer.trainable_params(), **options)
    return layer, optimizer, ms_optim.TrainStep(Summed(layer), optimizer).set_train()


def statistics(layer):
    return numbers([layer.moving_mean, layer.moving_variance])


def test_a_skipped_step_leaves_batch_norm(mode, backend):
    layer, optimizer, step = normalizing(loss_scale=ms_optim.DynamicLossScale(4), backend=backend)
    step(column(1, np.inf))
    step(column(1, 3))
    assert optimizer.skipped_steps == 1 and statistics(layer) == near([0.2, 1.1])


def test_a_skipped_window_leaves_batch_norm(mode):
    layer, optimizer, step = normalizing(skip_nonfinite=True, accumulate=3)
    for batch in [(1, 3)] * 3:
        step(column(*batch))
    before = statistics(layer)
    for batch in [(5, 9), (1, np.inf), (2, 8)]:
        step(column(*batch))
        assert np.isfinite(statistics(layer)).all()
    assert optimizer.skipped_steps == 1 and before == near([0.542, 1.271])
    assert statistics(layer).tolist() == before.tolist()


def test_outputs_beside_the_loss_are_returned_and_not_differentiated(mode, backend):
    class Network(nn.Cell):
        def __init__(self):
            super().__init__()
            self.w = parameter(1)

        def construct(self, x):
            y = x * self.w
            return y * y, y

    network = Network()
    optimizer = ms_optim.SGD(network.trainable_params(), 0.1, loss_scale=8, backend=backend)
    assert numbers(ms_optim.TrainStep(network, optimizer)(tensor(2))).tolist() == [4, 2]
    assert numbers([network.w]) == near([0.2])


def test_a_partial_window_is_flushed(mode, backend):
    optimizer = ms_optim.SGD([parameter([0])], 1, accumulate=4, backend=backend)
    step = stepper(optimizer)
    for gradient in (1, 2, 6):
        step([[gradient]])
    assert optimizer.flush() and not optimizer.flush()
    assert numbers(optimizer.parameters) == -3 and optimizer.global_step == 1
    for _ in range(4):
        step([[1]])
    assert numbers(optimizer.parameters) == -4


def test_a_flush_clips_skips_and_leaves_idle_parameters():
    params = [parameter([0], "a"), parameter([1], "idle")]
    optimizer = ms_optim.SGD(
        params, 1, weight_decay=0.5, accumulate=3, clip_norm=2, skip_nonfinite=True
    )
    for gradient, applies in ((np.inf, False), (5, True)):
        optimizer([tensor([gradient]), None])
        assert bool(optimizer.flush()) is applies
    assert numbers(params).tolist() == [-2, 1] and optimizer.skipped_steps == 1
    assert not ms_optim.SGD(params).flush()


def test_a_flush_takes_sparse_rows(mode, backend):
    embedding = sparse.Embedding(3, 1, embedding_table=0)
    optimizer = ms_optim.SGD(embedding.trainable_params(), 1, accumulate=4, backend=backend)
    step = nn.TrainOneStepCell(embedding, optimizer)
    for row in (0, 2):
        step(ms.Tensor([row]))
    assert optimizer.flush()
    assert numbers([embedding.embedding_table]) == near([-0.5, 0, -0.5])


def test_averaged_weights_get_statistics_of_their_own(mode):
    dense, norm, idle = (
        nn.Dense(1, 1, weight_init=3, has_bias=False),
        nn.BatchNorm1d(1),
        nn.BatchNorm1d(1, use_batch_statistics=False),
    )
    network = nn.SequentialCell(dense, norm, idle).set_train(False)
    optimizer = ms_optim.SGD([dense.weight], 1, ema=0.5)
    optimizer([column(2)])
    with optimizer.averaged():
        ms_optim.update_bn(network, iter([column(1, 3), (column(2, 6), "label")]))
        assert statistics(norm) == near([6, 20]) and statistics(idle).tolist() == [0, 1]
    assert not network.training and not norm.training
    network.set_train()(column(1, 3))
    assert statistics(norm) == near([0.2, 1.1])


@pytest.mark.parametrize(("batches", "error"), [([], ValueError), ([(1, 3), "text"], Exception)])
def test_statistics_outlast_a_failure(batches, error):
    layer = nn.BatchNorm1d(1)
    with pytest.raises(error):
        ms_optim.update_bn(layer, [each if each == "text" else column(*each) for each in batches])
    assert statistics(layer).tolist() == [0, 1]
