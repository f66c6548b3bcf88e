"""Turns numeric settings into traced values, and keeps `learning_rate` in touch with them.

`learning_rate` is the one number that callbacks read and set. Setting it scales every group's
rate, scheduled or not, by the factor that it moved by.
"""

from __future__ import annotations

from ms_optim.compiler.program import Scalar, Store, store
from ms_optim.compiler.spec import Fed, Live, Number, first_value
from ms_optim.language.formats import rounded
from ms_optim.language.functions import F
from ms_optim.language.nodes import Level, Shape, Slot
from ms_optim.language.symbols import Symbol, as_node, read
from ms_optim.protocols import Cell
from ms_optim.schedules.base import Schedule


def rate_name(is_scheduled: bool, name: str = "learning_rate") -> str:
    # A stock checkpoint keeps a whole list of rates under the plain name.
    return f"scheduled_{name}" if is_scheduled else name


class Numbers:
    """Collects the scalars that a step needs while it is traced."""

    def __init__(self, rate: Number) -> None:
        self.scalars: dict[str, Scalar] = {}
        self.fed: dict[Cell, Slot] = {}
        self.step = self.scalar("global_step", "int32", shape=(1,))
        self._rate, self._is_scheduled = rate, not isinstance(rate, float)
        self._shown, self._reference = (
            self.scalar(rate_name(self._is_scheduled, name), "float32", first_value(rate))
            for name in ("learning_rate", "rate_reference")
        )
        self._kept_scale = self.scalar(rate_name(self._is_scheduled, "rate_scale"), "float64", 1)
        was_set = self._shown != rounded(self._reference * self._kept_scale, "float32")
        self._scale = F.where(
            was_set & (self._reference != 0), self._shown / self._reference, self._kept_scale
        )

    def scalar(
        self, name: str, dtype: str, first: float = 0, is_saved: bool = True, shape: Shape = ()
    ) -> Symbol:
        """The one of that name, declared now unless it exists."""
        declared = Scalar(Slot(name, Level.STEP, dtype), first, is_saved, shape)
        return read(self.scalars.setdefault(name, declared).slot)

    def traced(self, number: Number) -> Symbol:
        """Its value at the current step."""
        if isinstance(number, Live):
            return self.scalar(number.name, "float32", number.first)
        if isinstance(number, Fed):
            if number.cell not in self.fed:
                value = self.scalar(f"cell{len(self.fed)}", "float32", number.first, False)
                self.fed[number.cell] = value.node.attr
            return read(self.fed[number.cell])
        return number(self.step) if isinstance(number, Schedule) else Symbol(as_node(number))

    def rate(self, own: Number | None) -> Symbol:
        """Of a group with a rate of its `own`, or with the optimizer's."""
        if own is None and not self._is_scheduled:
            return self._shown
        return self.traced(self._rate if own is None else own) * self._scale

    def rate_stores(self, applies: Symbol) -> list[Store]:
        values = [(self._kept_scale, self._scale)]
        if self._is_scheduled:
            # A stock schedule may fail past its end, so it shows the rate just used, not the next.
            rate = self._rate
            ahead = rate(self.step + 1) if isinstance(rate, Schedule) else self.traced(rate)
            reference = rounded(ahead, "float32")
            values += [(self._reference, reference), (self._shown, reference * self._scale)]
        return [store(target, value, applies) for target, value in values]
