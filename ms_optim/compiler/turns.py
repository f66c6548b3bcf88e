"""Lets a step come as several calls, each with some of the gradients.

Until the last call, `LAST_TURN` is 0 and step-wide state stands still. A tensor takes its step in
the call that has its gradient, or else in the last.
"""

from __future__ import annotations

from dataclasses import replace

from ms_optim.compiler.codecs import Plain
from ms_optim.compiler.program import PRESENT, Program, Scalar, StateSpec, Store, store
from ms_optim.language import nodes
from ms_optim.language.nodes import Level, Node, Slot
from ms_optim.language.rule import State
from ms_optim.language.symbols import Symbol, read

LAST_TURN = Slot("last_turn", Level.STEP, "int32")
TURNS = 16  # Of about one size.
_HAD_TURN = Slot("had_turn", Level.TENSOR, "int32")
_TURN_STATE = StateSpec(State("", prefix="ms_optim.had_turn."), Plain(_HAD_TURN), is_saved=False)
_IS_LAST, _HAS_HAD_TURN = read(LAST_TURN) > 0, read(_HAD_TURN) > 0
OWN_TURN = Symbol(PRESENT) | (_IS_LAST & ~_HAS_HAD_TURN)


def needs_all_gradients(program: Program) -> bool:
    return any(kernel.terms for kernel in program.kernels)


def in_turns(program: Program) -> Program:
    def only(when: Node, each: Store) -> Store:
        is_so_already = nodes.either(PRESENT, each.when) is PRESENT
        return each if is_so_already else replace(each, when=nodes.both(each.when, when))

    noted = store(_HAD_TURN, ~_IS_LAST & (_HAS_HAD_TURN | Symbol(PRESENT)))
    kernels = (
        replace(
            kernel,
            stores=(*(only(OWN_TURN.node, each) for each in kernel.stores), noted),
            states=(*kernel.states, _TURN_STATE),
        )
        for kernel in program.kernels
    )
    return replace(
        program,
        kernels=tuple(kernels),
        scalars=(*program.scalars, Scalar(LAST_TURN, 1, is_saved=False)),
        stores=tuple(only(_IS_LAST.node, each) for each in program.stores),
    )
