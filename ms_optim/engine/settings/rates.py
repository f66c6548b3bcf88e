"""Turns numeric settings into traced values, and keeps `learning_rate` in touch with them.

`learning_rate` is the one number that callbacks read and set. Setting it scales every group's
rate, scheduled or not, by the factor that it moved by.
"""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim.backends.memory import to_numpy
from ms_optim.backends.program import Store
from ms_optim.engine.settings.groups import Group
from ms_optim.engine.state.scalars import Scalars
from ms_optim.language.formats import rounded
from ms_optim.language.functions import F
from ms_optim.language.symbols import Symbol, as_node
from ms_optim.schedules.base import Schedule


def _value_of_cell(cell: nn.Cell, step: ms.Tensor) -> float:
    return float(to_numpy(cell(step)).reshape(()))


class Rates:
    def __init__(self, scalars: Scalars, step: Symbol, default: Any) -> None:
        self._scalars, self._step, self._default = scalars, step, default
        self.cells: dict[nn.Cell, Symbol] = {}  # Stock schedules, and where their values arrive.
        self.is_scheduled = not isinstance(default, float)
        # A stock checkpoint keeps a whole list of rates under the plain name.
        prefix = "scheduled_" if self.is_scheduled else ""
        first = self._first(default)
        self._shown = scalars.declare(f"{prefix}learning_rate", "float32", first)
        self._reference = scalars.declare(f"{prefix}rate_reference", "float32", first)
        self._kept_scale = scalars.declare(f"{prefix}rate_scale", "float64", 1)
        was_set = self._shown != rounded(self._reference * self._kept_scale, "float32")
        self._scale = F.where(
            was_set & (self._reference != 0), self._shown / self._reference, self._kept_scale
        )

    @property
    def parameter(self) -> ms.Parameter:
        return self._scalars.of(self._shown)

    def traced(self, value: Any) -> Symbol:
        """A number, a schedule or a stock schedule, at the current step."""
        if isinstance(value, Schedule):
            return value(self._step)
        if isinstance(value, nn.Cell):
            if value not in self.cells:
                self.cells[value] = self._scalars.declare(
                    f"cell{len(self.cells)}", "float32", self._first(value), saved=False
                )
            return self.cells[value]
        return Symbol(as_node(value))

    def of_group(self, group: Group) -> Symbol:
        if "lr" not in group.own:
            return self.traced(self._default) * self._scale if self.is_scheduled else self._shown
        rate = group.settings["lr"]
        if isinstance(rate, float):
            return self._scalars.declare(self._name(group), "float32", rate) * self._scale
        return self.traced(rate) * self._scale

    def parameter_of(self, group: Group) -> ms.Parameter | None:
        """The Parameter that sets a group's rate; a group with its own schedule has none."""
        if "lr" not in group.own:
            return self.parameter
        return self._scalars.saved.get(self._name(group))

    def stores(self, applies: Symbol) -> list[Store]:
        values = [(self._kept_scale, self._scale)]
        if self.is_scheduled:
            # A stock schedule may fail past its end, so it shows the rate just used, not the next.
            ahead = (
                self._default(self._step + 1)
                if isinstance(self._default, Schedule)
                else self.traced(self._default)
            )
            reference = rounded(ahead, "float32")
            values += [(self._reference, reference), (self._shown, reference * self._scale)]
        return [Store(target.node.attr, value.node, applies.node) for target, value in values]

    def cells_now(self) -> dict[Any, float]:
        step = self._scalars.of(self._step)
        return {symbol.node: _value_of_cell(cell, step) for cell, symbol in self.cells.items()}

    @staticmethod
    def _name(group: Group) -> str:
        return f"learning_rate_group_{group.number}"

    @staticmethod
    def _first(value: Any) -> float:
        if isinstance(value, nn.Cell):
            return _value_of_cell(value, ms.Tensor(np.zeros(1, np.int32)))
        return value(0) if isinstance(value, Schedule) else value
