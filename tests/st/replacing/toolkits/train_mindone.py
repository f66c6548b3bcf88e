"""The calls of a mindone training script, around a tiny network."""

import logging

import common
import mindspore as ms
from mindone.trainers.callback import EvalSaveCallback
from mindone.trainers.checkpoint import resume_train_network
from mindone.trainers.optim import create_optimizer
from mindone.trainers.train_step import TrainOneStepWrapper
from mindspore import nn

CASES = {
    "adamw": {"name": "adamw", "accumulate": 2},
    "adam": {"name": "adam", "clip_grad": True},
    "default": {"name": "adamw_re", "accumulate": 2},
}


def train(folder, earlier, name, accumulate=1, clip_grad=False):
    if ms.get_context("device_target") == "GPU":
        accumulate = 1  # Or mindone logs the rate of step -1, where the stock Gather aborts.
    network = common.Network().set_train()
    with_loss = nn.WithLossCell(network, nn.CrossEntropyLoss())
    rates = [0.05 - 0.005 * step for step in range(2 * common.STEPS)]
    optimizer = create_optimizer(network.trainable_params(), name, rates, weight_decay=0.1)
    if earlier:
        resume_train_network(network, optimizer, str(earlier / "train_resume.ckpt"))
    step = TrainOneStepWrapper(
        with_loss,
        optimizer,
        ms.Tensor(4.0),
        gradient_accumulation_steps=accumulate,
        clip_grad=clip_grad,
    )
    saver = EvalSaveCallback(network, ckpt_save_dir=str(folder), data_sink_mode=False)
    ms.Model(step).train(1, common.batches(), callbacks=[saver], dataset_sink_mode=False)
    return network, optimizer


if __name__ == "__main__":
    common.main(train, CASES, logging.getLogger())
