"""Sums each gradient on the ranks that own it, a bucket at a time, as ZeRO-2 does."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim.compiler.program import Runs
from ms_optim.engine.ranks.job import Ranks
from ms_optim.engine.ranks.messages import message_size, plan_messages, size_of

_MOST_PADDING = 1.1  # Of a ReduceScatter, whose parts have one length.


class ToOwners:
    """One reduction. `take` the gradients of `order`, and find this rank's runs in `shares`.

    The buckets are sent in one order on every rank, each once its gradients are all there.
    """

    def __init__(
        self, ranks: Ranks, runs: Sequence[Runs], order: Sequence[int], factor: float
    ) -> None:
        self._ranks, self._runs, self._factor = ranks, runs, factor
        self._size = message_size(size_of(runs))
        self._buckets = deque(buckets(runs, order, self._size, not devices.current().is_host))
        self._waiting: dict[int, ms.Tensor] = {}
        self.shares: dict[int, ms.Tensor] = {}  # Flat, in float32, and times the factor.

    def take(self, position: int, gradient: ms.Tensor) -> None:
        self._waiting[position] = gradient
        while self._buckets and all(at in self._waiting for at in self._buckets[0]):
            self._send(self._buckets.popleft())

    def _send(self, bucket: Sequence[int]) -> None:
        ranks, arrived = self._ranks, defaultdict(list)
        flat = [ops.cast(self._waiting.pop(at), ms.float32).reshape(-1) for at in bucket]
        _, planned = plan_messages([self._runs[at] for at in bucket], ranks.count, self._size)
        for pieces in planned:
            parts: list[list[ms.Tensor]] = [[] for _ in range(ranks.count)]
            for piece in pieces:
                parts[piece.rank].append(flat[piece.tensor][piece.start : piece.stop])
            total = ranks.reduce_scatter([ops.concat(each) if each else None for each in parts])
            for piece in pieces:
                if piece.rank == ranks.own and total is not None:
                    own = total[piece.offset : piece.offset + piece.length]
                    arrived[bucket[piece.tensor]].append(own * self._factor)
        for at, each in arrived.items():
            self.shares[at] = each[0] if len(each) == 1 else ops.concat(each)


def buckets(
    runs: Sequence[Runs], order: Sequence[int], size: int, is_padded: bool
) -> Iterator[list[int]]:
    """Group tensors into runs of at least `size` elements. Padded ones wait until they are even."""
    bucket: list[int] = []
    lengths = 0
    for position in order:
        bucket.append(position)
        lengths = lengths + np.diff(runs[position], axis=1)
        is_even = np.max(lengths) <= _MOST_PADDING * np.mean(lengths)
        if np.sum(lengths) >= size and (is_even or not is_padded):
            yield bucket
            bucket, lengths = [], 0
    if bucket:
        yield bucket
