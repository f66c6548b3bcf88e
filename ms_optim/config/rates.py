"""Object Detection's four kinds of learning rate, as schedules."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from ms_optim import schedules
from ms_optim.config.blocks import Block

_DECAYS_SHOWN = 3


@dataclass(frozen=True)
class Rate:
    schedule: schedules.Schedule
    landmarks: dict[int, str]  # The steps at which something happens, and what.


def read_rate(learning_rate: Block) -> Rate:
    kind = learning_rate.chosen()
    return _READERS[kind.name](kind)


def _constant(block: Block) -> Rate:
    return Rate(schedules.constant(block.number("learning_rate")), {})


def _exponential(block: Block) -> Rate:
    period, burnin_steps = block.message.decay_steps, block.message.burnin_steps
    if period == 0:
        raise block.error("decay_steps must be at least 1, got 0", "decay_steps")
    burnin = block.number("burnin_learning_rate")
    schedule = schedules.exponential(
        block.number("initial_learning_rate"),
        period,
        block.number("decay_factor"),
        staircase=block.message.staircase,
        burnin_steps=burnin_steps,
        burnin=burnin if burnin and burnin_steps else None,  # 0 stands for the initial rate.
        floor=block.number("min_learning_rate"),
    )
    landmarks = {burnin_steps: "burn-in ends"} if burnin_steps else {}
    for decays in range(1, _DECAYS_SHOWN + 1):
        landmarks[burnin_steps + decays * period] = f"decay {decays}"
    return Rate(schedule, landmarks)


def _manual(block: Block) -> Rate:
    entries, warmup = block.repeated("schedule"), block.message.warmup
    if not entries:
        raise block.error(f"{block.name} needs at least one schedule {{ step learning_rate }}")
    steps = [entry.message.step for entry in entries]
    for earlier, later in itertools.pairwise(entries):
        if later.message.step <= earlier.message.step:
            raise later.error(
                f"steps must increase, but {later.quoted('step')} follows "
                f"{earlier.quoted('step')} on line {earlier.line_of('step')}",
                "step",
            )
    if warmup and steps[0] == 0:
        raise entries[0].error("warmup needs a first step above 0 to rise towards, got 0", "step")
    values = [block.number("initial_learning_rate")]
    values += [entry.number("learning_rate") for entry in entries]
    landmarks = {step: f"entry {number}" for number, step in enumerate(steps, 1)}
    if warmup:
        landmarks[steps[0]] = "warm-up ends"
    return Rate(schedules.piecewise(steps, values, warmup), landmarks)


def _cosine(block: Block) -> Rate:
    peak, start = block.number("learning_rate_base"), block.number("warmup_learning_rate")
    total, warmup = block.message.total_steps, block.message.warmup_steps
    hold = block.message.hold_base_rate_steps
    if warmup > total:
        raise block.error(
            f"the warm-up is longer than the run: {block.quoted('warmup_steps')} exceeds "
            f"{block.quoted('total_steps')}",
            "warmup_steps",
            "total_steps",
        )
    # Exported files spell 0.0002 as 0.00019999999494757503.
    if warmup > 0 and np.float32(peak) < np.float32(start):
        raise block.error(
            f"the warm-up would go down: {block.quoted('warmup_learning_rate')} exceeds "
            f"{block.quoted('learning_rate_base')}",
            "warmup_learning_rate",
            "learning_rate_base",
        )
    landmarks = {warmup: "warm-up ends"} if warmup else {}
    if warmup + hold >= total:
        landmarks[total + 1] = "drops to 0"
    else:
        if hold:
            landmarks[warmup + hold] = "hold ends"
        landmarks[(warmup + hold + total) // 2] = "half-way down"
        landmarks[total] = "reaches 0"
    return Rate(schedules.warmup_cosine(peak, warmup, total, start, hold_steps=hold), landmarks)


_READERS = {
    "constant_learning_rate": _constant,
    "exponential_decay_learning_rate": _exponential,
    "manual_step_learning_rate": _manual,
    "cosine_decay_learning_rate": _cosine,
}
