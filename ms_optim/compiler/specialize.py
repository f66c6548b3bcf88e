"""A program with what is known before the step put into it.

A kernel reads its settings as data at no cost. MindSpore's ops pay a pass over memory for each
`0 * weight` and for each choice whose answer is always the same.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ms_optim.compiler.program import PRESENT, Kernel, Program, Store, setting
from ms_optim.language import host, nodes
from ms_optim.language.functions import F
from ms_optim.language.nodes import FALSE, TRUE, Level, Node, Slot, constant, is_element, node
from ms_optim.language.symbols import Symbol, apply

ZERO = constant(0.0)
_LOGIC = {"and": nodes.both, "or": nodes.either}
# They keep their level.
_WHOLE = ("dot", "axis_sum", "across_ranks", "noise", "block_max", "matrix", "result")


def specialized(program: Program, all_present: bool) -> Program:
    """With the settings that a kernel's tensors share, and perhaps with no gradient missing."""
    kernels = []
    for index, kernel in enumerate(program.kernels):
        known = {PRESENT: TRUE} if all_present else {}
        # Ranks on different backends must make the same exchanges, so none may drop out.
        if program.ranks == 1:
            known.update(_shared_settings(program, index))
        kernels.append(_kernel(kernel, known))
    return replace(program, kernels=tuple(kernels))


def with_scalars(program: Program, values: Mapping[Slot, float]) -> Program:
    """With numbers in the place of some scalars that settings read."""
    known = {nodes.load(slot): constant(value) for slot, value in values.items()}
    rows = ({name: simplified(row[name], known) for name in row} for row in program.settings)
    return replace(program, settings=tuple(rows), stores=_stores(program.stores, known))


def without_update(program: Program) -> Program:
    """What a call does that only adds its gradients to a window."""
    known = {program.closes: FALSE}
    return replace(
        program,
        kernels=tuple(_kernel(kernel, dict(known)) for kernel in program.kernels),
        stores=_stores(program.stores, known),
    )


def _stores(stores: Iterable[Store], known: dict[Node, Node]) -> tuple[Store, ...]:
    simple = partial(nodes.fold, values=known, apply=rebuilt)
    made = (each.rewritten(simple) for each in stores)
    return tuple(each for each in made if each.when is not FALSE)


def _shared_settings(program: Program, kernel: int) -> dict[Node, Node]:
    numbers = {member.row for member in program.members if member.kernel == kernel}
    first, *others = (program.settings[number] for number in numbers)
    return {
        setting(name): value
        for name, value in first.items()
        if all(row.get(name) is value for row in others)
    }


def _kernel(kernel: Kernel, known: dict[Node, Node]) -> Kernel:
    def per_tensor(term: Node) -> Node:
        return (
            term if term.level is Level.TENSOR else F.where(Symbol(PRESENT), Symbol(term), 0).node
        )

    return replace(
        kernel,
        stores=_stores(kernel.stores, known),
        terms={total: per_tensor(simplified(term, known)) for total, term in kernel.terms.items()},
    )


def simplified(root: Node, known: Mapping[Node, Node]) -> Node:
    """`root` with nodes replaced, and with what follows from that worked out."""
    return nodes.fold(root, dict(known), rebuilt)


def rebuilt(old: Node, args: list[Node]) -> Node:
    if not args:
        return old
    if old.op == "matrix":  # Its function expects whole tensors where it was given them.
        args = [new if is_element(new) == is_element(a) else a for a, new in zip(old.args, args)]
    if old.op in _WHOLE:
        return node(old.op, *args, attr=old.attr, level=old.level)
    if old.op == "where":
        return F.where(*map(Symbol, args)).node
    if old.op in _LOGIC:
        return _LOGIC[old.op](*args)
    if old.attr is None and all(arg.level is Level.CONSTANT for arg in args):
        return constant(np.asarray(host.apply(old, [arg.attr for arg in args])).item())
    if old.op == "mul" and ZERO in args and ZERO not in old.args:  # A written 0 may carry a NaN.
        return ZERO
    if old.op == "not" or old.attr is not None:
        return node(old.op, *args, attr=old.attr)
    return apply(old.op, *map(Symbol, args)).node
