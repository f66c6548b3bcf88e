"""Schedules that hold a value, or move it one way."""

from __future__ import annotations

from collections.abc import Sequence

from ms_optim.language.functions import Functions
from ms_optim.language.symbols import Symbol, Value
from ms_optim.schedules.base import Named, Schedule
from ms_optim.schedules.ramps import ramp, warmed_up
from ms_optim.support.scalars import boundaries_between, count, flag, listed, number


def constant(value: float) -> Schedule:
    """The same value at every step.

    Args:
        value: That value.

    Examples:
        >>> rate = ms_optim.schedules.constant(0.1)
        >>> print(rate([0, 1000]).round(3))
        [0.1 0.1]
    """
    value = number("value", value)
    return Named(lambda F, step: value, constant, locals())


def linear(start: float, end: float, steps: int) -> Schedule:
    """A straight line from `start` to `end`, which then holds.

    Args:
        start: The value at step 0.
        end: The value from step `steps` on.
        steps: How long the change takes.

    Examples:
        >>> rate = ms_optim.schedules.linear(start=1, end=0, steps=100)
        >>> print(rate([0, 25, 100, 200]).round(3))
        [1.   0.75 0.   0.  ]
    """
    start, end, steps = number("start", start), number("end", end), count("steps", steps, 1)
    return Named(lambda F, step: ramp(F, step, steps, start, end), linear, locals())


def polynomial(start: float, end: float, steps: int, power: float = 1.0) -> Schedule:
    """A power curve from `start` to `end`, which then holds.

        value = end + (start - end) * (1 - step / steps) ** power

    Args:
        start: The value at step 0.
        end: The value from step `steps` on.
        steps: How long the change takes.
        power: Above 0; 1 gives a straight line.

    Examples:
        >>> rate = ms_optim.schedules.polynomial(start=1, end=0, steps=100, power=2)
        >>> print(rate([0, 50, 100]).round(3))
        [1.   0.25 0.  ]
    """
    start, end, steps = number("start", start), number("end", end), count("steps", steps, 1)
    if number("power", power) <= 0:
        raise ValueError(f"power must be above 0, got {power!r}")

    def formula(F: Functions, step: Symbol) -> Value:
        return ramp(F, step, steps, start, end, lambda F, passed: (1 - passed) ** power)

    return Named(formula, polynomial, locals())


def exponential(
    start: float,
    decay_steps: int,
    factor: float,
    staircase: bool = False,
    burnin_steps: int = 0,
    burnin: float | None = None,
    floor: float = 0.0,
) -> Schedule:
    """Exponential decay, smooth or in stairs.

        value = start * factor ** ((step - burnin_steps) / decay_steps)

    Args:
        start: The value when the decay begins.
        decay_steps: The steps that it takes to shrink by `factor`.
        factor: What the value is multiplied by in that time.
        staircase: Round the exponent down, so that the value drops once in `decay_steps`.
        burnin_steps: The steps before the decay begins.
        burnin: The value during those; `start` by default.
        floor: The least value, during the burn-in too.

    Examples:
        >>> rate = ms_optim.schedules.exponential(1, decay_steps=100, factor=0.5, staircase=True)
        >>> print(rate([0, 99, 100, 200]).round(3))
        [1.   1.   0.5  0.25]
    """
    start, factor = number("start", start, 0), number("factor", factor, 0)
    decay_steps = count("decay_steps", decay_steps, 1)
    burnin_steps = count("burnin_steps", burnin_steps)
    staircase, floor = flag("staircase", staircase), number("floor", floor, 0)
    if burnin is not None and burnin_steps == 0:
        raise ValueError(f"burnin={burnin!r} needs burnin_steps above 0")
    early = start if burnin is None else number("burnin", burnin, 0)

    def formula(F: Functions, step: Symbol) -> Value:
        periods = F.maximum(step - burnin_steps, 0) / decay_steps
        decayed = start * factor ** (F.floor(periods) if staircase else periods)
        return F.maximum(F.where(step < burnin_steps, early, decayed), floor)

    return Named(formula, exponential, locals())


def piecewise(boundaries: Sequence[int], values: Sequence[float], warmup: bool = False) -> Schedule:
    """`values[0]` at first, and `values[i + 1]` from step `boundaries[i]` on.

    Args:
        boundaries: Increasing steps.
        values: One more than there are boundaries. The last one holds for ever.
        warmup: Move in a straight line from the first value to the second.

    Examples:
        >>> rate = ms_optim.schedules.piecewise([100, 200], [1, 0.1, 0.01])
        >>> print(rate([99, 100, 200]).round(3))
        [1.   0.1  0.01]
    """
    values = [number(f"values[{i}]", value) for i, value in enumerate(listed("values", values))]
    boundaries = boundaries_between("values", len(values), boundaries)
    warmup = flag("warmup", warmup)
    if warmup and not (boundaries and boundaries[0] > 0):
        raise ValueError(f"warmup needs a first boundary above 0, got boundaries={boundaries}")
    starts = [0, *boundaries]

    def formula(F: Functions, step: Symbol) -> Value:
        # A binary search, so that a thousand boundaries compile about as fast as three.
        piece: Value = 0
        for bit in reversed(range(len(boundaries).bit_length())):
            later = piece + 2**bit
            piece = F.where(step >= F.lookup(starts, later), later, piece)
        value = F.lookup(values, piece)
        return warmed_up(F, step, boundaries[0], values[0], values[1], value) if warmup else value

    return Named(formula, piecewise, locals())
