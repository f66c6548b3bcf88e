"""The schedulers that call a function of the user's."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import mindspore as ms
from mindspore.experimental.optim import lr_scheduler as stock

from ms_optim.state.numbers import Numbers
from ms_optim.torch_style.schedulers.base import Computed, TorchOptimizer, per_group

Factor = Callable[[int], float]


class _ByFunction(Computed):
    """Has one function of the epoch for each group."""

    def __init__(
        self, optimizer: TorchOptimizer, lr_lambda: Factor | Sequence[Factor], last_epoch: int = -1
    ) -> None:
        self.lr_lambdas = per_group("lr_lambda", lr_lambda, optimizer)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(
                f"lr_lambda must be a function, or one for each group, got {lr_lambda!r}"
            )
        super().__init__(optimizer, last_epoch)

    def _counted(self, is_given: float, epoch: float, *counters: float) -> list[float]:
        groups, given = range(self.groups_num), self.lr_lambdas
        self.lr_lambdas = [self._of_group("lr_lambdas", group, given) for group in groups]
        return super()._counted(is_given, epoch, *counters)


class LambdaLR(_ByFunction, stock.LambdaLR):
    """The first rate times `lr_lambda(epoch)`: any function of an int, or one for each group.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.LambdaLR(opt, lambda epoch: [1, 0.5][epoch])
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    _gives_tensors = False

    def get_lr(self) -> Numbers:
        if self._gives_tensors:  # A graph cannot call such a function, and must compile it.
            epoch = int(self.last_epoch)
            return [base * each(epoch) for base, each in zip(self.base_lrs, self.lr_lambdas)]
        return super().get_lr()

    def _rate(self, group: int, epoch: float, *counters: float) -> float:
        factor = self._call(self.lr_lambdas[group], epoch)
        self._gives_tensors = self._gives_tensors or isinstance(factor, ms.Tensor)
        return self.base_lrs[group] * float(factor)


class MultiplicativeLR(_ByFunction, stock.MultiplicativeLR):
    """The last rate times `lr_lambda(epoch)`: any function of an int, or one for each group.

    Examples:
        >>> from ms_optim.torch_style import SGD, lr_scheduler
        >>> opt = SGD([ms.Parameter([1.0], "w")], lr=1.0)
        >>> scheduler = lr_scheduler.MultiplicativeLR(opt, lambda epoch: 0.5)
        >>> _ = scheduler.step()
        >>> round(float(opt.param_groups[0]["lr"]), 3)
        0.5
    """

    def _rate(self, group: int, epoch: float, *counters: float) -> float:
        factor = 1 if self._is_initial else self._call(self.lr_lambdas[group], epoch)
        return self._rates.exact[group] * float(factor)
