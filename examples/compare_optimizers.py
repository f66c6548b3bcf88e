"""Trains one small character-level transformer with five optimizers, and plots validation loss.

python examples/compare_optimizers.py any.txt --plot comparison.png
"""

from __future__ import annotations

import argparse
import contextlib
import time
from pathlib import Path

import mindspore as ms
import numpy as np
from transformer import CONTEXT, Batch, Text, Transformer, batch, mean_loss, windows

import ms_optim
from ms_optim import schedules

BATCH, VALIDATION_BATCHES, EVALUATIONS = 32, 32, 12

# Rate and decay of each. Lion takes a fifth of AdamW's rate and five times its decay.
SETTINGS = {
    "AdamW": (1e-2, 0.1),
    "Lion": (2e-3, 0.5),
    "Muon": (1e-2, 0.1),
    "SOAP": (1e-2, 0.1),
    "ScheduleFreeAdamW": (1e-2, 0.1),
}

Curve = list[tuple[int, float, float]]  # Steps, seconds, validation loss.


def build_optimizer(
    name: str, model: Transformer, steps: int, **options: object
) -> ms_optim.Optimizer:
    peak, decay = SETTINGS[name]
    warmup = steps // 20
    outer = {"params": [model.embedding, model.head.weight], "weight_decay": decay}
    groups = [
        {"params": [p for p in model.blocks.trainable_params() if p.ndim == 2]},
        {**outer, "rule": ms_optim.AdamW} if name == "Muon" else outer,
        {"params": [p for p in model.trainable_params() if p.ndim == 1], "weight_decay": 0.0},
    ]
    settings = {"learning_rate": schedules.warmup_cosine(peak, warmup, steps)}
    if name == "ScheduleFreeAdamW":
        settings = {"learning_rate": peak, "warmup_steps": warmup}
    elif name == "Muon":
        settings["adjust_lr_fn"] = "match_rms_adamw"
    return getattr(ms_optim, name)(groups, weight_decay=decay, clip_norm=1.0, **options, **settings)


def next_character_batch(tokens: np.ndarray, random: np.random.Generator) -> Batch:
    rows = windows(tokens, random, BATCH, CONTEXT + 1)
    return batch(rows[:, :-1], rows[:, 1:], np.ones((BATCH, CONTEXT)))


def train(
    name: str, text: Text, steps: int, seed: int, dtype: ms.dtype = ms.float32, **options: object
) -> Curve:
    """Every optimizer gets the same first weights and the same batches."""
    model = Transformer(text.vocabulary, causal=True, seed=seed, dtype=dtype)
    optimizer = build_optimizer(name, model, steps, **options)
    step = ms_optim.TrainStep(model, optimizer)
    evaluated = optimizer.averaged if name == "ScheduleFreeAdamW" else contextlib.nullcontext
    random, fixed = np.random.default_rng(seed), np.random.default_rng(0)
    validation = [next_character_batch(text.validation, fixed) for _ in range(VALIDATION_BATCHES)]
    stops = {-(-steps * number // EVALUATIONS) for number in range(1, EVALUATIONS + 1)}
    curve, seconds = [], 0.0
    for done in range(1, steps + 1):
        inputs = next_character_batch(text.training, random)
        start = time.perf_counter()
        step(*inputs).asnumpy()
        if done > 1:  # The first step compiles.
            seconds += time.perf_counter() - start
        if done in stops:
            with evaluated():
                curve.append((done, seconds, mean_loss(model, validation)))
    return curve


def plot(curves: dict[str, Curve], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, curve in curves.items():
        steps, seconds, losses = zip(*curve)
        by_step.plot(steps, losses, marker=".", label=f"{name}: {losses[-1]:.3f}")
        by_time.plot(seconds, losses, marker=".")
    by_step.set(xlabel="steps", ylabel="validation loss (nats per character)")
    by_time.set(xlabel="seconds of training")
    by_step.legend()
    for axes in (by_step, by_time):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="any text file")
    parser.add_argument("--optimizers", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--state-dtype", choices=("float32", "bfloat16", "int8"), default="float32")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, help="the picture to write; needs matplotlib")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    if arguments.plot and not arguments.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {arguments.plot.parent}")
    try:
        text = Text(arguments.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    ms.set_context(mode=ms.GRAPH_MODE)
    curves = {}
    for name in arguments.optimizers:
        curves[name] = train(
            name, text, arguments.steps, arguments.seed, state_dtype=arguments.state_dtype
        )
        steps, seconds, loss = curves[name][-1]
        print(
            f"{name}: validation loss {loss:.4f} after {steps} steps, {seconds:.1f} s", flush=True
        )
        if arguments.plot:
            plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
