"""Loads an optimizer's state, whole or not at all."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ms_optim.backends import memory, transfer
from ms_optim.state.entries import Derived, Stored
from ms_optim.state.scalars import Scalars

FORMAT = 1
FORMAT_KEY, OPTIMIZER_KEY = "ms_optim.format", "ms_optim.optimizer"
_NAME_BYTES = 64
# The rate may be a number in one run and a schedule in the next; then the new one holds.
_RATE_KEYS = ("learning_rate", "rate_reference", "rate_scale")
_SHOWN = 5


class StateError(ValueError, KeyError):
    """Saved state does not fit this optimizer. Nothing was loaded."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass
class Unread:
    """A saved value that is read in part: `read(run)` gives a run of it, flattened."""

    shape: tuple[int, ...]
    read: Callable[[slice], np.ndarray]


@dataclass
class Loading:
    """State that has been read and checked. `finish()` puts it in place."""

    missing: list[str]
    unexpected: list[str]
    finish: Callable[[], None]


class _Format(Derived):
    def write(self, value: np.ndarray | float) -> None:
        _check_format(value)


def identity(optimizer: str) -> list[Derived]:
    """The entries that say whose state this is, and in which format."""
    name = np.frombuffer(optimizer.encode()[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0"), np.uint8)
    return [
        _Format(FORMAT_KEY, "", (), "int32", lambda: FORMAT),
        Derived(OPTIMIZER_KEY, "", (_NAME_BYTES,), "uint8", lambda: name),
    ]


def prepare(
    state: Mapping[str, object],
    scalars: Scalars,
    entries: Sequence[Stored | Derived],
    names: Collection[str],
    strict: bool,
) -> Loading:
    """Check `state`, and find the keys that it lacks and its state that has no place here."""
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict, as state_dict() gives, got {type(state).__name__}")
    is_ours = FORMAT_KEY in state
    if is_ours:
        _check_format(_array(FORMAT_KEY, state[FORMAT_KEY], (), "int32"))
    _check_optimizer(state, entries)
    stored = [entry for entry in entries if isinstance(entry, Stored)]
    required = [entry.key for entry in stored if is_ours or entry.in_stock_checkpoints]
    required += [
        key for key in scalars.saved if key == "global_step" or (is_ours and not _is_rate(key))
    ]
    missing = [key for key in required if key not in state]
    known = {*scalars.saved, *(entry.key for entry in entries), *names}
    unexpected = [
        key for key in state if key not in known and not _is_network_weight(key, state, names)
    ]
    if strict:
        require_match(missing, unexpected, "this optimizer")

    arrays = {each.key: _own_part(each, state[each.key]) for each in stored if each.key in state}
    for key, first in scalars.initial.items():
        # A stock checkpoint may keep a whole list of rates under this name.
        if key in state and (not _is_rate(key) or np.size(memory.to_numpy(state[key])) == 1):
            arrays[key] = _array(key, state[key], first.shape, first.dtype.name)

    def finish() -> None:
        for entry in stored:
            if entry.key in arrays:
                entry.write_own(arrays[entry.key])
            elif entry.key not in missing:
                entry.write(entry.initial())
        for key, parameter in scalars.saved.items():
            if key not in missing:
                transfer.write(parameter, arrays.get(key, scalars.initial[key]))

    return Loading(missing, unexpected, finish)


def require_match(missing: list[str], unexpected: list[str], receiver: str) -> None:
    complaints = [
        _listing("the saved state lacks", missing),
        _listing(f"{receiver} has no place for", unexpected),
    ]
    if any(complaints):
        raise StateError("; ".join(filter(None, complaints)))


def _own_part(entry: Stored, value: object) -> np.ndarray:
    if not isinstance(value, Unread):
        flat = _array(entry.key, value, entry.shape, entry.dtype).reshape(-1)
        return flat[entry.own].copy() if entry.runs else flat
    if value.shape != entry.shape:
        raise StateError(f"{entry.key!r} must have shape {entry.shape}, got {value.shape}")
    return value.read(entry.own).astype(entry.dtype, copy=False)


def _is_rate(key: str) -> bool:
    return key.removeprefix("scheduled_").startswith(_RATE_KEYS)


def _check_format(found: np.ndarray | float) -> None:
    if not 1 <= int(found) <= FORMAT:
        raise StateError(
            f"the state was saved in format {int(found)}, and this version of ms_optim "
            f"reads formats up to {FORMAT}; upgrade it"
        )


def _check_optimizer(state: Mapping[str, object], entries: Sequence[Stored | Derived]) -> None:
    if OPTIMIZER_KEY in state:
        [own] = [entry.read() for entry in entries if entry.key == OPTIMIZER_KEY]
        saved = _array(OPTIMIZER_KEY, state[OPTIMIZER_KEY], own.shape, "uint8")
        if not np.array_equal(saved, own):
            theirs, ours = (
                name.tobytes().rstrip(b"\0").decode(errors="replace") for name in (saved, own)
            )
            raise StateError(f"the state was saved by {theirs}, and this optimizer is {ours}")


def _is_network_weight(key: str, state: Mapping[str, object], names: Container[str]) -> bool:
    """Whether an unknown key is the network's, as in the checkpoint of a whole training step."""
    prefix, _, rest = key.partition(".")
    is_state = prefix == "missed_steps" or (
        rest in names and f"missed_steps.{rest}" in state and f"missed_steps.{key}" not in state
    )
    return not is_state


def _array(key: str, value: object, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    array = memory.to_numpy(value)
    if array.dtype.kind not in ("iu" if "int" in dtype else "fiu"):
        raise StateError(f"{key!r} must hold {dtype} numbers, got {array.dtype}")
    # Checkpoint files do not keep a scalar apart from a list of one.
    if array.shape != shape and not (array.size == 1 and {array.shape, shape} == {(), (1,)}):
        raise StateError(f"{key!r} must have shape {shape}, got {array.shape}")
    converted = array.astype(dtype).reshape(shape)
    if "int" in dtype and not np.array_equal(converted.reshape(array.shape), array):
        raise StateError(f"{key!r} does not fit in {dtype}: {array}")
    return converted


def _listing(start: str, keys: list[str]) -> str:
    more = f" and {len(keys) - _SHOWN} more" if len(keys) > _SHOWN else ""
    return f"{start} {', '.join(map(repr, keys[:_SHOWN]))}{more}" if keys else ""
