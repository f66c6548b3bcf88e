"""The running statistics of batch norm layers, which a forward pass changes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ms_optim.backends import memory, transfer
from ms_optim.backends.generated import EagerCell
from ms_optim.cell.optimizer import Optimizer
from ms_optim.engine.averaging import keep_until_block_ends

_STATISTICS = (("moving_mean", "moving_variance"), ("running_mean", "running_var"))


def statistics_of(network: nn.Cell) -> list[ms.Parameter]:
    """List each batch norm layer's mean, and then its variance."""
    cells = (cell for _, cell in network.cells_and_names())
    pairs = ([getattr(cell, name, None) for name in pair] for cell in cells for pair in _STATISTICS)
    found: Iterable[list[ms.Parameter]] = (
        pair for pair in pairs if all(isinstance(each, ms.common.Parameter) for each in pair)
    )
    return list({id(each): each.init_data() for pair in found for each in pair}.values())


def _flat(statistic: ms.Tensor) -> ms.Tensor:
    return ops.cast(statistic, ms.float32).reshape((-1,))


def _put(statistic: ms.Tensor, value: ms.Tensor) -> ms.Tensor:
    return ops.assign(statistic, ops.cast(value, statistic.dtype).reshape(statistic.shape))


class StatisticsKeeper(EagerCell):
    """Takes statistics back to the start of a window that was skipped, with no wait for a device.

    `keeper(keeper.read(), outputs)` follows a step. All statistics travel as one vector.
    """

    def __init__(self, statistics: Sequence[ms.Parameter], optimizer: Optimizer) -> None:
        sizes, scalars = [each.size for each in statistics], optimizer._engine.scalars
        super().__init__(
            applied=scalars["applied"],
            calls=scalars.get("accumulated_calls"),
            statistics=tuple(statistics),
            sizes=tuple(sizes),
            at_start=memory.buffer(np.zeros(sum(sizes), np.float32)),
            is_open=memory.buffer(np.zeros((), np.int32)),
            map=ops.Map(),
        )

    def read(self) -> ms.Tensor:
        return ops.concat(self.map(_flat, self.statistics))

    def construct(self, before: ms.Tensor, after_the_step: object) -> ms.Tensor:
        applied = ops.depend(self.applied, after_the_step) > 0
        ends = ops.ones_like(applied)
        if self.calls is not None:
            ends = ops.depend(self.calls, after_the_step) == 0
        skipped = ops.logical_and(ends, ops.logical_not(applied))
        at_start, now = ops.where(self.is_open > 0, self.at_start, before), self.read()
        # A checkpoint may fall within the window, so what is not finite goes at once.
        kept = ops.where(skipped, at_start, ops.where(ops.isfinite(now), now, before))
        ops.assign(self.at_start, at_start)
        ops.assign(self.is_open, ops.cast(ops.logical_not(ends), ms.int32))
        return self.map(_put, self.statistics, ops.split(kept, self.sizes))


def keeper_for(network: nn.Cell, optimizer: Optimizer) -> StatisticsKeeper | None:
    """Show an optimizer the network's statistics, and return their keeper if it can skip."""
    optimizer.__dict__["_batch_norm"] = statistics = statistics_of(network)
    can_skip = optimizer._engine.request.options["skip_nonfinite"]
    return StatisticsKeeper(statistics, optimizer) if statistics and can_skip else None


def update_bn(network: nn.Cell, batches: Iterable[ms.Tensor | Sequence[ms.Tensor]]) -> None:
    """Make each batch norm layer's statistics the plain mean of those of `batches`.

    Call it inside `opt.averaged()`, since the statistics from training belong to other weights;
    those come back when the block ends. Momenta and training modes end as they were. A layer that
    no batch reaches, or that does not use batch statistics,
    keeps its own; so do all, if the call fails.

    Args:
        network: It is run forward, in training mode.
        batches: Its inputs. Of a tuple or a list, the first item is taken.

    Examples:
        >>> net = nn.BatchNorm1d(1)
        >>> ms_optim.update_bn(net, [ms.Tensor([[1.0], [3.0]]), ms.Tensor([[3.0], [5.0]])])
        >>> print(net.moving_mean.asnumpy().round(2))
        [3.]
    """
    statistics = statistics_of(network)
    keep_until_block_ends(network.get_parameters(), statistics)
    modes = [(cell, cell.training) for _, cell in network.cells_and_names()]
    results = [memory.to_numpy(each).copy() for each in statistics]

    def from_start(value: float, batch: ms.Tensor) -> list[np.ndarray]:
        for each in statistics:
            _write(each, np.full(each.shape, min(value, _probe_for(each))))
        network(batch)
        return [memory.to_numpy(each).astype(np.float64) for each in statistics]

    # A momentum is baked into an op, so it stays. From zeros, a pass leaves the batch's statistics
    # times a share, and from a large value it shows that share.
    shares: dict[int, float] = {}
    sums, counts = [np.zeros(each.shape) for each in statistics], np.zeros(len(statistics))
    try:
        network.set_train(True)
        is_empty = True
        for item in batches:
            batch, is_empty = item[0] if isinstance(item, (tuple, list)) else item, False
            parts = from_start(0, batch)
            if any(part.any() and index not in shares for index, part in enumerate(parts)):
                for index, probed in enumerate(from_start(np.inf, batch)):
                    kept = np.mean(probed - parts[index]) / _probe_for(statistics[index])
                    shares.update({} if kept == 1 else {index: 1 - kept})
            for index, share in shares.items():
                if parts[index].any() or parts[index ^ 1].any():  # This batch reached the layer.
                    sums[index] += parts[index] / share
                    counts[index] += 1
        if is_empty:
            raise ValueError("update_bn needs at least one batch")
        results = [s / n if n else old for s, n, old in zip(sums, counts, results)]
    finally:
        for each, values in zip(statistics, results):
            _write(each, values)
        for cell, training in modes:
            cell.set_train(training)


def _probe_for(statistic: ms.Parameter) -> float:
    return 2.0**15 if statistic.dtype == ms.float16 else 2.0**60


def _write(statistic: ms.Parameter, values: np.ndarray) -> None:
    transfer.write(statistic, memory.from_float32(values, memory.DTYPE_NAMES[statistic.dtype]))
