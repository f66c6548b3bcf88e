"""Builds an Engine from a request. It changes no earlier one, so a failure loses nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.base import Backend
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.fused.backend import FusedBackend
from ms_optim.backends.fused.offload import OffloadedBackend
from ms_optim.backends.gradients import stand_in_for
from ms_optim.backends.layout import Layout
from ms_optim.backends.primitive.backend import PrimitiveBackend
from ms_optim.compiler.codecs import Split
from ms_optim.compiler.idle import with_idle
from ms_optim.compiler.program import Program, Runs
from ms_optim.compiler.rule import MASTER_STATE
from ms_optim.compiler.specialize import without_update
from ms_optim.compiler.step import trace
from ms_optim.devices import FLOAT_DTYPES
from ms_optim.engine.engine import Engine, Surroundings
from ms_optim.engine.idle import idle_in, inherit
from ms_optim.engine.ranks.job import Ranks, ranks_that_share
from ms_optim.engine.ranks.partition import NOTHING, Load, load_of, partition
from ms_optim.engine.tables import build_tables, entries_of_tables, plan_tables
from ms_optim.language.nodes import Level
from ms_optim.settings.request import Request, first_of, first_of_state, spec_of
from ms_optim.state.counts import Counts
from ms_optim.state.entries import StateEntry, role_and_aliases
from ms_optim.state.idle import IdleEntry
from ms_optim.state.scalars import Scalars


def build_engine(
    request: Request, earlier: Engine | None, check_graph: Callable[[Engine], Engine | None]
) -> Engine:
    """Take a request through each stage: Spec, Program, Timetable and backend, state.

    The result goes on from the state of `earlier`, which had only the first of these parameters.
    """
    for _, parameter in request.parameters:
        parameter.init_data()
    ranks = ranks_that_share(request.options["shard"], bool(request.slices))
    if earlier and request.options["shard"]:
        ranks = earlier.ranks  # Its state cannot move.
    plans = plan_tables(request)
    spec = spec_of(request, ranks.count, {at: plan.inputs for at, plan in plans.items()})
    traced, idle, idle_writes = trace(spec), idle_in(request, earlier), set[int]()
    runs = _share_out(traced, request, ranks, idle, earlier)
    program = program_of_rank(traced, request, idle, runs, ranks.own)
    scalars = Scalars(program.scalars, earlier.scalars if earlier else {})
    backend, accumulator = _backends(request, program, list(scalars.values()))
    tables = build_tables(plans, scalars, earlier.tables if earlier else {})
    dense = list(dense_entries(request, program, backend.layout, runs, ranks.own, idle_writes))
    _fill(dense, earlier.entries if earlier else ())
    entries = [*entries_of_tables(request, tables, scalars), *dense]
    counts = Counts(entries, scalars, _counters(request), earlier.counts if earlier else None)
    engine = Engine(
        request,
        program,
        ranks,
        runs,
        scalars,
        backend,
        accumulator,
        tables,
        entries,
        counts,
        check_graph,
        earlier.surroundings if earlier else Surroundings(),
        idle,
        idle_writes,
    )
    if earlier and earlier.request.options["statistics"]:
        engine.history.take_over(earlier.history)
    return engine


def loads_of(program: Program, request: Request, idle: Container[int]) -> list[Load]:
    """Return what each tensor costs once it trains. Idle ones are divided apart from the rest."""
    loads = (load_of(member, program.kernels[member.kernel]) for member in program.members)
    return [
        replace(load, kernel=load.kernel + len(program.kernels)) if position in idle else load
        for position, load in zip(request.dense, loads)
    ]


def program_of_rank(
    program: Program, request: Request, idle: Container[int], runs: Sequence[Runs], rank: int
) -> Program:
    """Leave a rank's runs in the program, and no state of idle tensors."""
    if runs:
        own = (each[rank] for each in runs)
        members = (replace(m, start=a, stop=b) for m, (a, b) in zip(program.members, own))
        program = replace(program, members=tuple(members))
    return with_idle(program, {index for index, at in enumerate(request.dense) if at in idle})


