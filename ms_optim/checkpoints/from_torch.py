"""Reads a torch optimizer's `state_dict()`, nested or flattened, into keys with names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ms_optim.backends import memory
from ms_optim.checkpoints.saved import GROUP_PREFIX, Saved, StateError
from ms_optim.compiler.counts import COUNT_PREFIX
from ms_optim.compiler.rates import RATE, of_group

SLOTS = (
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "mu_product", "momentum_buffer"),
    *("sum", "square_avg", "acc_delta", "grad_avg", "prev", "step_size", "ax", "eta", "mu"),
)
_FLAT_STATE = re.compile(rf"(?:(?:optimizer[./])?state[./](.+)|(\d+))[./]({'|'.join(SLOTS)}|step)")
_FLAT_GROUP = re.compile(r"(?:optimizer[./])?param_groups[./](\d+)[./](\w+)")

Fields = Mapping[str, object]


def _nested(state: Fields) -> tuple[Mapping[object, Fields], Sequence[Fields]] | None:
    """The state by parameter, and the groups."""
    slots, groups = state.get("state"), state.get("param_groups", [])
    if isinstance(slots, Mapping) and isinstance(groups, Sequence):
        return slots, groups
    by_parameter = defaultdict[object, dict[str, object]](dict)
    by_group = defaultdict[int, dict[str, object]](dict)
    for key, value in state.items():
        if found := _FLAT_STATE.fullmatch(key):
            by_parameter[found[1] or found[2]][found[3]] = value
        elif found := _FLAT_GROUP.fullmatch(key):
            by_group[int(found[1])][found[2]] = value
    is_torchs = by_parameter and "global_step" not in state
    return (by_parameter, [by_group[n] for n in sorted(by_group)]) if is_torchs else None


def _ids(group: Fields) -> list[str]:
    return [str(each) for each in memory.to_numpy(group.get("params", [])).reshape(-1).tolist()]


def _names(
    groups: Sequence[Fields], names: Sequence[str], rename: Mapping[str, str]
) -> dict[str, str]:
    """Name torch's ids: as `rename` says, or as torch was told, or by position."""
    ids = [each for group in groups for each in _ids(group)]
    known = {
        each: str(name)
        for group in groups
        for each, name in zip(_ids(group), np.ravel(np.array(group.get("param_names", []))))
    }
    if not known and not any(old.isdecimal() for old in rename):
        if ids and len(ids) != len(names):
            raise StateError(
                f"torch's optimizer had {len(ids)} parameters and this one has {len(names)}, so "
                "positions cannot match them; pass rename={number: name}"
            )
        known = dict(zip(ids or map(str, range(len(names))), names))
    return {**{each: rename.get(name, name) for each, name in known.items()}, **rename}


def from_torch(state: Fields, names: Sequence[str], rename: Mapping[str, str]) -> Saved | None:
    """Read torch's state, or return None for any other. `names` are ours, group by group."""
    if (nested := _nested(state)) is None:
        return None
    (by_parameter, groups), saved = nested, Saved({}, {})
    name_of = _names(groups, names, rename)
    for number, group in enumerate(groups):
        members = [name_of.get(each, each) for each in _ids(group)]
        members = members or (list(names) if len(groups) == 1 else [])
        saved.values.update({GROUP_PREFIX + name: number for name in members})
        saved.unstarted.update(members)  # torch makes a parameter's state in its first update.
        for setting, value in group.items():
            saved.values[of_group(RATE if setting == "lr" else setting, number)] = value
    steps = []
    for each, slots in by_parameter.items():
        name = name_of.get(str(each), str(each))
        slots = {slot: value for slot, value in slots.items() if value is not None}
        if "square_avg" in slots and "acc_delta" not in slots:  # RMSprop, maybe with no momentum.
            slots.setdefault("momentum_buffer", np.zeros_like(memory.to_numpy(slots["square_avg"])))
        for slot, value in slots.items():
            saved.values[f"{slot}.{name}"] = value
            saved.sources[f"{slot}.{name}"] = f"state.{each}.{slot}"
        if "step" in slots:
            steps.append(int(saved.amount(f"step.{name}")))
        if slots:  # SGD keeps no count, and only needs to know that it has started.
            saved.unstarted.discard(name)
            saved.values[COUNT_PREFIX + name] = steps[-1] if "step" in slots else 1
    if steps:
        saved.values["global_step"] = max(steps)
    return saved
