"""AdaMax, NAdam and RAdam."""

from __future__ import annotations

from typing import Any

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, stock_decay_filter
from ms_optim.engine.state.entries import Derived
from ms_optim.language.rule import Rule, State
from ms_optim.optimizers.adam import ADAM_CHECKS, ADAMW_MOMENTS, beta_powers, moment_states
from ms_optim.rules import adam_family


class AdaMax(Optimizer):
    """Adam with a decaying maximum in place of `v`; a drop-in for `mindspore.nn.AdaMax`.

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = max(beta2 * v, |g|)
        w = w - lr / (1 - beta1 ** t) * m / (v + eps)

    Kingma and Ba, "Adam: a method for stochastic optimization" (2015).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.moment1`.
        beta2: The decay of `v`, which is `opt.moment2`.
        eps: Added to `v`.
        weight_decay: The L2 penalty. With a flat list, not for names with `beta` or `gamma`.
        loss_scale: What the gradients are divided by.
        eps_in_max: Add `eps` to `|g|` instead, as torch does.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(adam_family.adamax, moment_states(("moment1", "moment2"))),
        {**ADAM_CHECKS, "eps_in_max": checks.flag},
        per_parameter=stock_decay_filter,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        eps: Any = 1e-8,
        weight_decay: Any = 0.0,
        loss_scale: Any = 1.0,
        *,
        eps_in_max: bool = False,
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
            loss_scale=loss_scale,
            eps_in_max=eps_in_max,
        )

    def _derived_state(self) -> list[Derived]:
        return beta_powers(self, ("beta1",), shape=(1,))


class NAdam(Optimizer):
    """Adam with Nesterov momentum, as `torch.optim.NAdam`.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        mu(t) = beta1 * (1 - 0.96 ** (t * momentum_decay) / 2)
        P(t) = mu(1) * ... * mu(t)
        u = (1 - mu(t)) / (1 - P(t)) * g + mu(t + 1) / (1 - P(t + 1)) * m
        w = w - lr * u / (sqrt(v / (1 - beta2 ** t)) + eps)

    Dozat, "Incorporating Nesterov momentum into Adam" (2016).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Applies to every parameter that a group does not exempt.
        momentum_decay: How fast `mu` rises from `beta1 / 2` to `beta1`.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, and leave `g` alone.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(adam_family.nadam, (*ADAMW_MOMENTS, State("mu_product", init=1.0, per="tensor"))),
        {
            **ADAM_CHECKS,
            "momentum_decay": checks.NON_NEGATIVE,
            "decoupled_weight_decay": checks.flag,
        },
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 2e-3,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        eps: Any = 1e-8,
        weight_decay: Any = 0.0,
        momentum_decay: Any = 4e-3,
        decoupled_weight_decay: bool = False,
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
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
        )


class RAdam(Optimizer):
    """Adam that warms itself up, as `torch.optim.RAdam`.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        N = 2 / (1 - beta2) - 1
        n = N - 2 * t * beta2 ** t / (1 - beta2 ** t)
        r = sqrt((n - 4) * (n - 2) * N / ((N - 4) * (N - 2) * n))
        w = w - lr * m / (1 - beta1 ** t) * (r * sqrt(1 - beta2 ** t) / (sqrt(v) + eps) if n > 5
                                             else 1)

    Liu et al., "On the variance of the adaptive learning rate and beyond" (2020).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of the uncorrected `v`.
        weight_decay: Applies to every parameter that a group does not exempt.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, and leave `g` alone.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(adam_family.radam, ADAMW_MOMENTS),
        {**ADAM_CHECKS, "decoupled_weight_decay": checks.flag},
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        eps: Any = 1e-8,
        weight_decay: Any = 0.0,
        decoupled_weight_decay: bool = False,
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
        )
