"""Prodigy."""

from __future__ import annotations

import math
from typing import Any

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe
from ms_optim.language.rule import Rule, State
from ms_optim.optimizers.adam import ADAM_CHECKS, ADAMW_MOMENTS
from ms_optim.rules import prodigy

_STATES = (
    *ADAMW_MOMENTS,
    # Its L1 norm sets the rate, and the noise of rounding would only ever add to that.
    State("s", compress="never"),
    State("p0", compress="never"),
    State("d", init="d0", per="step"),
    State("d_max", init="d0", per="step"),
    State("d_numerator", per="step"),
)


class Prodigy(Optimizer):
    """Adam that finds its own rate: `d`, an estimate of the distance from `p0` to a solution.

        m = beta1 * m + (1 - beta1) * d * g
        v = beta2 * v + (1 - beta2) * (d * g) ** 2
        r = beta3 * r + lr * d ** 2 * <g, p0 - w>
        s = beta3 * s + lr * d ** 2 * g
        w = w * (1 - lr * d * weight_decay) - lr * d * m / (sqrt(v) + d * eps)
        d = max(d, d_coef * r / sum(|s|))

    The sums run over all parameters. `opt.d[0]` is the current estimate.
    Mishchenko and Defazio, "Prodigy: an expeditiously adaptive parameter-free learner" (2024).

    Args:
        params: Parameters, or groups of them.
        learning_rate: Multiplies `d`. Leave it at 1, or pass a schedule whose peak is 1.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        beta3: The decay of `r` and `s`; None is `sqrt(beta2)`.
        eps: Added, times `d`, to the root of `v`; above 0.
        weight_decay: Applies to every parameter that a group does not exempt.
        decoupled_weight_decay: False adds the decay to the gradient instead.
        use_bias_correction: Multiply the rate by Adam's `sqrt(1 - beta2 ** t) / (1 - beta1 ** t)`.
        safeguard_warmup: Leave `lr` out of `s`, so that a warm-up does not inflate `d`.
        d0: Where `d` starts.
        d_coef: Scales the estimate; tune this, not the rate.
        growth_rate: After its first rise, `d` grows by at most this factor in an update.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(prodigy.prodigy, _STATES),
        {
            **ADAM_CHECKS,
            "eps": checks.POSITIVE,
            "beta3": checks.optional(checks.BETA),
            "d0": checks.Range(0, includes_low=False, fixed=True),
            "d_coef": checks.POSITIVE,
            "growth_rate": checks.Range(1, includes_high=True),
            **dict.fromkeys(
                ("decoupled_weight_decay", "use_bias_correction", "safeguard_warmup"), checks.flag
            ),
        },
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1.0,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        beta3: Any = None,
        eps: Any = 1e-8,
        weight_decay: Any = 0.0,
        decoupled_weight_decay: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: Any = 1.0,
        growth_rate: Any = math.inf,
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
            decoupled_weight_decay=decoupled_weight_decay,
            use_bias_correction=use_bias_correction,
            safeguard_warmup=safeguard_warmup,
            d0=d0,
            d_coef=d_coef,
            growth_rate=growth_rate,
        )
