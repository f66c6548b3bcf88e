"""The size of a log and of its report, for a long run of many small tensors.

Usage: python benchmarks/report.py FOLDER [--tensors 1000] [--steps 100000]
The gradients are random. One tensor has none, one has spikes, and one has a NaN.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import mindspore as ms
import numpy as np

import ms_optim
from ms_optim.cli.main import main as command

BATCHES, SIZE = 31, 16


def train(folder: Path, tensors: int, steps: int) -> None:
    random = np.random.default_rng(0)
    names = [f"blocks.{number // 10}.layer{number % 10}.weight" for number in range(tensors)]
    weights = [ms.Parameter(random.normal(size=SIZE).astype(np.float32), name) for name in names]
    rate = ms_optim.schedules.warmup_cosine(1e-3, steps // 20, steps)
    optimizer = ms_optim.AdamW(weights, rate, skip_spikes=True)
    sizes = random.lognormal(0, 1, (tensors, 1))
    sizes[tensors // 3] = 0
    arrays = (random.normal(size=(BATCHES, tensors, SIZE)) * sizes).astype(np.float32)
    batches = [list(map(ms.Tensor, each)) for each in arrays]
    faults = {steps * share // 7: (tensors // 2, 1e4) for share in (2, 3, 6)}
    faults[steps * 5 // 7] = (tensors - 2, np.nan)
    with ms_optim.Monitor(folder, optimizer, tensorboard=False) as monitor:
        for step in range(1, steps + 1):
            gradients = batches[random.integers(BATCHES)].copy()
            if step in faults:
                tensor, factor = faults[step]
                gradients[tensor] = gradients[tensor] * factor
            optimizer(gradients)
            monitor.log(random.lognormal(0, 0.05) * (1 + 9 / step**0.3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tensors", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    train(arguments.folder, arguments.tensors, arguments.steps)
    command(["report", str(arguments.folder)])
    for path in sorted(arguments.folder.iterdir()):
        print(f"{path.name:16}{path.stat().st_size / 1e6:8.2f} MB")


if __name__ == "__main__":
    main()
