"""Traces a rule for one row of a table. The row plays the part of a parameter."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import mindspore as ms

from ms_optim.backends.program import GRADIENT, Store, only_when_changed, weight_slot
from ms_optim.engine.settings import modifiers
from ms_optim.engine.settings.checks import is_numeric
from ms_optim.engine.settings.recipe import Settings, first_value
from ms_optim.language import nodes
from ms_optim.language.functions import RuleFunctions
from ms_optim.language.nodes import TRUE, Level, Node, Slot
from ms_optim.language.rule import State
from ms_optim.language.symbols import Value, as_number, read

WEIGHTS = weight_slot("float32")
UPDATES = Slot("row_updates", Level.TENSOR, "int32")  # How often the row has been updated.
SQUARES = Slot("squares", Level.TENSOR, "float64")  # Of the row's gradients, before summing.


@dataclass
class StandIn:
    """A table, to the recipes that choose a rule by looking at a Parameter."""

    name: str
    shape: tuple[int, ...]
    ndim = 2
    dtype = ms.float32

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class RowStep:
    """What happens to each touched row. Every read sees the row as it was before."""

    arrays: dict[Slot, float]  # The weights, then the state, each with its first value.
    prefixes: dict[Slot, str]  # What precedes the table's name in checkpoints.
    inputs: list[Slot]  # The step-wide numbers that it reads.
    stores: list[Store]
    keeps_average: bool

    @property
    def nodes(self) -> list[Node]:
        return nodes.walk(part for store in self.stores for part in (store.value, store.when))


def step_input(name: str) -> Slot:
    return Slot(name, Level.STEP, "float64")


def shape_of(slot: Slot, table: tuple[int, ...]) -> tuple[int, ...]:
    return table if slot.level is Level.ELEMENT else table[:1]


def array_name(slot: Slot) -> str:
    return "weights" if slot == WEIGHTS else slot.name


def trace_rows(
    optimizer: Any, table: StandIn, settings: Settings, factor: Value = 1.0, applies: Node = TRUE
) -> RowStep:
    """The class's rule. Numeric settings become inputs, as does `t` if the rows share it.

    The gradients are multiplied by `factor`, and nothing is written unless `applies`.
    """
    values = {
        name: read(step_input(name)) if is_numeric(value) else value
        for name, value in settings.items()
    }
    rule = modifiers.modified(optimizer._recipe.rule_for(settings, table), values)
    if odd := [state for state in rule.states if state.shape or state.per == "step"]:
        raise _not_by_rows(optimizer, f"its state {odd[0].name!r} belongs to no single row")
    slots = {state.name: _slot_of(state) for state in rule.states}
    functions = RuleFunctions(rule.function, TRUE, False)
    shares_t = getattr(optimizer, "_rows_share_t", False)
    weights, states = rule.update(
        functions,
        {
            **values,
            "p": read(WEIGHTS),
            "g": read(GRADIENT) * factor,
            "mean_squares": read(SQUARES) * factor * factor / functions.size,
            "t": read(step_input("t")) if shares_t else read(UPDATES) + 1,
            **{key: read(slot) for key, slot in slots.items()},
        },
    )
    written = {WEIGHTS: weights, **{slots[key]: value for key, value in states.items()}}
    step = RowStep(
        {WEIGHTS: 0.0, **{slots[each.name]: first_value(each, settings) for each in rule.states}},
        {slots[each.name]: each.prefix or f"{each.name}." for each in rule.states},
        [],
        [_store(slot, as_number(value), applies) for slot, value in written.items()],
        rule.average is not None,
    )
    recorded = step.nodes
    if any(found.op in ("total", "matrix") for found in recorded):
        raise _not_by_rows(optimizer, "its rule looks at more than one row at a time")
    if nodes.load(UPDATES) in recorded:
        step.arrays[UPDATES], step.prefixes[UPDATES] = 0, f"{UPDATES.name}."
        step.stores.append(Store(UPDATES, (read(UPDATES) + 1).node, applies))
    step.inputs = [each.attr for each in recorded if each.op == "load" and each.level is Level.STEP]
    return step


def _not_by_rows(optimizer: type, reason: str) -> ValueError:
    return ValueError(f"{optimizer.__name__} cannot update a table row by row: {reason}")


def _slot_of(state: State) -> Slot:
    name = state.attribute or state.name
    if state.per == "element":
        return Slot(name, Level.ELEMENT)
    return Slot(name, Level.TENSOR, state.dtype)


def _store(slot: Slot, value: Node, when: Node) -> Store:
    return Store(slot, *only_when_changed(value, nodes.load(slot), when))
