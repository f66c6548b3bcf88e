"""ScheduleFreeSGD and ScheduleFreeAdamW.

The base optimizer moves `z`, `x` is a weighted average of all `z` so far, and gradients are taken
at `(1 - beta) * z + beta * x`. The network holds that point, so `x` needs no memory.
"""

from dataclasses import replace
from typing import Annotated

from ms_optim.arguments import Beta, NonNegative, Options, Params, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Functions, Scope, State, X
from ms_optim.rules.moments import average, moment_states
from ms_optim.settings import checks

_STATES = (
    State("z", compress="never"),
    State("weight_sum", per="tensor"),
    State("lr_max", per="tensor"),
)
# The average is recovered by dividing by this, so it can be neither 0 nor a schedule.
_Share = Annotated[float, replace(checks.POSITIVE_FRACTION, fixed=True)]


def _step(F: Functions, p: X, direction: X, beta: X, s: Scope) -> X:
    lr = s.lr * F.minimum(s.t / s.warmup_steps, 1) if s.warmup_steps else s.lr
    s.lr_max = F.maximum(s.lr_max, lr)
    weight = s.t**s.r * s.lr_max**s.weight_lr_power
    s.weight_sum = total = s.weight_sum + weight
    share = F.where(total > 0, weight / total, 0)  # A warm-up may start at a rate of 0.
    z = F.where(s.t == 1, p, s.z)
    s.z = z - lr * direction
    return p - (lr * (1 - beta * (1 - share)) * direction + share * (p - z))


def _average(F: Functions, p: X, beta: X, s: Scope) -> X:
    """`x`, solved for from the network's weights and `z`."""
    return F.where(s.t > 1, p + (1 - 1 / beta) * (s.z - p), p)


class ScheduleFreeSGD(Optimizer):
    """SGD that averages in place of a falling rate. Evaluate and export in `opt.averaged()`.

        z = w  # at the start
        z = z - lr * (g + weight_decay * w)
        lr_max = max(lr_max, lr)
        c = t ** r * lr_max ** weight_lr_power
        total = total + c
        x = x + c / total * (z - x)
        w = (1 - momentum) * z + momentum * x

    Training runs at `w`, and `averaged()` gives `x`.
    Defazio et al., "The road less scheduled" (2024).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`. It needs no decay.
        momentum: The share of `x` in `w`; a number above 0.
        weight_decay: The L2 penalty, for all parameters, including those of norm layers.
        warmup_steps: The rate of update `t` is `lr * min(1, t / warmup_steps)`.
        r: Weighs late steps more in the average.
        weight_lr_power: Weighs the steps of a warm-up less in the average.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.ScheduleFreeSGD([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> with opt.averaged():
        ...     print(w.asnumpy().round(2))
        [ 0.26 -0.53]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1.0,
        momentum: _Share = 0.9,
        weight_decay: NonNegative = 0.0,
        warmup_steps: int = 0,
        r: NonNegative = 0.0,
        weight_lr_power: NonNegative = 2.0,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = _STATES

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        return _step(F, p, g + s.weight_decay * p, s.momentum, s)

    @staticmethod
    def average(F: Functions, p: X, s: Scope) -> X:
        return _average(F, p, s.momentum, s)


class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages in place of a falling rate. Evaluate and export in `opt.averaged()`.

        z = w  # at the start
        v = beta2 * v + (1 - beta2) * g ** 2
        z = z - lr * (g / (sqrt(v / (1 - beta2 ** t)) + eps) + weight_decay * w)
        lr_max = max(lr_max, lr)
        c = t ** r * lr_max ** weight_lr_power
        total = total + c
        x = x + c / total * (z - x)
        w = (1 - beta1) * z + beta1 * x

    Training runs at `w`, and `averaged()` gives `x`.
    Defazio et al., "The road less scheduled" (2024).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`. It needs no decay.
        beta1: The share of `x` in `w`; a number above 0.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Decoupled; applies to all parameters, including those of norm layers.
        warmup_steps: The rate of update `t` is `lr * min(1, t / warmup_steps)`.
        r: Weighs late steps more in the average.
        weight_lr_power: Weighs the steps of a warm-up less in the average.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.ScheduleFreeAdamW([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> with opt.averaged():
        ...     print(w.asnumpy().round(2))
        [ 0.51 -1.48]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 2.5e-3,
        beta1: _Share = 0.9,
        beta2: Beta = 0.999,
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.0,
        warmup_steps: int = 0,
        r: NonNegative = 0.0,
        weight_lr_power: NonNegative = 2.0,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (*_STATES, moment_states()[1])

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        s.v = average(s.v, g * g, s.beta2)
        root = F.sqrt(1 - s.beta2**s.t)
        direction = root * g / (F.sqrt(s.v) + s.eps * root) + s.weight_decay * p
        return _step(F, p, direction, s.beta1, s)

    @staticmethod
    def average(F: Functions, p: X, s: Scope) -> X:
        return _average(F, p, s.beta1, s)
