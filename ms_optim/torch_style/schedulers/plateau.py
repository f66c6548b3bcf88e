"""The scheduler that watches a measure."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import SupportsFloat

from mindspore.experimental.optim import lr_scheduler as stock

from ms_optim.support.scalars import choice, count, number
from ms_optim.torch_style.schedulers.base import Scheduler, TorchOptimizer, numbers_per_group


class ReduceLROnPlateau(Scheduler, stock.ReduceLROnPlateau):
    """Multiplies the rate by `factor` when the measure given to `step` stops improving.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.ReduceLROnPlateau(opt, factor=0.5, patience=0)
        >>> for loss in (0.7, 0.8):
        ...     _ = scheduler.step(loss)
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    _counter_names = ("last_epoch", "best", "wait", "cooldown_counter")

    def __init__(
        self,
        optimizer: TorchOptimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        self.mode = choice("mode", mode, ("min", "max"))
        self.threshold_mode = choice("threshold_mode", threshold_mode, ("rel", "abs"))
        self.factor, self.eps = number("factor", factor, 0), number("eps", eps)
        if self.factor >= 1:
            raise ValueError(f"factor must be below 1, got {factor!r}")
        self.patience, self.cooldown = number("patience", patience), count("cooldown", cooldown)
        self.threshold = number("threshold", threshold)
        self.min_lrs = numbers_per_group("min_lr", min_lr, optimizer)
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.wait = self.cooldown_counter = 0
        self._attach(optimizer)

    def step(self, metrics: SupportsFloat) -> bool:
        """Take an epoch's measure, and lower the rates if it is time. It works in a graph too."""
        lrs, kept = self.optimizer.lrs, len(self._counters)
        result = self._count(lrs, (1, metrics) + self._counters)  # noqa: RUF005
        self._assign(self._counters, result)
        return self._assign(lrs, result[kept:])

    def _counted(self, is_given: float, measure: float, *counters: float) -> list[float]:
        """Return the new counters, and after them the rates."""
        epoch, best, wait, cooling = counters
        best, wait = (measure, 0) if self._improves(measure, best) else (best, wait + 1)
        if cooling > 0:
            cooling, wait = cooling - 1, 0
        rates = self._rates.exact
        if wait > self.patience:
            rates = [self._lowered(group, rate) for group, rate in enumerate(rates)]
            cooling, wait = self.cooldown, 0
        return [epoch + 1, best, wait, cooling, *self._recorded(*rates)]

    def _improves(self, measure: float, best: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        return measure < bar if self.mode == "min" else measure > bar

    def _lowered(self, group: int, rate: float) -> float:
        lower = max(rate * self.factor, self._of_group("min_lrs", group, self.min_lrs))
        return lower if rate - lower > self.eps else rate
