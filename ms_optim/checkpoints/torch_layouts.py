"""Brings each layout of a torch optimizer's `state_dict()` to the nested one, with plain settings.

`torch.optim` numbers the parameters, and `torch.distributed.checkpoint` names them. Either may be
flattened, to keys such as `state.0.exp_avg` and `param_groups.fc.weight.lr`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypedDict

from ms_optim.backends import memory
from ms_optim.checkpoints.saved import FORMAT_KEY

SLOTS = (
    *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "mu_product", "momentum_buffer"),
    *("sum", "square_avg", "acc_delta", "grad_avg", "prev", "step_size", "ax", "eta", "mu"),
)
_FLAT_STATE = re.compile(r"(?:(?:optimizer[./])?state[./](.+)|(\d+))[./](\w+)")
_FLAT_GROUP = re.compile(r"(?:optimizer[./])?param_groups[./](.+?)[./]([^\W\d]\w*)([./]\d+)?")

Fields = Mapping[str, object]


class Nested(TypedDict):
    state: Mapping[str, Fields]  # By each parameter's number or name.
    param_groups: Sequence[Fields]


def nested(state: object) -> Nested | None:
    """Return torch's state in the nested layout, or None for any other state."""
    if not isinstance(state, Mapping):
        return None
    slots, groups = state.get("state"), state.get("param_groups", [])
    if not isinstance(slots, Mapping) or not isinstance(groups, Sequence):
        slots, groups = _flat_slots(state), _flat_groups(state)
        is_torchs = slots or any("lr" in group for group in groups)
        if not is_torchs or any(str(key).endswith(FORMAT_KEY) for key in state):
            return None
    # Apex keeps the count in each group. A file that has none can be given one by hand.
    count = {"step": state["global_step"]} if "global_step" in state else {}
    return Nested(
        state={str(each): own for each, own in slots.items()},
        param_groups=[
            {key: _plain(value) for key, value in {**count, **group}.items()}
            for group in groups or [{}]
        ],
    )


def listed(group: Fields, key: str) -> list[object]:
    """Return a group's list. A checkpoint file does not keep a list of one apart from a scalar."""
    value = group.get(key, [])
    return value if isinstance(value, list) else [value]


def _plain(value: object) -> object:
    """Turn the tensors in a setting into Python's numbers and lists."""
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if not hasattr(value, "dtype"):
        return value
    array = memory.to_numpy(value)
    return array.item() if array.size == 1 else array.tolist()


def _flat_slots(state: Mapping[object, object]) -> dict[str, Fields]:
    by_parameter = defaultdict[str, dict[str, object]](dict)
    for key, value in state.items():
        found = _FLAT_STATE.fullmatch(str(key))
        # Beside a `global_step`, a key such as `0.mu` is a weight of MindSpore's checkpoint.
        if found and (found[1] or (found[3] in (*SLOTS, "step") and "global_step" not in state)):
            by_parameter[found[1] or found[2]][found[3]] = value
    return {each: own for each, own in by_parameter.items() if own.keys() & {*SLOTS, "step"}}


def _flat_groups(state: Mapping[object, object]) -> list[Fields]:
    """Gather the groups. Where the keys name parameters, each has a group of its own."""
    groups = defaultdict[str, dict[str, object]](dict)
    elements = defaultdict[tuple[str, str], dict[int, object]](dict)
    for key, value in state.items():
        if found := _FLAT_GROUP.fullmatch(str(key)):
            if found[3]:
                elements[found[1], found[2]][int(found[3][1:])] = value
            else:
                groups[found[1]][found[2]] = value
    for (owner, setting), parts in elements.items():
        groups[owner][setting] = [parts[index] for index in sorted(parts)]
    if all(owner.isdecimal() for owner in groups):
        return [groups[owner] for owner in sorted(groups, key=int)]
    return [{**group, "params": [name], "param_names": []} for name, group in groups.items()]
