"""The tables that tell a generated kernel where everything is. They mirror native/call.h."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.fused import iteration, library
from ms_optim.backends.fused.emit import Code, Segment
from ms_optim.backends.layout import Bucket, Layout
from ms_optim.compiler.program import Member, Program
from ms_optim.language.axes import around, folded_shape
from ms_optim.language.nodes import Level, Shape, Slot

CHUNK = 16384  # Elements. Fixed, because it decides the order in which sums are added.
_LEAST_ROWS = 32  # In a chunk that sums columns, since it keeps a sum for each.
_HEADER_FIELDS, _TENSOR_FIELDS, _TENSOR_SUM_FIELDS = 5, 16, 2
_TABLES = 5  # The inputs that precede the scalars; see `Input` in native/call.h.

Keys = list[tuple[int, Slot]]  # Buckets' slots.
_ROOM = (-1, Slot("room", Level.MATRIX, temporary=True))  # In which Muon's iteration works.


def shared(program: Program, code: Code) -> list[ms.Parameter]:
    """The tables that all segments use. The first has a row for each chunk."""
    arrays = _chunks(program, code), _numbers(program, code), _workspace(program, code)
    return list(map(memory.buffer, arrays))


def inputs(
    segment: Segment,
    program: Program,
    code: Code,
    layout: Layout,
    shared_tables: Sequence[ms.Parameter],
    scalars: Sequence[ms.Parameter],
) -> tuple[list[ms.Parameter], Keys, Keys]:
    """What precedes the weights and gradients, and the temporaries that follow: old, then new."""
    used = {**segment.read, **segment.written}
    passed = [key for key in used if code.is_passed(*key)]
    kept = _in_buckets(layout, [key for key in used if key not in passed])
    taken = _in_buckets(layout, [key for key in passed if key not in segment.written])
    made = _in_buckets(layout, [key for key in passed if key in segment.written])
    if any(slot == iteration.PLAN for _, slot in kept):
        made.append(_ROOM)
    first_weight = _TABLES + len(scalars) + len(kept)
    first_temporary = first_weight + 2 * len(program.members)
    count = first_temporary + len(taken + made)
    numbers = dict(zip(kept, range(first_weight - len(kept), first_weight)))
    numbers.update(zip(taken + made, range(first_temporary, count)))
    buffers = [
        memory.buffer(_tensors(program, layout, code, first_weight, numbers)),
        *shared_tables,
        memory.buffer(memory.zeros(2 * count, "int64")),  # A GPU's copy of the addresses.
        *scalars,
        *(_buffer(layout.buckets[bucket], slot, code) for bucket, slot in kept),
    ]
    return buffers, taken, made


def forms(keys: Keys, program: Program, code: Code, layout: Layout) -> list[tuple[Shape, str]]:
    """Return each temporary's shape and dtype."""
    room = (_room(program, code) + 1) * iteration.TILE  # With a tile more, to align the others.
    return [
        ((room if (bucket, slot) == _ROOM else layout.buckets[bucket].count(slot),), slot.dtype)
        for bucket, slot in keys
    ]


def _buffer(bucket: Bucket, slot: Slot, code: Code) -> ms.Parameter:
    """The state's buffer, or else a new one for what the kernel keeps between its stages."""
    if slot == iteration.PLAN:
        return memory.buffer(iteration.plan_for(code.iterations[bucket.kernel], bucket.first.shape))
    if slot not in bucket.buffers:
        bucket.buffers[slot] = memory.buffer(memory.zeros(_count(bucket, slot, code), slot.dtype))
    return bucket.buffers[slot]


def _count(bucket: Bucket, slot: Slot, code: Code) -> int:
    count = bucket.count(slot)
    if slot.summed and count:  # As `PartialSums` in native/axes.h has them.
        more_chunks = len(_chunk_starts(bucket.first, code)) - 1
        count += len(bucket.members) * more_chunks * _columns(bucket.first, slot)
    return count


def bytes_of_lines(buckets: Iterable[Bucket], code: Code) -> int:
    """Return what the buffers take in which passes hand lines on."""
    return sum(
        memory.bytes_of(_count(bucket, slot, code), slot.dtype)
        for bucket in buckets
        for slot in code.kernels[bucket.kernel].slots
        if slot.temporary and slot.folded
    )


