"""The one schedule that depends on how training goes, and so runs between steps."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import SupportsFloat

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.communication import GlobalComm, get_group_size

from ms_optim.support.scalars import choice, count, number

_ROUNDING = 1e-6  # Rates are float32.
_LOSSES = ("loss", "eval_loss")
_STATE = ("best", "epochs_without_gain", "cooldown_left")


class ReduceOnPlateau(ms.train.Callback):
    """A `Model` callback that lowers the rate when a measure stops improving.

    It multiplies the rate of every group, scheduled or not, and recompiles nothing. It counts as
    torch's `ReduceLROnPlateau` does. In a loop of your own, call `step(value)` once an epoch.

    MindSpore's class of that name acts one epoch sooner, judges the loss by the epoch's last batch,
    and starts afresh with each `train` call. To resume this one's counters, save with
    `append_dict=plateau.state_dict()`, and give the loaded checkpoint to `load_state_dict`.

    Args:
        monitor: `"loss"` for the epoch's mean training loss or, under `Model.fit`, `"eval_loss"`
            or the name of a metric. With several processes, it is averaged over them, so each needs
            the callback. An epoch without an evaluation is not counted, with a warning.
        mode: `"min"` or `"max"`: which is better. It must be given for a metric.
        factor: What the rate is multiplied by.
        patience: How many epochs without a gain are tolerated; the next one lowers the rate.
        threshold: The least gain that counts.
        threshold_mode: `"rel"` if that is a share of the best value, `"abs"` if a difference.
        cooldown: The epochs after a reduction that are not counted.
        min_lr: The rate that no reduction takes a group below. A reduction that is due while a
            schedule is at or below it waits.
        optimizer: By default, the one that the `Model` trains with.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.SGD([w], learning_rate=1.0)
        >>> plateau = ms_optim.schedules.ReduceOnPlateau(factor=0.5, patience=0, optimizer=opt)
        >>> [plateau.step(loss) for loss in (0.9, 0.7, 0.8)], float(opt.learning_rate)
        ([False, False, True], 0.5)
    """

    def __init__(
        self,
        monitor: str = "loss",
        mode: str | None = None,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        optimizer: nn.Optimizer | None = None,
    ) -> None:
        super().__init__()
        if mode is None and monitor not in _LOSSES:
            raise ValueError(f'monitor={monitor!r} needs mode="min" or mode="max"')
        if not 0 < number("factor", factor) < 1:
            raise ValueError(f"factor must be in (0, 1), got {factor!r}")
        self._monitor, self._factor = monitor, float(factor)
        self._sign = -1 if mode is not None and choice("mode", mode, ("min", "max")) == "max" else 1
        self._patience, self._cooldown = count("patience", patience), count("cooldown", cooldown)
        self._threshold = number("threshold", threshold, 0)
        self._is_relative = choice("threshold_mode", threshold_mode, ("rel", "abs")) == "rel"
        self._min_lr = number("min_lr", min_lr, 0)
        self._given = self._optimizer = None if optimizer is None else _adjustable(optimizer)
        self.best = self._sign * math.inf
        self.epochs_without_gain = self.cooldown_left = 0
        self._loss_sum: ms.Tensor | float = 0.0
        self._losses = 0

    def step(self, value: object) -> bool:
        """Take one epoch's measure. Returns whether that lowered the rate."""
        if self._optimizer is None:
            raise ValueError("outside a Model, ReduceOnPlateau needs optimizer=")
        measure = np.asarray(value.asnumpy() if isinstance(value, ms.Tensor) else value)
        if measure.size != 1 or measure.dtype.kind not in "fiu":
            raise ValueError(f"{self._monitor} must be one number, got {value!r}")
        latest = _mean_over_processes(float(measure.item()))
        if self._is_gain(latest):
            self.best, self.epochs_without_gain = latest, 0
        else:
            self.epochs_without_gain += 1
        if self.cooldown_left > 0:
            self.cooldown_left, self.epochs_without_gain = self.cooldown_left - 1, 0
        if self.epochs_without_gain <= self._patience:
            return False
        lowered = _lower(self._optimizer, self._factor, self._min_lr)
        # A schedule may be passing through its least value, so there the reduction stays due.
        if lowered or not self._optimizer.dynamic_lr:
            self.cooldown_left, self.epochs_without_gain = self._cooldown, 0
        return lowered

    def _is_gain(self, value: float) -> bool:
        is_share = self._is_relative and math.isfinite(self.best)
        margin = self._threshold * abs(self.best) if is_share else self._threshold
        return self._sign * value < self._sign * self.best - margin

    def state_dict(self) -> dict[str, float]:
        """Its counters, fit for JSON or `append_dict`. The rate is saved with the optimizer."""
        return {f"plateau.{name}": getattr(self, name) for name in _STATE}

    def load_state_dict(self, state_dict: Mapping[str, SupportsFloat]) -> None:
        """Load `state_dict()`'s result, or a checkpoint that it was appended to."""
        keys = list(self.state_dict())
        if missing := [key for key in keys if key not in state_dict]:
            raise ValueError(f"the saved state lacks {', '.join(map(repr, missing))}")
        best, without_gain, cooldown = (float(state_dict[key]) for key in keys)
        counters = count(keys[1], without_gain), count(keys[2], cooldown)
        self.best, (self.epochs_without_gain, self.cooldown_left) = best, counters

    def on_train_begin(self, run_context: ms.train.RunContext) -> None:
        run = run_context.original_args()
        if self._given is None:
            found = run.get("optimizer") or getattr(run.train_network, "optimizer", None)
            if found is None:
                raise ValueError("the Model shows no optimizer; give ReduceOnPlateau optimizer=")
            self._optimizer = _adjustable(found)

    def on_train_epoch_begin(self, run_context: ms.train.RunContext) -> None:
        self._loss_sum, self._losses = 0.0, 0

    def on_train_step_end(self, run_context: ms.train.RunContext) -> None:
        if self._monitor == "loss":
            outputs = run_context.original_args().net_outputs
            loss = outputs[0] if isinstance(outputs, (tuple, list)) else outputs
            # The sum stays on the device, so that no step waits for the host.
            self._loss_sum = self._loss_sum + loss.astype(ms.float32).mean()
            self._losses += 1

    def on_train_epoch_end(self, run_context: ms.train.RunContext) -> None:
        results = run_context.original_args().get("eval_results")
        if self._monitor == "loss":
            self.step(self._loss_sum / self._losses)
        elif results is not None:
            self.step(results[choice("monitor", self._monitor, results)])
        else:
            # No error, because `Model.train` looks the same here as a `valid_frequency` above 1.
            warnings.warn(
                f"ReduceOnPlateau does not count an epoch without {self._monitor!r}, "
                "which only the evaluations of Model.fit give",
                stacklevel=2,
            )


