"""The calls of mindcv's train.py, around a tiny network."""

import logging

import common
import mindspore as ms
from mindcv.optim import create_optimizer
from mindcv.scheduler import create_scheduler
from mindcv.utils import StateMonitor, create_trainer, require_customized_train_step
from mindspore import nn

CASES = {
    "momentum": {"opt": "momentum", "weight_decay_filter": "norm_and_bias", "scale": 8.0},
    "layer_decay": {"opt": "adam", "layer_decay": 0.5, "accumulate": 2},
    "ema": {"opt": "sgd", "nesterov": True, "ema": True},
    "adamw": {"opt": "adamw", "accumulate": 2},
    "its_own": {"opt": "adan"},
}


def train(folder, earlier, scale=1.0, accumulate=1, ema=False, **settings):
    if ms.get_context("mode") == ms.PYNATIVE_MODE:
        accumulate = 1  # There mindcv's own accumulation fails, with any optimizer.
    network, epoch = common.Network(), int(earlier is not None)
    if earlier:
        ms.load_param_into_net(network, ms.load_checkpoint(str(earlier / "tiny-1_4.ckpt")))
    rates = create_scheduler(
        common.STEPS, "cosine_decay", 0.05, warmup_epochs=1, decay_epochs=1, num_epochs=2
    )
    is_custom = require_customized_train_step(ema, False, accumulate)
    optimizer = create_optimizer(
        network,
        lr=rates,
        weight_decay=0.01,
        loss_scale=1.0 if is_custom else scale,
        checkpoint_path=str(earlier / "optim_tiny.ckpt") if earlier else "",
        **settings,
    )
    loss, metrics = nn.CrossEntropyLoss(), {"accuracy": nn.Top1CategoricalAccuracy()}
    trainer = create_trainer(
        network,
        loss,
        optimizer,
        metrics,
        "O0",
        None,
        "fixed",
        scale,
        ema=ema,
        gradient_accumulation_steps=accumulate,
    )
    monitor = StateMonitor(
        trainer,
        "tiny",
        ema,
        last_epoch=epoch,
        dataset_sink_mode=False,
        ckpt_save_dir=str(folder),
        summary_dir=str(folder),
        log_interval=1,
    )
    trainer.train(1, common.batches(), callbacks=[monitor], dataset_sink_mode=False)
    return network, optimizer


if __name__ == "__main__":
    common.main(train, CASES, logging.getLogger("mindcv"))
