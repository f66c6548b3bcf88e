"""Who updates what: a run of each tensor for each rank, so that all hold about as many bytes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from ms_optim.backends import memory
from ms_optim.compiler.program import Kernel, Member, Runs
from ms_optim.engine.ranks.messages import message_size
from ms_optim.language.nodes import BLOCK, Level

NOTHING = (0, 0)
_WORK = 1 / 64  # Bytes that an element counts for besides its state, to spread stateless rules.


@dataclass(frozen=True)
class Load:
    """What a tensor costs the ranks that update it."""

    size: int
    cost: float
    kernel: int
    is_whole: bool


def load_of(member: Member, kernel: Kernel) -> Load:
    cost = member.size * _WORK
    for slot in kernel.slots:
        if slot.level is not Level.TENSOR:
            count = math.prod(slot.shape(member.shape)) if slot.shape else member.size
            cost += (
                count * memory.numpy_dtype(slot.dtype).itemsize / (BLOCK if slot.per_block else 1)
            )
    return Load(member.size, cost if member.size else 0, member.kernel, kernel.whole_tensors)


def partition(loads: Sequence[Load], ranks: int, settled: Sequence[Runs] = ()) -> list[Runs]:
    """Runs for each tensor. The first tensors keep the `settled` ones, so that no state moves.

    Tensors that must stay whole go first, the largest to the emptiest rank. The others fill what
    is left: a kernel's lie end to end in stripes of about one message, and each stripe is cut among
    all ranks. So a few neighbouring gradients make a ReduceScatter with little padding.
    """
    runs = dict(enumerate(settled))
    held = [0.0] * ranks
    for load, each in zip(loads, settled):
        for rank, (start, stop) in enumerate(each):
            held[rank] += load.cost * (stop - start) / max(load.size, 1)
    added = range(len(settled), len(loads))
    for index in sorted((i for i in added if loads[i].is_whole), key=lambda i: -loads[i].cost):
        owner = held.index(min(held))
        held[owner] += loads[index].cost
        runs[index] = tuple(
            (0, loads[index].size) if rank == owner else NOTHING for rank in range(ranks)
        )
    by_kernel = defaultdict(list)
    for index in added:
        if index not in runs:
            by_kernel[loads[index].kernel].append(index)
    fractions = _levelling(held, sum(loads[index].cost for index in added if index not in runs))
    least = message_size(sum(load.size for load in loads))
    for indices in by_kernel.values():
        for stripe in _stripes(indices, loads, least):
            runs.update(zip(stripe, _cut([loads[index].size for index in stripe], fractions)))
    return [runs[index] for index in range(len(loads))]


def _stripes(indices: list[int], loads: Sequence[Load], least: int) -> list[list[int]]:
    stripes: list[list[int]] = []
    filled = least
    for index in indices:
        if filled >= least:
            stripes.append([])
            filled = 0
        stripes[-1].append(index)
        filled += loads[index].size
    return stripes


def _levelling(held: list[float], amount: float) -> list[float]:
    """The fraction of `amount` for each rank that leaves the fullest one as empty as can be."""
    if not amount:
        return [1 / len(held)] * len(held)
    level = min((amount + total) / count for count, total in enumerate(accumulate(sorted(held)), 1))
    return [max(level - each, 0) / amount for each in held]


def _cut(sizes: list[int], fractions: list[float]) -> list[Runs]:
    """Cut tensors that lie end to end. Cuts fall between blocks, so int8 state moves exactly."""
    borders = [sum(sizes) * fraction for fraction in accumulate(fractions[:-1])]
    runs = []
    for size, offset in zip(sizes, accumulate(sizes, initial=0)):
        cuts = [
            size if border >= offset + size else round(max(border - offset, 0) / BLOCK) * BLOCK
            for border in borders
        ]
        edges = [0, *(min(cut, size) for cut in cuts), size]
        runs.append(tuple((a, b) if a < b else NOTHING for a, b in pairwise(edges)))
    return runs
