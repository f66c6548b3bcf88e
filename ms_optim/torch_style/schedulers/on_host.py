"""Runs a scheduler's arithmetic on Python's floats, whether it is stepped in a graph or not."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import SupportsFloat

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ms_optim.engine.callbacks import python_op
from ms_optim.state.numbers import Numbers, as_float

_serial = itertools.count()


def counter(name: str, value: float) -> ms.Parameter:
    """Make a Parameter that counts exactly up to 2^53. Graphs tell Parameters apart by name."""
    held = ms.Tensor(float(value), ms.float64)
    return ms.common.Parameter(held, f"{name}_{next(_serial)}", requires_grad=False)


class OnHost(nn.Cell):
    """Calls `method(*numbers)` after `read(rates, is_in_graph)`, both with floats.

    In a graph neither may touch a Tensor, and the result is padded to the length of the inputs.
    """

    def __init__(
        self,
        read: Callable[[list[float], bool], None],
        method: Callable[..., Sequence[float]],
    ) -> None:
        super().__init__(auto_prefix=False)
        self._read, self._method = read, method
        self.op = python_op(self._in_a_graph, _of_first, _of_first, ordered=True)

    def construct(self, rates: Sequence[ms.Parameter], numbers: Numbers) -> Numbers:
        wide = tuple([_wide(each) for each in tuple(numbers) + tuple(rates)])
        return ops.unstack(self.op(ops.stack(wide), ms.Tensor(len(numbers), ms.int32)))

    def __call__(self, rates: Sequence[ms.Parameter], numbers: Numbers) -> Numbers:
        self._read(list(map(as_float, rates)), False)
        return self._method(*map(as_float, numbers))

    def _in_a_graph(self, given: np.ndarray, count: np.ndarray) -> np.ndarray:
        self._read(given[int(count) :].tolist(), True)
        result = np.array(self._method(*given[: int(count)].tolist()), np.float64)
        return np.pad(result, (0, given.size - result.size))


def without_tensors(function: Callable[[int], SupportsFloat], argument: int) -> float:
    """Call a user's function while a graph runs. A Tensor would wait for that graph for ever."""

    def watch(frame: FrameType, event: str, _: object) -> None:
        if frame.f_globals.get("__name__", "").startswith("mindspore."):
            raise RuntimeError(
                "a scheduler that steps in a graph cannot run MindSpore's code in this function; "
                "write it with `math`, or call scheduler.step() outside the graph"
            )

    earlier = sys.getprofile()
    sys.setprofile(watch)
    try:
        return float(function(argument))
    finally:
        sys.setprofile(earlier)


def _wide(number: ms.Tensor | float) -> ms.Tensor:
    if isinstance(number, ms.Tensor):
        return ops.cast(number, ms.float64).reshape(())
    return ops.scalar_to_tensor(number, ms.float64)


def _of_first(given: object, count: object) -> object:
    return given
