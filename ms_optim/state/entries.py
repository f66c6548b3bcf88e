"""State by name: each entry is one slot of one parameter, with its codec and its place."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.compiler.codecs import Codec, Plain, Split, weight_slot
from ms_optim.compiler.counts import COUNT
from ms_optim.compiler.program import Runs, StateSpec
from ms_optim.language import host, nodes
from ms_optim.language.nodes import BLOCK, Level, Shape, Slot
from ms_optim.language.symbols import as_number, read

_WRITTEN = read(Slot("written", Level.ELEMENT))
_PART = 512 * BLOCK


def _parts(count: int) -> Iterator[slice]:
    return (slice(start, start + _PART) for start in range(0, count, _PART))


def decoded(codec: Codec, arrays: Sequence[np.ndarray], weight: np.ndarray | None) -> np.ndarray:
    """Decode a codec's `arrays`, one for each slot. A split master needs its `weight` too."""
    held, root = dict(zip(codec.slots, arrays)), codec.decode().node
    if isinstance(codec, Split):
        assert weight is not None
        held[weight_slot(codec.dtype)] = weight
    result = np.empty(arrays[0].size, np.float32)
    for part in _parts(result.size):
        blocks = slice(part.start // BLOCK, part.stop // BLOCK)
        given = {
            nodes.load(slot): np.repeat(array[blocks], BLOCK)[: result[part].size]
            if slot.per_block
            else memory.to_numpy(array[part]).astype(np.float32)
            for slot, array in held.items()
        }
        result[part] = host.evaluate(root, given)
    return result


def encoded(codec: Codec, flat: np.ndarray) -> list[np.ndarray]:
    """An array for each slot, rounded to the nearest."""
    if isinstance(codec, Plain) or not flat.size:
        return [memory.from_float32(flat, slot.dtype) for slot in codec.slots]
    writes = [(slot, as_number(value)) for slot, value in codec.encode(_WRITTEN, None)]
    done: list[list[np.ndarray]] = [[] for _ in writes]
    for part in _parts(flat.size):
        for (slot, value), pieces in zip(writes, done):
            values = host.evaluate(value, {_WRITTEN.node: flat[part]})
            with np.errstate(invalid="ignore"):  # A weight that is NaN may have any byte beside it.
                pieces.append(values[:: BLOCK if slot.per_block else 1].astype(slot.dtype))
    return list(map(np.concatenate, done))


class Storage(Protocol):
    """Where a slot's values lie, flattened: a `Region`, or an array of a host table."""

    @property
    def bytes(self) -> int: ...

    def read(self) -> np.ndarray: ...

    def write(self, values: np.ndarray) -> None: ...

    def on_device(self, shape: Shape) -> ms.Tensor | None: ...


class Role(Enum):
    """What a piece of state is to a checkpoint."""

    RULE = auto()  # The rule cannot go on without it.
    LATE = auto()  # The rule's, under a setting that may come on within a run, as AMSGrad's.
    RECOMPUTED = auto()  # The rule's, and it follows from the count.
    COUNT = auto()
    OPTION = auto()  # An average, a master, an open window.
    UNSAVED = auto()

    @property
    def is_the_rules(self) -> bool:
        return self in (Role.RULE, Role.LATE, Role.RECOMPUTED)


def role_and_aliases(
    spec: StateSpec, prefixes: Mapping[str, str], recomputed: Container[str]
) -> tuple[Role, tuple[str, ...]]:
    """Return a state's role, and which of other libraries' `prefixes` are its own."""
    state = spec.state
    if not spec.is_the_rules:
        saved = Role.COUNT if spec is COUNT else Role.OPTION
        return saved if spec.is_saved else Role.UNSAVED, ()
    aliases = tuple(prefix for prefix, name in prefixes.items() if name == state.name)
    if state.name in recomputed:
        return Role.RECOMPUTED, aliases
    return (
        Role.LATE if state.when and not state.shape and state.axis is None else Role.RULE,
        aliases,
    )


@dataclass(frozen=True, eq=False)
class StateEntry:
    """State that a step reads and writes. Compressed state appears as float32."""

    prefix: str
    name: str  # Of its parameter.
    attribute: str
    shape: Shape
    codec: Codec
    places: Mapping[Slot, Storage]
    position: int = 0  # Of its parameter among the optimizer's.
    initial: Callable[[], np.ndarray | float] = float
    role: Role = Role.OPTION
    aliases: tuple[str, ...] = ()  # Its prefixes in other libraries' checkpoints.
    is_common: bool = False  # All tensors of its rule hold the same value.
    runs: Runs = ()  # Of sharded state: the part that each rank keeps.
    rank: int = 0

    @property
    def key(self) -> str:
        return self.prefix + self.name

    @property
    def first(self) -> np.ndarray:
        return np.asarray(self.initial(), self.dtype)

    @property
    def own_first(self) -> np.ndarray:
        """This rank's part of the first value, or the one number that it is throughout."""
        first = self.first
        return first.reshape(-1)[self.own] if first.ndim else first

    def is_first(self, own: np.ndarray) -> bool:
        return bool(np.all(own == self.own_first))

    @property
    def is_aliased(self) -> bool:
        """Whether ops can write to it through its StateView."""
        return self.is_shared and not self.runs

    @property
    def own(self) -> slice:
        """The part of the flattened value that this rank keeps."""
        return slice(*self.runs[self.rank]) if self.runs else slice(0, math.prod(self.shape))

    @property
    def is_shared(self) -> bool:
        """Whether `read` gives the buffer's own memory."""
        return isinstance(self.codec, Plain) and self.codec.slot.dtype != "bfloat16"

    @property
    def dtype(self) -> str:
        return memory.held_as(self.codec.slots[0].dtype) if self.is_shared else "float32"

    @property
    def bytes(self) -> int:
        """Its size in memory, or 0 if it does not last from run to run."""
        return 0 if self.role is Role.UNSAVED else sum(each.bytes for each in self.places.values())

    def require_whole(self) -> None:
        if self.runs:
            raise RuntimeError(
                f"{self.key!r} is sharded among {len(self.runs)} ranks, so one rank cannot read or "
                "save it; on every rank, call ms_optim.save_shards() or optimizer.state_dict()"
            )

    def on_device(self) -> ms.Tensor | None:
        """A tensor over the buffer's own memory, if that is on a GPU."""
        self.require_whole()
        return self.places[self.codec.slots[0]].on_device(self.shape) if self.is_shared else None

    def read(self) -> np.ndarray:
        self.require_whole()
        return self.read_own().reshape(self.shape)

    def write(self, value: np.ndarray | float) -> None:
        """Keep this rank's part of a whole value."""
        whole = np.broadcast_to(np.asarray(value, self.dtype), self.shape)
        self.write_own(whole.reshape(-1)[self.own])

    def read_own(self) -> np.ndarray:
        views = [self.places[slot].read() for slot in self.codec.slots]
        if self.is_shared:
            return views[0]
        # A master starts as its weight, so that is where a split one finds it.
        weight = np.reshape(self.initial(), -1)[self.own] if isinstance(self.codec, Split) else None
        return decoded(self.codec, views, weight)

    def write_own(self, flat: np.ndarray) -> None:
        for slot, values in zip(self.codec.slots, encoded(self.codec, flat)):
            self.places[slot].write(values)

    def take_over(self, earlier: StateEntry) -> None:
        """Into new buffers. Where it can, it makes no float32 copy and leaves zeros untouched."""
        if earlier.codec != self.codec:
            return self.write_own(earlier.read_own())
        for slot in self.codec.slots:
            values = earlier.places[slot].read()
            if values.view(np.uint8).any():
                self.places[slot].write(values)


@dataclass(frozen=True, eq=False)
class DerivedEntry:
    """A value that checkpoints hold and that follows from the state, so loading ignores it."""

    key: str
    attribute: str
    shape: Shape
    dtype: str
    compute: Callable[[], np.ndarray | float]
    check: Callable[[np.ndarray], object] = id  # Of a value that is written to it.
    is_aliased, runs, position, role = False, (), 0, Role.OPTION

    def on_device(self) -> None:
        return None

    def read(self) -> np.ndarray:
        return np.full(self.shape, self.compute(), self.dtype)
