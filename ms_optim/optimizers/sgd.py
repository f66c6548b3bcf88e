"""SGD, Momentum and ASGD."""

from __future__ import annotations

from functools import partial
from typing import Any

from ms_optim.engine import readout
from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, Settings, stock_decay_filter
from ms_optim.engine.state.entries import Derived
from ms_optim.language.rule import Rule, State
from ms_optim.rules import sgd


def _check_nesterov(settings: Settings) -> None:
    if settings["nesterov"] and (settings["momentum"] == 0 or settings["dampening"] != 0):
        raise ValueError(
            "nesterov needs momentum above 0 and dampening 0, got "
            f"momentum={settings['momentum']!r}, dampening={settings['dampening']!r}"
        )


class SGD(Optimizer):
    """Stochastic gradient descent; a drop-in for `mindspore.nn.SGD`.

        g = g + weight_decay * w
        accum = momentum * accum + (1 - dampening) * g      (accum = g in the first step)
        w = w - lr * (g + momentum * accum if nesterov else accum)

    Sutskever et al., "On the importance of initialization and momentum in deep learning" (2013).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        momentum: At 0, `accum` is neither read nor written.
        dampening: The share of the gradient that is kept out of `accum`.
        weight_decay: The L2 penalty. With a flat list, not for names with `beta` or `gamma`.
        nesterov: Look ahead along the momentum.
        loss_scale: What the gradients are divided by.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(sgd.sgd, (State("buffer", attribute="accum", prefix="accum."),)),
        {
            "momentum": checks.NON_NEGATIVE,
            "dampening": checks.NON_NEGATIVE,
            "weight_decay": checks.NON_NEGATIVE,
            "nesterov": checks.flag,
        },
        validate=_check_nesterov,
        per_parameter=stock_decay_filter,
        live=("momentum",),
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 0.1,
        momentum: Any = 0.0,
        dampening: Any = 0.0,
        weight_decay: Any = 0.0,
        nesterov: bool = False,
        loss_scale: Any = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            loss_scale=loss_scale,
        )

    def _derived_state(self) -> list[Derived]:
        def is_unstarted(index: int) -> float:
            steps = int(self.global_step.asnumpy()[0])
            return float(readout.updates_of(self._plan, index, steps) == 0)

        return [
            Derived(
                f"stat.{each.name}",
                "stat",
                each.member.shape,
                "float32",
                partial(is_unstarted, index),
            )
            for index, each in enumerate(self._plan.parameters)
        ]


class Momentum(Optimizer):
    """SGD with momentum; a drop-in for `mindspore.nn.Momentum`.

        g = g + weight_decay * w
        moments = momentum * moments + g
        w = w - lr * (g + momentum * moments if use_nesterov else moments)

    Sutskever et al., "On the importance of initialization and momentum in deep learning" (2013).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        momentum: The decay of `moments`.
        weight_decay: The L2 penalty. With a flat list, not for names with `beta` or `gamma`.
        loss_scale: What the gradients are divided by.
        use_nesterov: Look ahead along the momentum.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(sgd.momentum, (State("buffer", attribute="moments", prefix="moments."),)),
        {
            "momentum": checks.NON_NEGATIVE,
            "weight_decay": checks.NON_NEGATIVE,
            "use_nesterov": checks.flag,
        },
        per_parameter=stock_decay_filter,
        live=("momentum",),
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any,
        momentum: Any,
        weight_decay: Any = 0.0,
        loss_scale: Any = 1.0,
        use_nesterov: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            momentum=momentum,
            weight_decay=weight_decay,
            loss_scale=loss_scale,
            use_nesterov=use_nesterov,
        )


class ASGD(Optimizer):
    """Averaged SGD; a drop-in for `mindspore.nn.ASGD`. `averaged()` evaluates with `ax`.

        w = w * (1 - lambd * eta) - eta * (g + weight_decay * w)      (eta starts at lr)
        ax = ax + (w - ax) * mu                                       (mu starts at 1)
        eta = lr / (1 + lambd * lr * t) ** alpha
        mu = 1 / max(1, t - t0)

    Polyak and Juditsky, "Acceleration of stochastic approximation by averaging" (1992).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule. A change reaches `eta` one step later.
        lambd: The decay of the weights and of `eta`.
        alpha: The power in `eta`.
        t0: The step after which averaging starts; until then `ax` is the weights.
        weight_decay: The L2 penalty. With a flat list, not for names with `beta` or `gamma`.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(
            sgd.asgd,
            (
                State("ax", prefix="ax_.", compress="never"),
                State("eta", per="tensor", prefix="eta_", dtype="float32"),
                State("mu", init=1.0, per="tensor", prefix="mu_", dtype="float32"),
            ),
            average=sgd.asgd_average,
        ),
        dict.fromkeys(("lambd", "alpha", "t0", "weight_decay"), checks.NON_NEGATIVE),
        per_parameter=stock_decay_filter,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 0.1,
        lambd: Any = 1e-4,
        alpha: Any = 0.75,
        t0: Any = 1e6,
        weight_decay: Any = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            lambd=lambd,
            alpha=alpha,
            t0=t0,
            weight_decay=weight_decay,
        )
