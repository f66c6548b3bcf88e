"""Turns numeric settings into traced values, and keeps `learning_rate` in touch with them.

A group's rate is its number, or its schedule times a factor of its own. With coupled rates,
`learning_rate` is the one number that callbacks read and set, and setting it scales every group's
rate, scheduled or not, by the factor that it moved by.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ms_optim.compiler.program import Scalar, Store, store
from ms_optim.compiler.spec import Fed, Live, LiveList, Number, first_value
from ms_optim.language import host
from ms_optim.language.formats import rounded
from ms_optim.language.functions import F
from ms_optim.language.nodes import Level, Shape, Slot, node
from ms_optim.language.symbols import Symbol, Value, as_node, read
from ms_optim.protocols import Cell
from ms_optim.schedules.base import Schedule

RATE, FACTOR = "learning_rate", "scheduled_rate_factor"


def of_group(name: str, group: int | None) -> str:
    """The name of a group's own scalar. None stands for the optimizer."""
    return name if group is None else f"{name}_group_{group}"


def coupling(is_scheduled: bool) -> tuple[str, ...]:
    """The names of the rate that callbacks see, of what it would be without them, and of their
    factor so far. A stock checkpoint keeps a whole list of rates under the plain name.
    """
    return tuple("scheduled_" * is_scheduled + n for n in (RATE, "rate_reference", "rate_scale"))


def _scale(shown: Symbol, reference: Symbol, kept: Symbol) -> Symbol:
    was_set = shown != rounded(reference * kept, "float32")
    return F.where(was_set & (reference != 0), shown / reference, kept)


def scale_in(scalars: Mapping[str, float]) -> float:
    """The callbacks' factor, from the values of an optimizer's scalars."""
    for names in map(coupling, (True, False)):
        if all(name in scalars for name in names):
            symbols = [read(Slot(name, Level.STEP)) for name in names]
            given = {each.node: np.array(scalars[name]) for each, name in zip(symbols, names)}
            return float(host.evaluate(_scale(*symbols).node, given))
    return 1.0


class Numbers:
    """Collects the scalars that a step needs while it is traced."""

    def __init__(self, rate: Number, is_coupled: bool, is_float64: bool = False) -> None:
        self._is_float64 = is_float64
        self.scalars: dict[str, Scalar] = {}
        self.fed: dict[Cell, Slot] = {}
        self.step = self.scalar("global_step", "int32", shape=(1,))
        self._rate, self._is_scheduled = rate, not isinstance(rate, float)
        self._coupling: list[Symbol] = []
        self._scale: Value = 1.0
        if is_coupled:
            firsts = [("float32", first_value(rate))] * 2 + [("float64", 1)]
            names = coupling(self._is_scheduled)
            self._coupling = [self.scalar(name, *first) for name, first in zip(names, firsts)]
            self._scale = _scale(*self._coupling)

    def scalar(
        self,
        name: str,
        dtype: str,
        first: float | np.ndarray = 0,
        is_saved: bool = True,
        shape: Shape = (),
    ) -> Symbol:
        """The one of that name, declared now unless it exists."""
        declared = Scalar(Slot(name, Level.STEP, dtype), first, is_saved, shape)
        return read(self.scalars.setdefault(name, declared).slot)

    def element(self, name: str, first: np.ndarray, index: Value, is_saved: bool) -> Symbol:
        """One of the values of a float32 vector."""
        slot = self.scalar(name, "float32", first, is_saved, first.shape).node.attr
        return Symbol(node("element", as_node(index), attr=slot))

    def traced(self, number: Number, ahead: int = 0) -> Symbol:
        """Its value at the current step, or that many later."""
        step = self.step + ahead if ahead else self.step
        if isinstance(number, Live):
            return self._live(number)
        if isinstance(number, LiveList):  # Loggers ask for step -1, and stock lists give the last.
            last = len(number.values) - 1
            index = F.where(step < 0, last, F.minimum(step, last))
            return self.element(number.name, number.values, index, is_saved=True)
        if isinstance(number, Fed):  # It may fail past its end, so it never looks ahead.
            if number.cell not in self.fed:
                value = self.scalar(f"cell{len(self.fed)}", "float32", number.first, False)
                self.fed[number.cell] = value.node.attr
            return read(self.fed[number.cell])
        return number(step) if isinstance(number, Schedule) else Symbol(as_node(number))

    def _live(self, number: Live) -> Symbol:
        """float64 weights get all digits of the given number, until another is assigned."""
        held = self.scalar(number.name, number.dtype, number.first)
        if not self._is_float64:
            return held
        return F.where(held == float(np.array(number.first, number.dtype)), number.first, held)

    def _unscaled(self, rate: Number, group: int | None, ahead: int = 0) -> Symbol:
        if isinstance(rate, Live):
            return self.traced(rate)
        return self.traced(rate, ahead) * self.scalar(of_group(FACTOR, group), "float64", 1)

    def rate(self, own: Number | None = None, group: int | None = None) -> Symbol:
        """Of a group with a rate of its `own`, or with the optimizer's."""
        if own is not None:
            return self._unscaled(own, group) * self._scale
        if self._is_scheduled:
            return self._unscaled(self._rate, None) * self._scale
        return self._live(Live(RATE, first_value(self._rate)))

    def rate_stores(self, applies: Symbol) -> list[Store]:
        if not self._coupling:
            return []
        shown, reference, kept = self._coupling
        values = [(kept, self._scale)]
        if self._is_scheduled:
            ahead = rounded(self._unscaled(self._rate, None, ahead=1), "float32")
            values += [(reference, ahead), (shown, ahead * self._scale)]
        return [store(target, value, applies) for target, value in values]
