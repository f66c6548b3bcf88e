"""Trains the small transformer with AdamW in each format of state and masters, from several seeds.

python examples/compare_formats.py any.txt --plot formats.png
"""

from __future__ import annotations

import argparse
from pathlib import Path

import mindspore as ms
import numpy as np
from compare_optimizers import Curve, train
from transformer import Text

# The weights' dtype, and the optimizer's options.
FORMATS = {
    "float32": (ms.float32, {}),
    "bfloat16 state": (ms.float32, {"state_dtype": "bfloat16"}),
    "int8 state": (ms.float32, {"state_dtype": "int8"}),
    "bfloat16 weights, 24 bits, int8 state": (
        ms.bfloat16,
        {"state_dtype": "int8", "master_bits": 24},
    ),
}


def plot(runs: dict[str, list[Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    whole, relative = figure.subplots(1, 2)
    losses = {name: np.array(curves)[:, :, 2] for name, curves in runs.items()}
    for name, curves in runs.items():
        steps, excess = np.array(curves)[0, :, 0], losses[name] - losses["float32"].mean(0)
        whole.plot(steps, losses[name].mean(0), marker=".", label=name)
        relative.plot(steps, excess.mean(0), marker=".")
        relative.fill_between(steps, excess.min(0), excess.max(0), alpha=0.15)
    whole.set(xlabel="steps", ylabel="validation loss, mean of the seeds")
    relative.set(xlabel="steps", ylabel="above float32's mean, with the seeds' range")
    whole.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="any text file")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, help="the picture to write; needs matplotlib")
    arguments = parser.parse_args()
    ms.set_context(mode=ms.GRAPH_MODE)
    text, runs = Text(arguments.text), {}
    for name, (dtype, options) in FORMATS.items():
        runs[name] = [
            train("AdamW", text, arguments.steps, seed, dtype, **options)
            for seed in arguments.seeds
        ]
        print(f"{name}:", *(f"{curve[-1][2]:.4f}" for curve in runs[name]), flush=True)
    if arguments.plot:
        plot(runs, arguments.plot)


if __name__ == "__main__":
    main()
