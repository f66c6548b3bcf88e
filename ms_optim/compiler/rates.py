"""Turns numeric settings into traced values.

A group's rate is its number or its schedule, times the optimizer's `rate_scale`. A plateau lowers
a number where it lies, and a schedule through a factor that it has for that purpose.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ms_optim.compiler.program import Scalar
from ms_optim.compiler.spec import Bounded, Fed, Live, LiveList, Number
from ms_optim.language.functions import F
from ms_optim.language.nodes import Level, Shape, Slot, node
from ms_optim.language.symbols import Symbol, Value, as_node, read
from ms_optim.protocols import Cell
from ms_optim.schedules.base import Schedule

RATE, FACTOR, SCALE = "learning_rate", "scheduled_rate_factor", "rate_scale"


def of_group(name: str, group: int | None) -> str:
    """Return the name of a group's own scalar. None stands for the optimizer."""
    return name if group is None else f"{name}_group_{group}"


def element_of(vector: Slot, index: Value) -> Symbol:
    """Read one value of a step-wide vector."""
    return Symbol(node("element", as_node(index), attr=vector))


class Numbers:
    """Collects the scalars that a step needs while it is traced."""

    def __init__(self, is_float64: bool) -> None:
        self._is_float64 = is_float64
        self.scalars: dict[str, Scalar] = {}
        self.fed: dict[Cell, Slot] = {}
        self.step = self.scalar("global_step", "int32", shape=(1,))
        self.rate_scale = self.scalar(SCALE, "float64", 1)

    def scalar(
        self,
        name: str,
        dtype: str,
        first: float | np.ndarray = 0,
        is_saved: bool = True,
        shape: Shape = (),
    ) -> Symbol:
        """Read the scalar of that name, and declare it if it is new."""
        declared = Scalar(Slot(name, Level.STEP, dtype), first, is_saved, shape)
        return read(self.scalars.setdefault(name, declared).slot)

    def element(self, name: str, first: np.ndarray, index: Symbol | int, is_saved: bool) -> Symbol:
        """Read one value of a float32 vector."""
        slot = self.scalar(name, "float32", first, is_saved, first.shape).node.attr
        return element_of(slot, index)

    def vector(self, name: str, size: int, is_saved: bool) -> Slot:
        """Declare a float64 vector that starts as zeros."""
        return self.scalar(name, "float64", 0, is_saved, (size,)).node.attr

    def traced(self, number: Number) -> Symbol:
        """Return a setting's value at the current step."""
        step = self.step
        if isinstance(number, Bounded):
            value = self.traced(number.schedule)
            if number.low > -math.inf:
                value = F.where(value >= number.low, value, number.low)  # NaN is below it too.
            return F.minimum(value, number.high) if number.high < math.inf else value
        if isinstance(number, Live):
            return self._live(number)
        if isinstance(number, LiveList):  # Loggers ask for step -1, and stock lists give the last.
            last = len(number.values) - 1
            index = F.where(step < 0, last, F.minimum(step, last))
            return self.element(number.name, number.values, index, is_saved=True)
        if isinstance(number, Fed):
            if number.cell not in self.fed:
                value = self.scalar(f"cell{len(self.fed)}", "float32", number.first, False)
                self.fed[number.cell] = value.node.attr
            return read(self.fed[number.cell])
        return number(step) if isinstance(number, Schedule) else Symbol(as_node(number))

    def _live(self, number: Live) -> Symbol:
        """float64 weights get all digits of the given number, until another is assigned."""
        held = self.scalar(number.name, number.dtype, number.first)
        if number.is_set_by_python:
            self.scalars[number.name] = replace(self.scalars[number.name], is_set_by_python=True)
        if not self._is_float64:
            return held
        return F.where(held == float(np.array(number.first, number.dtype)), number.first, held)

    def rate(self, number: Number, group: int | None) -> Symbol:
        """Return a group's rate, or with None the optimizer's, before `rate_scale`."""
        if isinstance(number, Live):
            return self.traced(number)
        return self.traced(number) * self.scalar(of_group(FACTOR, group), "float64", 1)
