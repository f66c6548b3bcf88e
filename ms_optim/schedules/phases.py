"""Schedules that rise to a peak, and then fall."""

from __future__ import annotations

import itertools

from ms_optim.language.functions import Functions
from ms_optim.language.symbols import Symbol, Value
from ms_optim.schedules.base import Named, Schedule
from ms_optim.schedules.ramps import SHAPES, ramp, warmed_up
from ms_optim.support.scalars import choice, count, flag, number


def warmup_cosine(
    peak: float,
    warmup_steps: int,
    total_steps: int,
    start: float = 0.0,
    end: float = 0.0,
    hold_steps: int = 0,
) -> Schedule:
    """A straight line up to `peak`, an optional hold, then half a cosine down to `end`.

    Args:
        peak: The value at step `warmup_steps`.
        warmup_steps: 0 starts at the peak.
        total_steps: The step at which the value is `end`, which then holds. It counts the
            warm-up and the hold; if they leave no time, the value drops right after it.
        start: The value at step 0.
        end: The last value.
        hold_steps: How long the peak lasts.

    Examples:
        >>> rate = ms_optim.schedules.warmup_cosine(peak=1, warmup_steps=10, total_steps=110)
        >>> print(rate([0, 5, 10, 60, 110]).round(3))
        [0.  0.5 1.  0.5 0. ]
    """
    peak, start, end = number("peak", peak), number("start", start), number("end", end)
    warmup_steps, hold_steps = count("warmup_steps", warmup_steps), count("hold_steps", hold_steps)
    total_steps = count("total_steps", total_steps)
    if warmup_steps > total_steps:
        raise ValueError(
            f"warmup_steps must not exceed total_steps, got {warmup_steps} and {total_steps}"
        )
    last_at_peak = min(warmup_steps + hold_steps, total_steps)
    fall_steps = max(total_steps - last_at_peak, 1)

    def formula(F: Functions, step: Symbol) -> Value:
        falling = ramp(F, step - last_at_peak, fall_steps, peak, end, SHAPES["cosine"])
        return warmed_up(F, step, warmup_steps, start, peak, falling)

    return Named(formula, warmup_cosine, locals())


def warmup_stable_decay(
    peak: float,
    warmup_steps: int,
    total_steps: int,
    decay_steps: int,
    start: float = 0.0,
    end: float = 0.0,
    shape: str = "linear",
) -> Schedule:
    """A straight line up to `peak`, which holds until a last, short fall to `end`.

    Hu et al., "MiniCPM: unveiling the potential of small language models" (2024).

    Args:
        peak: The value from step `warmup_steps` to step `total_steps - decay_steps`.
        warmup_steps: 0 starts at the peak.
        total_steps: The step at which the value is `end`, which then holds.
        decay_steps: How long the fall takes.
        start: The value at step 0.
        end: The last value.
        shape: Of the fall: `"linear"`, `"cosine"`, or `"sqrt"` for `1 - sqrt(x)`.

    Examples:
        >>> rate = ms_optim.schedules.warmup_stable_decay(1, 10, total_steps=100, decay_steps=20)
        >>> print(rate([5, 10, 80, 90, 100]).round(3))
        [0.5 1.  1.  0.5 0. ]
    """
    peak, start, end = number("peak", peak), number("start", start), number("end", end)
    warmup_steps = count("warmup_steps", warmup_steps)
    total_steps = count("total_steps", total_steps)
    decay_steps, shape = count("decay_steps", decay_steps, 1), choice("shape", shape, SHAPES)
    if warmup_steps + decay_steps > total_steps:
        raise ValueError(
            "warmup_steps + decay_steps must not exceed total_steps, "
            f"got {warmup_steps} + {decay_steps} and {total_steps}"
        )

    def formula(F: Functions, step: Symbol) -> Value:
        falling = ramp(F, step - (total_steps - decay_steps), decay_steps, peak, end, SHAPES[shape])
        return warmed_up(F, step, warmup_steps, start, peak, falling)

    return Named(formula, warmup_stable_decay, locals())


def inverse_sqrt(
    peak: float, warmup_steps: int, start: float = 0.0, timescale: float | None = None
) -> Schedule:
    """A straight line up to `peak`, then a fall as the inverse square root of the step.

        value = peak / sqrt(1 + (step - warmup_steps) / timescale)

    Vaswani et al., "Attention is all you need" (2017).

    Args:
        peak: The value at step `warmup_steps`.
        warmup_steps: 0 starts at the peak, and needs a `timescale`.
        start: The value at step 0.
        timescale: `warmup_steps` by default, which gives the paper's schedule.

    Examples:
        >>> rate = ms_optim.schedules.inverse_sqrt(peak=1, warmup_steps=100)
        >>> print(rate([50, 100, 400]).round(3))
        [0.5 1.  0.5]
    """
    peak, start = number("peak", peak), number("start", start)
    warmup_steps = count("warmup_steps", warmup_steps)
    if timescale is None and warmup_steps == 0:
        raise ValueError("with warmup_steps=0, timescale must be given")
    timescale = number("timescale", warmup_steps if timescale is None else timescale, 1)

    def formula(F: Functions, step: Symbol) -> Value:
        falling = peak / F.sqrt(1 + F.maximum(step - warmup_steps, 0) / timescale)
        return warmed_up(F, step, warmup_steps, start, peak, falling)

    return Named(formula, inverse_sqrt, locals())


def one_cycle(
    peak: float,
    total_steps: int,
    rise_fraction: float = 0.3,
    start: float | None = None,
    end: float | None = None,
    shape: str = "cosine",
    three_phase: bool = False,
) -> Schedule:
    """Up from `start` to `peak` and down to `end`, step for step as torch's `OneCycleLR`.

    Smith and Topin, "Super-convergence: very fast training of neural networks using large
    learning rates" (2017).

    Args:
        peak: The value at step `rise_fraction * total_steps - 1`.
        total_steps: The number of updates. The last of them uses `end`, which then holds.
        rise_fraction: The share of the run that leads to the peak.
        start: `peak / 25` by default. For momentum it lies above `peak`.
        end: `start / 1e4` by default.
        shape: Of each phase: `"cosine"`, `"linear"` or `"sqrt"`.
        three_phase: Return to `start` as fast as the value rose, and only then go to `end`.

    Examples:
        >>> rate = ms_optim.schedules.one_cycle(peak=1, total_steps=100)
        >>> print(rate([0, 29, 99]).round(3))
        [0.04 1.   0.  ]
    """
    peak, total_steps = number("peak", peak), count("total_steps", total_steps, 1)
    start = peak / 25 if start is None else number("start", start)
    end = start / 1e4 if end is None else number("end", end)
    shape, three_phase = choice("shape", shape, SHAPES), flag("three_phase", three_phase)
    rise_fraction = number("rise_fraction", rise_fraction, 0, 0.5 if three_phase else 1)
    top = rise_fraction * total_steps - 1
    corners = [(0.0, start), (top, peak), *[(2 * top, start)] * three_phase, (total_steps - 1, end)]

    def formula(F: Functions, step: Symbol) -> Value:
        value: Value = start
        for (begin, first), (finish, last) in itertools.pairwise(corners):
            phase = ramp(F, step - begin, finish - begin, first, last, SHAPES[shape])
            value = F.where(step >= begin, phase, value)
        return value

    return Named(formula, one_cycle, locals())
