"""The step-wide numbers of an optimizer: counters, rates, the loss scale. Each is a Parameter."""

from __future__ import annotations

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.language import nodes
from ms_optim.language.nodes import Level, Node, Slot
from ms_optim.language.symbols import Symbol


class Scalars:
    def __init__(self) -> None:
        self.parameters: dict[Slot, ms.Parameter] = {}
        self.saved: dict[str, ms.Parameter] = {}  # Those in checkpoints, by name.
        self.initial: dict[str, np.ndarray] = {}
        self._slots: dict[str, Slot] = {}

    def declare(
        self,
        name: str,
        dtype: str,
        value: float = 0,
        *,
        saved: bool = True,
        shape: tuple[int, ...] = (),
    ) -> Symbol:
        """The scalar of that name, made now unless it exists."""
        if name not in self._slots:
            slot = self._slots[name] = Slot(name, Level.STEP, dtype)
            self.initial[name] = np.full(shape, value, memory.held_as(dtype))
            array = self.initial[name].copy()
            if saved:
                self.parameters[slot] = self.saved[name] = memory.parameter_over(array, name)
            else:
                self.parameters[slot] = memory.buffer(array)
        return Symbol(nodes.load(self._slots[name]))

    def __getitem__(self, name: str) -> ms.Parameter:
        return self.parameters[self._slots[name]]

    def __contains__(self, name: str) -> bool:
        return name in self._slots

    def of(self, symbol: Symbol) -> ms.Parameter:
        return self.parameters[symbol.node.attr]

    def now(self) -> dict[Node, float]:
        """Their values, read back for use on the host."""
        return {
            nodes.load(slot): float(parameter.asnumpy().reshape(()))
            for slot, parameter in self.parameters.items()
        }
