"""MindSpore's schedulers, each with torch's `state_dict()`, and mended where they fail.

Their arguments are those of `mindspore.experimental.optim.lr_scheduler`, and all have the methods
of `LRScheduler`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import SupportsFloat

import mindspore as ms
from mindspore import ops
from mindspore.experimental.optim import lr_scheduler as stock

from ms_optim.checkpoints.saved import require_match

Factor = Callable[[int], float]


def _holders(scheduler: object, path: str) -> Iterator[tuple[str, ms.Parameter | tuple[list, int]]]:
    """By key: a Parameter, or a place in a list."""
    for name, value in vars(scheduler).items():
        if isinstance(value, ms.Parameter):
            yield path + name, value
        elif name == "base_lrs":
            yield from ((f"{path}{name}.{index}", (value, index)) for index in range(len(value)))
        elif name == "_schedulers":
            for index, inner in enumerate(value):
                yield from _holders(inner, f"{path}{index}.")


class _Saving:
    def state_dict(self) -> dict[str, float]:
        """Its counters, fit for JSON or `append_dict`. The rates are saved with the optimizer."""
        holders = _holders(self, "scheduler.")
        return {key: float(at[0][at[1]] if isinstance(at, tuple) else at) for key, at in holders}

    def load_state_dict(self, state_dict: Mapping[str, SupportsFloat]) -> None:
        """Load `state_dict()`'s result, or a checkpoint that it was appended to."""
        holders = dict(_holders(self, "scheduler."))
        own = [key for key in state_dict if key.startswith("scheduler.")]
        missing = [key for key in holders if key not in state_dict]
        surplus = [key for key in own if key not in holders]
        require_match(missing, surplus, type(self).__name__, "build it as the saved run did")
        for at, value in [(at, float(state_dict[key])) for key, at in holders.items()]:
            if isinstance(at, tuple):
                at[0][at[1]] = value
            else:
                ops.assign(at, ms.Tensor(value).astype(at.dtype))


def _of_whole_epochs(factors: Factor | Sequence[Factor]) -> Factor | list[Factor]:
    """The stock classes pass a float Parameter, which cannot index a list."""
    if isinstance(factors, Sequence):
        return [_of_whole_epoch(each) for each in factors]
    return _of_whole_epoch(factors)


def _of_whole_epoch(factor: Factor) -> Factor:
    return lambda epoch: factor(int(epoch))


class LRScheduler(_Saving, stock.LRScheduler):
    """The base for a scheduler of your own, which defines `get_lr()`.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> class Halved(lr_scheduler.LRScheduler):
        ...     def get_lr(self):
        ...         return [rate / 2 for rate in self.base_lrs]
        >>> scheduler = Halved(opt)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """


class LambdaLR(_Saving, stock.LambdaLR):
    """The first rate times `lr_lambda(epoch)`: any function of an int, or one for each group.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.LambdaLR(opt, lambda epoch: [1, 0.5][epoch])
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    def __init__(
        self, optimizer: object, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, _of_whole_epochs(lr_lambda), last_epoch)


class MultiplicativeLR(_Saving, stock.MultiplicativeLR):
    """The last rate times `lr_lambda(epoch)`: any function of an int, or one for each group.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.MultiplicativeLR(opt, lambda epoch: 0.5)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    def __init__(
        self, optimizer: object, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, _of_whole_epochs(lr_lambda), last_epoch)


class MultiStepLR(_Saving, stock.MultiStepLR):
    """Multiplies the rate by `gamma` at each of `milestones`.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.MultiStepLR(opt, milestones=[1], gamma=0.5)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    def _get_closed_form_lr(self) -> list[float]:
        """For `step(epoch)` and `SequentialLR`. The stock one reads a `step_size` that it lacks."""
        passed = sum(n for epoch, n in self.milestones.items() if epoch <= int(self.last_epoch))
        return [rate * self.gamma**passed for rate in self.base_lrs]


class CosineAnnealingWarmRestarts(_Saving, stock.CosineAnnealingWarmRestarts):
    """Cosine decays of `T_0`, `T_0 * T_mult` and more epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.CosineAnnealingWarmRestarts(opt, T_0=2)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    def __init__(
        self, optimizer: object, T_0: int, T_mult: int = 1, eta_min: float = 0, last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, T_0, T_mult, eta_min, last_epoch)
        self.log = math.log  # `step(epoch)` gives it a base, which the stock op does not take.


class ConstantLR(_Saving, stock.ConstantLR):
    """Multiplies the rate by `factor` for the first `total_iters` epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.ConstantLR(opt, factor=0.5, total_iters=2)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """


class CosineAnnealingLR(_Saving, stock.CosineAnnealingLR):
    """Half a cosine down to `eta_min` in `T_max` epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.CosineAnnealingLR(opt, T_max=2)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """


class CyclicLR(_Saving, stock.CyclicLR):
    """Triangles between `base_lr` and `max_lr`. It does not cycle the momentum.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.CyclicLR(opt, base_lr=0.5, max_lr=1.0, step_size_up=2)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.75
    """


class ExponentialLR(_Saving, stock.ExponentialLR):
    """Multiplies the rate by `gamma` in each epoch.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.ExponentialLR(opt, gamma=0.5)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """


class LinearLR(_Saving, stock.LinearLR):
    """Moves a factor on the rate from `start_factor` to `end_factor` in `total_iters` epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.LinearLR(opt, start_factor=0.5, total_iters=2)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.75
    """


class PolynomialLR(_Saving, stock.PolynomialLR):
    """A power curve down to 0 in `total_iters` epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.PolynomialLR(opt, total_iters=2, power=2.0)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.25
    """


class ReduceLROnPlateau(_Saving, stock.ReduceLROnPlateau):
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


class SequentialLR(_Saving, stock.SequentialLR):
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


class StepLR(_Saving, stock.StepLR):
    """Multiplies the rate by `gamma` once in `step_size` epochs.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.StepLR(opt, step_size=1, gamma=0.5)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """


__all__ = list(stock.__all__)
