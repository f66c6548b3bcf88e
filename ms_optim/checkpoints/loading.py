"""Loads a checkpoint into an optimizer: translate, check everything, and only then write."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ms_optim.checkpoints import importers, matching
from ms_optim.checkpoints.compact import Compact
from ms_optim.checkpoints.listing import Listing
from ms_optim.checkpoints.matching import Match
from ms_optim.checkpoints.rates import SavedSettings, is_setting
from ms_optim.checkpoints.saved import (
    AVERAGED_KEY,
    WINDOW_KEY,
    Saved,
    StateError,
    Unread,
    as_array,
    as_saved,
    listing,
    require_match,
)
from ms_optim.compiler import spikes
from ms_optim.compiler.counts import COUNTERS_LEFT
from ms_optim.compiler.rates import RATE, of_group
from ms_optim.compiler.step import SKIPPED_SPIKES, window_states
from ms_optim.engine.engine import Engine
from ms_optim.engine.ranks.comparing import checksum
from ms_optim.engine.ranks.job import Ranks, digest, ranks_met
from ms_optim.engine.tables import WINDOW_PREFIX, windows_of_tables
from ms_optim.language.rule import Settings
from ms_optim.state.entries import DerivedEntry, Role
from ms_optim.support.signals import signals_held

_CALLS = "accumulated_calls"
# Their state means the same, so MindSpore's loader may carry it from one to another.
_ADAMS = {"Adam", "AdamW", "LazyAdam", "RAdam"}


class Strictness(Enum):
    STRICT = auto()  # The state must match.
    MINDSPORE = auto()  # Layers and options may differ, with a warning. The rule may not.
    LENIENT = auto()  # Whatever differs is returned.


@dataclass
class Loading:
    """State that has been read and checked. `finish()` puts it in place."""

    missing: list[str]
    unexpected: list[str]
    used: set[str]  # The keys of the file that it takes.
    finish: Callable[[], None]


def prepare(
    own: Listing,
    state: object,
    strictness: Strictness,
    rename: object = None,
    network: Collection[str] = (),
    keeps_derived: bool = False,
) -> Loading:
    """Read and check a checkpoint, and change nothing yet.

    `network` has the names of further weights that the file may hold. An optimizer that
    `keeps_derived` has a step of its own, which needs the stock class's state.
    """
    engine, target = own.engine, _target(own)
    title = engine.request.declaration.name
    if strictness is Strictness.MINDSPORE:
        engine.averaging.refuse("loading weights")
    saved = importers.translated(state, target, {} if rename is None else rename)
    _check_title(saved.title, as_saved(title), strictness)
    derived = _derived(own, saved, keeps_derived)
    average = int(saved.amount(AVERAGED_KEY, (), "int32")) if AVERAGED_KEY in saved else None
    engine.averaging.check(average)
    weights = {*network, *target.renamed, *target.groups}
    windows = _windows(engine, saved)
    found = matching.match(saved, target, weights)
    scalars = _run_scalars(engine, saved, found)
    if strictness is Strictness.MINDSPORE:
        _refuse_another_rules_state(saved, found, title)
    counters, settings = _counters(engine, saved), SavedSettings(engine, saved)
    if found.resumed:
        settings.take_as_resumed()
    else:
        settings.take_as_assigned()
    notes = [*settings.notes, *_fit_window(engine, saved, found, scalars)]
    notes += _owner_of_window(saved, strictness)
    identity = _identity(engine, saved, found) if ranks_met().count > 1 else ""
    _check_counts(engine, saved, found)
    if saved.doubts and strictness is not Strictness.LENIENT:
        advice = "load_state_dict(..., strict=False) loads the rest"
        raise StateError("; ".join([*saved.doubts, advice]))
    if strictness is Strictness.STRICT:
        require_match(found.missing, found.surplus, "this optimizer")
    if strictness is Strictness.MINDSPORE and found.resumed:
        notes.append(listing("these parameters have no saved state:", found.absent))
        notes.append(listing("this optimizer has no place for", found.surplus))

    def finish() -> None:
        with signals_held():
            if found.resumed:
                engine.counts.accept_counters()
            engine.copies.forget()
            _write_entries(engine, found)
            for key, table in windows_of_tables(engine).items() if found.resumed else ():
                table.write_window(windows[key])
            for name, value in {**scalars, **counters}.items():
                engine.write_scalar(name, value)
            if found.resumed and COUNTERS_LEFT not in counters:
                engine.counts.accept_counters()
            engine.averaging.suspected = average
            settings.write()
            engine.recompute(found.recomputed)
            for key, value in derived.items():
                own.views[key].write(value)
            engine.note_loaded(identity)
        if text := "; ".join(filter(None, [*saved.doubts, *notes])):
            warnings.warn(f"loading {title}: {text}", stacklevel=3)

    return Loading(found.missing, found.surplus, saved.used, finish)


def other_flags(own: Listing, state: object, rename: object) -> dict[int, Settings]:
    """Return the groups whose flags are not the saved ones, each with its saved settings."""
    return importers.translated(state, _target(own), {} if rename is None else rename).other_flags


def _target(own: Listing) -> importers.Target:
    engine, request = own.engine, own.engine.request
    numbers = {
        name: each.number for (name, _), each in zip(request.parameters, request.group_of_each)
    }
    met = {id(parameter): name for name, parameter in request.parameters}
    by_group = [met[id(parameter)] for group in request.groups for parameter in group.parameters]
    return importers.Target(
        request=request,
        entries=[entry for entry in engine.entries if entry.role is not Role.UNSAVED],
        groups={name: numbers[name] for name in by_group},
        order=list(numbers),
        own_rates={n: engine.scalars.initial.get(of_group(RATE, n)) for n in engine.rates.owners},
        betas={k: v for k, v in request.settings_of_each[0].items() if isinstance(v, float)},
        counts_from_minus_one=request.declaration.name.endswith("AdamW"),
        renamed={each.name: name for name, each in request.parameters if each.name != name},
        listed={parameter.name: key for key, parameter in own.listed.items()},
        handles=[request.parameters[position][0] for position in request.tables],
    )


def _derived(own: Listing, saved: Saved, is_kept: bool) -> dict[str, np.ndarray]:
    listed = (view.entry for view in own.views.values())
    entries = [each for each in listed if isinstance(each, DerivedEntry) and each.key in saved]
    for entry in entries:
        saved.use(entry.key)
    kept = (entry for entry in entries if is_kept and entry.attribute)
    return {entry.key: saved.array(entry.key, entry.shape, entry.dtype) for entry in kept}


def _check_title(theirs: str | None, ours: str, strictness: Strictness) -> None:
    are_kin = {theirs, ours} <= _ADAMS or "LARS" in (theirs, ours)
    if theirs not in (None, ours) and not (are_kin and strictness is Strictness.MINDSPORE):
        raise StateError(
            f"the state was saved by {theirs}, and this optimizer is {ours}; "
            "to take the weights alone, load the file into the network"
        )


def _counter_names(engine: Engine) -> list[str]:
    names = [each.key for each in engine.request.declaration.stock.counters]
    return [*names, COUNTERS_LEFT] if names else []


def _counters(engine: Engine, saved: Saved) -> dict[str, np.ndarray]:
    """Return the stock class's counters in one of our files. Otherwise they follow the count."""
    forms = {n: engine.scalars.initial[n] for n in _counter_names(engine) if n in saved}
    if not saved.is_ours:
        for name in forms:
            saved.use(name)
        return {}
    return {name: saved.amount(name, each.shape, each.dtype.name) for name, each in forms.items()}


