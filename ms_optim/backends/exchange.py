"""Collectives that every rank makes, and makes in one order, although their graphs differ.

A graph drops a call whose result it does not use, and orders the rest as it likes. It does neither
to assignments, so each collective is tied between two of them.
"""

from __future__ import annotations

import functools

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell


@functools.cache
def _token() -> ms.Parameter:
    return memory.buffer(np.zeros(1, np.float32))


class Fence(EagerCell):
    """`fence(values)` computes them before any later fence. What depends on its result follows."""

    def __init__(self) -> None:
        super().__init__(token=_token(), zero=ms.Tensor(np.zeros(1, np.float32)))

    def construct(self, values: object) -> ms.Tensor:
        return ops.assign(self.token, ops.depend(self.zero, values))


class OrderedAllGather(EagerCell):
    """Every rank's vector, joined in the order of the ranks."""

    def __init__(self) -> None:
        super().__init__(fence=Fence(), op=ops.AllGather())

    def construct(self, message: ms.Tensor) -> ms.Tensor:
        received = self.op(ops.depend(message, self.fence(message)))
        return ops.depend(received, self.fence(received))

    def __call__(self, message: ms.Tensor) -> ms.Tensor:
        return self.op(message)
