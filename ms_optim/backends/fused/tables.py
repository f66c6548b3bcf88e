"""The tables that tell a generated kernel where everything is. They mirror native/call.h."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate

import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.fused.emit import Code
from ms_optim.backends.layout import Layout
from ms_optim.compiler.program import Program
from ms_optim.language.nodes import Level, Slot

CHUNK = 16384  # Elements. Fixed, because it decides the order in which sums are added.
_HEADER_FIELDS, _TENSOR_FIELDS = 3, 14


def _chunk_counts(program: Program) -> list[int]:
    return [-(-member.length // CHUNK) for member in program.members]


def chunks(program: Program) -> np.ndarray:
    rows = [
        (index, begin, min(begin + CHUNK, member.length))
        for index, member in enumerate(program.members)
        for begin in range(0, member.length, CHUNK)
    ]
    return np.array(rows or [(0, 0, 0)], np.int64)


def numbers(program: Program, code: Code) -> np.ndarray:
    """The code's constants, then each row's settings; the step fills in those that change."""
    settings = [
        row[name].attr if name in row and row[name].level is Level.CONSTANT else 0.0
        for row in program.settings
        for name in code.settings
    ]
    return np.array([*code.numbers, *settings, 0.0], np.float64)


def workspace(program: Program, code: Code) -> np.ndarray:
    sizes = code.sizes
    return memory.zeros(
        1
        + sizes["STEP_VALUES"]
        + len(program.members) * sizes["TENSOR_VALUES"]
        + sum(_chunk_counts(program)) * sizes["SUMS"],
        "float64",
    )


def tensors(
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