def _adjustable(optimizer: nn.Optimizer) -> nn.Optimizer:
    rate = getattr(optimizer, "learning_rate", None)
    is_one_number = isinstance(rate, ms.common.Parameter) and rate.shape == ()
    if not (is_one_number or hasattr(optimizer, "_lower_rates")):
        raise TypeError(
            f"{type(optimizer).__name__} has no single learning_rate to lower; "
            "the optimizers of ms_optim have one, with groups and schedules too"
        )
    return optimizer


def _lower(optimizer: nn.Optimizer, factor: float, least: float) -> bool:
    if hasattr(optimizer, "_lower_rates"):
        return optimizer._lower_rates(lambda rate: _lowered(rate, factor, least), factor)
    rate = float(optimizer.learning_rate.asnumpy())
    lowered = _lowered(rate, factor, least)
    ops.assign(optimizer.learning_rate, ms.Tensor(lowered, ms.float32))
    return lowered < rate


def _lowered(rate: float, factor: float, least: float) -> float:
    return rate if rate <= least * (1 + _ROUNDING) else max(rate * factor, least)


def _mean_over_processes(value: float) -> float:
    """Or each process would lower its rate at another time, and their weights would part."""
    if not GlobalComm.INITED or get_group_size() == 1:
        return value
    total = ops.AllReduce()(ms.Tensor([value], ms.float32))
    return float(total.asnumpy()[0]) / get_group_size()
