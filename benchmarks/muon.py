"""The time of a Muon step: ours beside `torch.optim.Muon`, and its distance from float64.

    python benchmarks/muon.py [--widths 768] [--rounds 7] [--bfloat16]

A layer has GPT-2's matrices: one for queries, keys and values, one for the attention's output, and
an MLP of four times the width. Nine small matrices show what a step costs beside its products. All
contenders get the same weights and gradients, and must agree. They take turns, and the median
round counts.

Torch iterates in bfloat16 and ours in float32; "torch, float32" is torch without its one cast.
`--bfloat16` adds torch as it is, which takes minutes on a processor without such instructions.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from unittest import mock

import mindspore as ms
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
Shapes = list[tuple[int, int]]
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


def compare(title: str, shapes: Shapes, rounds: int, mode: str, casts: dict[str, Callable]) -> None:
    random = np.random.default_rng(0)
    weights, gradients = (
        [0.02 * random.standard_normal(shape, np.float32) for shape in shapes] for _ in range(2)
    )
    entrants = {name: theirs(weights, gradients, cast) for name, cast in casts.items()}
    entrants["ours"] = ours(weights, gradients, mode)
    require_agreement(entrants, weights)
    contenders = {name: contender for name, (contender, _) in entrants.items()}
    contenders["cubic"] = ours(weights, gradients, mode, ns_coefficients="cubic")[0]
    contenders["NorMuon"] = ours(weights, gradients, mode, ms_optim.NorMuon)[0]
    times = in_turns(contenders, rounds)
    cells = " | ".join(f"{times.milliseconds(name):.1f}" for name in contenders)
    ratio = times.ratio(FLOAT32, "ours")
    print(f"| {title} | {mode} | {cells} | {ratio:.2f} |", flush=True)


def greatest_error(shapes: Shapes) -> float:
    """Of one step on constant and rank-one gradients, and on singular values of 1 / k."""
    random, errors = np.random.default_rng(0), []
    for shape in set(shapes):
        left, right = (np.linalg.qr(random.normal(size=(side, min(shape))))[0] for side in shape)
        decaying = left / np.arange(1, min(shape) + 1) @ right.T
        for exact in (np.full(shape, 0.37), np.outer(left[:, 0], right[:, 0]), decaying):
            gradient, moves = exact.astype(np.float32), []
            for dtype in (np.float32, np.float64):
                [weight] = parameters_of([np.zeros(shape, dtype)])
                ms_optim.Muon([weight], backend="fused")([ms.Tensor(gradient.astype(dtype))])
                moves.append(weight.asnumpy())
            errors.append(np.linalg.norm(moves[0] - moves[1]) / np.linalg.norm(moves[1]))
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--widths", type=int, nargs="+", default=[768])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--bfloat16", action="store_true")
    arguments = parser.parse_args()
    if min(*arguments.widths, arguments.rounds) < 1:
        parser.error(f"every number must be at least 1, got {vars(arguments)}")
    casts = {FLOAT32: torch.Tensor.clone}
    if arguments.bfloat16:
        casts["torch"] = torch.Tensor.bfloat16
    workloads = {"Nine of 128 by 256": [(128, 256)] * 9}
    for width in arguments.widths:
        layer = [(rows * width, columns * width) for rows, columns in LAYER]
        workloads[f"A layer of width {width}"] = layer
    print(f"| Matrices | Mode | {' | '.join(casts)} | Ours, ms | Cubic | NorMuon | Times as fast |")
    print("|---" * (6 + len(casts)) + "|")
    for title, shapes in workloads.items():
        for mode in MODES:
            with in_mode(mode):
                compare(title, shapes, arguments.rounds, mode, casts)
    for title, shapes in workloads.items():
        print(f"{title}: at most {greatest_error(shapes):.1e} from float64", flush=True)


if __name__ == "__main__":
    main()
