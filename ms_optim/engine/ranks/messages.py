"""Packs the ranks' runs of many tensors into messages of a bounded size."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ms_optim.compiler.program import Runs
from ms_optim.engine.ranks.job import Ranks

# Elements, from all ranks together. A collective holds several copies of its message.
LARGEST_MESSAGE, _USUAL_MESSAGE = 1 << 24, 1 << 20
_MESSAGES = 32  # For all weights, between those limits.


@dataclass(frozen=True)
class Piece:
    """Elements `start` to `stop` of a tensor, which lie from `offset` in what `rank` sends."""

    tensor: int
    start: int
    stop: int
    rank: int
    offset: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def size_of(runs: Sequence[Runs]) -> int:
    return sum(stop - start for each in runs for start, stop in each)


def message_size(elements: int) -> int:
    """Return a size that is small beside a model's, yet worth the delay of a message."""
    return min(LARGEST_MESSAGE, max(_USUAL_MESSAGE, elements // _MESSAGES))


def plan_messages(
    runs: Sequence[Runs], ranks: int, size: int | None = None
) -> tuple[int, list[list[Piece]]]:
    """How many elements each rank sends in each message, padding included, and their pieces."""
    size = size or message_size(size_of(runs))
    longest = max(sum(each[rank][1] - each[rank][0] for each in runs) for rank in range(ranks))
    if not longest:
        return 0, []
    count = -(-longest // max(size // ranks, 1))
    width = -(-longest // count)
    messages: list[list[Piece]] = [[] for _ in range(count)]
    for rank in range(ranks):
        sent = 0
        for tensor, each in enumerate(runs):
            start, stop = each[rank]
            while start < stop:
                number, offset = divmod(sent, width)
                end = min(stop, start + width - offset)
                messages[number].append(Piece(tensor, start, end, rank, offset))
                sent, start = sent + end - start, end
    return width, messages


class HostGather:
    """Fills in the other ranks' runs of flat arrays that are all float32, or all of two bytes."""

    def __init__(self, runs: Sequence[Runs], ranks: Ranks) -> None:
        self._ranks = ranks
        self._width, self._messages = plan_messages(runs, ranks.count)

    def __call__(self, arrays: Sequence[np.ndarray]) -> None:
        # Nothing is computed, so bfloat16, which the CPU's collectives lack, passes for float16.
        arrays = [array.view(f"f{array.itemsize}") for array in arrays]
        for pieces in self._messages:
            runs = [arrays[piece.tensor][piece.start : piece.stop] for piece in pieces]
            sent = np.zeros(self._width, arrays[0].dtype)
            for piece, run in zip(pieces, runs):
                if piece.rank == self._ranks.own:
                    sent[piece.offset :][: piece.length] = run
            received = self._ranks.gather(sent, "gathering weights or state")
            for piece, run in zip(pieces, runs):
                if piece.rank != self._ranks.own:
                    run[:] = received[piece.rank, piece.offset :][: piece.length]


def gather_on_host(
    own: Sequence[np.ndarray], runs: Sequence[Runs], ranks: Ranks
) -> list[np.ndarray]:
    """Whole flat float32 tensors on every rank, from each rank's `own` runs of them."""
    whole = [np.empty(max(stop for _, stop in each), np.float32) for each in runs]
    for array, values, each in zip(whole, own, runs):
        array[slice(*each[ranks.own])] = values
    HostGather(runs, ranks)(whole)
    return whole
