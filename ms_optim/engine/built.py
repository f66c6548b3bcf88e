"""The last stage of Request -> Spec -> Program -> Built, and the only one that allocates.

Nothing here changes an earlier build, so a failure leaves the optimizer as it was.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.base import Backend
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.fused.backend import FusedBackend
from ms_optim.backends.fused.offload import OffloadedBackend
from ms_optim.backends.gradients import stand_in_for
from ms_optim.backends.primitive.backend import PrimitiveBackend
from ms_optim.compiler.codecs import Split
from ms_optim.compiler.program import Kept, Program, Runs
from ms_optim.compiler.rule import MASTER_STATE
from ms_optim.compiler.specialize import without_update
from ms_optim.compiler.step import MISSED, UPDATES, trace
from ms_optim.devices import FLOAT_DTYPES
from ms_optim.engine.sharding.partition import NOTHING, load_of, partition
from ms_optim.engine.sharding.ranks import Ranks
from ms_optim.language.nodes import Level
from ms_optim.language.rule import Settings
from ms_optim.settings.declaration import Imports
from ms_optim.settings.request import Request, first_of_state, spec_of
from ms_optim.state.entries import Role, Stored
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
    accumulator: Backend | None = None  # For the calls that do not update, if that saves work.
    first_new: int = 0  # The parameters before this one were an earlier build's.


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
    weights = [
        each if each.dtype in FLOAT_DTYPES else stand_in_for(each) for _, each in request.parameters
    ]
    backend, accumulator = _backends(request.options, program, weights, list(scalars.values()))
    built = Built(request, program, ranks, runs, scalars, backend, accumulator=accumulator)
    stored = [entry for index in range(len(program.members)) for entry in _state_of(built, index)]
    _fill(stored, earlier)
    return replace(built, stored=stored, first_new=len(earlier.program.members) if earlier else 0)


def _backends(
    options: Settings, program: Program, weights: list[ms.Parameter], scalars: list[ms.Parameter]
) -> tuple[Backend, Backend | None]:
    if options["offload"]:
        return OffloadedBackend(program, weights, scalars), None
    fused = fused_or_none(options["backend"], lambda: FusedBackend(program, weights, scalars))
    backend = PrimitiveBackend(program, weights, scalars) if fused is None else fused
    # A kernel can leave out a pass by itself, but ops run whatever their inputs hold.
    has_ops = any(kernel.whole_tensors for kernel in program.kernels)
    if options["accumulate"] == 1 or program.ranks > 1 or not has_ops:
        return backend, None
    return backend, type(backend)(without_update(program), weights, scalars, backend.layout)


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
        settings = built.request.settings_of_each[index]
        first = first_of_state(kept.state, settings)
        yield Stored(
            kept.prefix,
            name,
            kept.attribute,
            shape,
            kept.codec,
            {each: built.backend.layout.region(index, each) for each in kept.codec.slots},
            index,
            partial(memory.to_numpy, parameter)
            if kept.state is MASTER_STATE
            else partial(float, first),
            *in_checkpoints(kept, built.request.group_of_each[index].declaration.imports, settings),
            is_common=kept.state.per == "step",
            runs=runs,
            rank=built.ranks.own,
        )


def in_checkpoints(
    kept: Kept, imports: Imports, settings: Settings
) -> tuple[Role, tuple[str, ...]]:
    """Its role, and its prefixes in other libraries'."""
    state = kept.state
    if not kept.is_the_rules:
        saved = Role.COUNT if UPDATES in kept.codec.slots else Role.OPTION
        return saved if kept.is_saved else Role.UNSAVED, ()
    prefixes = imports.prefixes if imports.when is None or imports.when(settings) else {}
    aliases = tuple(prefix for prefix, name in prefixes.items() if name == state.name)
    if state.name in imports.recomputed:
        return Role.RECOMPUTED, aliases
    return Role.LATE if state.when and not state.shape else Role.RULE, aliases


def _fill(entries: Sequence[Stored], earlier: Built | None) -> None:
    known = {entry.key: entry for entry in earlier.stored} if earlier else {}
    for entry in entries:
        if entry.key in known:
            entry.take_over(known[entry.key])
            continue
        first = 0 if isinstance(entry.codec, Split) else entry.initial()
        if earlier and MISSED in entry.places:
            first = earlier.scalars.global_step
        elif entry.is_common:
            first = next((old.read() for old in known.values() if old.codec == entry.codec), first)
        if isinstance(first, np.ndarray) or first != 0:  # Buffers start as zeros.
            entry.write(first)
