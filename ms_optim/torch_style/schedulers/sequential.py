"""The scheduler that runs others in turn."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from typing import SupportsFloat

from mindspore.experimental.optim import lr_scheduler as stock

from ms_optim.support.scalars import count, listed
from ms_optim.torch_style.schedulers.base import (
    LRScheduler,
    Scheduler,
    TorchOptimizer,
    checked_last_epoch,
)

_NEVER = 2**53


class SequentialLR(Scheduler, stock.SequentialLR):
    """One scheduler after another, changing at `milestones`.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> parts = [lr_scheduler.ConstantLR(opt, 0.1), lr_scheduler.ExponentialLR(opt, 0.5)]
        >>> scheduler = lr_scheduler.SequentialLR(opt, parts, milestones=[1])
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        1.0
    """

    def __init__(
        self,
        optimizer: TorchOptimizer,
        schedulers: Sequence[LRScheduler | SequentialLR],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._schedulers = list(schedulers)
        self.milestones = [count("a milestone", each) for each in listed("milestones", milestones)]
        self._check_parts(optimizer)
        self._spans = list(zip([0, *self.milestones], [*self.milestones, _NEVER]))
        self.last_epoch, resumes = -1, checked_last_epoch(last_epoch) >= 0
        self._attach(optimizer)
        for part in self._schedulers:
            part._refresh()
        # Building the parts has changed the rates.
        bases = [float(group["initial_lr"]) for group in optimizer.param_groups]
        self._prepare_rates(self._rates.resumed(bases) if resumes else bases)
        self._begin(last_epoch + 1, resumes)

    def _check_parts(self, optimizer: TorchOptimizer) -> None:
        for index, part in enumerate(self._schedulers):
            if not isinstance(part, (LRScheduler, SequentialLR)):
                raise TypeError(
                    f"schedulers[{index}] must be a scheduler of ms_optim.torch_style that needs "
                    f"no measure, got {type(part).__module__}.{type(part).__name__}"
                )
            if part.optimizer is not optimizer:
                raise ValueError(f"schedulers[{index}] belongs to another optimizer")
        if len(self._schedulers) != len(self.milestones) + 1:
            raise ValueError(
                f"{len(self.milestones)} milestones need {len(self.milestones) + 1} schedulers, "
                f"got {len(self._schedulers)}"
            )
        if self.milestones != sorted(self.milestones):
            raise ValueError(f"milestones must not fall, got {self.milestones}")

    def _begin(self, epoch: int, resumes: bool) -> None:
        self.last_epoch, index = epoch, bisect_right(self.milestones, epoch)
        for part in self._schedulers:
            part.last_epoch = -1
        self._schedulers[index]._begin(epoch - self._spans[index][0], resumes)

    def step(self, epoch: SupportsFloat | None = None) -> bool:
        """Go to the next epoch, or to `epoch`, and step the scheduler whose turn it is."""
        now = self._advance(epoch)
        for index in range(len(self._schedulers)):
            start, end = self._spans[index]
            if now >= start and now < end:
                if epoch is not None or now == start:
                    self._schedulers[index].step(now - start)
                else:
                    self._schedulers[index].step()
        return True