def _may_be_missing(name: str) -> bool:
    """Earlier formats lack the skips with clip_norm, and a run may resume with a new guard."""
    return name in ("skipped_steps", SKIPPED_SPIKES) or name.startswith(spikes.PREFIX)


def _run_scalars(engine: Engine, saved: Saved, found: Match) -> dict[str, np.ndarray]:
    """Return the run's own counters, and the loss scale."""
    scalars = {}
    for name, first in engine.scalars.initial.items():
        if is_setting(engine, name) or name in _counter_names(engine):
            continue
        if name in saved:
            scalars[name] = saved.amount(name, first.shape, first.dtype.name)
        elif saved.is_ours and not _may_be_missing(name):
            found.missing.append(name)
        elif found.resumed and name != "global_step":
            scalars[name] = first
    if scalars.get("current_loss_scale") == 0:
        raise StateError("'current_loss_scale' must be above 0, got 0")
    return scalars


def _refuse_another_rules_state(saved: Saved, found: Match, title: str) -> None:
    advice = "to take the weights alone, load the file into the network"
    if found.misfits:
        lacks = listing("; it lacks", found.missing)
        raise StateError(
            listing(f"the file has optimizer state that {title} cannot take:", found.misfits)
            + f"{lacks}; {advice}"
        )
    has_run = "global_step" in saved and saved.peek("global_step").any()
    has_more = any(key not in saved.used for key in saved.sources.values() if "rate" not in key)
    if not found.resumed and (saved.is_ours or found.surplus or (has_run and has_more)):
        raise StateError(
            listing(f"the file is of a run with an optimizer, but lacks {title}'s", found.missing)
            + f"; for renamed parameters use load_state_dict(..., rename=...), and {advice}"
        )


