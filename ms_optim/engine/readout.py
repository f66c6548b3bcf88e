"""What the host can learn from a plan: current settings, averaged weights, a table of both."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.program import setting
from ms_optim.engine.plan import Plan
from ms_optim.engine.settings.groups import Group
from ms_optim.engine.sharding.messages import gather_on_host
from ms_optim.engine.step import MISSED
from ms_optim.language import host, nodes
from ms_optim.language.functions import F
from ms_optim.language.nodes import Node
from ms_optim.language.rule import call_by_name
from ms_optim.language.symbols import as_number

Now = Mapping[Node, float]


def current_setting(plan: Plan, now: Now, index: int, name: str) -> float:
    """The value that the next update of parameter `index` will use."""
    return float(host.evaluate(plan.program.groups[plan.parameters[index].member.group][name], now))


def updates_of(plan: Plan, index: int, global_step: int) -> int:
    return global_step - int(plan.backend.layout.view(index, MISSED)[0])


def averaged_weights(plan: Plan, now: Now) -> dict[int, np.ndarray]:
    """By parameter index, for those whose rule keeps an average. Sharded, all ranks must ask."""
    entries = defaultdict(list)
    for entry in plan.entries:
        entries[entry.member].append(entry)
    averages = {}
    for index, planned in enumerate(plan.parameters):
        traced = planned.traced
        if traced.rule.average is None:
            continue
        own = slice(planned.member.start, planned.member.stop)
        weights = memory.to_numpy(planned.parameter).reshape(-1)[own].astype(np.float32)
        given = {**now, traced.weight.decode().node: weights}
        given.update(
            {
                setting(name): current_setting(plan, now, index, name)
                for name in plan.program.groups[planned.member.group]
            }
        )
        average = as_number(call_by_name(traced.rule.average, F, traced.values))
        used = set(nodes.walk([average]))
        given.update(
            {
                entry.storage.decode().node: entry.read_own()
                for entry in entries[index]
                if entry.storage.decode().node in used
            }
        )
        averages[index] = np.broadcast_to(host.evaluate(average, given), weights.shape)
    if plan.runs:
        runs = [plan.runs[index] for index in averages]
        averages = dict(zip(averages, gather_on_host(list(averages.values()), runs, plan.ranks)))
    return {
        index: flat.reshape(plan.parameters[index].member.shape) for index, flat in averages.items()
    }


def table(plan: Plan, groups: Sequence[Group], now: Now) -> str:
    """A row for each group."""
    state_bytes: dict[int, int] = defaultdict(int)
    for entry in plan.entries:
        state_bytes[entry.member] += entry.bytes
    rows = [
        ["group", "rule", "backend", "tensors", "elements", "lr", "weight decay", "state bytes"]
    ]
    for group in groups:
        members = [index for index, each in enumerate(plan.parameters) if each.group is group]
        settings = [
            "/".join(
                sorted(
                    {
                        f"{current_setting(plan, now, index, name):.6g}"
                        for index in members
                        if name in plan.program.groups[plan.parameters[index].member.group]
                    }
                )
            )
            or "-"
            for name in ("lr", "weight_decay")
        ]
        rows.append(
            [
                str(group.number),
                group.rule_name,
                plan.backend.name,
                str(len(members)),
                f"{sum(plan.parameters[index].member.size for index in members):,}",
                *settings,
                f"{sum(state_bytes[index] for index in members):,}",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if plan.runs:
        lines.append(f"Sharded among {plan.ranks.count} ranks; bytes are rank {plan.ranks.own}'s.")
    return "\n".join(lines)
