"""Traces a rule for a table. Each row that a batch touches plays the part of a parameter.

In an optimizer, the step comes first. It reads the table's `SQUARES`, and publishes the inputs of
the row update: `GRADIENT_FACTOR`, `APPLIED`, the settings and `t`.
"""

from __future__ import annotations

from ms_optim.compiler.codecs import Plain
from ms_optim.compiler.program import ALWAYS, GRADIENT, Kernel, Program, Scalar, StateSpec, store
from ms_optim.compiler.rule import extended, trace_rule
from ms_optim.compiler.spec import Variant
from ms_optim.language import nodes
from ms_optim.language.nodes import Level, Node, Slot, node
from ms_optim.language.rule import State
from ms_optim.language.symbols import Symbol, Value, read

SQUARES, FROZEN = "squared gradient norm", -1.0  # A table that is not to move has the latter.
GRADIENT_FACTOR, APPLIED, TABLE_UPDATES = "gradient factor", "step applied", "updates so far"
GRADIENT_SQUARES = "squared norm of the mean gradient"  # In the last attempt, under a spike guard.
_UPDATES = Slot("row_updates", Level.TENSOR, "int32")  # How often the row has been updated.
_SQUARES = Symbol(node("squares", level=Level.TENSOR))  # Of the row's gradients, before summing.
_WIDTH = Symbol(node("size", level=Level.TENSOR))


def of_table(name: str, position: int) -> str:
    """Return the name of a table's scalar, given its handle's position among the parameters."""
    return f"{name} of table {position}"


def step_input(name: str) -> Symbol:
    return read(Slot(name, Level.STEP, "float64"))


def trace_rows(
    variant: Variant, shares_t: bool, factor: Value = 1.0, applies: Symbol = ALWAYS
) -> Program:
    """The program's scalars are the inputs that it reads: settings, and `t` if the rows share it.

    The gradients are multiplied by `factor`, and nothing is written unless `applies`.
    """
    values = {
        **{name: step_input(name) for name in variant.numbers},
        "mean_squares": _SQUARES * factor * factor / _WIDTH,
        "t": step_input("t") if shares_t else read(_UPDATES) + 1,
    }
    values["global_step"] = values["t"] - 1  # A row knows of no other updates.
    kernel = trace_rule(variant, values, read(GRADIENT) * factor, applies, applies)
    for state in (each.state for each in kernel.states):
        if state.shape or state.axis is not None or state.per == "step":
            raise _refusal(variant, f"its state {state.name!r} belongs to no single row")
    recorded = _nodes_of(kernel)
    if kernel.whole_tensors or any(found.op == "total" for found in recorded):
        raise _refusal(variant, "its rule looks at more than one row at a time")
    if nodes.load(_UPDATES) in recorded:
        count = StateSpec(State(_UPDATES.name, per="tensor"), Plain(_UPDATES))
        kernel = extended(kernel, [store(_UPDATES, read(_UPDATES) + 1, applies)], [count])
    inputs = (each.attr for each in recorded if each.op == "load" and each.level is Level.STEP)
    return Program((kernel,), tuple(map(Scalar, inputs)))


def squares_repeats(program: Program) -> bool:
    """Tell whether a traced rule reads the squares of a repeated id's gradients one by one."""
    return _SQUARES.node in _nodes_of(program.kernels[0])


def _nodes_of(kernel: Kernel) -> list[Node]:
    return nodes.walk(part for each in kernel.stores for part in (each.value, each.when))


def _refusal(variant: Variant, reason: str) -> ValueError:
    return ValueError(f"{variant.title} cannot update a table row by row: {reason}")
