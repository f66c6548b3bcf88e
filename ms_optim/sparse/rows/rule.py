"""A table's rule, traced for one row, and the arrays that it needs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ms_optim.compiler.codecs import weight_slot
from ms_optim.compiler.program import ALWAYS, Program, StateSpec
from ms_optim.compiler.rows import squares_repeats, trace_rows
from ms_optim.language.nodes import Level, Shape, Slot
from ms_optim.language.rule import Settings
from ms_optim.language.symbols import Symbol, Value
from ms_optim.settings.declaration import Declaration
from ms_optim.settings.request import first_of_state, variant_of
from ms_optim.sparse.batches import summed_batch

WEIGHTS = weight_slot("float32")


@dataclass(frozen=True)
class RowRule:
    program: Program
    shape: Shape  # Of the table.
    settings: Settings

    @property
    def states(self) -> tuple[StateSpec, ...]:
        return self.program.kernels[0].states

    @property
    def slots(self) -> list[Slot]:
        """The arrays' slots: the weights, and then the state."""
        return [WEIGHTS, *self.program.kernels[0].slots]

    @property
    def names(self) -> list[str]:
        return ["weights", *(each.attribute for each in self.states)]

    @property
    def inputs(self) -> list[str]:
        """The step-wide numbers that it reads."""
        return [scalar.slot.name for scalar in self.program.scalars]

    @property
    def first_values(self) -> list[float]:
        """What each piece of state starts at."""
        return [first_of_state(each.state, self.settings) for each in self.states]

    @cached_property
    def _squares_repeats(self) -> bool:
        return squares_repeats(self.program)

    def condensed(self, ids: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sum a flat batch's repeats before it travels, unless the rule tells them apart."""
        if self._squares_repeats or len(np.unique(ids)) == len(ids):
            return ids, gradients
        distinct, summed, _ = summed_batch(ids, gradients)
        with np.errstate(over="ignore"):
            return distinct, summed.astype(np.float32)

    def shape_of(self, slot: Slot) -> Shape:
        return self.shape if slot.level is Level.ELEMENT else self.shape[:1]


def row_rule(
    declaration: Declaration,
    settings: Settings,
    shape: Shape,
    shares_t: bool,
    factor: Value = 1.0,
    applies: Symbol = ALWAYS,
) -> RowRule:
    program = trace_rows(variant_of(declaration, settings), shares_t, factor, applies)
    return RowRule(program, shape, settings)
