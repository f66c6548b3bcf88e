"""What is to be computed, as frozen data."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ms_optim.language.nodes import Shape, Spread
from ms_optim.language.rule import Rule
from ms_optim.language.symbols import Symbol
from ms_optim.protocols import Cell
from ms_optim.schedules.base import Schedule


@dataclass(frozen=True)
class Fed:
    """A stock schedule: ops evaluate it before each step."""

    cell: Cell
    first: float


@dataclass(frozen=True)
class Live:
    """A number that is a Parameter of this name, which the user can assign to."""

    name: str
    first: float
    dtype: str = "float32"
    is_set_by_python: bool = False  # And never by a graph.


@dataclass(frozen=True, eq=False)
class LiveList:
    """A value for each step, in a float32 Parameter of this name."""

    name: str
    values: np.ndarray

    @property
    def first(self) -> float:
        return float(self.values[0])


@dataclass(frozen=True)
class Bounded:
    """A schedule whose values are kept from `low` to `high`."""

    schedule: Schedule | Fed
    low: float
    high: float

    @property
    def first(self) -> float:
        return first_value(self.schedule)


Number = float | Schedule | Fed | Live | LiveList | Bounded


def first_value(number: Number) -> float:
    if isinstance(number, (Fed, Live, LiveList, Bounded)):
        return number.first
    return number(0) if isinstance(number, Schedule) else number


class ChangingScale(Protocol):
    @property
    def initial(self) -> float: ...

    @property
    def min_scale(self) -> float: ...

    def _after(self, scale: Symbol, good_steps: Symbol, finite: Symbol) -> tuple[Symbol, Symbol]:
        """The scale and the run of good steps after one more update."""


@dataclass(frozen=True)
class Variant:
    """Everything that makes two tensors need different code."""

    rule: Rule
    title: str = field(compare=False)  # Of the rule, for errors.
    flags: tuple[tuple[str, Hashable], ...]
    numbers: tuple[str, ...]
    dtype: str = "float32"
    master_bits: int | None = None
    state_dtype: str = "float32"
    accumulate_dtype: str = "float32"
    clipped_along: tuple[int, ...] | None = None  # With QK-clip: the axes that share a factor.
    is_lazy: bool = False  # It spares the rows that a RowTensor gradient leaves out.
    obeys_counters: bool = False  # Writing a stock counter sets its count of updates.
    spread: Spread = Spread.WHOLE


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: Shape
    variant: Variant
    row: int  # Of the settings.


@dataclass(frozen=True)
class TableSpec:
    """A sparse table. The step publishes its `inputs`, for the row update that follows."""

    position: int  # Of its handle among the parameters.
    row: int
    inputs: tuple[str, ...]
    obeys_counters: bool


@dataclass(frozen=True)
class CounterSpec:
    """A stock class's own form of the count of updates: the count itself, or `beta` to it."""

    name: str
    shape: Shape
    dtype: str
    beta: Number | None


@dataclass(frozen=True)
class Row:
    """The numeric settings that some tensors of one group share."""

    group: int
    numbers: Mapping[str, Number]  # With no "lr", it has the optimizer's rate.


@dataclass(frozen=True)
class Spec:
    tensors: tuple[TensorSpec, ...]
    tables: tuple[TableSpec, ...]
    settings: tuple[Row, ...]
    row_of_each: tuple[int, ...]  # By parameter, dense or not.
    rate: Number | None  # The optimizer's own, unless no group can have it.
    counters: tuple[CounterSpec, ...]
    clip_norm: Number | None
    clip_value: Number | None
    accumulate: int
    loss_scale: float | ChangingScale
    skip_nonfinite: bool
    seed: int
    ranks: int = 1
    takes_vetoes: bool = False  # A kernel may set the scalar "veto", which drops the update.
    supplied: tuple[str, ...] = ()  # Settings that ops write before each step, one for each row.
    in_turns: bool = False
    statistics: bool = False
    skip_spikes: bool = False
    skip_norm: Number | None = None
    zclip: bool = False

    @property
    def needs_norm(self) -> bool:
        return self.skip_nonfinite or self.clip_norm is not None

    @property
    def drops_spikes(self) -> bool:
        return self.skip_spikes or self.skip_norm is not None
