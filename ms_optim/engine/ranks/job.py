"""The processes of a job, and what their hosts tell each other outside a step."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import communication, ops


@dataclass(frozen=True)
class Ranks:
    """This process's place in a job. Every rank must make the same calls, in the same order."""

    own: int = 0
    count: int = 1

    def gather(self, values: np.ndarray | list[float]) -> np.ndarray:
        """A row from each rank, of float32 or float16."""
        row = values if isinstance(values, np.ndarray) else np.array(values, np.float32)
        if self.count > 1:
            row = ops.AllGather()(ms.Tensor.from_numpy(row)).asnumpy()
        return row.reshape(self.count, -1)

    @contextlib.contextmanager
    def together(self, task: str) -> Iterator[None]:
        """Wait for all to finish the block. If it fails on one rank, it fails on all."""
        try:
            yield
        except Exception:
            self.gather([True])
            raise
        if failed := np.flatnonzero(self.gather([False])).tolist():
            raise RuntimeError(f"{task} failed on {named(failed)}; the cause is in the log there")

    def require_same(self, facts: object, complaint: str) -> None:
        if self.count == 1:
            return
        digests = self.gather(list(hashlib.sha256(repr(facts).encode()).digest()[:8]))
        if differing := np.flatnonzero((digests != digests[0]).any(axis=1)).tolist():
            raise RuntimeError(f"{complaint}, but rank 0 differs from {named(differing)}")


def named(ranks: list[int]) -> str:
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, ranks))}"


def ranks_of_job() -> Ranks:
    if communication.GlobalComm.INITED:
        return Ranks(communication.get_rank(), communication.get_group_size())
    if os.environ.get("MS_ROLE") == "MS_WORKER" and os.environ.get("MS_WORKER_NUM", "1") != "1":
        raise RuntimeError(
            f"msrun started {os.environ['MS_WORKER_NUM']} ranks, but they have not met; "
            "call mindspore.communication.init() first"
        )
    return Ranks()


def ranks_that_share(shard: bool) -> Ranks:
    """Return the ranks among which an optimizer divides its state."""
    ranks = ranks_of_job() if shard else Ranks()
    mode = ms.get_auto_parallel_context("parallel_mode") if ranks.count > 1 else "stand_alone"
    if mode not in ("stand_alone", "data_parallel"):
        raise ValueError(
            f"shard=True needs the whole of every weight on every rank, as under "
            f"ParallelMode.DATA_PARALLEL; the parallel mode is {mode!r}"
        )
    return ranks
