"""Where state lives: one flat buffer for each slot of each bucket of tensors.

A graph pays for each input and Python for each pointer, so a tensor's state is a run within a
buffer, not a tensor of its own.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim.backends import memory, transfer
from ms_optim.backends.region import Region
from ms_optim.compiler.program import Member, Program
from ms_optim.language.nodes import BLOCK, Level, Slot

_ALIGNMENT = 16  # Elements: a cache line of float32.
_STACK_LIMIT = 1 << 22  # Elements: bounds the size of each temporary of primitive ops.


def blocks_in(length: int) -> int:
    return -(-length // BLOCK)


@dataclass
class Place:
    """A tensor's position in its bucket's buffers."""

    bucket: Bucket
    position: int
    offset: int
    block_offset: int


@dataclass
class Bucket:
    """Tensors of one kernel. A stacked bucket's are of one shape, with no gaps between them."""

    index: int
    kernel: int
    first: Member
    stacked: bool
    members: list[int] = field(default_factory=list)
    elements: int = 0
    blocks: int = 0
    buffers: dict[Slot, ms.Parameter] = field(default_factory=dict)

    def add(self, index: int, member: Member) -> Place:
        place = Place(self, len(self.members), self.elements, self.blocks)
        self.members.append(index)
        self.elements += member.length + (0 if self.stacked else -member.length % _ALIGNMENT)
        self.blocks += blocks_in(member.length)
        return place

    def matrix_shape(self, slot: Slot) -> tuple[int, ...]:
        assert slot.shape is not None
        return slot.shape(self.first.shape) if self.first.length else (0,)

    def count(self, slot: Slot) -> int:
        """How many values the slot's buffer holds."""
        if slot.level is Level.MATRIX:
            return len(self.members) * math.prod(self.matrix_shape(slot))
        if slot.level is Level.TENSOR:
            return len(self.members)
        return self.blocks if slot.per_block else self.elements


class Layout:
    """Buckets and their buffers. `for_ops` gives every shape a bucket, and dtypes that ops take."""

    def __init__(self, program: Program, for_ops: bool) -> None:
        self._members = program.members
        self.buckets: list[Bucket] = []
        self.places: list[Place] = []
        filling: dict[Hashable, Bucket] = {}
        for index, member in enumerate(program.members):
            whole_tensors = program.kernels[member.kernel].whole_tensors
            stacked = for_ops or whole_tensors
            key = (member.kernel, stacked and (member.shape, member.start, member.stop))
            bucket = filling.get(key)
            if bucket is None or (
                stacked and not whole_tensors and bucket.elements + member.length > _STACK_LIMIT
            ):
                bucket = filling[key] = Bucket(len(self.buckets), member.kernel, member, stacked)
                self.buckets.append(bucket)
            self.places.append(bucket.add(index, member))
        as_bits = for_ops and not devices.current().has_bfloat16_ops
        for bucket in self.buckets:
            for slot in program.kernels[bucket.kernel].slots:
                dtype = "int16" if as_bits and slot.dtype == "bfloat16" else slot.dtype
                array = memory.zeros(max(bucket.count(slot), 1), dtype)
                bucket.buffers[slot] = memory.buffer(array)

    def column(self, slot: Slot) -> np.ndarray:
        """Every tensor's number, of a slot that all have."""
        numbers = np.empty(len(self.places), memory.held_as(slot.dtype))
        for bucket in self.buckets:
            numbers[bucket.members] = transfer.read(bucket.buffers[slot])
        return numbers

    def set_column(self, slot: Slot, numbers: np.ndarray) -> None:
        for bucket in self.buckets:
            transfer.write(bucket.buffers[slot], numbers[bucket.members])

    def region(self, index: int, slot: Slot) -> Region:
        """One tensor's run within a slot's buffer."""
        place, length = self.places[index], self._members[index].length
        if slot.level is Level.MATRIX:
            length = math.prod(place.bucket.matrix_shape(slot))
            start = place.position * length
        elif slot.level is Level.TENSOR:
            start, length = place.position, 1
        elif slot.per_block:
            start, length = place.block_offset, blocks_in(length)
        else:
            start = place.offset
        return Region(place.bucket.buffers[slot], slice(start, start + length), slot.dtype)
