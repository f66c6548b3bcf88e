"""Loads a checkpoint into an optimizer: translate, check everything, and only then write."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from ms_optim.backends import transfer
from ms_optim.compiler.step import UPDATES, window
from ms_optim.engine import readout
from ms_optim.engine.assembly import Assembled
from ms_optim.engine.interrupts import uninterrupted
from ms_optim.engine.rates import Carried, Rates, is_setting
from ms_optim.state import checkpoint, importers
from ms_optim.state.checkpoint import Match
from ms_optim.state.entries import Derived, Role
from ms_optim.state.saved import AVERAGED_KEY, Saved, StateError, as_saved, listing, require_match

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
    own: Assembled,
    state: object,
    strictness: Strictness,
    rename: object = None,
    network: Collection[str] = (),
    keeps_derived: bool = False,
) -> Loading:
    """`network` has the names of further weights that the file may hold.

    An optimizer that `keeps_derived` has a step of its own, which needs the stock class's state.
    """
    if strictness is Strictness.MINDSPORE:
        own.averaging.refuse("loading weights")
    built, rates = own.built, own.rates
    target = _target(own, rates)
    saved = importers.translated(state, target, {} if rename is None else rename)
    _check_title(saved.title, as_saved(built.request.declaration.name), strictness)
    derived = _derived(own, saved, keeps_derived)
    average = int(saved.amount(AVERAGED_KEY, (), "int32")) if AVERAGED_KEY in saved else None
    own.averaging.check(average)
    weights = {*network, *target.renamed, *target.groups}
    found = checkpoint.match(saved, target, weights)
    scalars = _run_scalars(own, saved, found)
    if strictness is Strictness.MINDSPORE:
        _refuse_another_rules_state(saved, found, built.request.declaration.name)
    carried = rates.carried(saved) if found.resumed else _given_by_hand(own, saved)
    notes = [*carried.notes, *_fit_window(own, saved, found, scalars)]
    _check_counts(own, saved, found)
    if saved.doubts and strictness is not Strictness.LENIENT:
        advice = "load_state_dict(..., strict=False) loads the rest"
        raise StateError("; ".join([*saved.doubts, advice]))
    if strictness is Strictness.STRICT:
        require_match(found.missing, found.surplus, "this optimizer")
    if strictness is Strictness.MINDSPORE and found.resumed:
        notes.append(listing("these parameters have no saved state:", found.absent))
        notes.append(listing("this optimizer has no place for", found.surplus))

    def finish() -> None:
        with uninterrupted():
            counts = own.counts.now()
            _write_entries(own, found, counts)
            for name, value in scalars.items():
                transfer.write(built.scalars[name], value)
            if found.resumed:
                own.counts.loaded(counts)
            own.averaging.suspected = average
            rates.load(carried)
            readout.recompute(built, found.recomputed)
            for key, value in derived.items():
                own.windows[key].write(value)
        if text := "; ".join(filter(None, [*saved.doubts, *notes])):
            warnings.warn(f"loading {built.request.declaration.name}: {text}", stacklevel=3)

    return Loading(found.missing, found.surplus, saved.used, finish)


def _target(own: Assembled, rates: Rates) -> importers.Target:
    request = own.built.request
    numbers = {
        name: each.number for (name, _), each in zip(request.parameters, request.group_of_each)
    }
    met = {id(parameter): name for name, parameter in request.parameters}
    by_group = [met[id(parameter)] for group in request.groups for parameter in group.parameters]
    return importers.Target(
        entries=[entry for entry in own.stored if entry.role is not Role.UNSAVED],
        groups={name: numbers[name] for name in by_group},
        order=list(numbers),
        own_rates=rates.given(),
        betas={k: v for k, v in request.settings_of_each[0].items() if isinstance(v, float)},
        counts_from_minus_one=request.declaration.name.endswith("AdamW"),
        renamed={each.name: name for name, each in request.parameters if each.name != name},
        listed={parameter.name: key for key, parameter in own.listed.items()},
    )


def _derived(own: Assembled, saved: Saved, is_kept: bool) -> dict[str, np.ndarray]:
    entries = [each for each in own.entries if isinstance(each, Derived) and each.key in saved]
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


def _run_scalars(own: Assembled, saved: Saved, found: Match) -> dict[str, np.ndarray]:
    """The counters and the loss scale."""
    scalars = {}
    for name, first in own.built.scalars.initial.items():
        if is_setting(own.built, name):
            continue
        if name in saved:
            scalars[name] = saved.amount(name, first.shape, first.dtype.name)
        elif saved.is_ours:
            found.missing.append(name)
        elif found.resumed and name != "global_step":
            scalars[name] = first
    if scalars.get("current_loss_scale") == 0:
        raise StateError("'current_loss_scale' must be above 0, got 0")
    return scalars


def _given_by_hand(own: Assembled, saved: Saved) -> Carried:
    """With no state beside them, settings are loaded as if they were assigned."""
    initial = own.built.scalars.initial
    names = (name for name in initial if is_setting(own.built, name) and name in saved)
    fitting = (name for name in names if saved.peek(name).size == initial[name].size)
    return Carried({name: saved.amount(name, initial[name].shape) for name in fitting})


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


def _fit_window(
    own: Assembled, saved: Saved, found: Match, scalars: dict[str, np.ndarray]
) -> list[str]:
    """A window that is open goes on to its new length. Returns what is to be said of it."""
    calls = int(saved.amount(_CALLS)) if saved.is_ours and _CALLS in saved else 0
    if _CALLS not in own.built.scalars:
        if calls:
            saved.doubts.append(
                f"the saved run is {calls} calls into a window, and accumulate=1 has none; "
                "keep accumulate, or call flush() before saving"
            )
        return []
    prefixes = [kept.prefix for kept in window()]
    sums = [entry for entry in own.stored if entry.prefix in prefixes]
    drops_rows = calls and own.step is not own.runner
    if found.resumed:
        found.reset += [entry for entry in sums if drops_rows or entry not in found.arrays]
        if drops_rows or not calls:
            scalars[_CALLS] = np.zeros((), np.int32)
    return ["the open window is dropped, since sparse rows in it are not saved"] * bool(drops_rows)


def _check_counts(own: Assembled, saved: Saved, found: Match) -> None:
    program = own.built.program
    for entry, values in found.arrays.items() if not saved.has_counts else ():
        if program.kernels[program.members[entry.member].kernel].reads_t and (
            entry.role is Role.RULE and np.any(values != entry.first)
        ):
            raise StateError(
                f"the file has {saved.sources[entry.key]!r}, but does not say after how many "
                "updates; add that number as 'global_step'"
            )


def _write_entries(own: Assembled, found: Match, counts: np.ndarray) -> None:
    for entry, values in found.arrays.items():
        entry.write_own(values)
        if UPDATES in entry.places:
            counts[entry.member] = values[0]
    for entry in found.reset:
        entry.write(entry.initial())
        if UPDATES in entry.places:
            counts[entry.member] = 0
    common = {entry.codec: values for entry, values in found.arrays.items() if entry.is_common}
    for entry in own.built.stored:  # A parameter that joins shares what its rule keeps for all.
        if entry.is_common and entry.member not in found.resumed and entry.codec in common:
            entry.write_own(common[entry.codec])
