"""Schedules made of other schedules."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Real

from ms_optim.language.functions import Functions
from ms_optim.language.symbols import Symbol, Value
from ms_optim.schedules.base import Named, Schedule
from ms_optim.schedules.decays import constant
from ms_optim.support.scalars import boundaries_between, listed, number


def _as_schedule(name: str, value: object) -> Schedule:
    if isinstance(value, Schedule):
        return value
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number or one of ms_optim.schedules, got {value!r}")
    return constant(number(name, value))


def join(schedules: Sequence[Schedule | float], boundaries: Sequence[int]) -> Schedule:
    """One schedule after another.

    Args:
        schedules: Each counts its own steps from 0. A number stands for a constant.
        boundaries: The steps at which the second and later ones begin.

    Examples:
        >>> rate = ms_optim.schedules.join([0.1, ms_optim.schedules.linear(1, 0, 100)], [50])
        >>> print(rate([49, 50, 100]).round(3))
        [0.1 1.  0.5]
    """
    pieces = [
        _as_schedule(f"schedules[{index}]", each)
        for index, each in enumerate(listed("schedules", schedules))
    ]
    boundaries = boundaries_between("schedules", len(pieces), boundaries)

    def formula(F: Functions, step: Symbol) -> Value:
        value = pieces[0](step)
        for boundary, piece in zip(boundaries, pieces[1:]):
            # Every piece is evaluated at every step, and none is defined before its step 0.
            value = F.where(step >= boundary, piece(F.maximum(step - boundary, 0)), value)
        return value

    return Named(formula, join, {"schedules": pieces, "boundaries": boundaries})


def scale(schedule: Schedule | float, factor: Schedule | float) -> Schedule:
    """The product of two schedules.

    Args:
        schedule: A schedule or a number.
        factor: Another one.

    Examples:
        >>> rate = ms_optim.schedules.scale(ms_optim.schedules.linear(1, 0, 100), 10)
        >>> print(rate([0, 50]).round(3))
        [10.  5.]
    """
    first, second = _as_schedule("schedule", schedule), _as_schedule("factor", factor)
    return Named(lambda F, step: first(step) * second(step), scale, locals())
