"""MindSpore's schedulers, each with torch's `state_dict()`, and mended where they fail."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import SupportsFloat

import mindspore as ms
from mindspore import ops
from mindspore.experimental.optim import lr_scheduler as stock

from ms_optim.state.saved import require_match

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
        require_match(missing, [key for key in own if key not in holders], type(self).__name__)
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
    """The base for a scheduler of your own, which defines `get_lr()`."""


class LambdaLR(_Saving, stock.LambdaLR):
    """The first rate times `lr_lambda(epoch)`: any function of an int, or one for each group."""

    def __init__(
        self, optimizer: object, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, _of_whole_epochs(lr_lambda), last_epoch)


class MultiplicativeLR(_Saving, stock.MultiplicativeLR):
    """The last rate times `lr_lambda(epoch)`: any function of an int, or one for each group."""

    def __init__(
        self, optimizer: object, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, _of_whole_epochs(lr_lambda), last_epoch)


class MultiStepLR(_Saving, stock.MultiStepLR):
    """Multiplies the rate by `gamma` at each of `milestones`."""

    def _get_closed_form_lr(self) -> list[float]:
        """For `step(epoch)` and `SequentialLR`. The stock one reads a `step_size` that it lacks."""
        passed = sum(n for epoch, n in self.milestones.items() if epoch <= int(self.last_epoch))
        return [rate * self.gamma**passed for rate in self.base_lrs]


class CosineAnnealingWarmRestarts(_Saving, stock.CosineAnnealingWarmRestarts):
    """Cosine decays of `T_0`, `T_0 * T_mult` and more epochs."""

    def __init__(
        self, optimizer: object, T_0: int, T_mult: int = 1, eta_min: float = 0, last_epoch: int = -1
    ) -> None:
        super().__init__(optimizer, T_0, T_mult, eta_min, last_epoch)
        self.log = math.log  # `step(epoch)` gives it a base, which the stock op does not take.


def _saving(name: str) -> type:
    base = getattr(stock, name)
    return type(name, (_Saving, base), {"__module__": __name__, "__doc__": base.__doc__})


ConstantLR = _saving("ConstantLR")
CosineAnnealingLR = _saving("CosineAnnealingLR")
CyclicLR = _saving("CyclicLR")
ExponentialLR = _saving("ExponentialLR")
LinearLR = _saving("LinearLR")
PolynomialLR = _saving("PolynomialLR")
ReduceLROnPlateau = _saving("ReduceLROnPlateau")
SequentialLR = _saving("SequentialLR")
StepLR = _saving("StepLR")

__all__ = list(stock.__all__)
