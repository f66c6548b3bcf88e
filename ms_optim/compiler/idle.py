"""Gives idle tensors a kernel without the state that only an update changes.

A tensor is *idle* while it is frozen and has never trained. Its kernel is its usual one, with the
knowledge that no gradient comes. What is left of that counts, measures, and keeps averages.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import partial

from ms_optim.compiler import specialize
from ms_optim.compiler.codecs import Weight
from ms_optim.compiler.program import PRESENT, Kernel, Program
from ms_optim.compiler.step import window_states
from ms_optim.language import nodes
from ms_optim.language.nodes import FALSE, Level, Node

_SUM, _SEEN = window_states()


def with_idle(program: Program, idle: Container[int]) -> Program:
    """Return the program in which the members of these indices are idle."""
    kinds = [(each.kernel, index in idle) for index, each in enumerate(program.members)]
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
    kernels = (
        _idle(program.kernels[at]) if is_idle else program.kernels[at] for at, is_idle in numbers
    )
    members = (replace(each, kernel=numbers[kind]) for each, kind in zip(program.members, kinds))
    return replace(program, kernels=tuple(kernels), members=tuple(members))


def _idle(kernel: Kernel) -> Kernel:
    weight = Weight(kernel.weight.dtype, None)  # Until an update, a master equals its weight.
    known = {
        PRESENT: FALSE,
        _SEEN.codec.decode().node: specialize.ZERO,
        kernel.weight.decode().node: weight.decode().node,
    }
    simple = partial(nodes.fold, values=known, apply=_without_gradient)
    sums = {slot for each in kernel.states if each.state == _SUM.state for slot in each.codec.slots}
    rewritten = (each.rewritten(simple) for each in kernel.stores if each.slot not in sums)
    stores = tuple(each for each in rewritten if each.when is not FALSE)
    used = {each.slot for each in stores}
    states = (
        each
        for each in kernel.states
        if each.codec.slots[0].level is Level.TENSOR or each.codec.slots[0] in used
    )
    return replace(
        kernel,
        weight=weight,
        states=tuple(states),
        stores=stores,
        terms=dict.fromkeys(kernel.terms, specialize.ZERO),
        change=specialize.ZERO,
        calls_matrix=False,
        names_axes=False,
        spares_rows=False,
        usual=kernel,
    )


def _without_gradient(old: Node, args: list[Node]) -> Node:
    if old.op == "dot":  # Its further arguments only put it into the pass of an update.
        return specialize.ZERO if args[2] is FALSE else specialize.rebuilt(old, args[:3])
    if old.op == "across_ranks" and args[0] is specialize.ZERO:
        return specialize.ZERO
    return specialize.rebuilt(old, args)
