"""mindone's Trainer, around a tiny GPT-2. It saves no optimizer, so a callback does."""

import dataclasses
import logging

import common
import mindspore as ms
import numpy as np
from mindone.transformers import GPT2LMHeadModel
from mindone.transformers.mindspore_adapter import MindSporeArguments
from mindone.transformers.trainer import Trainer
from mindone.transformers.training_args import TrainingArguments
from transformers import GPT2Config, TrainerCallback

LOGGER = logging.getLogger("rates")
ms.mint.addmm = lambda bias, x, weight: x @ weight + bias  # It has no kernel for the CPU.


@dataclasses.dataclass
class Arguments(MindSporeArguments, TrainingArguments):
    pass


class Resuming(TrainerCallback):
    def __init__(self, earlier):
        self.earlier = earlier

    def on_train_begin(self, args, state, control, optimizer, **others):
        if self.earlier:
            ms.load_param_into_net(optimizer, ms.load_checkpoint(str(self.earlier / "opt.ckpt")))

    def on_step_begin(self, args, state, control, optimizer, **others):
        LOGGER.info(f"lr {float(optimizer.get_lr())}")
        control.should_training_stop = state.global_step + 1 == common.STEPS


def collate(rows):
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}


def train(folder, earlier):
    ms.Parameter = ms.common.Parameter  # Each of the Trainer's steps assigns a weight to that name.
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = GPT2Config(**sizes, **dropouts, return_dict=False, attn_implementation="eager")
    model = GPT2LMHeadModel(config)
    for seed, each in enumerate(model.trainable_params()):
        each.set_data(ms.Tensor(np.random.default_rng(seed).normal(0, 0.5, each.shape), ms.float32))
    tokens = np.random.default_rng(0).integers(32, size=8)
    data = [{"input_ids": tokens, "labels": tokens}] * 4 * common.STEPS  # It shuffles them.
    arguments = Arguments(
        output_dir=str(folder),
        device_target=ms.get_context("device_target"),
        per_device_train_batch_size=2,
        max_steps=2 * common.STEPS,
        learning_rate=0.01,
        adam_epsilon=1e-4,  # The keys' bias has a gradient that is only rounding.
        weight_decay=0.1,
        save_strategy="no",
        report_to="none",
    )
    trainer = Trainer(model, arguments, collate, data, callbacks=[Resuming(earlier)])
    trainer.train()
    ms.save_checkpoint(trainer.optimizer, str(folder / "opt.ckpt"))
    return model, trainer.optimizer


if __name__ == "__main__":
    common.main(train, {"default": {}}, LOGGER)
