"""Turns a checkpoint of any kind that we read into today's format. Nothing here writes state."""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ms_optim.checkpoints import from_toolkits
from ms_optim.checkpoints.compact import bundled
from ms_optim.checkpoints.from_torch import from_torch
from ms_optim.checkpoints.migrations import MISSED_PREFIX, Loader, migrated
from ms_optim.checkpoints.rates import OF_GROUP
from ms_optim.checkpoints.saved import (
    FORMAT_KEY,
    GROUP_PREFIX,
    IDLE_PREFIX,
    Saved,
    StateError,
    check_format,
    listing,
)
from ms_optim.checkpoints.torch_classes import Receiver, flags_of, note_flags
from ms_optim.checkpoints.torch_layouts import SLOTS, nested
from ms_optim.compiler.counts import COUNT_PREFIX, SMALLEST_POWER
from ms_optim.compiler.rates import RATE, of_group
from ms_optim.engine.tables import WINDOW_PREFIX
from ms_optim.settings.request import Request
from ms_optim.state.entries import Role, StateEntry

# What precedes a parameter's name in the checkpoints of MindSpore's, torch's and toolkits' classes.
FOREIGN_PREFIXES = (
    *(f"{slot}." for slot in SLOTS),
    *(f"{family}_{moment}." for family in ("adam", "nadam", "lamb", "lion") for moment in "mv"),
    *("moment.", "moments.", "moment1.", "moment2.", "moment3.", "vhat.", "prev_gradient."),
    *("accum.", "accum_update.", "linear.", "mean_square.", "mean_grad.", "momentum_buf."),
    *("ax_.", "exp_avg_sq_row_", "exp_avg_sq_col_", "exp_avg_sq_"),
    *("exp_avg_insta_row_", "exp_avg_insta_col_", from_toolkits.MUONS_SUM),
)
_OWN_PREFIXES = (
    *(COUNT_PREFIX, GROUP_PREFIX, MISSED_PREFIX, "master.", "accumulated.", "accumulated_any."),
    *("ema.", "ema_updates.", "swa.", "swa_count.", "slow_weights.", "lookahead_updates."),
    *(WINDOW_PREFIX, IDLE_PREFIX),
)
_GROUP_RATE = re.compile(rf"{RATE}_group_(\d+)")


@dataclass(frozen=True)
class Target:
    """What an importer may know of the optimizer that is to load."""

    request: Request
    entries: Sequence[StateEntry]
    groups: Mapping[str, int]  # Each parameter's, in the order of the groups.
    order: Sequence[str]  # The parameters, in the order of the gradients.
    own_rates: Mapping[int, np.ndarray | None]  # As given to the constructor; None for a schedule.
    betas: Mapping[str, float]
    counts_from_minus_one: bool  # As `mint.optim`'s class of this name does.
    renamed: Mapping[str, str]  # Parameters' names of today, and those that their state has.
    listed: Mapping[str, str]  # The same for the optimizer's own Parameters.
    handles: Sequence[str]  # Of its tables.

    @functools.cached_property
    def prefixes(self) -> list[str]:
        own = (prefix for entry in self.entries for prefix in (entry.prefix, *entry.aliases))
        return list(dict.fromkeys((*own, *_OWN_PREFIXES, *FOREIGN_PREFIXES, "stat.")))

    @functools.cached_property
    def holders(self) -> dict[str, str]:
        """The parameter for each name that state has. A table's is its handle."""
        return {entry.name: self.order[entry.position] for entry in self.entries}

    @functools.cached_property
    def state_names(self) -> dict[str, str]:
        """The name that each parameter's state has. A handle's has that of its table."""
        held = (entry for entry in self.entries if entry.role is not Role.COUNT)
        return {self.order[entry.position]: entry.name for entry in held}

    @functools.cached_property
    def rules(self) -> dict[str, Receiver]:
        pairs = map(Receiver.of, self.request.group_of_each, self.request.settings_of_each)
        return dict(zip(self.order, pairs))


