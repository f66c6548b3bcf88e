"""The types of MindSpore's objects, for which it ships none, and of a sparse embedding."""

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


class SparseTable(Protocol):
    """A sparse embedding, as an optimizer sees it. `engine/tables.py` adds how it is updated."""

    handle: Parameter  # Stands for it among the trainable parameters.
    has_own_rule: bool

    @property
    def weights(self) -> Parameter: ...


def table_of(parameter: object) -> SparseTable | None:
    """Return the table that a Parameter is the handle of. A handle's clone has none."""
    table = getattr(parameter, "sparse_table", None)
    return table if table is not None and table.handle is parameter else None
