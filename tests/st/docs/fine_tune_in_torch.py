"""Runs the example, with a stop halfway, and then torch and transformers on the same batches.

It prints the example's output and torch's losses as JSON. The recipes are written out again here.
"""

import contextlib
import io
import json
import math
import re
import sys
from unittest import mock

import fine_tune
import torch
import transformers


def run_example(words, stop_after):
    """Return what it printed, its corpus, and the adapters that it started with."""
    found, train, batch = {}, fine_tune.train, fine_tune.Corpus.training_batch

    def watched(model, optimizer, corpus, *more):
        first = {p.name: p.asnumpy().copy() for p in optimizer.parameters if "lora_" in p.name}
        found.setdefault("start", (corpus, first))
        return train(model, optimizer, corpus, *more)

    def stopping(corpus, number):
        if number == stop_after:
            raise KeyboardInterrupt
        return batch(corpus, number)

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        with (
            mock.patch.object(fine_tune, "train", watched),
            mock.patch.object(fine_tune.Corpus, "training_batch", stopping),
            contextlib.suppress(KeyboardInterrupt),
        ):
            fine_tune.main(words)
        fine_tune.main(words)
    return printed.getvalue(), *found["start"]


def lora_groups(model, adapters):
    model.requires_grad_(False)
    downs, ups = [], []
    for number, block in enumerate(model.transformer.h):
        a, b = (
            torch.nn.Parameter(torch.tensor(value))
            for name, value in adapters.items()
            if f".h.{number}." in name
        )
        block.attn.c_attn.register_forward_hook(lambda _, x, y, a=a, b=b: y + 2 * x[0] @ a.T @ b.T)
        downs, ups = [*downs, a], [*ups, b]
    return [
        {"params": downs, "lr": 3e-4, "weight_decay": 0},
        {"params": ups, "lr": 16 * 3e-4, "weight_decay": 0},
    ]


def full_groups(model):
    blocks, groups = len(model.transformer.h), []
    for name, weight in model.named_parameters():
        block = re.search(r"\.h\.(\d+)\.", name)
        power = blocks - int(block[1]) if block else 0 if "ln_f" in name else blocks + 1
        decay = 0 if "ln_" in name or name.endswith("bias") else 0.01
        groups.append({"params": [weight], "lr": 1e-4 * 0.9**power, "weight_decay": decay})
    return groups


def run_torch(arguments, corpus, adapters):
    def loss_of(batch):
        tokens = torch.tensor(batch).long()
        return model(input_ids=tokens, labels=tokens).loss

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model).eval()
    groups = lora_groups(model, adapters) if adapters else full_groups(model)
    optimizer, steps, losses = torch.optim.AdamW(groups, fused=True), arguments.steps, []
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, math.ceil(steps / 10), steps)
    for number in range(steps):
        (loss := loss_of(corpus.training_batch(number))).backward()
        torch.nn.utils.clip_grad_norm_([p for group in groups for p in group["params"]], 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    with torch.no_grad():
        last = [loss_of(corpus.validation_batch(n)).item() for n in range(arguments.validation)]
    return losses, sum(last) / len(last)


if __name__ == "__main__":
    arguments = fine_tune.build_parser().parse_args(sys.argv[1:])
    printed, *start = run_example(sys.argv[1:], arguments.save_every)
    print(json.dumps([printed, *run_torch(arguments, *start)]))