def translated(state: object, target: Target, rename: object) -> Saved:
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise TypeError(f"state must be a dict, as state_dict() gives, got {type(state).__name__}")
    names, state = _checked_renames(rename, target), bundled(state)
    if (torchs := nested(state)) is not None:
        saved = from_torch(torchs, target, names)
        _adopt_aliases(saved, target)
        return saved
    saved = _in_own_namespace(state, target)
    _rename(saved, target, names)
    from_toolkits.take_suffixed(saved, target)
    from_toolkits.take_muons(saved, target)
    saved.is_ours, is_aliased = FORMAT_KEY in saved, _adopt_aliases(saved, target)
    if not saved.is_ours:
        from_toolkits.hand_out_shared(saved, target)
        _count_foreign(saved, target, is_aliased)
        _place_groups(saved, target)
        return saved
    check_format(number := saved.array(FORMAT_KEY, (), "int32"))
    scheduled = [group for group, rate in target.own_rates.items() if rate is None or rate.ndim]
    saved = migrated(saved, int(number), Loader(scheduled, target.handles))
    if number == 1:
        _place_groups(saved, target)
    _compare_flags(saved, target)
    return saved


def _compare_flags(saved: Saved, target: Target) -> None:
    """The torch-style classes save each group's flags beside its numbers."""
    groups = defaultdict[int, dict[str, object]](dict)
    for found in filter(None, map(OF_GROUP.fullmatch, saved.values)):
        if saved.has_number(found[0]):
            groups[int(found[2])][found[1]] = saved.peek(found[0]).item()
    for name, receiver in target.rules.items():
        if GROUP_PREFIX + name in saved:
            group = groups[int(saved.amount(GROUP_PREFIX + name, (), "int32"))]
            flags = {
                flag: bool(group[flag]) for flag in flags_of(receiver.settings) if flag in group
            }
            note_flags(saved, {**group, **flags}, target.groups[name], receiver)


def _checked_renames(rename: object, target: Target) -> dict[str, str]:
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must map saved names to today's, got {rename!r}")
    names = {str(old): target.renamed.get(new, new) for old, new in rename.items()}
    known = {*target.groups, *(entry.name for entry in target.entries)}
    if unknown := [new for new in names.values() if new not in known]:
        raise StateError(
            listing("rename maps saved names to today's, but no parameter is named", unknown)
        )
    if len(set(names.values())) < len(names):
        raise StateError(f"rename gives one parameter the state of two: {rename!r}; keep one")
    return names


def _in_own_namespace(state: Mapping[str, object], target: Target) -> Saved:
    """A Cell that adopts the optimizer may put its path before every key."""
    saved = Saved.of(state)
    own = {name: key for name, key in target.listed.items() if name != key and name in state}
    paths = [key.removesuffix("global_step") for key in state if key.endswith("global_step")]
    held = {path: sum(path + entry.key in state for entry in target.entries) for path in paths}
    best = [path for path in paths if held[path] == max(held.values()) > 0]
    present = [name for name, key in target.listed.items() if key == "global_step"]
    best = [path for path in best if f"{path}global_step" in present] or best
    if len(best) > 1:
        found = listing("the state of these parameters is saved under each of", best)
        raise StateError(f"{found}; pass only the keys of one")
    if best and best[0]:
        inside = {key: key.removeprefix(best[0]) for key in state if key.startswith(best[0])}
        saved = Saved.of({key: state[key] for key in (*inside, *own)})
        own = {**inside, **own}
    saved.move(own)
    return saved


def _rename(saved: Saved, target: Target, names: Mapping[str, str]) -> None:
    def keys(name: str) -> list[str]:
        return [prefix for prefix in target.prefixes if prefix + name in saved]

    if unknown := [old for old in names if not keys(old)]:
        raise StateError(listing("rename names what the saved state lacks:", unknown))
    # The saving optimizer may have met a parameter after the renaming that this one came before.
    later = {now: met for now, met in target.renamed.items() if not keys(met)}
    pairs = {**later, **names}.items()
    saved.move({prefix + old: prefix + new for old, new in pairs for prefix in keys(old)})


