"""Carries rounds of messages out inside a graph.

There Python can only run as an op of fixed shapes, and cannot call a collective. So the graph
loops: Python names one of a few sizes, AllGather carries a message of that size, and Python takes
it. A graph on CPU has no all-to-all, so what is meant for one rank reaches all.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell
from ms_optim.engine.callbacks import python_op
from ms_optim.engine.ranks.job import Ranks, read_roll_call, require_one_task, roll_call_message
from ms_optim.engine.ranks.rounds import Rounds, in_bytes, packed, run, stopped_by, unpacked

_Result = TypeVar("_Result")
# Of a rank's message, in bytes. The first is a roll call's.
_SIZES = (roll_call_message("", b"").nbytes, 1 << 14, 1 << 16, 1 << 18, 1 << 20)
_NOTHING = np.zeros(0, np.uint8)

# Yields messages of one of the sizes, and is given a row from each rank.
_Messages: TypeAlias = Generator[np.ndarray, np.ndarray, _Result]


class RoundsCell(EagerCell):
    """Gives the result of the rounds `start(array)` for a tensor, in a graph or from Python.

    `start` may not touch a Tensor. `shape` turns the input's shape into the result's.
    """

    def __init__(
        self,
        ranks: Ranks,
        task: str,
        start: Callable[[np.ndarray], Rounds[np.ndarray]],
        shape: Callable[[list[int]], list[int]],
        dtype: object,
    ) -> None:
        host = _Host(ranks, task, start)
        super().__init__(
            begin=python_op(host.begin, (1,), ms.int32, ordered=True),
            carriers=tuple(_Carrier(host, size) for size in _SIZES),
            end=python_op(host.end, lambda given, _: shape(given), dtype, ordered=True),
            _host=host,
        )

    def construct(self, given: ms.Tensor) -> ms.Tensor:
        size = self.begin(given)
        while size > 0:
            if size == _SIZES[0]:
                size = self.carriers[0](size)
            elif size == _SIZES[1]:
                size = self.carriers[1](size)
            elif size == _SIZES[2]:
                size = self.carriers[2](size)
            elif size == _SIZES[3]:
                size = self.carriers[3](size)
            else:
                size = self.carriers[4](size)
        return self.end(given, size)

    def __call__(self, given: ms.Tensor) -> ms.Tensor:
        return ms.Tensor.from_numpy(self.on_host(memory.to_numpy(given)))

    def on_host(self, given: np.ndarray) -> np.ndarray:
        return run(self._host.ranks, self._host.task, self._host.start(given))


class _Carrier(EagerCell):
    """Carries one message, and gives the size of the next, or 0."""

    def __init__(self, host: _Host, size: int) -> None:
        super().__init__(
            give=python_op(host.give, (size // 4,), ms.int32, ordered=True),
            gather=ops.AllGather(),
            take=python_op(host.take, (1,), ms.int32, ordered=True),
        )

    def construct(self, size: ms.Tensor) -> ms.Tensor:
        return self.take(self.gather(self.give(size)))


class _Host:
    """The Python side of the loop."""

    def __init__(
        self, ranks: Ranks, task: str, start: Callable[[np.ndarray], Rounds[np.ndarray]]
    ) -> None:
        self.ranks, self.task, self.start = ranks, task, start
        self._next = _NOTHING  # The message that is due, and at last the result.

    def begin(self, given: np.ndarray) -> np.ndarray:
        self._messages = self._carried(self.start(given.copy()))
        return self._advance(lambda: next(self._messages))

    def give(self, size: np.ndarray) -> np.ndarray:
        return self._next.view(np.int32)

    def take(self, gathered: np.ndarray) -> np.ndarray:
        rows = gathered.view(np.uint8).reshape(self.ranks.count, -1).copy()
        return self._advance(lambda: self._messages.send(rows))

    def end(self, given: np.ndarray, size: np.ndarray) -> np.ndarray:
        result, self._next = self._next, _NOTHING
        return result

    def _advance(self, resume: Callable[[], np.ndarray]) -> np.ndarray:
        try:
            self._next = resume()
        except StopIteration as end:
            self._next = end.value
            return np.zeros(1, np.int32)
        return np.array([self._next.size], np.int32)

    def _carried(self, rounds: Rounds[np.ndarray]) -> _Messages[np.ndarray]:
        packing = in_bytes(self.ranks, rounds)
        try:
            sent = next(packing)
        except Exception as error:
            yield roll_call_message(stopped_by(error), b"").view(np.uint8)
            raise
        try:
            while True:
                if isinstance(sent, list):
                    lists = yield from _gathered(self.task, packed(sent))
                    sent = packing.send([unpacked(each, sent)[self.ranks.own] for each in lists])
                else:
                    sent = packing.send((yield from _gathered(self.task, sent)))
        except StopIteration as end:
            return end.value


def _gathered(task: str, content: np.ndarray) -> _Messages[list[np.ndarray]]:
    """Return every rank's bytes, each padded to the longest. A roll call comes first."""
    rows = yield roll_call_message(task, content.tobytes()).view(np.uint8)
    doing, lengths, start = read_roll_call(rows.view(np.int32))
    require_one_task(doing)
    received, done, longest = [start.view(np.uint8)], start[0].nbytes, max(lengths)
    while done < longest:
        message = np.zeros(_size_for(longest - done, longest), np.uint8)
        message[: max(content.size - done, 0)] = content[done : done + message.size]
        received.append((yield message))
        done += message.size
    return list(np.hstack(received))


def _size_for(left: int, whole: int) -> int:
    """Choose a size that ends the content, unless that pads it by more than a quarter."""
    allowed = [size for size in _SIZES if size <= max(left + whole // 4, _SIZES[1])]
    return next((size for size in allowed if size >= left), allowed[-1])
