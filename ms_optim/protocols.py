"""MindSpore's objects, for type checkers. It ships no types, so its classes let any value pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

import numpy as np


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def size(self) -> int: ...

    @property
    def dtype(self) -> object: ...

    def asnumpy(self) -> np.ndarray: ...


class Parameter(Tensor, Protocol):
    name: str
    requires_grad: bool

    def init_data(self) -> Parameter: ...


class Cell(Protocol):
    def __call__(self, *inputs: Tensor) -> Tensor: ...

    def get_parameters(self) -> Iterator[Parameter]: ...
