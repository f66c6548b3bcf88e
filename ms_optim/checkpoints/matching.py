"""Matches saved state with an optimizer's, parameter by parameter, and checks all that it takes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

import numpy as np

from ms_optim.checkpoints.compact import Compact
from ms_optim.checkpoints.importers import FOREIGN_PREFIXES, Target
from ms_optim.checkpoints.saved import GROUP_PREFIX, IDLE_PREFIX, Saved, StateError, Unread
from ms_optim.compiler.counts import COUNT_PREFIX
from ms_optim.state.entries import Role, StateEntry


@dataclass
class Match:
    arrays: dict[StateEntry, np.ndarray] = field(default_factory=dict)  # This rank's part of each.
    reset: list[StateEntry] = field(default_factory=list)  # What the saving optimizer did not have.
    recomputed: list[StateEntry] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    surplus: list[str] = field(default_factory=list)
    resumed: set[int] = field(default_factory=set)  # The parameters whose rule finds its state.
    absent: list[str] = field(default_factory=list)  # The others' names.
    misfits: list[str] = field(default_factory=list)  # Another rule's state, for our parameters.


def match(saved: Saved, target: Target, weights: Container[str]) -> Match:
    """Pair saved keys with entries. `weights` are the network's names, and so no keys of state."""
    found, by_position = Match(), defaultdict[int, list[StateEntry]](list)
    for entry in target.entries:
        by_position[entry.position].append(entry)
    for entries in by_position.values():
        _match_parameter(saved, entries, found)
    names = {entry.name for entry in target.entries}
    for prefix, name in _unused(saved, target, names):
        key = prefix + name
        if key not in weights and key not in names:
            found.surplus.append(saved.sources[key])
            is_optional = saved.is_ours and name not in found.absent
            if name in names and prefix in FOREIGN_PREFIXES and not is_optional:
                found.misfits.append(saved.sources[key])
    return found


def _match_parameter(saved: Saved, entries: list[StateEntry], found: Match) -> None:
    """A rule's state and its count belong together: a parameter takes all of them, or none."""
    name, position = entries[0].name, entries[0].position
    if name in saved.unstarted:
        found.reset += entries
        found.resumed.add(position)
        return
    if IDLE_PREFIX + name in saved and saved.amount(IDLE_PREFIX + name):
        left_out = [each for each in entries if each.shape != () and each.key not in saved]
        found.reset += left_out
        entries = [each for each in entries if each not in left_out]
    needs = (Role.RULE, Role.RECOMPUTED) if saved.is_ours else (Role.RULE,)
    needed = [entry for entry in entries if entry.role in needs]
    needed = needed or [entry for entry in entries if entry.role is Role.LATE]
    [count] = [entry for entry in entries if entry.role is Role.COUNT]
    is_whole = all(entry.key in saved for entry in (*needed, count))
    if is_whole and (needed or saved.is_ours or "global_step" in saved):
        found.resumed.add(position)
    else:
        found.absent.append(name)
        found.misfits += [saved.sources[e.key] for e in needed if e.key in saved.sources]
        if saved.is_ours and count.key in saved and not found.misfits:
            found.misfits.append(saved.sources[count.key])
    for entry in entries:
        # Toolkits keep averages of their own under the keys that ours have.
        is_meant = saved.is_ours or entry.role is not Role.OPTION or entry.prefix == "master."
        if entry.key in saved and is_meant:
            if position in found.resumed or entry.role is Role.OPTION:
                found.arrays.update(_own_parts(saved, entry))
        elif saved.is_ours or entry.role in (Role.RULE, Role.LATE):
            found.missing.append(entry.key)
        elif position in found.resumed:
            (found.recomputed if entry.role is Role.RECOMPUTED else found.reset).append(entry)


def _unused(saved: Saved, target: Target, names: set[str]) -> Iterator[tuple[str, str]]:
    """Prefixes and parameters' names of state that nothing took. Other keys are the network's."""
    counted = [
        key.removeprefix(COUNT_PREFIX) for key in saved.values if key.startswith(COUNT_PREFIX)
    ]
    foreign = dict.fromkeys([*FOREIGN_PREFIXES, *sorted(saved.prefixes)])
    prefixes = target.prefixes if saved.is_ours else list(foreign)
    for name in dict.fromkeys([*counted, *sorted(names)]):
        for prefix in prefixes:
            key = prefix + name
            is_left = key in saved.sources and saved.sources[key] not in saved.used
            if not is_left or prefix in (GROUP_PREFIX, IDLE_PREFIX):
                continue
            if saved.is_ours:
                is_state = prefix != "ema." or f"ema_updates.{name}" in saved
            else:  # `experimental.optim` keeps zeros for the options that are off.
                is_state = bool(saved.peek(key).any())
            if is_state:
                yield prefix, name


def _own_parts(saved: Saved, entry: StateEntry) -> dict[StateEntry, np.ndarray]:
    if entry.role is Role.COUNT:
        return {entry: saved.amount(entry.key, (), entry.dtype).reshape(-1)}
    value = saved.use(entry.key)
    if not isinstance(value, (Unread, Compact)):
        flat = saved.array(entry.key, entry.shape, entry.dtype).reshape(-1)
        return {entry: flat[entry.own].copy() if entry.runs else flat}
    if value.shape != entry.shape and {value.shape, entry.shape} != {(), (1,)}:
        raise StateError(f"{entry.key!r} must have shape {entry.shape}, got {value.shape}")
    if isinstance(value, Compact):
        return value.taken_by(entry)
    return {entry: value.read(entry.own).astype(entry.dtype, copy=False)}
