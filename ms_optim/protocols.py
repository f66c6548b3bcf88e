"""The types of MindSpore's objects, for which it ships none, and of our own layers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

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
    layerwise_parallel: bool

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

    @property
    def is_shared(self) -> bool:
        """Whether another layer holds the weights."""

    def get_parameters(self) -> Iterator[Parameter]: ...


class ScaledRows(NamedTuple):
    """Positions along an axis of a parameter, each with the head whose `gamma` scales it."""

    parameter: Parameter
    axis: int
    rows: np.ndarray
    heads: np.ndarray
    power: float


class LogitClip(Protocol):
    """A `QKClip`, as an optimizer sees it."""

    scaled_rows: Sequence[ScaledRows]
    threshold: float
    training: bool

    @property
    def greatest(self) -> Parameter: ...


def table_behind(parameter: object) -> SparseTable | None:
    """Return the table that a Parameter is the handle or the weights of. A clone has none."""
    table = getattr(parameter, "sparse_table", None)
    is_own = table is not None and (parameter is table.handle or parameter is table.weights)
    return table if is_own else None


def table_of(parameter: object) -> SparseTable | None:
    """Return the table that a Parameter is the handle of."""
    table = table_behind(parameter)
    return table if table is not None and table.handle is parameter else None


def names_of(parameter: Parameter) -> list[str]:
    """Return the names that a pattern may know a Parameter by. A table has its handle's too."""
    table = table_behind(parameter)
    return [parameter.name] if table is None else [table.weights.name, table.handle.name]
