"""The time of a Muon step on a small transformer's matrices: ours beside `torch.optim.Muon`.

    python benchmarks/muon.py [--widths 64 128 256] [--layers 4] [--rounds 7] [--float32-only]

A layer has GPT-2's matrices: one for queries, keys and values, one for the attention's output, and
an MLP of four times the width. All contenders get the same weights and gradients, and must agree.
They take turns, and the median round counts.

Torch iterates in bfloat16 and ours in float32; "torch, float32" is torch without its one cast.
Without instructions for bfloat16, torch takes minutes at a width of 768, and `--float32-only`
leaves it out.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch

import ms_optim
from ms_optim.bench.contenders import MODES, gradients_of, in_mindspore, parameters_of
from ms_optim.bench.measure import in_mode
from ms_optim.bench.timing import Contender, in_turns

LAYER = ((3, 1), (1, 1), (4, 1), (1, 4))  # In widths.
CHECKED_STEPS = 5
FLOAT32 = "torch, float32"
Arrays = list[np.ndarray]
Entrant = tuple[Contender, Callable[[], Arrays]]  # With a way to read its weights.


def ours(
    weights: Arrays, gradients: Arrays, mode: str, kind: type = ms_optim.Muon, **options: object
) -> Entrant:
    params = parameters_of([each.copy() for each in weights])
    optimizer = kind(params, backend="fused", **options)
    contender = in_mindspore(optimizer, gradients_of(gradients, mode), mode)
    return contender, lambda: [each.asnumpy() for each in params]


def theirs(weights: Arrays, gradients: Arrays, cast: Callable) -> Entrant:
    params = [torch.nn.Parameter(torch.tensor(each)) for each in weights]
    for param, gradient in zip(params, gradients):
        param.grad = torch.tensor(gradient)
    optimizer = torch.optim.Muon(params)

    def step() -> None:
        with mock.patch.object(torch.Tensor, "bfloat16", cast):
            optimizer.step()

    return Contender(step), lambda: [each.detach().numpy() for each in params]


def require_agreement(entrants: dict[str, Entrant], start: Arrays) -> None:
    moves = {}
    for name, (contender, weights) in entrants.items():
        contender.seconds_per_step(CHECKED_STEPS)
        moves[name] = np.concatenate([(new - old).ravel() for new, old in zip(weights(), start)])
        error = np.linalg.norm(moves[name] - moves[FLOAT32]) / np.linalg.norm(moves[FLOAT32])
        if not error < 0.05:  # bfloat16 keeps 8 bits through fifteen products.
            raise SystemExit(f"{name} moved the weights {error:.1%} away from where torch did")


def compare(width: int, layers: int, rounds: int, mode: str, casts: dict[str, Callable]) -> None:
    shapes = [(rows * width, columns * width) for rows, columns in LAYER] * layers
    random = np.random.default_rng(0)
    weights, gradients = (
        [0.02 * random.standard_normal(shape, np.float32) for shape in shapes] for _ in range(2)
    )
    entrants = {name: theirs(weights, gradients, cast) for name, cast in casts.items()}
    entrants["ours"] = ours(weights, gradients, mode)
    require_agreement(entrants, weights)
    contenders = {name: contender for name, (contender, _) in entrants.items()}
    contenders["accumulating"] = ours(weights, gradients, mode, accumulate=10**9)[0]
    contenders["AdamW"] = ours(weights, gradients, mode, ms_optim.AdamW)[0]
    times = in_turns(contenders, rounds)
    cells = " | ".join(f"{times.milliseconds(name):.1f}" for name in contenders)
    print(f"| {width} | {mode} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--float32-only", action="store_true")
    arguments = parser.parse_args()
    if min(*arguments.widths, arguments.layers, arguments.rounds) < 1:
        parser.error(f"every number must be at least 1, got {vars(arguments)}")
    casts = {FLOAT32: torch.Tensor.clone}
    if not arguments.float32_only:
        casts["torch"] = torch.Tensor.bfloat16
    print(f"| Width | Mode | {' | '.join(casts)} | Ours, ms | Accumulating | AdamW |")
    print("|---" * (5 + len(casts)) + "|")
    for width in arguments.widths:
        for mode in MODES:
            with in_mode(mode):
                compare(width, arguments.layers, arguments.rounds, mode, casts)


if __name__ == "__main__":
    main()
