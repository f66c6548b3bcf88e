"""ScheduleFreeSGD and ScheduleFreeAdamW."""

from __future__ import annotations

from typing import Any

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe
from ms_optim.language.rule import Rule, State
from ms_optim.optimizers.adam import ADAM_CHECKS, ADAMW_MOMENTS
from ms_optim.rules import schedule_free

_STATES = (
    State("z", compress="never"),
    State("weight_sum", per="tensor"),
    State("lr_max", per="tensor"),
)
_CHECKS: dict[str, checks.Check] = {
    "warmup_steps": checks.integer(at_least=0),
    **dict.fromkeys(("weight_decay", "r", "weight_lr_power"), checks.NON_NEGATIVE),
}
# The average is recovered by dividing by this, so it can be neither 0 nor a schedule.
_INTERPOLATION = checks.Range(0, 1, includes_low=False, includes_high=True, fixed=True)


class ScheduleFreeSGD(Optimizer):
    """SGD that averages in place of a falling rate. Evaluate and export in `opt.averaged()`.

        z = z - lr * (g + weight_decay * w)
        c = t ** r * (the greatest lr so far) ** weight_lr_power
        x = x + c / (the sum of c so far) * (z - x)
        w = (1 - momentum) * z + momentum * x

    Training runs at `w`, and `averaged()` gives `x`.
    Defazio et al., "The road less scheduled" (2024).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule. It needs no decay.
        momentum: The share of `x` in `w`; a number above 0.
        weight_decay: The L2 penalty, for every parameter that a group does not exempt.
        warmup_steps: The rate of update `t` is `lr * min(1, t / warmup_steps)`.
        r: Weighs late steps more in the average.
        weight_lr_power: Weighs the steps of a warm-up less in the average.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(schedule_free.sgd, _STATES, schedule_free.sgd_average),
        {**_CHECKS, "momentum": _INTERPOLATION},
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1.0,
        momentum: float = 0.9,
        weight_decay: Any = 0.0,
        warmup_steps: int = 0,
        r: Any = 0.0,
        weight_lr_power: Any = 2.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            momentum=momentum,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
        )


class ScheduleFreeAdamW(Optimizer):
    """AdamW that averages in place of a falling rate. Evaluate and export in `opt.averaged()`.

        v = beta2 * v + (1 - beta2) * g ** 2
        z = z - lr * (g / (sqrt(v / (1 - beta2 ** t)) + eps) + weight_decay * w)
        c = t ** r * (the greatest lr so far) ** weight_lr_power
        x = x + c / (the sum of c so far) * (z - x)
        w = (1 - beta1) * z + beta1 * x

    Training runs at `w`, and `averaged()` gives `x`.
    Defazio et al., "The road less scheduled" (2024).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule. It needs no decay.
        beta1: The share of `x` in `w`; a number above 0.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Decoupled; applies to every parameter that a group does not exempt.
        warmup_steps: The rate of update `t` is `lr * min(1, t / warmup_steps)`.
        r: Weighs late steps more in the average.
        weight_lr_power: Weighs the steps of a warm-up less in the average.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(schedule_free.adamw, (*_STATES, ADAMW_MOMENTS[1]), schedule_free.adamw_average),
        {**ADAM_CHECKS, **_CHECKS, "beta1": _INTERPOLATION},
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 2.5e-3,
        beta1: float = 0.9,
        beta2: Any = 0.999,
        eps: Any = 1e-8,
        weight_decay: Any = 0.0,
        warmup_steps: int = 0,
        r: Any = 0.0,
        weight_lr_power: Any = 2.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
        )
