"""The tables that tell a generated kernel where everything is. They mirror native/call.h."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.fused.emit import Code, Segment
from ms_optim.backends.layout import Layout
from ms_optim.compiler.program import Program
from ms_optim.language.nodes import Level, Slot

CHUNK = 16384  # Elements. Fixed, because it decides the order in which sums are added.
_HEADER_FIELDS, _TENSOR_FIELDS, _TENSOR_SUM_FIELDS = 3, 14, 2
_TABLES = 5  # The inputs that precede the scalars; see `Input` in native/call.h.

Keys = list[tuple[int, Slot]]  # Buckets' slots.


def shared(program: Program, code: Code) -> list[ms.Parameter]:
    """The tables that all segments use. The first has a row for each chunk."""
    arrays = _chunks(program), _numbers(program, code), _workspace(program, code)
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
    kept = _in_buckets(layout, {**segment.read, **segment.written}, temporary=False)
    taken = _in_buckets(layout, segment.read, temporary=True)
    made = _in_buckets(layout, segment.written, temporary=True)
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
        *(layout.buckets[bucket].buffers[slot] for bucket, slot in kept),
    ]
    return buffers, taken, made


def _in_buckets(layout: Layout, used: Iterable[tuple[int, Slot]], temporary: bool) -> Keys:
    """From kernels' slots to those of the buckets that have any values for them."""
    return [
        (bucket.index, slot)
        for bucket in layout.buckets
        for kernel, slot in used
        if kernel == bucket.kernel and slot.temporary == temporary and bucket.count(slot)
    ]


def _chunk_counts(program: Program) -> list[int]:
    return [-(-member.length // CHUNK) for member in program.members]


def _chunks(program: Program) -> np.ndarray:
    rows = [
        (index, begin, min(begin + CHUNK, member.length))
        for index, member in enumerate(program.members)
        for begin in range(0, member.length, CHUNK)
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


def _workspace(program: Program, code: Code) -> np.ndarray:
    sizes = code.sizes
    return memory.zeros(
        1
        + sizes["STEP_VALUES"]
        + len(program.members) * (sizes["TENSOR_VALUES"] + _TENSOR_SUM_FIELDS * sizes["SUMS"])
        + sum(_chunk_counts(program)) * sizes["SUMS"],
        "float64",
    )


def _tensors(
    program: Program,
    layout: Layout,
    code: Code,
    first_weight: int,
    inputs: Mapping[tuple[int, Slot], int],
) -> np.ndarray:
    """The header, a row for each tensor, and for each bucket the input that holds each slot."""
    members, counts = program.members, _chunk_counts(program)
    bindings = [
        [inputs.get((bucket.index, slot), 0) for slot in code.kernels[bucket.kernel].slots]
        for bucket in layout.buckets
    ]
    starts = list(
        accumulate(map(len, bindings), initial=_HEADER_FIELDS + _TENSOR_FIELDS * len(members))
    )
    table = [len(members), sum(member.length for member in members), len(code.numbers)]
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
        ]
    return np.array(table + [number for bucket in bindings for number in bucket], np.int64)
