"""The runs that the stored checkpoints come from. Never write those files again: they stand for
what users have stored. A new format gets a fixture of its own beside them.

format_1.ckpt and format_2.ckpt are `save`'s. format_1_shards is `save_shards`'s, on two ranks.
"""

import mindspore as ms
import numpy as np

import ms_optim
from tests import support

SAVED_AFTER = 7


def build(seed=0, **options):
    params = [
        *support.parameters(seed=seed)[:2],
        support.parameters(dtype=ms.float16, seed=seed)[2],
    ]
    groups = [{"params": params[:1], "lr": 0.02}, {"params": params[1:], "weight_decay": 0.1}]
    return ms_optim.Lamb(
        groups,
        [0.1, 0.05, 0.04, 0.03, 0.02],
        accumulate=2,
        clip_norm=1.0,
        ema=0.9,
        loss_scale=ms_optim.DynamicLossScale(4, growth_interval=2),
        **options,
    )


def continued(optimizer):
    weights = support.run(optimizer, 5, first=SAVED_AFTER)
    scale = np.float32(optimizer.current_loss_scale.asnumpy())
    return [*weights, *support.values([*optimizer.ema_weights, *optimizer.master_weights]), scale]


def trained(optimizer):
    step = support.stepper(optimizer)
    for number in range(SAVED_AFTER):
        first, second, third = support.gradient_arrays(number)
        step([first, None if number < 2 else second, third])
    return optimizer


def save(stem):
    optimizer = trained(build())
    ms.save_checkpoint(optimizer, f"{stem}.ckpt")
    np.savez(f"{stem}.npz", *continued(optimizer))


def save_shards(folder):
    optimizer = trained(build(shard=True))
    optimizer.learning_rate = 0.01
    ms_optim.save_shards(folder, optimizer)
    np.savez(f"{folder}.npz", *support.run(optimizer, 5, first=SAVED_AFTER))
