"""Schedules that repeat."""

from __future__ import annotations

import math

from ms_optim.language.functions import Functions
from ms_optim.language.symbols import Symbol, Value
from ms_optim.schedules.base import Named, Schedule
from ms_optim.schedules.ramps import SHAPES, ramp
from ms_optim.support.scalars import count, number


def _cycle_at(
    F: Functions, step: Symbol, period: int, growth: float
) -> tuple[Symbol, Symbol, Value]:
    """The number of the cycle that `step` lies in, the steps since it began, and its length."""
    if growth == 1:
        return step // period, step % period, period

    def beginning(cycle: Symbol) -> Symbol:
        return F.floor(period * (growth**cycle - 1) / (growth - 1) + 0.5)

    # At a restart the logarithm may round either way, so it only finds the nearest one.
    nearest = F.floor(F.log(1 + step * (growth - 1) / period) / math.log(growth) + 0.5)
    cycle = F.where(step < beginning(nearest), nearest - 1, nearest)
    return cycle, step - beginning(cycle), beginning(cycle + 1) - beginning(cycle)


def cosine_restarts(
    peak: float, period: int, end: float = 0.0, growth: float = 1.0, cycle_decay: float = 1.0
) -> Schedule:
    """Half a cosine from `peak` towards `end`, again and again.

    Loshchilov and Hutter, "SGDR: stochastic gradient descent with warm restarts" (2017).

    Args:
        peak: The value at step 0.
        period: The length of the first cycle.
        end: What each cycle falls towards.
        growth: How much longer each cycle is than the one before. Restarts are on whole steps.
        cycle_decay: What each restart multiplies the height above `end` by.

    Examples:
        >>> rate = ms_optim.schedules.cosine_restarts(peak=1, period=100, cycle_decay=0.5)
        >>> print(rate([0, 50, 100, 150]).round(3))
        [1.   0.5  0.5  0.25]
    """
    peak, end, period = number("peak", peak), number("end", end), count("period", period, 1)
    growth, cycle_decay = number("growth", growth, 1), number("cycle_decay", cycle_decay, 0, 1)

    def formula(F: Functions, step: Symbol) -> Value:
        cycle, elapsed, length = _cycle_at(F, step, period, growth)
        top = peak if cycle_decay == 1 else end + (peak - end) * cycle_decay**cycle
        return ramp(F, elapsed, length, top, end, SHAPES["cosine"])

    return Named(formula, cosine_restarts, locals())


def cyclic(
    start: float,
    peak: float,
    rise_steps: int,
    fall_steps: int | None = None,
    cycle_decay: float = 1.0,
    step_decay: float = 1.0,
) -> Schedule:
    """Triangles: straight from `start` to `peak` and back, again and again.

    Smith, "Cyclical learning rates for training neural networks" (2017).

    Args:
        start: The value at which each cycle begins.
        peak: The value at step `rise_steps`.
        rise_steps: The length of the way up.
        fall_steps: The length of the way down; `rise_steps` by default.
        cycle_decay: What each cycle multiplies the height by. The paper's "triangular2" is 0.5.
        step_decay: What each step multiplies the height by, as in the paper's "exp_range".

    Examples:
        >>> rate = ms_optim.schedules.cyclic(start=0, peak=1, rise_steps=10)
        >>> print(rate([0, 10, 15, 20, 30]).round(3))
        [0.  1.  0.5 0.  1. ]
    """
    start, peak = number("start", start), number("peak", peak)
    rise_steps = count("rise_steps", rise_steps, 1)
    fall_steps = count("fall_steps", rise_steps if fall_steps is None else fall_steps, 1)
    cycle_decay = number("cycle_decay", cycle_decay, 0, 1)
    step_decay = number("step_decay", step_decay, 0, 1)

    def formula(F: Functions, step: Symbol) -> Value:
        cycle, elapsed, length = _cycle_at(F, step, rise_steps + fall_steps, 1)
        height = F.minimum(elapsed / rise_steps, (length - elapsed) / fall_steps)
        return start + (peak - start) * height * cycle_decay**cycle * step_decay**step

    return Named(formula, cyclic, locals())
