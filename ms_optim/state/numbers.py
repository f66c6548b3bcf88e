"""Reads and writes scalar Parameters. From Python it runs no op, since that would wake threads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import SupportsFloat

import mindspore as ms
from mindspore import ops

from ms_optim.backends import memory, transfer
from ms_optim.backends.generated import EagerCell

Numbers = Sequence[SupportsFloat]


def as_float(value: object) -> float:
    """Return the one number in a Tensor, an array or a scalar."""
    if isinstance(value, (int, float)):
        return float(value)
    return float(memory.to_numpy(value).item())


class Assign(EagerCell):
    """Writes the first of some numbers or Tensors into scalar Parameters, in a graph too."""

    def construct(self, parameters: Sequence[ms.Parameter], values: Numbers) -> bool:
        for index in range(len(parameters)):
            ops.assign(parameters[index], ops.cast(values[index], parameters[index].dtype))
        return True

    def __call__(self, parameters: Sequence[ms.Parameter], values: Numbers) -> bool:
        for parameter, value in zip(parameters, values):
            transfer.write(parameter, as_float(value))
        return True
