"""Compares the ranks' settings and tensors, and says which differ."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence

import mindspore as ms
import numpy as np

from ms_optim.backends import memory, transfer
from ms_optim.engine.ranks import messages
from ms_optim.engine.ranks.job import RankError, Ranks, digest, named, unlike_the_first
from ms_optim.protocols import Parameter

# Unlike processors round differently, so copies of a weight may drift a little.
DRIFT = 0.02
_SAMPLE = 32  # Elements of each tensor.

Differences = dict[str, list[int]]  # The ranks that differ from rank 0, by what they differ in.


def differences(ranks: Ranks, task: str, facts: Mapping[str, object]) -> Differences:
    """Compare facts by their `repr`, in one message."""
    said = ranks.gather_objects(task, {name: digest(fact)[:8] for name, fact in facts.items()})
    names = dict.fromkeys(name for each in said for name in each)
    found = {name: unlike_the_first([each.get(name) for each in said]) for name in names}
    return {name: differing for name, differing in found.items() if differing}


def unlike(what: str, differing: Sequence[int], advice: str) -> RankError:
    return RankError(f"the ranks differ in {what}: rank 0 against {named(differing)}; {advice}")


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def samples(tensors: Sequence[object]) -> np.ndarray:
    """Return a few elements of each tensor, and zeros for what is no dense tensor."""
    rows = np.zeros((len(tensors), _SAMPLE), np.float32)
    for row, tensor in zip(rows, tensors):
        if isinstance(tensor, ms.Tensor) and tensor.dtype in memory.DTYPE_NAMES:
            start = max(tensor.size - _SAMPLE, 0) // 2
            dense = tensor if tensor.is_contiguous() else tensor.contiguous()
            values = transfer.read(dense, slice(start, start + _SAMPLE))
            row[: values.size] = np.nan_to_num(memory.to_numpy(values)).clip(-1e30, 1e30)
    return rows


def first_apart(
    ranks: Ranks, task: str, own: np.ndarray, tolerance: float
) -> tuple[int, list[int]] | None:
    """Return the first row that is not rank 0's within a relative tolerance, and on which ranks."""
    rows = np.stack(ranks.gather_unequal(task, own)).astype(np.float64)
    distances = np.linalg.norm(rows - rows[0], axis=2)
    is_apart = distances > tolerance * np.linalg.norm(rows[0], axis=1)
    for row in np.flatnonzero(is_apart.any(axis=0))[:1]:
        return int(row), np.flatnonzero(is_apart[:, row]).tolist()
    return None


def require_same_gradients(
    ranks: Ranks, task: str, weights: Sequence[Parameter], sampled: np.ndarray
) -> None:
    if apart := first_apart(ranks, task, sampled, DRIFT):
        advice = "average the gradients over the ranks first, as nn.DistributedGradReducer does"
        raise unlike(f"the gradient of {weights[apart[0]].name!r}", apart[1], advice)


def require_same_weights(
    ranks: Ranks, task: str, weights: Sequence[Parameter], tolerance: float | None = None
) -> None:
    """Compare every bit or, with a tolerance, samples. `parameter_broadcast` mends a difference."""
    ranks.require_same(task, len(weights), "all ranks must build the same network")
    if tolerance is None:
        sums = [[checksum(transfer.read(each.init_data()))] for each in weights]
        apart = first_apart(ranks, task, np.array(sums, np.int64).reshape(-1, 1), 0)
    else:
        apart = first_apart(ranks, task, samples(weights), tolerance)
    if apart and is_broadcasting():
        broadcast_weights(ranks, weights)
    elif apart:
        raise unlike(
            f"the weights of {weights[apart[0]].name!r}",
            apart[1],
            "seed and load all ranks alike, or take rank 0's weights with "
            "ms.set_auto_parallel_context(parameter_broadcast=True); "
            "mark a parameter of which each rank has its own part with layerwise_parallel=True",
        )


def is_broadcasting() -> bool:
    return ms.get_auto_parallel_context("parameter_broadcast")


def broadcast_weights(ranks: Ranks, weights: Sequence[Parameter]) -> None:
    length = messages.message_size(sum(each.size for each in weights))
    for weight in weights:
        for start in range(0, weight.size, length):
            span = slice(start, min(start + length, weight.size))
            transfer.write(weight, ranks.broadcast(transfer.read(weight, span)), span)
