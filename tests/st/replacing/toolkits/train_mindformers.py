"""The calls of mindformers' trainer, around a tiny network."""

import common
import mindspore as ms
from mindformers.core import build_lr, build_optim
from mindformers.core.callback import MFLossMonitor
from mindformers.tools.logger import get_logger
from mindformers.trainer.optimizer_grouped_parameters import get_optimizer_grouped_parameters
from mindformers.wrapper import MFTrainOneStepCell
from mindspore import nn

CASES = {"default": {"type": "AdamW", "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1}}
SCHEDULE = {"type": "CosineWithWarmUpLR", "learning_rate": 0.05, "warmup_steps": 2}


class Step(MFTrainOneStepCell):
    def get_overflow_status(self, status, compute_output):
        return self.base < self.base  # Its op has no kernel for the CPU.


def train(folder, earlier, build=build_optim, **config):
    network = common.Network().set_train()
    rate = build_lr({**SCHEDULE, "total_steps": 2 * common.STEPS})
    groups = get_optimizer_grouped_parameters(network, config.get("weight_decay"))
    if "weight_decay" not in config:  # Some rules have none, and refuse the key.
        groups = [{"params": each["params"]} for each in groups]
    optimizer = build(config, {"params": groups, "learning_rate": rate})
    with_loss = nn.WithLossCell(network, nn.CrossEntropyLoss())
    step = Step(with_loss, optimizer, use_clip_grad=True, scale_sense=4.0)
    if earlier:
        ms.load_param_into_net(step, ms.load_checkpoint(str(earlier / "step.ckpt")))
    monitor = MFLossMonitor(rate, origin_epochs=1, dataset_size=common.STEPS, global_batch_size=4)
    ms.Model(step).train(1, common.batches(), callbacks=[monitor], dataset_sink_mode=False)
    ms.save_checkpoint(step, str(folder / "step.ckpt"))
    return network, optimizer


if __name__ == "__main__":
    common.main(train, CASES, get_logger())
