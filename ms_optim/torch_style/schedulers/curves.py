"""The schedulers that can be chained: each scales whatever rate it finds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from mindspore.experimental.optim import lr_scheduler as stock

from ms_optim.state.numbers import Numbers
from ms_optim.support.scalars import count, listed, number
from ms_optim.torch_style.schedulers.base import Computed, TorchOptimizer
from ms_optim.torch_style.schedulers.on_host import OnHost
from ms_optim.torch_style.schedulers.rates import agrees


class Curve(Computed):
    """Takes each rate from the epoch, so that no error builds up.

    A rate that the user or another scheduler has moved off the curve goes on from where it is,
    as in torch.
    """

    def _factor(self, epoch: float) -> float:
        raise NotImplementedError

    def _at(self, base: float, epoch: float) -> float:
        return base * self._factor(epoch)

    def _moved_on(self, rate: float, base: float, epoch: float) -> float:
        """Return what becomes of a rate that is off the curve, in the step to `epoch`."""
        before, now = self._factor(epoch - 1) if epoch > 0 else 1, self._factor(epoch)
        if now == before:
            return rate
        return rate * now / before if before else base * now

    def _rate(self, group: int, epoch: float, *counters: float) -> float:
        rate, base = self._rates.exact[group], self.base_lrs[group]
        before, now = self._at(base, epoch - 1) if epoch >= 1 else base, self._at(base, epoch)
        if self._resumes:  # The optimizer's state has this step in it already.
            is_ours = epoch == 0 or any(agrees(rate, each) for each in (now, before, base))
            return now if is_ours else rate
        return now if agrees(rate, before) else self._moved_on(rate, base, epoch)

    def _connect(self) -> None:
        super()._connect()
        self._jump = OnHost(self._read, self._jumped)

    def _jumped(self, epoch: float) -> list[float]:
        return [self._at(base, epoch) for base in self.base_lrs]

    def _get_closed_form_lr(self) -> Numbers:
        lrs = self.optimizer.lrs
        return list(self._jump(lrs, self._counters)[: len(lrs)])


class _Decay(Curve):
    """Multiplies by `gamma` from time to time."""

    gamma: float

    def _times(self, epoch: float) -> float:
        raise NotImplementedError

    def _factor(self, epoch: float) -> float:
        return self.gamma ** self._times(epoch)

    def _moved_on(self, rate: float, base: float, epoch: float) -> float:
        """Divide no factors, since they may have underflowed."""
        before = self._times(epoch - 1) if epoch >= 1 else 0
        return rate * self.gamma ** (self._times(epoch) - before)


class StepLR(_Decay, stock.StepLR):
    """Multiplies the rate by `gamma` once in `step_size` epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.StepLR(opt, step_size=1, gamma=0.5)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    def __init__(
        self, optimizer: TorchOptimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = count("step_size", step_size, 1), number("gamma", gamma, 0)
        super().__init__(optimizer, last_epoch)

    def _times(self, epoch: float) -> float:
        return epoch // self.step_size


class MultiStepLR(_Decay, stock.MultiStepLR):
    """Multiplies the rate by `gamma` at each of `milestones`.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.MultiStepLR(opt, milestones=[1], gamma=0.5)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    def __init__(
        self,
        optimizer: TorchOptimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        epochs = listed(
            "milestones", list(milestones) if isinstance(milestones, set) else milestones
        )
        self.milestones = Counter(count("a milestone", each) for each in epochs)
        self.gamma = number("gamma", gamma, 0)
        super().__init__(optimizer, last_epoch)

    def _times(self, epoch: float) -> float:
        return sum(times for milestone, times in self.milestones.items() if milestone <= epoch)


class ExponentialLR(_Decay, stock.ExponentialLR):
    """Multiplies the rate by `gamma` in each epoch.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.ExponentialLR(opt, gamma=0.5)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    def __init__(self, optimizer: TorchOptimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = number("gamma", gamma, 0)
        super().__init__(optimizer, last_epoch)

    def _times(self, epoch: float) -> float:
        return epoch


class ConstantLR(Curve, stock.ConstantLR):
    """Multiplies the rate by `factor` for the first `total_iters` epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.ConstantLR(opt, factor=0.5, total_iters=2)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    def __init__(
        self,
        optimizer: TorchOptimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.factor = number("factor", factor, 0, 1)
        self.total_iters = count("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return self.factor if epoch < self.total_iters else 1


class LinearLR(Curve, stock.LinearLR):
    """Moves a factor on the rate from `start_factor` to `end_factor` in `total_iters` epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.LinearLR(opt, start_factor=0.5, total_iters=2)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.75
    """

    def __init__(
        self,
        optimizer: TorchOptimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = number("start_factor", start_factor, 0, 1)
        if not self.start_factor:
            raise ValueError("start_factor must be above 0, got 0")
        self.end_factor = number("end_factor", end_factor, 0, 1)
        self.total_iters = count("total_iters", total_iters)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        if epoch >= self.total_iters:
            return self.end_factor
        return self.start_factor + (self.end_factor - self.start_factor) * epoch / self.total_iters


class PolynomialLR(Curve, stock.PolynomialLR):
    """A power curve down to 0 in `total_iters` epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.PolynomialLR(opt, total_iters=2, power=2.0)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.25
    """

    def __init__(
        self,
        optimizer: TorchOptimizer,
        total_iters: int = 5,
        power: float = 1.0,
        last_epoch: int = -1,
    ) -> None:
        self.total_iters, self.power = count("total_iters", total_iters), number("power", power, 0)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return (1 - min(epoch, self.total_iters) / max(self.total_iters, 1)) ** self.power


class CosineAnnealingLR(Curve, stock.CosineAnnealingLR):
    """Half a cosine down to `eta_min` in `T_max` epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.CosineAnnealingLR(opt, T_max=2)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    def __init__(
        self, optimizer: TorchOptimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = count("T_max", T_max), number("eta_min", eta_min, 0)
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        if epoch and not self.T_max:  # A SequentialLR may hold such a part, and never reach it.
            raise ValueError("T_max must be at least 1 for the scheduler to take a step, got 0")
        return (1 + math.cos(math.pi * epoch / self.T_max)) / 2 if epoch else 1

    def _at(self, base: float, epoch: float) -> float:
        return self.eta_min + (base - self.eta_min) * self._factor(epoch)

    def _moved_on(self, rate: float, base: float, epoch: float) -> float:
        if epoch > 0 and not self._factor(epoch - 1):  # It rises again, from the bottom.
            return rate + (base - self.eta_min) * self._factor(epoch)
        return self.eta_min + super()._moved_on(rate - self.eta_min, base - self.eta_min, epoch)
