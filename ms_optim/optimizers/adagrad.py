"""Adagrad, ProximalAdagrad, FTRL and Adadelta."""

from __future__ import annotations

import math
from typing import Any

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, stock_decay_filter
from ms_optim.language.rule import Rule, State
from ms_optim.optimizers.adam import NO_LOCKING
from ms_optim.rules import adagrad

_START = checks.Range(0, fixed=True)
_PENALTIES = dict.fromkeys(("l1", "l2", "weight_decay"), checks.NON_NEGATIVE)
_SUM = State("squares", init="accum", attribute="accum", prefix="accum.", compress="nonnegative")


class Adagrad(Optimizer):
    """Adagrad; a drop-in for `mindspore.nn.Adagrad`.

        g = g + weight_decay * w
        accum = accum + g ** 2
        w = w - lr / (1 + (t - 1) * lr_decay) * g / sqrt(accum + eps)

    Duchi et al., "Adaptive subgradient methods for online learning and stochastic optimization"
    (2011). For torch's form, pass `accum=0, eps=1e-10, eps_in_root=False`.

    Args:
        params: Parameters, or groups of them.
        accum: Where `opt.accum` starts.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        update_slots: False keeps `opt.accum` as it is.
        loss_scale: What the gradients are divided by.
        weight_decay: The L2 penalty. With a flat list, not for names with `beta` or `gamma`.
        eps: The default is what the stock CPU kernel adds.
        eps_in_root: False divides by `sqrt(accum) + eps`.
        lr_decay: Lowers the rate with the number of updates.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(adagrad.adagrad, (_SUM,)),
        {
            "accum": _START,
            **dict.fromkeys(("weight_decay", "eps", "lr_decay"), checks.NON_NEGATIVE),
            **dict.fromkeys(("update_slots", "eps_in_root"), checks.flag),
        },
        per_parameter=stock_decay_filter,
    )

    def __init__(
        self,
        params: Any,
        accum: float = 0.1,
        learning_rate: Any = 1e-3,
        update_slots: bool = True,
        loss_scale: Any = 1.0,
        weight_decay: Any = 0.0,
        *,
        eps: Any = 1e-8,
        eps_in_root: bool = True,
        lr_decay: Any = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            accum=accum,
            learning_rate=learning_rate,
            update_slots=update_slots,
            loss_scale=loss_scale,
            weight_decay=weight_decay,
            eps=eps,
            eps_in_root=eps_in_root,
            lr_decay=lr_decay,
        )


class ProximalAdagrad(Optimizer):
    """Adagrad with L1 and L2 penalties; a drop-in for `mindspore.nn.ProximalAdagrad`.

        g = g + weight_decay * w
        accum = accum + g ** 2
        rate = lr / sqrt(accum)
        w = w - rate * g
        w = sign(w) * max(|w| - rate * l1, 0) / (1 + rate * l2)

    Duchi and Singer, "Efficient learning using forward-backward splitting" (2009).

    Args:
        params: Parameters, or groups of them.
        accum: Where `opt.accum` starts. An element stays as it is while its sum is 0.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        l1: The L1 penalty, which sets small weights to exactly 0.
        l2: The L2 penalty of the proximal step.
        use_locking: Must be False.
        loss_scale: What the gradients are divided by.
        weight_decay: Joins the gradient. With a flat list, not for names with `beta` or `gamma`.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(adagrad.proximal_adagrad, (_SUM,)),
        {"accum": _START, **_PENALTIES, "use_locking": NO_LOCKING},
        per_parameter=stock_decay_filter,
    )

    def __init__(
        self,
        params: Any,
        accum: float = 0.1,
        learning_rate: Any = 1e-3,
        l1: Any = 0.0,
        l2: Any = 0.0,
        use_locking: bool = False,
        loss_scale: Any = 1.0,
        weight_decay: Any = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            accum=accum,
            learning_rate=learning_rate,
            l1=l1,
            l2=l2,
            use_locking=use_locking,
            loss_scale=loss_scale,
            weight_decay=weight_decay,
        )


