"""A small regression problem for whole training runs."""

import mindspore as ms
import numpy as np
from mindspore import nn

from tests import support

[INPUTS] = support.random_arrays([(64, 8)], seed=7)
TARGETS = 2 * INPUTS[:, :2]


def network(dtype=ms.float32):
    layers = nn.SequentialCell(nn.Dense(8, 6, dtype=dtype), nn.Tanh(), nn.Dense(6, 2, dtype=dtype))
    weights = layers.trainable_params()
    for weight, array in zip(weights, support.random_arrays([each.shape for each in weights])):
        weight.set_data(support.tensor(0.3 * array, dtype))
    return layers


def batches(repeats=1, dtype=np.float32):
    columns = tuple(np.tile(column, (repeats, 1)).astype(dtype) for column in (INPUTS, TARGETS))
    return ms.dataset.NumpySlicesDataset(columns, ["x", "y"], shuffle=False).batch(16)


def loss_of(layers):
    first, first_bias, second, second_bias = support.values(layers.trainable_params())
    outputs = np.tanh(INPUTS @ first.T + first_bias) @ second.T + second_bias
    return float(np.mean((outputs - TARGETS) ** 2))
