"""Where state lives: one flat buffer for each slot of each bucket of tensors.

A graph pays for each input and Python for each pointer, so a tensor's state is a run within a
buffer, not a tensor of its own.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim._mindspore import address_of
from ms_optim.backends import memory, transfer
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.fused.launcher import launcher
from ms_optim.compiler.program import Member, Program
from ms_optim.language.axes import folded_shape
from ms_optim.language.nodes import BLOCK, Level, Shape, Slot


@dataclass(frozen=True, eq=False)
class Region:
    buffer: ms.Parameter
    span: slice
    dtype: str  # Of the values. Where ops lack bfloat16, the buffer holds its bits as int16.
    stays_on_host: bool = False

    @property
    def bytes(self) -> int:
        return (self.span.stop - self.span.start) * self.buffer.itemsize

    def read(self) -> np.ndarray:
        """The buffer's own memory on the host, a copy from a device."""
        values = transfer.read(self.buffer, self.span)
        return values.view(memory.numpy_dtype(memory.held_as(self.dtype)))

    def write(self, values: np.ndarray) -> None:
        held = memory.numpy_dtype(memory.DTYPE_NAMES[self.buffer.dtype])
        is_bits = self.dtype in ("bfloat16", "int16")
        transfer.write(self.buffer, values.view(held) if is_bits else values, self.span)

    def on_device(self, shape: Shape) -> ms.Tensor | None:
        """A tensor over its memory on a GPU, as a NumPy view is on the host.

        None on other devices, and where the launcher cannot reach into MindSpore's tensors.
        """
        if not devices.current().is_cuda or 0 in shape or self.stays_on_host:
            return None
        loaded = fused_or_none("auto", launcher)
        if loaded is None or not loaded.reads_tensors:
            return None
        transfer.to_device(self.buffer)
        address = address_of(self.buffer) + self.span.start * self.buffer.itemsize
        return loaded.tensor_at(address, shape, self.dtype)


_ALIGNMENT = 16  # Elements: a cache line of float32.
_STACK_LIMIT = 1 << 20  # Elements: bounds the size of each temporary of primitive ops.
_MOST_AXES = 5  # Some of MindSpore's kernels take no more.


