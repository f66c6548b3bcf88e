"""The text of `opt.explain()`."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING

from ms_optim.compiler.step import SKIPPED_SPIKES
from ms_optim.engine import readout, skips
from ms_optim.protocols import names_of
from ms_optim.settings.groups import Group

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine

_NAMED = 8
_COLUMNS = ["group", "rule", "backend", "tensors", "elements", "lr", "weight decay", "state bytes"]


def explanation(engine: Engine) -> str:
    """Return how the run stands, a row for each group's dense parameters, and each table."""
    request, now = engine.request, readout.now(engine)
    lines = [_headline(engine), *_groups(engine, now)]
    lines += [_members(group) for group in request.groups if group.name and group.parameters]
    if engine.runs:
        ranks = engine.ranks
        lines.append(f"Sharded among {ranks.count} ranks; bytes are rank {ranks.own}'s.")
    for position, table in request.tables.items():
        update, (height, width) = engine.tables[position], table.weights.shape
        rule = (
            "its host table's rule"
            if table.has_own_rule
            else f"{request.group_of_each[position].declaration.name}, "
            f"lr {_shown(engine, now, [position], 'lr')}, "
            f"{sum(entry.bytes for entry in update.entries):,} state bytes"
        )
        lines.append(f"{table.handle.name}: {height:,} rows of {width:,}; {update.backend}; {rule}")
    if request.options["skip_nonfinite"] and (cause := skips.cause(engine)):
        lines.append(f"The last update was skipped, for {cause}.")
    return "\n".join(lines)


def _members(group: Group) -> str:
    names = [names_of(each)[0] for each in group.parameters]
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return f"Group {group.number} ({group.name}) has {', '.join(names[:_NAMED])}{more}."


def _headline(engine: Engine) -> str:
    scalars, scale = engine.scalars, engine.request.options["loss_scale"]
    parts = [f"{engine.request.declaration.name} after {scalars.global_step:,} updates"]
    if "skipped_steps" in scalars:
        parts.append(f"{int(scalars['skipped_steps'].asnumpy()):,} skipped")
    if SKIPPED_SPIKES in scalars:
        parts[-1] += f", {int(scalars[SKIPPED_SPIKES].asnumpy()):,} of them for a spike"
    if "current_loss_scale" in scalars:
        parts.append(f"dynamic loss scale {float(scalars['current_loss_scale'].asnumpy()):,.10g}")
    elif scale != 1:
        parts.append(f"loss scale {scale:,.10g}")
    return "; ".join(parts)


def _shown(engine: Engine, now: readout.Now, positions: list[int], name: str) -> str:
    having = (each for each in positions if name in engine.program.asked[each])
    values = {f"{readout.current_setting(engine, now, each, name):.6g}" for each in having}
    return "/".join(sorted(values)) or "-"


def _groups(engine: Engine, now: readout.Now) -> list[str]:
    request, state_bytes = engine.request, Counter[int]()
    for entry in engine.entries:
        state_bytes[entry.position] += entry.bytes

    def sizes(positions: list[int]) -> tuple[str, str, str]:
        elements = sum(request.parameters[each][1].size for each in positions)
        held = sum(state_bytes[each] for each in positions)
        return f"{len(positions):,}", f"{elements:,}", f"{held:,}"

    rows = [_COLUMNS]
    for group in request.groups:
        positions = [each for each in request.dense if request.group_of_each[each] is group]
        (*counts, held), shown = sizes(positions), partial(_shown, engine, now, positions)
        titles = group.label, group.declaration.name, engine.backend.name
        rows.append([*titles, *counts, shown("lr"), shown("weight_decay"), held])
    if len(request.groups) > 1:
        *counts, held = sizes(request.dense)
        rows.append(["total", "", "", *counts, "", "", held])
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