def _in_buckets(layout: Layout, used: Sequence[tuple[int, Slot]]) -> Keys:
    """From kernels' slots to those of the buckets that have any values for them."""
    return [
        (bucket.index, slot)
        for bucket in layout.buckets
        for kernel, slot in used
        if kernel == bucket.kernel and bucket.count(slot)
    ]


def _columns(member: Member, slot: Slot) -> int:
    """How many of a slot's sums advance side by side."""
    return around(folded_shape(member.shape, slot.folded - slot.summed), slot.summed)[2]


def _chunk_starts(member: Member, code: Code) -> range:
    sums = (slot for slot in code.kernels[member.kernel].slots if slot.summed)
    least = max([1, *(_LEAST_ROWS * _columns(member, slot) for slot in sums)])
    return range(0, member.length, least + -least % CHUNK)


def _chunk_counts(program: Program, code: Code) -> list[int]:
    return [len(_chunk_starts(member, code)) for member in program.members]


def _chunks(program: Program, code: Code) -> np.ndarray:
    rows = [
        (index, begin, min(begin + starts.step, member.length))
        for index, member in enumerate(program.members)
        for starts in [_chunk_starts(member, code)]
        for begin in starts
    ]
    return np.array(rows or [(0, 0, 0)], np.int64)


def _numbers(program: Program, code: Code) -> np.ndarray:
    """The code's constants, then each row's settings; the step fills in those that change."""
    settings = [
        row[name].attr if name in row and row[name].level is Level.CONSTANT else 0.0
        for row in program.settings
        for name in code.settings
    ]
    return np.array([*code.numbers, *settings, 0.0], np.float64)


def _room(program: Program, code: Code) -> int:
    """The tiles for Muon's iteration on the largest block, or on a small one in each thread."""
    forms = {(each.kernel, each.shape) for each in program.members if each.length}
    calls = code.iterations
    rooms = [iteration.room_for(calls[kernel], shape) for kernel, shape in forms if kernel in calls]
    small = (each for each in rooms if each <= iteration.SIZES["SMALL_ROOM"])
    return max([0, *rooms, *(each * library.thread_count() for each in small)])


def _workspace(program: Program, code: Code) -> np.ndarray:
    sizes = code.sizes
    return memory.zeros(
        1
        + sizes["STEP_VALUES"]
        + len(program.members) * (sizes["TENSOR_VALUES"] + _TENSOR_SUM_FIELDS * sizes["SUMS"])
        + sum(_chunk_counts(program, code)) * sizes["SUMS"],
        "float64",
    )


def _tensors(
    program: Program,
    layout: Layout,
    code: Code,
    first_weight: int,
    inputs: Mapping[tuple[int, Slot], int],
) -> np.ndarray:
    """The header, a row for each tensor, each bucket's input for each slot, and the shapes."""
    members, counts = program.members, _chunk_counts(program, code)
    bindings = [
        [inputs.get((bucket.index, slot), 0) for slot in code.kernels[bucket.kernel].slots]
        for bucket in layout.buckets
    ]
    starts = list(
        accumulate(map(len, bindings), initial=_HEADER_FIELDS + _TENSOR_FIELDS * len(members))
    )
    shapes = [[len(member.shape), *member.shape] for member in members]
    shape_starts = list(accumulate(map(len, shapes), initial=starts[-1]))
    elements = sum(member.length for member in members)
    table = [len(members), elements, len(code.numbers), _room(program, code), inputs.get(_ROOM, 0)]
    for index, (member, place, first_chunk) in enumerate(
        zip(members, layout.places, accumulate(counts, initial=0))
    ):
        table += [
            member.kernel,
            member.row,
            member.key,
            first_weight + index,
            first_weight + len(members) + index,
            starts[place.bucket.index],
            member.size,
            member.start,
            member.length,
            place.position,
            place.offset,
            place.block_offset,
            first_chunk,
            counts[index],
            shape_starts[index],
            member.gradient_start,
        ]
    return np.array(table + [number for row in (*bindings, *shapes) for number in row], np.int64)
