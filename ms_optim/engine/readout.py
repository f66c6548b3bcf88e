"""What the host can learn from a build: settings, averaged weights, stock state, a snapshot."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.compiler.program import setting
from ms_optim.compiler.step import MISSED
from ms_optim.engine.built import Built
from ms_optim.engine.sharding.messages import gather_on_host
from ms_optim.language import host, nodes
from ms_optim.language.nodes import Node
from ms_optim.settings.groups import Group
from ms_optim.settings.request import value_of_cell
from ms_optim.state.entries import Derived, Stored

Now = Mapping[Node, float]


def now(built: Built) -> Now:
    """The scalars' values, with stock schedules as the next step will find them."""
    pairs = zip(built.program.scalars, built.scalars.values())
    values = {scalar.slot: float(held.asnumpy().item()) for scalar, held in pairs}
    for cell, slot in built.program.fed.items():
        values[slot] = value_of_cell(cell, built.scalars.global_step)
    return {nodes.load(slot): value for slot, value in values.items()}


def settings_of(built: Built, index: int) -> Mapping[str, Node]:
    return built.program.settings[built.program.members[index].row]


def current_setting(built: Built, given: Now, index: int, name: str) -> float:
    """The value that the next update of parameter `index` will use."""
    return float(host.evaluate(settings_of(built, index)[name], given))


def stock_state(built: Built) -> Iterator[Derived]:
    """What the stock class needs, beyond our own state, to resume from our checkpoints."""

    def known(index: int, name: str) -> float:
        if name == "global_step":
            return built.scalars.global_step
        if name == "updates":
            return built.scalars.global_step - built.backend.layout.region(index, MISSED).read()[0]
        return current_setting(built, now(built), index, name)

    request = built.request
    groups = enumerate(request.group_of_each)
    own = [index for index, group in groups if group.declaration == request.declaration]
    for each in request.declaration.stock.derived:
        if each.shape is None:
            listed = [
                (each.key + name, p.shape, i) for i, (name, p) in enumerate(request.parameters)
            ]
        else:
            listed = [(each.key, each.shape, index) for index in own[:1]]
        for key, shape, index in listed:
            yield Derived(
                key, each.attribute, shape, "float32", partial(each.value, partial(known, index))
            )


def snapshot(built: Built, entries: Sequence[Stored | Derived]) -> dict[str, ms.Parameter]:
    """All state, whole. If it is sharded, every rank must ask."""
    built.ranks.require_same(
        ("snapshot", built.scalars.global_step),
        "all ranks must call state_dict() after the same step",
    )
    sharded = [entry for entry in entries if isinstance(entry, Stored) and entry.runs]
    whole = gather_on_host([e.read_own() for e in sharded], [e.runs for e in sharded], built.ranks)
    gathered = {entry.key: flat.reshape(entry.shape) for entry, flat in zip(sharded, whole)}
    arrays = {
        **{each.key: gathered[each.key] if each.runs else each.read().copy() for each in entries},
        **{key: parameter.asnumpy().copy() for key, parameter in built.scalars.saved.items()},
    }
    return {key: memory.parameter_over(array, key) for key, array in arrays.items()}


def averaged_weights(built: Built) -> dict[int, np.ndarray]:
    """By parameter index, for those whose rule keeps an average. Sharded, all ranks must ask."""
    entries, scalars, averages = defaultdict(list), now(built), {}
    for entry in built.stored:
        entries[entry.member].append(entry)
    for index, member in enumerate(built.program.members):
        kernel, (_, parameter) = (
            built.program.kernels[member.kernel],
            built.request.parameters[index],
        )
        if kernel.average is None:
            continue
        weights = (
            memory.to_numpy(parameter).reshape(-1)[member.start : member.stop].astype(np.float32)
        )
        given: dict[Node, host.Numbers] = {**scalars, kernel.weight.decode().node: weights}
        for name in settings_of(built, index):
            given[setting(name)] = current_setting(built, scalars, index, name)
        used = set(nodes.walk([kernel.average]))
        for entry in entries[index]:
            if (decoded := entry.codec.decode().node) in used:
                given[decoded] = entry.read_own()
        averages[index] = np.broadcast_to(host.evaluate(kernel.average, given), weights.shape)
    if built.runs:
        runs = [built.runs[index] for index in averages]
        averages = dict(zip(averages, gather_on_host(list(averages.values()), runs, built.ranks)))
    return averages


def table(built: Built, groups: Sequence[Group]) -> str:
    """A row for each group."""
    scalars, state_bytes = now(built), Counter[int]()
    for entry in built.stored:
        state_bytes[entry.member] += entry.bytes

    def shown(name: str, members: list[int]) -> str:
        having = (index for index in members if name in settings_of(built, index))
        values = {f"{current_setting(built, scalars, index, name):.6g}" for index in having}
        return "/".join(sorted(values)) or "-"

    rows = [
        ["group", "rule", "backend", "tensors", "elements", "lr", "weight decay", "state bytes"]
    ]
    for group in groups:
        members = [i for i, each in enumerate(built.request.group_of_each) if each is group]
        rows.append(
            [
                str(group.number),
                group.declaration.name,
                built.backend.name,
                str(len(members)),
                f"{sum(built.program.members[index].size for index in members):,}",
                shown("lr", members),
                shown("weight_decay", members),
                f"{sum(state_bytes[index] for index in members):,}",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if built.runs:
        lines.append(
            f"Sharded among {built.ranks.count} ranks; bytes are rank {built.ranks.own}'s."
        )
    return "\n".join(lines)