def _share_out(
    program: Program, request: Request, ranks: Ranks, idle: Container[int], earlier: Engine | None
) -> Sequence[Runs]:
    """Divide the tensors among the ranks."""
    if ranks.count == 1:
        return []
    if earlier and earlier.request is request:  # A thaw, which one rank may notice before another.
        return earlier.runs
    kernels = [program.kernels[member.kernel] for member in program.members]
    for position, kernel in zip(request.dense, kernels):
        if position in request.slices and kernel.whole_tensors:
            raise ValueError(
                f"{request.parameters[position][0]!r} is one rank's slice (layerwise_parallel), "
                f"but {request.group_of_each[position].declaration.name} with these settings needs "
                'a whole matrix; give it a group with "rule": ms_optim.AdamW and no '
                "grad_centralization"
            )
    if not request.options["shard"]:
        return []
    return partition(loads_of(program, request, idle), ranks.count, earlier.runs if earlier else ())


def _backends(
    request: Request, program: Program, scalars: list[ms.Parameter]
) -> tuple[Backend, Backend | None]:
    """Build the backend, which arranges the program into a Timetable and renders that."""
    options, dense = request.options, (request.parameters[at][1] for at in request.dense)
    weights = [each if each.dtype in FLOAT_DTYPES else stand_in_for(each) for each in dense]
    if options["offload"]:
        return OffloadedBackend(program, weights, scalars), None
    fused = fused_or_none(options["backend"], lambda: FusedBackend(program, weights, scalars))
    backend = PrimitiveBackend(program, weights, scalars) if fused is None else fused
    # A kernel can leave out a pass by itself, but ops run whatever their inputs hold.
    has_ops = any(
        each.calls_matrix or (each.names_axes and fused is None) for each in program.kernels
    )
    if options["accumulate"] == 1 or program.ranks > 1 or not has_ops:
        return backend, None
    return backend, type(backend)(without_update(program), weights, scalars, backend.layout)


def dense_entries(
    request: Request,
    program: Program,
    layout: Layout | None,
    shares: Sequence[Runs],
    rank: int,
    idle_writes: set[int],
) -> Iterator[StateEntry]:
    """Name each tensor's state. Without a layout the entries lie nowhere, and only describe it."""
    for index, (position, member) in enumerate(zip(request.dense, program.members)):
        name, parameter = request.parameters[position]
        settings = request.settings_of_each[position]
        imports = request.group_of_each[position].declaration.imports
        kernel = program.kernels[member.kernel]
        for spec in dict.fromkeys((*(kernel.usual or kernel).states, *kernel.states)):
            slot, shape, runs = spec.codec.slots[0], member.shape, shares[index] if shares else ()
            if slot.level is Level.TENSOR:  # Every rank keeps these.
                shape, runs = (), ()
            elif slot.shape:  # It follows the tensor. The layout keeps none for an empty one.
                shape = tuple(slot.shape(shape)) if member.size else (0,)
                runs = tuple(run if run == NOTHING else (0, math.prod(shape)) for run in runs)
            has_room = spec in kernel.states
            yield (StateEntry if has_room else partial(IdleEntry, written=idle_writes))(
                spec.prefix,
                name,
                spec.attribute,
                shape,
                spec.codec,
                {each: layout.region(index, each) for each in spec.codec.slots}
                if layout and has_room
                else {},
                position,
                partial(memory.to_numpy, parameter)
                if spec.state is MASTER_STATE
                else partial(float, first_of_state(spec.state, settings)),
                *role_and_aliases(spec, imports.prefixes_for(settings), imports.recomputed),
                is_common=spec.state.per == "step",
                runs=runs,
                rank=rank,
            )


def _fill(entries: Sequence[StateEntry], earlier: Sequence[StateEntry]) -> None:
    """Give new buffers the earlier state, or else the first values."""
    known = {entry.key: entry for entry in earlier}
    for entry in entries:
        is_inherited = entry.key in known and inherit(entry, known[entry.key])
        if is_inherited or isinstance(entry, IdleEntry):
            continue
        first = 0 if isinstance(entry.codec, Split) else entry.initial()
        if entry.is_common:
            first = next((old.read() for old in earlier if old.codec == entry.codec), first)
        if isinstance(first, np.ndarray) or first != 0:  # Buffers start as zeros.
            entry.write(first)


def _counters(request: Request) -> Mapping[str, float | None]:
    return {
        each.key: first_of(request.defaults[each.beta]) if each.beta else None
        for each in request.declaration.stock.counters
    }
