"""The step-wide numbers of an optimizer: counters, rates, the loss scale. Each is a Parameter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.compiler.program import Scalar


class Scalars(dict[str, ms.Parameter]):
    """A step's scalars by name. Those of an `earlier` Engine are reused, since users hold them."""

    def __init__(self, declared: Sequence[Scalar], earlier: Mapping[str, ms.Parameter]) -> None:
        self.initial: dict[str, np.ndarray] = {}  # Of those in checkpoints.
        for scalar in declared:
            name = scalar.slot.name
            first = np.full(scalar.shape, scalar.first, memory.held_as(scalar.slot.dtype))
            if scalar.is_saved:
                self.initial[name] = first.copy()
            if name in earlier and earlier[name].shape == first.shape:
                self[name] = earlier[name]
            else:
                self[name] = (
                    memory.parameter_over(first, name) if scalar.is_saved else memory.buffer(first)
                )

    @property
    def saved(self) -> dict[str, ms.Parameter]:
        return {name: self[name] for name in self.initial}

    @property
    def global_step(self) -> int:
        return int(self["global_step"].asnumpy().item())
