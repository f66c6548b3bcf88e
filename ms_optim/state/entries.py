"""State by name: each entry is one slot of one parameter, with its codec and its place."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.compiler.codecs import Codec, Plain, Split
from ms_optim.compiler.program import Runs
from ms_optim.language.nodes import Shape, Slot
from ms_optim.state import coding


class Place(Protocol):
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


@dataclass(frozen=True, eq=False)
class Stored:
    """State that a step reads and writes. Compressed state appears as float32."""

    prefix: str
    name: str  # Of its parameter.
    attribute: str
    shape: Shape
    codec: Codec
    places: Mapping[Slot, Place]
    member: int = 0
    initial: Callable[[], np.ndarray | float] = float
    role: Role = Role.OPTION
    aliases: tuple[str, ...] = ()  # Its prefixes in other libraries' checkpoints.
    is_common: bool = False  # All tensors of its rule hold the same value.
    runs: Runs = ()  # Of sharded state: the part that each rank keeps.
    rank: int = 0
    is_alone = False

    @property
    def key(self) -> str:
        return self.prefix + self.name

    @property
    def first(self) -> np.ndarray:
        return np.asarray(self.initial(), self.dtype)

    @property
    def is_aliased(self) -> bool:
        """Whether ops can write to it through its Window."""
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
        """Of state that lasts from run to run."""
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
        """Given the whole value, keep this rank's part."""
        whole = np.broadcast_to(np.asarray(value, self.dtype), self.shape)
        self.write_own(whole.reshape(-1)[self.own])

    def read_own(self) -> np.ndarray:
        views = [self.places[slot].read() for slot in self.codec.slots]
        if self.is_shared:
            return views[0]
        # A master starts as its weight, so that is where a split one finds it.
        weight = np.reshape(self.initial(), -1)[self.own] if isinstance(self.codec, Split) else None
        return coding.decoded(self.codec, views, weight)

    def write_own(self, flat: np.ndarray) -> None:
        for slot, values in zip(self.codec.slots, coding.encoded(self.codec, flat)):
            self.places[slot].write(values)

    def take_over(self, earlier: Stored) -> None:
        """Into new buffers. Where it can, it makes no float32 copy and leaves zeros untouched."""
        if earlier.codec != self.codec:
            return self.write_own(earlier.read_own())
        for slot in self.codec.slots:
            values = earlier.places[slot].read()
            if values.view(np.uint8).any():
                self.places[slot].write(values)


@dataclass(frozen=True, eq=False)
class Derived:
    """State that a stock optimizer keeps and we compute: it is saved, and loading ignores it."""

    key: str
    attribute: str
    shape: Shape
    dtype: str
    compute: Callable[[], np.ndarray | float]
    check: Callable[[np.ndarray], object] = id  # Of a value that is written to it.
    is_alone: bool = False  # Its attribute is this one Parameter, and no tuple of them.
    is_aliased, runs, member, role = False, (), 0, Role.OPTION

    def on_device(self) -> None:
        return None

    def read(self) -> np.ndarray:
        return np.full(self.shape, self.compute(), self.dtype)
