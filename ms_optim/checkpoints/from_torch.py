"""Reads a torch optimizer's state into keys with names, and checks its class and flags."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ms_optim.backends import memory
from ms_optim.checkpoints.saved import GROUP_PREFIX, Saved, StateError, listing
from ms_optim.checkpoints.torch_classes import another_class, note_flags
from ms_optim.checkpoints.torch_layouts import Fields, Nested
from ms_optim.checkpoints.torch_names import ids_of, our_names
from ms_optim.compiler.counts import COUNT_PREFIX
from ms_optim.compiler.rates import RATE, of_group

if TYPE_CHECKING:
    from ms_optim.checkpoints.importers import Target


def from_torch(theirs: Nested, target: Target, rename: Mapping[str, str]) -> Saved:
    """Return torch's state under our parameters' names, and with torch's prefixes."""
    saved, groups = Saved({}, {}), theirs["param_groups"]
    name_of = our_names(theirs, target, rename)
    number_of = {each: number for number, group in enumerate(groups) for each in ids_of(group)}
    if not number_of and len(groups) == 1:
        number_of = dict.fromkeys([*(name_of if "lr" in groups[0] else ()), *theirs["state"]], 0)
    elif not number_of:
        saved.doubts.append("torch's groups lack 'params', so their settings are nobody's")
    for number, group in enumerate(groups):
        for setting, value in group.items():
            saved.values[of_group(RATE if setting == "lr" else setting, number)] = value
    for each in {**number_of, **theirs["state"]}:
        name, group = name_of.get(each, each), groups[number_of[each]] if each in number_of else {}
        slots = {k: v for k, v in theirs["state"].get(each, {}).items() if v is not None}
        if slots:
            _take_slots(saved, target.state_names.get(name, name), each, slots)
            _take_count(saved, name, slots, group)
        else:  # torch makes a parameter's state in its first update.
            saved.unstarted.add(target.state_names.get(name, name))
        if each in number_of:
            saved.values[GROUP_PREFIX + name] = number_of[each]
        if name in target.rules:
            _check_class(target, name, each, group, slots)
            note_flags(saved, group, target.groups[name], target.rules[name])
    return saved


def _take_slots(saved: Saved, name: str, saved_id: str, slots: Fields) -> None:
    if "square_avg" in slots and "acc_delta" not in slots:  # RMSprop, maybe with no momentum.
        slots = {"momentum_buffer": np.zeros_like(memory.to_numpy(slots["square_avg"])), **slots}
    for slot, value in slots.items():
        prefix = "master." if slot == "master_param" else f"{slot}."  # Transformer Engine's.
        saved.values[prefix + name] = value
        saved.sources[prefix + name] = f"state.{saved_id}.{slot}"
        if slot == "step":
            saved.use(prefix + name)
        elif slot != "master_param":
            saved.prefixes.add(prefix)


def _take_count(saved: Saved, name: str, slots: Fields, group: Fields) -> None:
    key, step = COUNT_PREFIX + name, slots.get("step", group.get("step"))
    if step is None:
        saved.values[key] = 1  # SGD keeps no count, and only needs to know that it has started.
        saved.has_counts &= slots.keys() == {"momentum_buffer"}
        return
    saved.values[key] = step
    saved.values[key] = count = int(saved.amount(key))
    if "global_step" not in saved or saved.peek("global_step") < count:
        saved.values["global_step"] = count


def _check_class(target: Target, name: str, saved_id: str, group: Fields, slots: Fields) -> None:
    receiver = target.rules[name]
    if (saver := another_class({*group, *slots}, receiver)) is None:
        return
    own = [entry for entry in target.entries if target.holders[entry.name] == name]
    places = {"step.", *(prefix for entry in own for prefix in (entry.prefix, *entry.aliases))}
    odd = [f"state.{saved_id}.{slot}" for slot in slots if f"{slot}." not in places]
    raise StateError(
        f"the state was saved by torch's {saver}, and {name!r} is updated by {receiver.title}"
        f"{listing(', which has no place for', odd)}; build that class, or load the weights alone"
    )