def _windows(engine: Engine, saved: Saved) -> dict[str, np.ndarray]:
    """Return the rows that each table has accumulated. Earlier formats have none."""
    windows = {}
    for key, table in windows_of_tables(engine).items():
        windows[key] = as_array(saved.use(key)).copy() if key in saved else table.read_window()[:1]
        table.check_window(key, windows[key])
    return windows


def _fit_window(
    engine: Engine, saved: Saved, found: Match, scalars: dict[str, np.ndarray]
) -> list[str]:
    """Let an open window go on to its new length. Returns what is to be said of it."""
    calls = int(saved.amount(_CALLS)) if saved.is_ours and _CALLS in saved else 0
    if _CALLS not in engine.scalars:
        if calls:
            saved.doubts.append(
                f"the saved run is {calls} calls into a window, and accumulate=1 has none; "
                "keep accumulate, or call flush() before saving"
            )
        return []
    prefixes = [spec.prefix for spec in window_states()]
    sums = [entry for entry in engine.entries if entry.prefix in prefixes]
    names = (engine.request.parameters[at][0] for at in engine.tables if at in found.resumed)
    drops_rows = calls and any(WINDOW_PREFIX + name not in saved for name in names)
    if found.resumed:
        is_kept = saved.is_ours and not drops_rows
        found.reset += [entry for entry in sums if not (is_kept and entry.key in saved)]
        if drops_rows or not calls:
            scalars[_CALLS] = np.zeros((), np.int32)
    if drops_rows:
        return ["the open window is dropped, since the file lacks its sparse rows"]
    return []


def _owner_of_window(saved: Saved, strictness: Strictness) -> list[str]:
    """Object to an open window that holds another rank's gradients alone."""
    rank, count = saved.amount(WINDOW_KEY, (2,), "int32") if WINDOW_KEY in saved else (0, 0)
    if not count or Ranks(rank, count) == ranks_met():
        return []
    doubt = (
        f"the open window has only the gradients of rank {rank} of {count}; load each rank's own "
        "checkpoint, or save with save_shards() or after flush()"
    )
    if strictness is Strictness.STRICT:
        saved.doubts.append(doubt)
        return []
    return [doubt]


def _identity(engine: Engine, saved: Saved, found: Match) -> str:
    """Digest the state that all ranks must load alike. A folder of shards is compared as such."""
    window, dense = [spec.prefix for spec in window_states()], set(engine.request.dense)
    shared = dense - engine.request.slices
    sums = [
        (entry.key, checksum(saved.peek(entry.key) if entry.runs else values))
        for entry, values in found.arrays.items()
        if entry.position in shared and entry.prefix not in window
        if not isinstance(saved.values.get(entry.key), (Unread, Compact, type(None)))
    ]
    return digest(sums)


def _check_counts(engine: Engine, saved: Saved, found: Match) -> None:
    program = engine.program
    members = zip(engine.request.dense, program.members)
    counting = {position for position, each in members if program.kernels[each.kernel].reads_t}
    counting |= {position for position, each in engine.tables.items() if each.reads_t}
    for entry, values in found.arrays.items() if not saved.has_counts else ():
        if entry.position in counting and entry.role is Role.RULE and np.any(values != entry.first):
            raise StateError(
                f"the file has {saved.sources[entry.key]!r}, but does not say after how many "
                "updates; add that number as 'global_step'"
            )


def _write_entries(engine: Engine, found: Match) -> None:
    for entry, values in found.arrays.items():
        entry.write_own(values)
    for entry in found.reset:
        entry.write(entry.initial())
    engine.counts.given(found.resumed)
    common = {entry.codec: values for entry, values in found.arrays.items() if entry.is_common}
    for entry in engine.entries:  # A parameter that joins shares what its rule keeps for all.
        if entry.is_common and entry.position not in found.resumed and entry.codec in common:
            entry.write_own(common[entry.codec])