def _adopt_aliases(saved: Saved, target: Target) -> bool:
    found = {
        prefix + entry.name: entry.key
        for entry in target.entries
        for prefix in entry.aliases
        if entry.key not in saved and prefix + entry.name in saved
    }
    saved.move(found)
    return bool(found)


def _place_groups(saved: Saved, target: Target) -> None:
    """Give parameters their saved groups, for a file that does not say which a group had."""
    matches = filter(None, map(_GROUP_RATE.fullmatch, saved.values))
    theirs = {int(m[1]): saved.peek(m[0]).astype(np.float32).tobytes() for m in matches}
    ours = {n: rate.tobytes() for n, rate in target.own_rates.items() if rate is not None}
    number_of, places = {rate: n for n, rate in theirs.items()}, {}
    if any(theirs.get(n) != rate for n, rate in ours.items()):
        if set(ours.values()) <= number_of.keys():  # The same rates, in other places.
            places = {n: number_of[rate] for n, rate in ours.items()}
        elif len(theirs) > 1 and _is_reordered(saved, target):
            saved.doubts.append(
                listing(
                    "the parameters' order has changed, and the file does not say whose",
                    [of_group(RATE, n) for n in theirs],
                )
                + " are"
            )
            return
    for name, number in target.groups.items():
        if COUNT_PREFIX + name in saved:
            saved.values[GROUP_PREFIX + name] = places.get(number, number)


def _is_reordered(saved: Saved, target: Target) -> bool:
    name_of = {entry.key: entry.name for entry in target.entries if entry.role.is_the_rules}
    order = list(dict.fromkeys(name_of[key] for key in saved.values if key in name_of))
    known = set(order)
    # Some file formats sort their keys.
    return order not in ([name for name in target.order if name in known], sorted(order))


def _count_foreign(saved: Saved, target: Target, is_aliased: bool) -> None:
    """Other libraries keep one count for all parameters, each in a way of its own."""
    step = int(saved.amount("global_step", (1,), "int32")[0]) if "global_step" in saved else None
    count = _count_of_experimental(saved, target)
    if count is None:
        count = _count_of_powers(saved, target, step)
    if count is not None and (step is None or (is_aliased and not step)):
        saved.values["global_step"] = count  # mindcv's stands still while the rate is constant.
    if count is None and (step or (step == 0 and not is_aliased)):
        count = step
    saved.has_counts = count is not None
    for name in target.groups:
        own = count or 0
        if f"stat.{name}" in saved:  # SGD's flag, which is 1 until the first update.
            saved.use(f"stat.{name}")
            own, saved.has_counts = 0 if saved.peek(f"stat.{name}").any() else max(own, 1), True
        saved.values[COUNT_PREFIX + name] = own


def _count_of_experimental(saved: Saved, target: Target) -> int | None:
    for key in ("state_step", "step_t"):
        if key in saved:
            is_mints = saved.peek(key).dtype.kind == "f"
            saved.values[key] = saved.peek(key) + (is_mints and target.counts_from_minus_one)
            return int(saved.amount(key))
    return None


def _count_of_powers(saved: Saved, target: Target, step: int | None) -> int | None:
    for name in ("beta2", "beta1"):
        if f"{name}_power" in saved and 0 < target.betas.get(name, 0) < 1:
            power, beta = float(saved.amount(f"{name}_power")), np.float32(target.betas[name])
            count = round(math.log(min(max(power, SMALLEST_POWER), 1)) / math.log(beta))
            is_vague = power < SMALLEST_POWER and (step or 0) > count
            return step if step and (is_vague or abs(count - step) <= step / 1000) else count
    return None
