"""A Parameter for state whose size changes from step to step."""

from __future__ import annotations

from collections.abc import Callable

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.language.nodes import Shape
from ms_optim.state.views import SpecialParameter


class VaryingView(SpecialParameter):
    """Shows checkpoints what `read()` gives when they ask. Ops see none of it.

    The array must not be empty, since a checkpoint file cannot hold such a one.
    """

    read: Callable[[], np.ndarray]
    write: Callable[[np.ndarray], None]

    @staticmethod
    def onto(
        name: str, read: Callable[[], np.ndarray], write: Callable[[np.ndarray], None]
    ) -> VaryingView:
        view = memory.parameter_over(np.zeros((), np.float64), name)
        view.__class__ = VaryingView
        view.read, view.write = read, write
        return view

    @property
    def shape(self) -> Shape:
        return self.read().shape

    @property
    def data(self) -> ms.Tensor:
        return ms.Tensor.from_numpy(self.read())

    def asnumpy(self) -> np.ndarray:
        return self.read()

    def get_bytes(self) -> bytes:
        return self.read().tobytes()

    def assign_value(self, value: ms.Tensor) -> VaryingView:
        self.write(memory.to_numpy(value))
        return self
