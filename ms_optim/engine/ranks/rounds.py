"""Rounds of messages, whose arrays differ in length from rank to rank and from call to call.

Rounds are a generator. It yields what this rank sends, and is given what each rank sent to it: a
tuple of arrays goes to all ranks, and a list has a tuple for each. Only the arrays' lengths may
differ between ranks. So they are written once, for `run` here and for a `RoundsCell` in a graph.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Sequence
from typing import TypeAlias, TypeVar, cast

import numpy as np

from ms_optim.engine.ranks.job import RankError, Ranks

_Result = TypeVar("_Result")
Arrays: TypeAlias = tuple[np.ndarray, ...]
Rounds: TypeAlias = Generator[Arrays | list[Arrays], list[Arrays], _Result]
# The same in bytes: one array for all ranks, or a list with one for each.
Packed: TypeAlias = Generator[np.ndarray | list[np.ndarray], Sequence[np.ndarray], _Result]

_WORD = 8  # Bytes. Each array starts at a multiple of it.


def run(ranks: Ranks, task: str, rounds: Rounds[_Result]) -> _Result:
    """Carry rounds out from Python. If they refuse their input on one rank, they fail on all."""
    packing = in_bytes(ranks, rounds)
    try:
        sent = next(packing)
    except Exception as error:
        with contextlib.suppress(RankError):
            ranks.barrier(stopped_by(error))
        raise
    try:
        while True:
            if isinstance(sent, list):
                sent = packing.send(ranks.all_to_all(task, sent))
            else:
                sent = packing.send(ranks.gather_unequal(task, sent))
    except StopIteration as end:
        return cast(_Result, end.value)


def side_by_side(several: Sequence[Rounds[_Result]]) -> Rounds[list[_Result]]:
    """Join rounds that each yield equally many lists, so that they share their messages."""
    answers: list[list[Arrays] | None] = [None] * len(several)
    while True:
        asked, results = [], []
        for rounds, answer in zip(several, answers):
            try:
                asked.append(cast(list[Arrays], rounds.send(cast(list[Arrays], answer))))
            except StopIteration as end:
                results.append(end.value)
        if not asked:
            return results
        received = yield [sum(parts, ()) for parts in zip(*asked)]
        ends = np.cumsum([len(parts[0]) for parts in asked])
        answers = [[each[a:b] for each in received] for a, b in zip([0, *ends], ends)]


def total(values: np.ndarray) -> Rounds[np.ndarray]:
    """Sum an array over the ranks, in one order on all."""
    received = yield (values,)
    with np.errstate(all="ignore"):
        return np.sum([each for (each,) in received], axis=0, dtype=values.dtype)


def in_bytes(ranks: Ranks, rounds: Rounds[_Result]) -> Packed[_Result]:
    """Pack what rounds send, and unpack what they are given."""
    sent = next(rounds)
    while True:
        if isinstance(sent, list):
            own = sent[ranks.own]
            messages = yield [packed(() if k == ranks.own else x) for k, x in enumerate(sent)]
        else:
            own = sent
            messages = yield packed(own)
        received = [own if k == ranks.own else unpacked(x, own) for k, x in enumerate(messages)]
        try:
            sent = rounds.send(received)
        except StopIteration as end:
            return cast(_Result, end.value)


def stopped_by(error: Exception) -> str:
    """Word an error as a task, so that a roll call ends the other ranks' rounds with it."""
    return f"stopped by {type(error).__name__}: {error}"


def packed(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return the bytes of the arrays' lengths, and then of the arrays."""
    pieces = []
    for array in (np.array(list(map(len, arrays)), np.int64), *arrays):
        pieces.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        pieces.append(np.zeros(-array.nbytes % _WORD, np.uint8))
    return np.concatenate(pieces)


def unpacked(message: np.ndarray, like: Sequence[np.ndarray]) -> Arrays:
    """Return the arrays in `packed`'s result, which are `like` these but for their lengths."""
    start, arrays = _WORD * len(like), list[np.ndarray]()
    for length, model in zip(message[:start].view(np.int64).tolist(), like):
        arrays.append(np.ndarray((length, *model.shape[1:]), model.dtype, message, start))
        start += arrays[-1].nbytes + -arrays[-1].nbytes % _WORD
    return tuple(arrays)
