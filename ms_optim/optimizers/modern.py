"""AdaBelief, ADOPT, Adan and AdEMAMix."""

from __future__ import annotations

from typing import Any

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe
from ms_optim.language.rule import Rule, State
from ms_optim.optimizers.adam import ADAM_CHECKS, ADAMW_MOMENTS, moment_states
from ms_optim.rules import adam_family


class AdaBelief(Optimizer):
    """Adam that divides by the gradient's spread, not by its size.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * (g - m) ** 2 + eps
        w = w - lr * m / (1 - beta1 ** t) / (sqrt(v / (1 - beta2 ** t)) + eps)

    Zhuang et al., "AdaBelief optimizer: adapting stepsizes by the belief in observed gradients"
    (2020).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_var`.
        eps: It enters `v`, so 1e-16 here is about Adam's 1e-8.
        weight_decay: Applies to every parameter that a group does not exempt.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, and leave `g` alone.
        rectify: Warm up as `RAdam` does. The authors' package has this on by default.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(adam_family.adabelief, moment_states(("exp_avg", "exp_avg_var"))),
        {**ADAM_CHECKS, "decoupled_weight_decay": checks.flag, "rectify": checks.flag},
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        eps: Any = 1e-16,
        weight_decay: Any = 0.0,
        decoupled_weight_decay: bool = True,
        rectify: bool = False,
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
            decoupled_weight_decay=decoupled_weight_decay,
            rectify=rectify,
        )


class ADOPT(Optimizer):
    """Adam that normalises by the previous `v`, and so converges for any `beta2`.

        u = clip(g / max(sqrt(v), eps), -c, c)          with c = (t - 1) ** clip_power
        m = beta1 * m + (1 - beta1) * u
        w = w - lr * m
        v = beta2 * v + (1 - beta2) * g ** 2

    The first update sets `v = g ** 2` and moves nothing.
    Taniguchi et al., "ADOPT: modified Adam can converge with any beta2 with the optimal rate"
    (2024).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: The least divisor; above 0.
        weight_decay: Applies to every parameter that a group does not exempt.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, and leave `g` alone.
        clip_power: None does not clip, which is unstable where a first gradient is near 0.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(adam_family.adopt, ADAMW_MOMENTS),
        {
            **ADAM_CHECKS,
            "eps": checks.POSITIVE,
            "decoupled_weight_decay": checks.flag,
            "clip_power": checks.optional(checks.NON_NEGATIVE),
        },
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: Any = 0.9,
        beta2: Any = 0.9999,
        eps: Any = 1e-6,
        weight_decay: Any = 0.0,
        decoupled_weight_decay: bool = False,
        clip_power: Any = 0.25,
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
            decoupled_weight_decay=decoupled_weight_decay,
            clip_power=clip_power,
        )


class Adan(Optimizer):
    """Adaptive Nesterov momentum, from the change between successive gradients.

        change = g - previous_grad                      (0 in the first update)
        m = beta1 * m + (1 - beta1) * g
        d = beta2 * d + (1 - beta2) * change
        v = beta3 * v + (1 - beta3) * (g + beta2 * change) ** 2
        u = m / (1 - beta1 ** t) + beta2 * d / (1 - beta2 ** t)
        w = (w - lr * u / (sqrt(v / (1 - beta3 ** t)) + eps)) / (1 + lr * weight_decay)

    Xie et al., "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep models"
    (2024). Each beta is one minus the paper's, as in its authors' code.

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `d`, which is `opt.exp_avg_diff`.
        beta3: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Applies to every parameter that a group does not exempt.
        no_prox: Decay as AdamW does, by `1 - lr * weight_decay` before the step.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(adam_family.adan, (*ADAMW_MOMENTS, State("exp_avg_diff"), State("previous_grad"))),
        {**ADAM_CHECKS, "beta3": checks.BETA, "no_prox": checks.flag},
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: Any = 0.98,
        beta2: Any = 0.92,
        beta3: Any = 0.99,
        eps: Any = 1e-8,
        weight_decay: Any = 0.0,
        no_prox: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            beta1=beta1,
            beta2=beta2,
            beta3=beta3,
            eps=eps,
            weight_decay=weight_decay,
            no_prox=no_prox,
        )


class AdEMAMix(Optimizer):
    """AdamW with a second, much slower momentum, for long runs.

        m = beta1 * m + (1 - beta1) * g
        slow = beta3 * slow + (1 - beta3) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        u = (m / (1 - beta1 ** t) + alpha * slow) / (sqrt(v / (1 - beta2 ** t)) + eps)
        w = w - lr * (u + weight_decay * w)

    Pagliardini et al., "The AdEMAMix optimizer: better, faster, older" (2025).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        beta3: The decay of `slow`, which is `opt.exp_avg_slow`.
        alpha: The weight of `slow`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Decoupled; applies to every parameter that a group does not exempt.
        slow_warmup_steps: Over this many updates `alpha` rises linearly from 0, and the half-life
            of `slow` from that of `m`. The paper uses the length of the run.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(adam_family.ademamix, (*ADAMW_MOMENTS, State("exp_avg_slow"))),
        {
            **ADAM_CHECKS,
            "beta3": checks.BETA,
            "alpha": checks.NON_NEGATIVE,
            "slow_warmup_steps": checks.integer(at_least=0),
        },
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        beta3: Any = 0.9999,
        alpha: Any = 5.0,
        eps: Any = 1e-8,
        weight_decay: Any = 0.0,
        slow_warmup_steps: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            beta1=beta1,
            beta2=beta2,
            beta3=beta3,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            slow_warmup_steps=slow_warmup_steps,
        )
