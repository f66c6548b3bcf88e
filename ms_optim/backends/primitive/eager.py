"""Runs a step of ops from Python. It is a graph there too: op by op is many times slower."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence

import mindspore as ms

from ms_optim._mindspore import address_of, forget_jitted, without_gradients
from ms_optim.backends import memory, transfer
from ms_optim.backends.generated import EagerCell, OwnGraph
from ms_optim.backends.gradients import Checked, GradientChecker

_MOST_COMPILES = 2  # For memory that has moved. A script that moves it often gets an `OwnGraph`.


class _Jitted(OwnGraph):
    """Does not wait for the device, but goes on using the memory that it was compiled with."""

    @ms.jit
    def construct(self, present: object, *gradients: object) -> object:
        return self.body(gradients, present)

    def __call__(self, gradients: Sequence[object], present: object) -> object:
        return self.construct(present, *gradients)

    def __del__(self) -> None:
        forget_jitted(self)  # Or its graphs would hold the state for ever.
        super().__del__()


class EagerStep:
    """Calls `body` with checked gradients. The user may move the weights and `scalars`."""

    def __init__(
        self, body: EagerCell, checker: GradientChecker, scalars: Sequence[ms.Parameter]
    ) -> None:
        self._body, self._weights, self._shapes = body, checker.weights, checker.shapes
        self._held = (*checker.weights, *scalars)
        self._compiles, self._addresses = 0, list[int]()

    def __call__(self, gradients: Checked, present: ms.Tensor) -> None:
        if list(map(address_of, self._held)) != self._addresses:
            self._follow_memory()
        filled = [
            _zeros(shape, weight.dtype) if gradient is None else self._own(gradient)
            for weight, shape, gradient in zip(self._weights, self._shapes, gradients)
        ]
        with without_gradients():
            self._graph(filled, present)

    def _follow_memory(self) -> None:
        for each in self._held:  # The first run would move it.
            transfer.to_device(each)
        self._addresses = list(map(address_of, self._held))
        spans = zip(self._addresses, self._weights)
        self._spans = sorted((address, each.nbytes) for address, each in spans if each.size)
        if self._compiles <= _MOST_COMPILES:
            kind = _Jitted if self._compiles < _MOST_COMPILES else OwnGraph
            self._graph, self._compiles = kind(self._body), self._compiles + 1

    def _own(self, gradient: ms.Tensor) -> ms.Tensor:
        """Copy one that lies in a weight, which an earlier op of the step may update."""
        address = address_of(gradient)
        if before := bisect.bisect(self._spans, (address, math.inf)):
            start, size = self._spans[before - 1]
            if 0 < start <= address < start + size:
                return ms.Tensor.from_numpy(gradient.asnumpy().copy())
        # A graph is compiled anew for each Parameter that it is given.
        return ms.Tensor(gradient) if isinstance(gradient, ms.common.Parameter) else gradient


def _zeros(shape: tuple[int, ...], dtype: ms.dtype) -> ms.Tensor:
    return ms.Tensor.from_numpy(memory.zeros(shape, memory.DTYPE_NAMES[dtype]))
