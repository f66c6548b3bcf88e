"""Sums that describe each tensor's update, and the history in which the step leaves them.

The history is a ring with a row for each attempt at an update. Each field is one step-wide vector.
A tensor field has a column for each dense tensor, and then one for each table.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from enum import IntEnum

from ms_optim.compiler.program import (
    ALWAYS,
    GRADIENT,
    TENSOR_INDEX,
    Kernel,
    Program,
    Store,
    setting,
    store,
    store_at,
)
from ms_optim.compiler.rates import Numbers, element_of
from ms_optim.compiler.rows import of_table
from ms_optim.language.functions import F
from ms_optim.language.nodes import Level, Node, Slot, Spread, node
from ms_optim.language.symbols import Symbol, Value, as_number, read

DEPTH = 512  # Rows of the ring.
ATTEMPTS = "attempts"  # How many rows have been written.
OPEN_ATTEMPT = "attempt of the last call"  # Counted from 1. With accumulation it may be unfinished.
STEP_FIELDS = ("step", "global_step", "outcome", "loss_scale", "clip_factor", "spike_limit")
# A table's row update follows the step, so it leaves these in the table's `ROW_SUMS`. The next
# attempt moves them into the ring.
ROW_FIELDS, ROW_SUMS = ("weight_squares", "update_squares", "nonfinite"), "sums of rows"
TENSOR_FIELDS = ("gradient_squares", "learning_rate", *ROW_FIELDS)


class Outcome(IntEnum):
    APPLIED = 0
    NONFINITE = 1
    SPIKE = 2
    REFUSED = 3  # A table's gradient was at fault, which raises an error of its own.


def history_of(field: str) -> str:
    """Return the name of a field's vector."""
    return f"history of {field}"


def _sums(
    kernel: Kernel, gradient: Symbol, closes: Symbol, seen: Symbol, active: Symbol
) -> dict[str, Node]:
    """Return this process's share of each sum."""

    def dot(*args: Value, when: Symbol, after: tuple[Node, ...] = ()) -> Node:
        return node("dot", *map(as_number, args), when.node, *after, level=Level.TENSOR)

    weight, change = kernel.weight.decode(), Symbol(kernel.change)
    return {
        "gradient_squares": dot(gradient, gradient, when=seen),
        "nonfinite": dot(~F.isfinite(gradient), 1, when=seen),
        # In the pass that updates the weights, which reads them anyway.
        "weight_squares": dot(weight, weight, when=closes, after=(change.node, active.node)),
        "update_squares": dot(change, change, when=active),
    }


def with_row_sums(program: Program, applies: Symbol) -> Program:
    """Make a row update add up `ROW_FIELDS` over the rows that it is given."""
    [kernel] = program.kernels
    sums = _sums(kernel, read(GRADIENT), ALWAYS, ALWAYS, applies)
    terms = {node("total", attr=name, level=Level.STEP): sums[name] for name in ROW_FIELDS}
    return replace(program, kernels=(replace(kernel, terms=terms),), totals=tuple(terms))


class Recorder:
    """Traces the stores that fill a row of the history, in the call that `closes` a window."""

    def __init__(self, numbers: Numbers, columns: int, closes: Symbol) -> None:
        self._numbers, self._columns = numbers, columns
        self._closes = closes
        self._attempts = numbers.scalar(ATTEMPTS, "int32", is_saved=False)
        self._row = self._attempts % DEPTH

    def _vector(self, field: str) -> Slot:
        width = self._columns if field in TENSOR_FIELDS else 1
        return self._numbers.vector(history_of(field), DEPTH * width, is_saved=False)

    def _in_column(self, row: Symbol, column: Value, values: Mapping[str, Value]) -> list[Store]:
        index = row * F.abs(self._columns) + column  # As data, so that sizes need no other build.
        return [store_at(self._vector(name), index, values[name], self._closes) for name in values]

    def of_tensors(
        self,
        kernel: Kernel,
        spread: Spread,
        gradient: Symbol,
        seen: Symbol,
        active: Symbol,
        is_due: Symbol,
    ) -> list[Store]:
        """Record a kernel's tensors. A step that comes in turns reads a weight when it `is_due`."""
        sums = _sums(kernel, gradient, self._closes & is_due, self._closes & seen, active)
        if spread is not Spread.WHOLE:
            sums = {name: node("across_ranks", share) for name, share in sums.items()}
        values = {name: Symbol(each) for name, each in sums.items()}
        values["learning_rate"] = Symbol(setting("lr"))
        return self._in_column(self._row, Symbol(TENSOR_INDEX), values)

    def of_table(self, position: int, column: int, squares: Symbol, rate: Symbol) -> list[Store]:
        sums = self._numbers.vector(of_table(ROW_SUMS, position), len(ROW_FIELDS), is_saved=False)
        earlier = {name: element_of(sums, place) for place, name in enumerate(ROW_FIELDS)}
        now = {"gradient_squares": squares, "learning_rate": rate}
        return [
            *self._in_column(self._row, column, now),
            *self._in_column((self._attempts - 1) % DEPTH, column, earlier),
            *(store_at(sums, place, 0, self._closes) for place in range(len(ROW_FIELDS))),
        ]

    def of_step(self, values: Mapping[str, Value]) -> list[Store]:
        closes, number = self._closes, self._attempts + 1
        return [
            *(
                store_at(self._vector(name), self._row, values[name], closes)
                for name in STEP_FIELDS
            ),
            store(self._attempts, number, closes),
            store(self._numbers.scalar(OPEN_ATTEMPT, "int32", is_saved=False), number),
        ]