# The weight is solved for from these two, so their rounding would be the weight's.
_FTRL_STATES = (
    State("squares", "initial_accum", attribute="moments", prefix="moments.", compress="unsafe"),
    State("linear", compress="unsafe"),
)
_FTRL = Rule(adagrad.ftrl, _FTRL_STATES)
_FTRL_WITH_ROOTS = Rule(adagrad.ftrl_with_roots, _FTRL_STATES)


class FTRL(Optimizer):
    """Follow the regularized leader; a drop-in for `mindspore.nn.FTRL`.

        g = g + weight_decay * w
        new = moments + g ** 2
        linear = linear + g - (new ** -lr_power - moments ** -lr_power) / lr * w
        w = (clip(linear, -l1, l1) - linear) / (new ** -lr_power / lr + 2 * l2)
        moments = new

    McMahan et al., "Ad click prediction: a view from the trenches" (2013). The weights are solved
    for, not stepped: the first update all but forgets how they were initialised.

    Args:
        params: Parameters, or groups of them.
        initial_accum: Where `opt.moments` starts.
        learning_rate: A number, a list or a schedule, as the other numbers may be. A change
            rescales the weights, as in TensorFlow; at 0 nothing moves.
        lr_power: At most 0. Any but -0.5 makes the step slower.
        l1: The L1 penalty, which sets small weights to exactly 0.
        l2: The L2 penalty.
        use_locking: Must be False.
        loss_scale: What the gradients are divided by.
        weight_decay: Joins the gradient of every parameter that a group does not exempt.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        lambda settings, _: _FTRL_WITH_ROOTS if settings["lr_power"] == -0.5 else _FTRL,
        {
            "initial_accum": _START,
            "lr_power": checks.Range(-math.inf, 0, includes_low=False, includes_high=True),
            **_PENALTIES,
            "use_locking": NO_LOCKING,
        },
    )

    def __init__(
        self,
        params: Any,
        initial_accum: float = 0.1,
        learning_rate: Any = 1e-3,
        lr_power: Any = -0.5,
        l1: Any = 0.0,
        l2: Any = 0.0,
        use_locking: bool = False,
        loss_scale: Any = 1.0,
        weight_decay: Any = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            initial_accum=initial_accum,
            learning_rate=learning_rate,
            lr_power=lr_power,
            l1=l1,
            l2=l2,
            use_locking=use_locking,
            loss_scale=loss_scale,
            weight_decay=weight_decay,
        )


class Adadelta(Optimizer):
    """Adadelta; a drop-in for `mindspore.nn.Adadelta`, and the same as `torch.optim.Adadelta`.

        g = g + weight_decay * w
        accum = rho * accum + (1 - rho) * g ** 2
        u = sqrt((accum_update + epsilon) / (accum + epsilon)) * g
        accum_update = rho * accum_update + (1 - rho) * u ** 2
        w = w - lr * u

    Zeiler, "ADADELTA: an adaptive learning rate method" (2012).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        rho: The decay of `opt.accum` and `opt.accum_update`.
        epsilon: Above 0, since its root is the size of the first steps.
        loss_scale: What the gradients are divided by.
        weight_decay: The L2 penalty. With a flat list, not for names with `beta` or `gamma`.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(
            adagrad.adadelta,
            (
                State("squares", attribute="accum", prefix="accum.", compress="nonnegative"),
                State(
                    "updates",
                    attribute="accum_update",
                    prefix="accum_update.",
                    compress="nonnegative",
                ),
            ),
        ),
        {"rho": checks.FRACTION, "epsilon": checks.POSITIVE, "weight_decay": checks.NON_NEGATIVE},
        per_parameter=stock_decay_filter,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1.0,
        rho: Any = 0.9,
        epsilon: Any = 1e-6,
        loss_scale: Any = 1.0,
        weight_decay: Any = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            rho=rho,
            epsilon=epsilon,
            loss_scale=loss_scale,
            weight_decay=weight_decay,
        )
