"""The speed figures of docs/performance.md that `ms-optim bench` does not give.

Usage: python benchmarks/step.py [options] [growth] [first-step] [training] [--device GPU]
Each figure is a ratio between contenders that take turns in this one process.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import nn

import ms_optim
from ms_optim import schedules
from ms_optim.bench import workloads
from ms_optim.bench.contenders import (
    MODES,
    gradients_of,
    in_mindspore,
    our_optimizer,
    parameters_of,
    wait_for_mindspore,
)
from ms_optim.bench.limit import EmptyUpdate
from ms_optim.bench.measure import empty_cache, first_steps, in_mode
from ms_optim.bench.timing import Contender, Times, in_turns

ROUNDS = 15
OPTIONS = {
    "resnet50": {
        "AdamW": ("AdamW", {}),
        "clipped, dynamic scale": (
            "AdamW",
            {"clip_norm": 1.0, "loss_scale": ms_optim.DynamicLossScale()},
        ),
        "statistics": ("AdamW", {"statistics": True}),
        "Lamb": ("Lamb", {}),
        "bfloat16 state": ("AdamW", {"state_dtype": "bfloat16"}),
        "int8 state": ("AdamW", {"state_dtype": "int8"}),
    },
    "small": {
        "AdamW": ("AdamW", {}),
        "scheduled rate": ("AdamW", {"learning_rate": schedules.warmup_cosine(1e-3, 100, 10**5)}),
    },
}


def tensors(shapes: list, mode: str) -> tuple[ms.ParameterTuple, Sequence[ms.Tensor]]:
    weights, gradients = (workloads.arrays(shapes, seed) for seed in (0, 1))
    return parameters_of(weights), gradients_of(gradients, mode)


def report(title: str, times: Times) -> None:
    print(title)
    for name in times.seconds:
        ratio = times.ratio(name, next(iter(times.seconds)))
        print(f"  {name:32}{times.milliseconds(name):9.2f} ms  {ratio:6.2f}x", flush=True)


def first_step(name: str, shapes: list, mode: str, **options: object) -> tuple[Contender, float]:
    with empty_cache():
        contender, _, seconds, _ = first_steps(name, *tensors(shapes, mode), mode, **options)
    return contender, seconds


def options(mode: str) -> None:
    for workload, cases in OPTIONS.items():
        # The same tensors for all, since where they lie in memory moves a short step's time.
        weights, gradients = tensors(workloads.WORKLOADS[workload], mode)
        entrants = {
            label: in_mindspore(our_optimizer(name, weights, **given), gradients, mode)
            for label, (name, given) in cases.items()
        }
        report(
            f"{workload}, {mode}", in_turns(entrants, ROUNDS * (3 if workload == "small" else 1))
        )


def growth(mode: str) -> None:
    for cases in (
        {f"{count} tensors of 1,024": [(1024,)] * count for count in (100, 1000)},
        {f"100 tensors of {size:,}": [(size,)] * 100 for size in (100_000, 1_000_000)},
    ):
        built = {label: first_step("AdamW", shapes, mode) for label, shapes in cases.items()}
        report(
            f"AdamW step, {mode}",
            in_turns({label: each[0] for label, each in built.items()}, ROUNDS),
        )
        report(
            f"AdamW first step, {mode}", Times({label: [each[1]] for label, each in built.items()})
        )


def compile_times(mode: str) -> None:
    shapes = [(1024,)] * 1000
    times = {
        backend: [first_step("ASGD", shapes, mode, backend=backend)[1]]
        for backend in ("fused", "primitive")
    }
    report(f"ASGD on 1,000 tensors, first step with an empty cache, {mode}", Times(times))


class NoUpdate(nn.Optimizer):
    """Takes every gradient and does nothing, which leaves the forward and backward pass."""

    def __init__(self, parameters: list[ms.Parameter], rate: float) -> None:
        super().__init__(rate, parameters)
        self.nothing = EmptyUpdate(self.parameters)

    def construct(self, gradients: tuple[ms.Tensor, ...]) -> ms.Tensor:
        return self.nothing(gradients)


def training(mode: str, batch: int = 32, width: int = 2048, layers: int = 6) -> None:
    inputs = ms.Tensor(np.random.default_rng(0).normal(size=(batch, width)).astype(np.float32))

    def whole_step(optimizer: type) -> Contender:
        network = nn.SequentialCell(
            [nn.Dense(width, width, activation="tanh") for _ in range(layers)]
        )
        step = nn.TrainOneStepCell(
            nn.WithLossCell(network, nn.MSELoss()), optimizer(network.trainable_params(), 1e-5)
        )
        return Contender(lambda: step(inputs, inputs), wait_for_mindspore)

    entrants = {
        "ms_optim.AdamWeightDecay": whole_step(ms_optim.AdamWeightDecay),
        "nn.AdamWeightDecay": whole_step(nn.AdamWeightDecay),
        "no update": whole_step(NoUpdate),
    }
    title = (
        f"whole step of an MLP, {layers * (width + 1) * width:,} parameters, batch {batch}, {mode}"
    )
    report(title, in_turns(entrants, 3 * ROUNDS))


PARTS = {"options": options, "growth": growth, "first-step": compile_times, "training": training}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*PARTS, []])
    parser.add_argument("--device", default="CPU", choices=("CPU", "GPU"))
    arguments = parser.parse_args()
    ms.set_device(arguments.device)
    for part in arguments.parts or PARTS:
        for mode in MODES:
            with in_mode(mode):
                PARTS[part](mode)


if __name__ == "__main__":
    main()
