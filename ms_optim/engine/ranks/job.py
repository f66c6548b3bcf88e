"""The one layer between a job's ranks: its collectives, its time limit and its errors.

MindSpore's messages carry no tag, so unlike collectives would meet and exchange nonsense. A method
that takes a `task` therefore starts with a roll call: a message of one size, in which each rank
says what it is doing. The others are for use after one, with sizes that the ranks agree on.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import json
import logging
import math
import os
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import mindspore as ms
import numpy as np
from mindspore import communication, ops
from mindspore.mint import distributed

from ms_optim import devices
from ms_optim._mindspore import before_collectives_end

_Value = TypeVar("_Value")
_TIMEOUT = "MS_CPU_COMM_OP_TIMEOUT"
_NOTICE_SECONDS = 10
_HEAD = struct.Struct("<8s112sq")  # A mark, the task, and the length of what the rank has to say.
_MARK, _ROLL_CALL_BYTES = b"ms_optim", 1024
_ENDING, _ELSEWHERE = "ending its script", "in another collective"
_IN_STEP = "every rank must make the same calls, in the same order"

# MindSpore's 30 s are too few for a slow disk, or for a rank that evaluates alone. It reads the
# variable once, so it is set on import. msrun's heartbeat still ends a job that has lost a rank.
if "MS_ROLE" in os.environ:
    os.environ.setdefault(_TIMEOUT, "1800")


class RankError(RuntimeError):
    """The ranks of a job differ, or one of them has failed or cannot be reached."""


@dataclass(frozen=True)
class Ranks:
    """This process's place in a job. Every rank must make the same calls, in the same order.

    A `task` completes "rank 0 is ...", as "saving shards" does.
    """

    own: int = 0
    count: int = 1

    def barrier(self, task: str) -> None:
        self._say(task, b"")

    def gather_objects(self, task: str, value: _Value) -> list[_Value]:
        """Return each rank's value, as JSON carries it."""
        return [json.loads(each) for each in self._say(task, json.dumps(value).encode())]

    def gather_unequal(self, task: str, array: np.ndarray) -> list[np.ndarray]:
        """Return each rank's array. They may differ in their first axis."""
        return [_shaped_as(array, each) for each in self._say(task, array.tobytes())]

    def sum(self, task: str, values: np.ndarray | Sequence[float] | float) -> np.ndarray:
        """Add up a few numbers of each rank's, in float64. All get the same bits."""
        return self._stacked(task, values).sum(0)

    def max(self, task: str, values: np.ndarray | Sequence[float] | float) -> np.ndarray:
        """Return the elementwise maximum of a few numbers of each rank's, in float64."""
        return self._stacked(task, values).max(0)

    def all_to_all(self, task: str, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Send `parts[r]` to rank r, and return what each rank sent to this one.

        The parts may differ in their first axis.
        """
        sent = [b"" if rank == self.own else part.tobytes() for rank, part in enumerate(parts)]
        sizes = self.gather_objects(task, list(map(len, sent)))
        received = []
        for source, row in enumerate(sizes):
            own = self._scatter(task, sent, _in_words(max(row)), source) if any(row) else b""
            received.append(_shaped_as(parts[self.own], own[: row[self.own]]))
        received[self.own] = parts[self.own]
        return received

    def require_same(self, task: str, facts: object, complaint: str) -> None:
        """Raise `complaint` on all ranks, unless their facts have one `repr`."""
        if differing := unlike_the_first(self.gather_objects(task, digest(facts))):
            raise RankError(f"{complaint}, but rank 0 differs from {named(differing)}")

    @contextlib.contextmanager
    def together(self, task: str) -> Iterator[None]:
        """Wait for all to finish the block. If it fails on one rank, it fails on all."""
        try:
            yield
        except RankError:  # All have it, or they are out of step.
            raise
        except Exception as error:
            if not vars(error).get("is_known_to_all"):  # From a block within this one.
                self.gather_objects(task, f"{type(error).__name__}: {error}")
                vars(error)["is_known_to_all"] = True
            raise
        causes = self.gather_objects(task, "")
        if failed := [rank for rank, cause in enumerate(causes) if cause]:
            raise RankError(f"{task} failed on {named(failed)}, with {causes[failed[0]]}")

    def gather(self, row: np.ndarray, task: str = "gathering") -> np.ndarray:
        """Return a row from each rank, of float32, float16 or int32. There is no roll call."""
        if self.count == 1 or is_dry_run():
            return np.tile(row, (self.count, 1))
        with self.waiting(task):
            return ops.AllGather()(ms.Tensor.from_numpy(row)).asnumpy().reshape(self.count, -1)

    def gather_on_first(self, array: np.ndarray, task: str = "gathering") -> list[np.ndarray]:
        """Return all ranks' arrays on rank 0. They have one shape. There is no roll call."""
        words = _words(array.tobytes(), _in_words(array.nbytes))
        if self.count == 1 or not devices.current().is_host:  # The GPU has no gather.
            rows = list(self.gather(words, task))
        else:
            boxes = list(map(ms.Tensor.from_numpy, np.empty((self.count, words.size), np.int32)))
            with self.waiting(task):
                distributed.gather(ms.Tensor.from_numpy(words), boxes, 0)
                rows = [box.asnumpy() for box in boxes]
        return [] if self.own else [_shaped_as(array, x.tobytes()[: array.nbytes]) for x in rows]

    def broadcast(self, array: np.ndarray, root: int = 0) -> np.ndarray:
        """Return the array of `root`, whose shape all must know. There is no roll call."""
        if self.count == 1 or is_dry_run() or not array.size:
            return array
        words = ms.Tensor.from_numpy(_words(array.tobytes(), _in_words(array.nbytes)))
        with self.waiting("broadcasting"):
            received = ops.Broadcast(root)((words,))[0].asnumpy()
        return received.view(np.uint8)[: array.nbytes].view(array.dtype).reshape(array.shape)

    def reduce_scatter(self, parts: Sequence[ms.Tensor | None]) -> ms.Tensor | None:
        """Return the sum of all ranks' float32 vectors `parts[self.own]`. There is no roll call.

        A part's length is the same on all ranks, and None stands for an empty one.
        """
        with self.waiting("summing gradients"):
            if devices.current().is_host:  # The CPU has no ReduceScatter.
                return [self._sum_on(rank, part) for rank, part in enumerate(parts)][self.own]
            return reduce_scatter_padded(parts, self.own)

    @contextlib.contextmanager
    def waiting(self, task: str) -> Iterator[None]:
        """Surround collectives: put their failure into words, and log a long wait."""
        notice = threading.Timer(_NOTICE_SECONDS, _log_wait, (self.own, task))
        notice.daemon = True
        notice.start()
        try:
            yield
        except RuntimeError as error:
            if "Launch kernel failed" not in str(error) or not _names_a_collective(str(error)):
                raise
            raise RankError(
                f"rank {self.own} lost the other ranks while {task}: one has ended or is in "
                f"another collective, a link is down, or the wait exceeded {_TIMEOUT} seconds; "
                f"{_IN_STEP}"
            ) from error
        finally:
            notice.cancel()

    def _say(self, task: str, content: bytes) -> list[bytes]:
        """Hold a roll call, and return what each rank said. A short content rides in it."""
        if self.count == 1:
            return [content]
        _say_goodbye_at_exit(self)
        doing, sizes, rows = self._roll_call(task, content)
        require_one_task(doing)
        if max(sizes) > rows[0].nbytes:
            rows = self.gather(_words(content, _in_words(max(sizes))), task)
        return [row.view(np.uint8)[:size].tobytes() for row, size in zip(rows, sizes)]

    def _roll_call(self, task: str, content: bytes) -> tuple[list[str], Sequence[int], np.ndarray]:
        """Return each rank's task, the length of its content, and the start of that."""
        return read_roll_call(self.gather(roll_call_message(task, content), task))

    def _stacked(self, task: str, values: np.ndarray | Sequence[float] | float) -> np.ndarray:
        own = np.asarray(values, np.float64)
        return np.stack(self.gather_unequal(task, own.reshape(-1))).reshape(self.count, *own.shape)

    def _scatter(self, task: str, parts: Sequence[bytes], width: int, source: int) -> bytes:
        rows = [_words(part if source == self.own else b"", width) for part in parts]
        if not devices.current().is_host:  # The GPU has no scatter.
            return self.broadcast(np.stack(rows), source)[self.own].tobytes()
        box = ms.Tensor.from_numpy(np.empty(width, np.int32))
        with self.waiting(task):
            distributed.scatter(box, list(map(ms.Tensor.from_numpy, rows)), source)
            return box.asnumpy().tobytes()

    def _sum_on(self, owner: int, part: ms.Tensor | None) -> ms.Tensor | None:
        if part is None:
            return None
        rows = np.empty((self.count, part.size), np.float32)  # Only the owner's are touched.
        boxes = list(map(ms.Tensor.from_numpy, rows))
        distributed.gather(part, boxes, owner)
        total, *others = (box.asnumpy() for box in boxes)
        with np.errstate(all="ignore"):
            for each in others if owner == self.own else ():
                total += each
        return ms.Tensor.from_numpy(total)


def roll_call_message(task: str, content: bytes) -> np.ndarray:
    message = _HEAD.pack(_MARK, task.encode(), len(content)) + content[:_ROLL_CALL_BYTES]
    return _words(message[:_ROLL_CALL_BYTES], _ROLL_CALL_BYTES // 4)


def read_roll_call(rows: np.ndarray) -> tuple[list[str], Sequence[int], np.ndarray]:
    marks, tasks, sizes = zip(*(_HEAD.unpack_from(row.tobytes()) for row in rows))
    doing = [
        each.rstrip(b"\0").decode(errors="replace") if mark == _MARK else _ELSEWHERE
        for mark, each in zip(marks, tasks)
    ]
    return doing, sizes, rows[:, _HEAD.size // 4 :]


def require_one_task(doing: Sequence[str]) -> None:
    if differing := unlike_the_first(doing):
        raise RankError(
            f"the ranks differ: rank 0 is {doing[0]}, but rank {differing[0]} is "
            f"{doing[differing[0]]}; {_IN_STEP}"
        )


def reduce_scatter_padded(parts: Sequence[ms.Tensor | None], own: int) -> ms.Tensor | None:
    """Sum each rank's part with MindSpore's op, which takes parts of one length."""
    lengths = [0 if part is None else part.size for part in parts]
    joined = []
    for part, length in zip(parts, lengths):
        joined += [part] if length else []
        if padding := max(lengths) - length:
            joined.append(ops.zeros(padding, ms.float32))
    total = ops.ReduceScatter()(ops.concat(joined))
    return total[: lengths[own]] if lengths[own] else None


def _names_a_collective(text: str) -> bool:
    return any(name in text for name in ("AllGather", "Reduce", "Broadcast", "DistComm"))


def _in_words(size: int) -> int:
    return -(-size // 4)


def _words(content: bytes, count: int) -> np.ndarray:
    """Pad bytes to `count` int32s, which the collectives of every device take."""
    words = np.zeros(count, np.int32)
    words.view(np.uint8)[: len(content)] = np.frombuffer(content, np.uint8)
    return words


def _shaped_as(like: np.ndarray, content: bytes) -> np.ndarray:
    flat = np.frombuffer(content, like.dtype).copy()
    return flat.reshape(flat.size // max(math.prod(like.shape[1:]), 1), *like.shape[1:])


def _log_wait(rank: int, task: str) -> None:
    logging.getLogger("ms_optim").warning(
        f"ms_optim: rank {rank} has waited {_NOTICE_SECONDS} s for the other ranks while {task}. "
        "If the job now ends, a rank has died or the link to its machine is down; start the job "
        "again, and resume from its last save."
    )


@functools.cache
def _say_goodbye_at_exit(ranks: Ranks) -> None:
    """Tell ranks that go on that this one has ended, or they would wait for the whole limit."""
    process = os.getpid()

    @functools.cache  # After `communication.release()`, a collective would crash.
    def say_goodbye() -> None:
        has_crashed = hasattr(sys, "last_value")  # Then msrun ends the job.
        is_awaited = os.getpid() == process and not has_crashed
        with contextlib.suppress(RankError):
            while is_awaited:
                doing = set(ranks._roll_call(_ENDING, b"")[0])
                is_awaited = doing != {_ENDING} and _ELSEWHERE not in doing

    if devices.current().is_host:  # On a device, unlike collectives that meet would hang.
        atexit.register(say_goodbye)
        before_collectives_end(say_goodbye)


def digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def unlike_the_first(values: Sequence[object]) -> list[int]:
    return [rank for rank, value in enumerate(values) if value != values[0]]


def named(ranks: Sequence[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks))}"


def is_dry_run() -> bool:
    """Tell whether MindSpore only simulates the other ranks. They then echo this one."""
    return bool(os.environ.get("MS_SIMULATION_LEVEL"))


def is_under_msrun() -> bool:
    return "MS_ROLE" in os.environ


def join() -> Ranks:
    """Meet the other ranks, if msrun started this process. Its scheduler never returns."""
    if is_under_msrun() and not communication.GlobalComm.INITED:
        communication.init()
    return ranks_of_job()


def ranks_met() -> Ranks:
    """Return the job's ranks, or this process alone before `communication.init()`."""
    if communication.GlobalComm.INITED:
        return Ranks(communication.get_rank(), communication.get_group_size())
    return Ranks()


def ranks_of_job() -> Ranks:
    """Return the job's ranks. Under msrun, they must have met."""
    is_one_of_many = (
        os.environ.get("MS_ROLE") == "MS_WORKER" and os.environ.get("MS_WORKER_NUM", "1") != "1"
    )
    if is_one_of_many and not communication.GlobalComm.INITED:
        raise RuntimeError(
            f"msrun started {os.environ['MS_WORKER_NUM']} ranks, but they have not met; "
            "call mindspore.communication.init() first"
        )
    return ranks_met()


def parallel_mode() -> str:
    return ms.get_auto_parallel_context("parallel_mode")


def is_data_parallel() -> bool:
    """Tell whether the parallel mode has MindSpore's training steps reduce the gradients."""
    return parallel_mode() in ("data_parallel", "hybrid_parallel")


def ranks_that_share(shard: bool, has_slices: bool) -> Ranks:
    """Return the ranks over which an optimizer's state is spread."""
    ranks = ranks_of_job() if shard or has_slices else Ranks()
    if shard and ranks.count > 1:
        needs = "shard=True needs the whole of every weight on every rank"
        if (mode := parallel_mode()) not in ("stand_alone", "data_parallel"):
            raise ValueError(
                f"{needs}, as under ParallelMode.DATA_PARALLEL; the parallel mode is {mode!r}"
            )
        if has_slices:
            raise ValueError(f"{needs}, so it takes no parameter with layerwise_parallel=True")
    return ranks
