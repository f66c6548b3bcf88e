"""A checkpoint on its way in: its values by today's keys, and the checks on each."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ms_optim.backends import memory
from ms_optim.language.nodes import Shape
from ms_optim.state.entries import DerivedEntry

FORMAT = 3
FORMAT_KEY, OPTIMIZER_KEY = "ms_optim.format", "ms_optim.optimizer"
AVERAGED_KEY = "ms_optim.averaged"
WINDOW_KEY = "ms_optim.window_of_rank"  # A rank and the count of ranks, if the sums are its own.
GROUP_PREFIX = "ms_optim.group."
IDLE_PREFIX = "ms_optim.idle."  # 1 if the file leaves out a parameter's state that is as at first.
_NAME_BYTES = 64
_SHOWN = 5


class StateError(ValueError, RuntimeError):
    """Saved state does not fit, and nothing was loaded. MindSpore's loader raises RuntimeError."""


@dataclass
class Unread:
    """A saved value that is read in part: `read(run)` gives a run of it, flattened."""

    shape: Shape
    read: Callable[[slice], np.ndarray]

    def whole(self) -> np.ndarray:
        return self.read(slice(0, int(np.prod(self.shape)))).reshape(self.shape)


def as_array(value: object) -> np.ndarray:
    return value.whole() if isinstance(value, Unread) else memory.to_numpy(value)


@dataclass
class Bundle:
    """A saved value that the file holds under other keys, and perhaps several."""

    keys: list[str]
    shape: Shape


@dataclass
class Saved:
    values: dict[str, object]
    sources: dict[str, str]  # The key that each has in the file. What an importer adds has none.
    is_ours: bool = False
    has_counts: bool = True
    unstarted: set[str] = field(default_factory=set)  # Parameters that it knows to have no state.
    doubts: list[str] = field(default_factory=list)  # What cannot be carried over as it stands.
    used: set[str] = field(default_factory=set)  # Keys of the file that are accounted for.
    prefixes: set[str] = field(default_factory=set)  # Those that it knows to be a rule's state.
    # Our groups whose flags are not the saved ones, each with the saved group's settings.
    other_flags: dict[int, Mapping[str, object]] = field(default_factory=dict)

    @staticmethod
    def of(state: Mapping[str, object]) -> Saved:
        return Saved(dict(state), {key: key for key in state})

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def copy(self) -> Saved:
        return Saved(**{name: copy.copy(value) for name, value in vars(self).items()})

    def drop(self, keys: Iterable[str]) -> None:
        """Remove those of these keys that it has, and count them as used."""
        for key in self.values.keys() & keys:
            self.use(key)
            del self.values[key]
            self.sources.pop(key, None)

    def move(self, keys: Mapping[str, str]) -> None:
        """Rename keys, all at once, so that two can change places."""
        moved = {
            new: (self.values.pop(old), self.sources.pop(old, None)) for old, new in keys.items()
        }
        for key, (value, source) in moved.items():
            self.values[key] = value
            if source is not None:
                self.sources[key] = source

    def use(self, key: str) -> object:
        if key in self.sources:
            self.used.add(self.sources[key])
        if isinstance(value := self.values[key], Bundle):
            self.used.update(value.keys)
        return value

    def peek(self, key: str) -> np.ndarray:
        return as_array(self.values[key])

    def array(self, key: str, shape: Shape, dtype: str) -> np.ndarray:
        self.use(key)
        array = self.peek(key)
        if array.dtype.kind not in ("iu" if "int" in dtype else "fiu"):
            raise StateError(f"{key!r} must hold {dtype} numbers, got {array.dtype}")
        # Checkpoint files do not keep a scalar apart from a list of one.
        if array.shape != shape and not (array.size == 1 and {array.shape, shape} == {(), (1,)}):
            raise StateError(f"{key!r} must have shape {shape}, got {array.shape}")
        converted = array.astype(dtype).reshape(shape)
        if "int" in dtype and not np.array_equal(converted.reshape(array.shape), array):
            raise StateError(f"{key!r} does not fit in {dtype}: {array}")
        return converted

    def amount(self, key: str, shape: Shape = (), dtype: str = "float64") -> np.ndarray:
        """A count, a rate or a scale."""
        array = self.array(key, shape, dtype)
        if not np.all(np.isfinite(array) & (array >= 0)):
            raise StateError(f"{key!r} must be finite and 0 or more, got {array}")
        return array

    def has_number(self, key: str) -> bool:
        return key in self and self.peek(key).size == 1

    @property
    def title(self) -> str | None:
        """The name of the optimizer that saved it."""
        if OPTIMIZER_KEY not in self:
            return None
        name = self.array(OPTIMIZER_KEY, (_NAME_BYTES,), "uint8")
        return name.tobytes().rstrip(b"\0").decode(errors="replace")


def identity(title: str, before_saving: Callable[[], None]) -> list[DerivedEntry]:
    """Return the entries that say whose state this is, and in which format."""
    name = np.frombuffer(title.encode()[:_NAME_BYTES].ljust(_NAME_BYTES, b"\0"), np.uint8)

    def format_number() -> int:
        before_saving()
        return FORMAT

    return [
        DerivedEntry(FORMAT_KEY, "", (), "int32", format_number, check_format),
        DerivedEntry(OPTIMIZER_KEY, "", (_NAME_BYTES,), "uint8", lambda: name),
    ]


def as_saved(title: str) -> str:
    return title.encode()[:_NAME_BYTES].decode(errors="replace")


def check_format(found: np.ndarray) -> None:
    if not 1 <= int(found) <= FORMAT:
        raise StateError(
            f"the state was saved in format {int(found)}, and this version of ms_optim "
            f"reads formats up to {FORMAT}; upgrade it"
        )


def listing(start: str, keys: Iterable[object]) -> str:
    listed = list(keys)
    more = f" and {len(listed) - _SHOWN} more" if len(listed) > _SHOWN else ""
    return f"{start} {', '.join(map(repr, listed[:_SHOWN]))}{more}" if listed else ""


def require_match(
    missing: list[str],
    unexpected: list[str],
    receiver: str,
    advice: str = "pass strict=False to load the rest",
) -> None:
    complaints = [
        listing("the saved state lacks", missing),
        listing(f"{receiver} has no place for", unexpected),
    ]
    if any(complaints):
        raise StateError("; ".join(filter(None, [*complaints, advice])))
