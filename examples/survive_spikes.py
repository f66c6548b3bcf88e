"""Trains the small transformer on a text with a few corrupted batches, with and without guards.

python examples/survive_spikes.py any.txt --monitor logs
ms-optim report logs/corrupted-skip_spikes-0
"""

from __future__ import annotations

import argparse
from pathlib import Path

import mindspore as ms
import numpy as np
from compare_optimizers import BATCH, VALIDATION_BATCHES, next_character_batch
from transformer import CONTEXT, Batch, Text, Transformer, batch, mean_loss

import ms_optim
from ms_optim import schedules

GUARDS = {
    "none": {},
    "skip_spikes": {"skip_spikes": True},
    "zclip": {"zclip": True},
    "clip_norm": {"clip_norm": 1.0},
}
CORRUPTED = (0.2, 0.35, 0.5, 0.65, 0.8)  # Where in the run.


def corrupted_batch(text: Text, random: np.random.Generator) -> Batch:
    """One character over and over, as from a damaged file."""
    tokens = np.full((BATCH, CONTEXT), random.integers(text.vocabulary))
    return batch(tokens, tokens, np.ones((BATCH, CONTEXT)))


def train(
    text: Text, steps: int, seed: int, guard: str, is_corrupted: bool, log: Path | None = None
) -> tuple[float, int]:
    """Return the validation loss, and the number of updates that were dropped."""
    model = Transformer(text.vocabulary, causal=True, seed=seed)
    optimizer = ms_optim.AdamW(
        ms_optim.group_no_decay(model.trainable_params()),
        schedules.warmup_cosine(1e-2, steps // 20, steps),
        weight_decay=0.1,
        **GUARDS[guard],
    )
    step = ms_optim.TrainStep(model, optimizer)
    monitor = None if log is None else ms_optim.Monitor(log, optimizer)
    random, damage, fixed = (np.random.default_rng(each) for each in (seed, seed, 0))
    spoiled = {round(share * steps) for share in CORRUPTED if is_corrupted}
    for number in range(1, steps + 1):
        inputs = next_character_batch(text.training, random)
        loss = step(*(corrupted_batch(text, damage) if number in spoiled else inputs))
        if monitor:
            monitor.log(loss)
    if monitor:
        monitor.close()
    validation = [next_character_batch(text.validation, fixed) for _ in range(VALIDATION_BATCHES)]
    return mean_loss(model, validation), steps - optimizer.global_step.asnumpy().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="any text file")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--guards", nargs="+", choices=GUARDS, default=["none", "skip_spikes"])
    parser.add_argument("--monitor", type=Path, metavar="FOLDER", help="log each run below it")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    try:
        text = Text(arguments.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    ms.set_context(mode=ms.GRAPH_MODE)
    for seed in arguments.seeds:
        for data in ("clean", "corrupted"):
            for guard in arguments.guards:
                name = f"{data}-{guard}-{seed}"
                log = arguments.monitor and arguments.monitor / name
                loss, dropped = train(text, arguments.steps, seed, guard, data != "clean", log)
                print(f"{name}: validation loss {loss:.4f}, {dropped} dropped", flush=True)


if __name__ == "__main__":
    main()
