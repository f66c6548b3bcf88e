"""Builds an Engine from a request. It changes no earlier one, so a failure loses nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from ms_optim.compiler.program import Program, Runs
from ms_optim.compiler.rule import MASTER_STATE
from ms_optim.compiler.specialize import without_update
from ms_optim.compiler.step import trace
from ms_optim.devices import FLOAT_DTYPES
from ms_optim.engine.engine import Engine, Surroundings
from ms_optim.engine.ranks.job import Ranks, ranks_that_share
from ms_optim.engine.ranks.partition import NOTHING, load_of, partition
from ms_optim.engine.tables import build_tables, entries_of_tables, plan_tables
from ms_optim.language.nodes import Level
from ms_optim.settings.request import Request, first_of, first_of_state, spec_of
from ms_optim.state.counts import Counts
from ms_optim.state.entries import StateEntry, role_and_aliases
from ms_optim.state.scalars import Scalars


def build_engine(
    request: Request, earlier: Engine | None, check_graph: Callable[[Engine], Engine | None]
) -> Engine:
    """Take a request through each stage: Spec, Program, Timetable and backend, state.

    The result goes on from the state of `earlier`, which had only the first of these parameters.
    """
    ranks = earlier.ranks if earlier else ranks_that_share(request.options["shard"])
    plans = plan_tables(request)
    spec = spec_of(request, ranks.count, {at: plan.inputs for at, plan in plans.items()})
    program, runs = _share_out(trace(spec), request, ranks, earlier.runs if earlier else ())
    scalars = Scalars(program.scalars, earlier.scalars if earlier else {})
    backend, accumulator = _backends(request, program, list(scalars.values()))
    tables = build_tables(plans, scalars, earlier.tables if earlier else {})
    dense = list(_dense_entries(request, program, backend.layout, runs, ranks))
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
    )
    if earlier and earlier.request.options["statistics"]:
        engine.history.take_over(earlier.history)
    return engine


def _share_out(
    program: Program, request: Request, ranks: Ranks, settled: Sequence[Runs]
) -> tuple[Program, list[Runs]]:
    """Divide the tensors among the ranks, and leave this rank's runs in the program."""
    if ranks.count == 1:
        return program, []
    kernels = [program.kernels[member.kernel] for member in program.members]
    loads = list(map(load_of, program.members, kernels))
    forms = [(name, each.shape) for name, each in request.parameters]
    guards = [request.options[name] for name in ("statistics", "skip_spikes", "zclip")]
    guards.append(request.options["skip_norm"] and first_of(request.options["skip_norm"]))
    ranks.require_same(
        "building an optimizer",
        (forms, [kernel.weight for kernel in kernels], loads, guards),
        "with shard=True, all ranks must build the same optimizer for the same parameters",
    )
    runs = partition(loads, ranks.count, settled)
    own = (each[ranks.own] for each in runs)
    members = (replace(m, start=a, stop=b) for m, (a, b) in zip(program.members, own))
    return replace(program, members=tuple(members)), runs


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


def _dense_entries(
    request: Request, program: Program, layout: Layout, shares: Sequence[Runs], ranks: Ranks
) -> Iterator[StateEntry]:
    for index, (position, member) in enumerate(zip(request.dense, program.members)):
        name, parameter = request.parameters[position]
        settings = request.settings_of_each[position]
        imports = request.group_of_each[position].declaration.imports
        for spec in program.kernels[member.kernel].states:
            slot, shape, runs = spec.codec.slots[0], member.shape, shares[index] if shares else ()
            if slot.level is Level.TENSOR:  # Every rank keeps these.
                shape, runs = (), ()
            elif slot.shape:  # It follows the tensor. The layout keeps none for an empty one.
                shape = tuple(slot.shape(shape)) if member.size else (0,)
                runs = tuple(run if run == NOTHING else (0, math.prod(shape)) for run in runs)
            yield StateEntry(
                spec.prefix,
                name,
                spec.attribute,
                shape,
                spec.codec,
                {each: layout.region(index, each) for each in spec.codec.slots},
                position,
                partial(memory.to_numpy, parameter)
                if spec.state is MASTER_STATE
                else partial(float, first_of_state(spec.state, settings)),
                *role_and_aliases(spec, imports.prefixes_for(settings), imports.recomputed),
                is_common=spec.state.per == "step",
                runs=runs,
                rank=ranks.own,
            )


def _fill(entries: Sequence[StateEntry], earlier: Sequence[StateEntry]) -> None:
    """Give new buffers the earlier state, or else the first values."""
    known = {entry.key: entry for entry in earlier}
    for entry in entries:
        if entry.key in known:
            entry.take_over(known[entry.key])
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
