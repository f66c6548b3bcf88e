"""Evaluates parts of the program on the host: settings and averaged weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ms_optim.backends import memory
from ms_optim.compiler.codecs import weight_slot
from ms_optim.compiler.counts import UPDATES
from ms_optim.compiler.program import setting
from ms_optim.devices import FLOAT_DTYPES
from ms_optim.engine.ranks.messages import gather_on_host
from ms_optim.language import host, nodes
from ms_optim.language.nodes import Node, Slot
from ms_optim.settings.request import value_of_cell
from ms_optim.state.entries import StateEntry

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine

Now = Mapping[Node, host.Numbers]
_REPLAYED = 2000  # Updates. What a rule kept of earlier ones has decayed.


def now(engine: Engine) -> Now:
    """Return the scalars' values, with stock schedules as the next step will find them."""
    lists = {each.slot for each in engine.program.scalars if isinstance(each.first, np.ndarray)}
    pairs = zip(engine.program.scalars, engine.scalars.values())
    values: dict[Slot, host.Numbers] = {
        scalar.slot: held.asnumpy() if scalar.slot in lists else float(held.asnumpy().item())
        for scalar, held in pairs
        if scalar.slot in lists or held.size == 1  # No setting reads a history.
    }
    for cell, slot in engine.program.fed.items():
        values[slot] = value_of_cell(cell, engine.scalars.global_step)
    return {nodes.load(slot): value for slot, value in values.items()}


def current_setting(engine: Engine, given: Now, position: int, name: str) -> float:
    """Return the value that a parameter's next update will use."""
    return float(host.evaluate(engine.program.asked[position][name], given))


def _by_position(engine: Engine) -> dict[int, list[StateEntry]]:
    entries = defaultdict(list)
    for entry in engine.entries:
        entries[entry.position].append(entry)
    return entries


def _known(
    engine: Engine, scalars: Now, entries: Sequence[StateEntry], roots: Sequence[Node]
) -> dict[Node, host.Numbers]:
    """Return one parameter's settings, and the state that `roots` read."""
    position, given, used = entries[0].position, dict(scalars), set(nodes.walk(roots))
    for name in engine.program.asked[position]:
        given[setting(name)] = current_setting(engine, scalars, position, name)
    for entry in entries:
        if (decoded := entry.codec.decode().node) in used:
            given[decoded] = entry.read_own()
    return given


def recompute(engine: Engine, wanted: Sequence[StateEntry]) -> None:
    """Replay a rule's per-tensor numbers up to each parameter's count."""
    entries, scalars = _by_position(engine), now(engine) if wanted else {}
    members = dict(zip(engine.request.dense, engine.program.members))
    results: dict[object, dict[Node, host.Numbers]] = {}
    for entry in wanted:
        member, count = members[entry.position], engine.counts.of(entry.position)
        siblings = entries[entry.position]
        own = {each.codec.slots[0]: each for each in siblings if each.role is entry.role}
        if (key := (member.kernel, member.row, count)) not in results:
            kernel = engine.program.kernels[member.kernel]
            stores = [s for s in (kernel.usual or kernel).stores if s.slot in own]
            given = _known(engine, scalars, siblings, [each.value for each in stores])
            given.update({nodes.load(slot): each.initial() for slot, each in own.items()})
            for done in range(max(count - _REPLAYED, 0), count):
                given[nodes.load(UPDATES)] = float(done)
                given.update({nodes.load(s.slot): host.evaluate(s.value, given) for s in stores})
            results[key] = given
        entry.write(np.reshape(results[key][entry.codec.decode().node], ()))


def averaged_weights(engine: Engine) -> dict[int, np.ndarray]:
    """Return the averages that the rules keep, by position. Sharded, all ranks must ask."""
    entries, scalars, averages = _by_position(engine), now(engine), {}
    for position, member in zip(engine.request.dense, engine.program.members):
        kernel = engine.program.kernels[member.kernel]
        parameter = engine.request.parameters[position][1]
        if kernel.average is None or parameter.dtype not in FLOAT_DTYPES:
            continue
        given = _known(engine, scalars, entries[position], [kernel.average])
        given[nodes.load(UPDATES)] = float(engine.counts.of(position))
        own = memory.to_numpy(parameter).reshape(-1)[member.start : member.stop]
        given[nodes.load(weight_slot(kernel.weight.dtype))] = own.astype(kernel.weight.precision)
        averages[position] = np.broadcast_to(host.evaluate(kernel.average, given), own.shape)
    if engine.runs:
        engine.ranks.barrier("entering averaged()")
        runs = [engine.runs[position] for position in averages]
        averages = dict(zip(averages, gather_on_host(list(averages.values()), runs, engine.ranks)))
    return averages