def blocks_in(length: int) -> int:
    return -(-length // BLOCK)


@dataclass
class Place:
    """A tensor's position among its bucket's numbers, and in its piece's elements."""

    bucket: Bucket
    position: int
    piece: Bucket
    offset: int
    block_offset: int


@dataclass
class Bucket:
    """Tensors of one kernel. A stacked bucket's are of one shape, with no gaps between them.

    One that has `pieces` holds only the per-tensor numbers, and those hold the elements.
    """

    index: int
    kernel: int
    first: Member
    stacked: bool
    members: list[int] = field(default_factory=list)
    elements: int = 0
    blocks: int = 0
    buffers: dict[Slot, ms.Parameter] = field(default_factory=dict)
    pieces: list[Bucket] = field(default_factory=list)
    is_alone: bool = False  # It is one tensor, and its buffers have that tensor's shape.

    def add(self, index: int, member: Member) -> Place:
        place = Place(self, len(self.members), self, self.elements, self.blocks)
        self.members.append(index)
        self.elements += member.length + (0 if self.stacked else -member.length % _ALIGNMENT)
        self.blocks += blocks_in(member.length)
        return place

    def matrix_shape(self, slot: Slot) -> tuple[int, ...]:
        """Of one tensor's values, in a slot that is folded or has a shape of its own."""
        if not self.first.length:
            return (0,)
        shape = self.first.shape
        return slot.shape(shape) if slot.shape else folded_shape(shape, slot.folded)

    def count(self, slot: Slot) -> int:
        """How many values the slot's buffer holds."""
        if slot.level is Level.MATRIX or slot.folded:
            return len(self.members) * math.prod(self.matrix_shape(slot))
        if slot.level is Level.TENSOR:
            return len(self.members)
        return self.blocks if slot.per_block else self.elements

    def allocate(self, slot: Slot, dtype: str) -> None:
        array = memory.zeros(max(self.count(slot), 1), dtype)
        is_shaped = self.is_alone and not slot.per_block
        self.buffers[slot] = memory.buffer(array.reshape(self.first.shape) if is_shaped else array)


def has_room(members: int, member: Member) -> bool:
    """Whether a stack of that many such tensors takes one more."""
    return (members + 1) * member.length <= _STACK_LIMIT


def _can_be_alone(member: Member) -> bool:
    return 0 < member.length == member.size and 0 < len(member.shape) <= _MOST_AXES


def into_buckets(program: Program) -> tuple[list[Bucket], list[Place]]:
    """Return the buckets, with no buffers yet, and each tensor's place in them."""
    buckets: list[Bucket] = []
    places: list[Place] = []
    filling: dict[Hashable, Bucket] = {}
    for index, member in enumerate(program.members):
        stacked = program.kernels[member.kernel].whole_tensors
        key = (member.kernel, stacked and member.form)
        if key not in filling:
            filling[key] = Bucket(len(buckets), member.kernel, member, stacked)
            buckets.append(filling[key])
        places.append(filling[key].add(index, member))
    return buckets, places


class Layout:
    """Buckets and their buffers.

    `alone_from` asks for a layout that MindSpore's ops can use. It has a size for each kernel: a
    tensor of that size or more is a piece by itself, and smaller ones are stacked by shape.
    """

    def __init__(
        self, program: Program, alone_from: Sequence[int] | None = None, stays_on_host: bool = False
    ) -> None:
        self._members, self._stays_on_host = program.members, stays_on_host
        self.buckets, self.places = into_buckets(program)
        as_bits = alone_from is not None and not devices.current().has_bfloat16_ops
        for bucket in self.buckets:
            if alone_from is not None and not bucket.stacked:
                self._cut_into_pieces(bucket, alone_from[bucket.kernel])
            for slot in program.kernels[bucket.kernel].slots:
                holders = bucket.pieces if slot.level is Level.ELEMENT else []
                for each in holders or [bucket]:
                    each.allocate(
                        slot, "int16" if as_bits and slot.dtype == "bfloat16" else slot.dtype
                    )

    def _cut_into_pieces(self, bucket: Bucket, alone_from: int) -> None:
        filling: dict[Hashable, Bucket] = {}
        for index in bucket.members:
            member = self._members[index]
            piece = filling.get(member.form)
            if piece is None or piece.is_alone or not has_room(len(piece.members), member):
                is_alone = member.length >= alone_from and _can_be_alone(member)
                piece = Bucket(bucket.index, bucket.kernel, member, True, is_alone=is_alone)
                filling[member.form] = piece
                bucket.pieces.append(piece)
            position = self.places[index].position
            self.places[index] = replace(piece.add(index, member), bucket=bucket, position=position)

    @property
    def buffers(self) -> list[ms.Parameter]:
        holders = (each for bucket in self.buckets for each in (bucket, *bucket.pieces))
        return [buffer for each in holders for buffer in each.buffers.values()]

    def region(self, index: int, slot: Slot) -> Region:
        """One tensor's run within a slot's buffer."""
        place, length = self.places[index], self._members[index].length
        if slot.level is Level.MATRIX or slot.folded:
            length = math.prod(place.bucket.matrix_shape(slot))
            start = place.position * length
        elif slot.level is Level.TENSOR:
            start, length = place.position, 1
        elif slot.per_block:
            start, length = place.block_offset, blocks_in(length)
        else:
            start = place.offset
        holder = place.piece if slot.level is Level.ELEMENT else place.bucket
        span = slice(start, start + length)
        return Region(holder.buffers[slot], span, slot.dtype, self._stays_on_host)
