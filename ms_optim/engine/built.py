"""The last stage of Request -> Spec -> Program -> Built, and the only one that allocates.

Nothing here changes an earlier build, so a failure leaves the optimizer as it was.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.base import Backend
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.fused.backend import FusedBackend
from ms_optim.backends.primitive.backend import PrimitiveBackend
from ms_optim.compiler.codecs import MASTER
from ms_optim.compiler.program import Program, Runs
from ms_optim.compiler.step import MISSED, trace
from ms_optim.engine.sharding.partition import NOTHING, load_of, partition
from ms_optim.engine.sharding.ranks import Ranks
from ms_optim.language.nodes import Level
from ms_optim.settings.request import Request, first_of_state, spec_of
from ms_optim.state.entries import Stored
from ms_optim.state.scalars import Scalars


@dataclass(frozen=True, eq=False)
class Built:
    request: Request
    program: Program
    ranks: Ranks
    runs: Sequence[Runs]  # Of each parameter, if the state is sharded.
    scalars: Scalars
    backend: Backend
    stored: Sequence[Stored] = ()


def build(
    request: Request, ranks: Ranks, earlier: Built | None, takes_vetoes: bool = False
) -> Built:
    """It goes on from the state of `earlier`, which had only the first of these parameters."""
    program, runs = trace(spec_of(request, ranks.count, takes_vetoes)), list[Runs]()
    if ranks.count > 1:
        runs = _shared_out(request, program, ranks, earlier.runs if earlier else ())
        own = (each[ranks.own] for each in runs)
        members = (replace(m, start=a, stop=b) for m, (a, b) in zip(program.members, own))
        program = replace(program, members=tuple(members))
    scalars = Scalars(program.scalars, earlier.scalars if earlier else {})
    parts = program, [parameter for _, parameter in request.parameters], list(scalars.values())
    fused = fused_or_none(request.options["backend"], lambda: FusedBackend(*parts))
    built = Built(
        request, program, ranks, runs, scalars, PrimitiveBackend(*parts) if fused is None else fused
    )
    stored = [entry for index in range(len(program.members)) for entry in _state_of(built, index)]
    _fill(stored, earlier)
    return replace(built, stored=stored)


def _shared_out(
    request: Request, program: Program, ranks: Ranks, settled: Sequence[Runs]
) -> list[Runs]:
    kernels = [program.kernels[member.kernel] for member in program.members]
    loads = list(map(load_of, program.members, kernels))
    forms = [(name, each.shape) for name, each in request.parameters]
    ranks.require_same(
        (forms, [kernel.weight for kernel in kernels], loads),
        "with shard=True, all ranks must build the same optimizer for the same parameters",
    )
    return partition(loads, ranks.count, settled)


def _state_of(built: Built, index: int) -> Iterator[Stored]:
    member, (name, parameter) = built.program.members[index], built.request.parameters[index]
    for kept in built.program.kernels[member.kernel].kept:
        slot, shape, runs = (
            kept.codec.slots[0],
            member.shape,
            built.runs[index] if built.runs else (),
        )
        if slot.level is Level.TENSOR:  # Every rank keeps these.
            shape, runs = (), ()
        elif slot.shape:  # It follows the tensor. The layout keeps none for an empty one.
            shape = tuple(slot.shape(shape)) if member.size else (0,)
            runs = tuple(run if run == NOTHING else (0, math.prod(shape)) for run in runs)
        first = first_of_state(kept.state, built.request.settings_of_each[index])
        yield Stored(
            kept.prefix + name,
            kept.attribute,
            shape,
            kept.codec,
            {each: built.backend.layout.region(index, each) for each in kept.codec.slots},
            index,
            partial(memory.to_numpy, parameter) if slot == MASTER else partial(float, first),
            in_stock_checkpoints=kept.is_the_rules,
            is_common=kept.state.per == "step",
            runs=runs,
            rank=built.ranks.own,
        )


def _fill(entries: Sequence[Stored], earlier: Built | None) -> None:
    known = {entry.key: entry for entry in earlier.stored} if earlier else {}
    for entry in entries:
        if entry.key in known:
            entry.write_own(known[entry.key].read_own())
            continue
        first = entry.initial()
        if earlier and MISSED in entry.places:
            first = earlier.scalars.global_step
        elif entry.is_common:
            first = next((old.read() for old in known.values() if old.codec == entry.codec), first)
        if isinstance(first, np.ndarray) or first != 0:  # Buffers start as zeros.
            entry.write(first)
