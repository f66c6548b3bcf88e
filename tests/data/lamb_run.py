"""The run that `lamb.ckpt` of each format and `format_1/lamb_shards` come from.

It was saved after seven calls, in the middle of a window, with its second weight missing the first
two gradients. Before the shards were saved, on two ranks, `learning_rate` was set to 0.01.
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
