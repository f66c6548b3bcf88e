"""The schedulers whose rates rise again and again."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from mindspore.experimental.optim import lr_scheduler as stock

from ms_optim.support.scalars import choice, count, flag, number
from ms_optim.torch_style.schedulers.base import Computed, TorchOptimizer, numbers_per_group

PerGroup = float | Sequence[float]


class CosineAnnealingWarmRestarts(Computed, stock.CosineAnnealingWarmRestarts):
    """Cosine decays of `T_0`, `T_0 * T_mult` and more epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.CosineAnnealingWarmRestarts(opt, T_0=2)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    _counter_names = ("last_epoch", "T_cur", "T_i", "T_0")

    def __init__(
        self,
        optimizer: TorchOptimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0,
        last_epoch: int = -1,
    ) -> None:
        self.T_cur, self.T_i, self.T_0 = -1, count("T_0", T_0, 1), count("T_0", T_0, 1)
        self.T_mult, self.eta_min = count("T_mult", T_mult, 1), number("eta_min", eta_min, 0)
        super().__init__(optimizer, last_epoch)

    def _counted(self, is_given: float, epoch: float, *counters: float) -> list[float]:
        [epoch], (_, position, length, first) = (
            super()._counted(is_given, epoch, *counters),
            counters,
        )
        position, length = (
            (epoch, first) if is_given or self._is_initial else (position + 1, length)
        )
        while position >= length and self.T_mult > 1:
            position, length = position - length, length * self.T_mult
        return [math.floor(epoch), position % length, length, first]

    def _rate(self, group: int, epoch: float, *counters: float) -> float:
        position, length, _ = counters
        height = (1 + math.cos(math.pi * position / length)) / 2
        return self.eta_min + (self.base_lrs[group] - self.eta_min) * height


class CyclicLR(Computed, stock.CyclicLR):
    """Triangles between `base_lr` and `max_lr`.

    The momentum stays as it is, as in MindSpore. Pass `cycle_momentum=True` for torch's default.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.CyclicLR(opt, base_lr=0.5, max_lr=1.0, step_size_up=2)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.75
    """

    def __init__(
        self,
        optimizer: TorchOptimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: float = 2000,
        step_size_down: float | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[int], float] | None = None,
        scale_mode: str = "cycle",
        last_epoch: int = -1,
        *,
        cycle_momentum: bool = False,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
    ) -> None:
        self._lows = numbers_per_group("base_lr", base_lr, optimizer)
        self.max_lrs = numbers_per_group("max_lr", max_lr, optimizer)
        self.base_momentums = numbers_per_group("base_momentum", base_momentum, optimizer)
        self.max_momentums = numbers_per_group("max_momentum", max_momentum, optimizer)
        self.cycle_momentum = flag("cycle_momentum", cycle_momentum)
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError("cycle_momentum=True needs an optimizer with momentum or betas")
        if not cycle_momentum and (base_momentum, max_momentum) != (0.8, 0.9):
            raise ValueError("base_momentum and max_momentum need cycle_momentum=True")
        up = number("step_size_up", step_size_up, 0)
        down = up if step_size_down is None else number("step_size_down", step_size_down, 0)
        if not up:
            raise ValueError("step_size_up must be above 0, got 0")
        self.total_size, self.step_ratio = up + down, up / (up + down)
        if scale_fn is None:
            choice("mode", mode, ("triangular", "triangular2", "exp_range"))
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        self.mode, self.gamma, self._scale_fn_custom = mode, number("gamma", gamma, 0), scale_fn
        self.scale_mode = choice("scale_mode", scale_mode, ("cycle", "iterations"))
        super().__init__(optimizer, last_epoch)

    def _require_first_rates(self, optimizer: TorchOptimizer) -> None:
        """`base_lr` gives them."""

    def _base_of(self, group: int) -> float:
        return self._of_group("base_lrs", group, self._lows)

    def scale_fn(self, x: int) -> float:
        """Return the height of a triangle, by the cycle or the epoch."""
        if self._scale_fn_custom is not None:
            return float(self._call(self._scale_fn_custom, x))
        if self.mode == "triangular2":
            return 0.5 ** (x - 1)
        return self.gamma**x if self.mode == "exp_range" else 1

    def _rate(self, group: int, epoch: float, *counters: float) -> float:
        cycle, position = divmod(epoch, self.total_size)
        x, ratio = position / self.total_size, self.step_ratio
        height = x / ratio if x <= ratio else (1 - x) / (1 - ratio)
        height *= self.scale_fn(int(cycle + 1 if self.scale_mode == "cycle" else epoch))
        if self.cycle_momentum:
            self._set_momentum(group, height)
        low, high = self.base_lrs[group], self._of_group("max_lrs", group, self.max_lrs)
        return low + (high - low) * height

    def _set_momentum(self, group: int, height: float) -> None:
        if self._is_in_graph:
            raise RuntimeError("with cycle_momentum=True, call scheduler.step() outside the graph")
        low = self._of_group("base_momentums", group, self.base_momentums)
        high = self._of_group("max_momentums", group, self.max_momentums)
        settings, momentum = self.optimizer.param_groups[group], high - (high - low) * height
        if "betas" in self.optimizer.defaults:
            settings["betas"] = (momentum, settings["betas"][1])
        else:
            settings["momentum"] = momentum
