"""A stock MindSpore script with only its import changed: train, stop, resume."""

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.train import CheckpointConfig, LearningRateScheduler, ModelCheckpoint

import ms_optim
from tests import support


def script(optimizers, folder, epochs, resume_from=None):
    network = nn.SequentialCell(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dense(4 * 6 * 6, 3)
    )
    weights = network.trainable_params()
    for weight, array in zip(weights, support.random_arrays([each.shape for each in weights])):
        weight.set_data(support.tensor(0.2 * array))
    optimizer = optimizers.Momentum(weights, 0.05, 0.9, weight_decay=0.01)
    if resume_from:
        saved = ms.load_checkpoint(str(resume_from))
        ms.load_param_into_net(network, saved)
        ms.load_param_into_net(optimizer, saved)
    [images] = support.random_arrays([(32, 1, 6, 6)], seed=3)
    labels = np.arange(32, dtype=np.int32) % 3
    data = ms.dataset.NumpySlicesDataset((images, labels), ["x", "y"], shuffle=False).batch(8)
    callbacks = [
        LearningRateScheduler(lambda rate, _: rate * 0.9),
        ModelCheckpoint("run", str(folder), CheckpointConfig(save_checkpoint_steps=4)),
    ]
    ms.Model(network, nn.CrossEntropyLoss(), optimizer).train(epochs, data, callbacks=callbacks)
    return support.values(network.get_parameters())


def test_train_stop_and_resume(mode, tmp_path):
    stock = script(nn, tmp_path / "stock", 3)
    ours = script(ms_optim, tmp_path / "ours", 3)
    support.assert_close(ours, stock)
    support.assert_same(script(ms_optim, tmp_path / "a", 2, tmp_path / "ours/run-1_4.ckpt"), ours)
    support.assert_close(
        script(ms_optim, tmp_path / "b", 2, tmp_path / "stock/run-1_4.ckpt"), stock
    )
