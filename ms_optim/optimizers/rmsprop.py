"""RMSProp."""

from __future__ import annotations

from typing import Any

import mindspore as ms

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, Settings, stock_decay_filter
from ms_optim.language.rule import Rule, State
from ms_optim.optimizers.adam import NO_LOCKING
from ms_optim.rules.rmsprop import rmsprop

_FIRST_MEAN_SQUARE = {"mindspore": 1.0, "torch": 0.0, "tf1": 1.0, "tf2": 0.0}


def _rule(settings: Settings, parameter: ms.Parameter) -> Rule:
    centered = settings["centered"]
    mean_square = State(
        "mean_square",
        init=_FIRST_MEAN_SQUARE[settings["convention"]],
        attribute="ms",
        # A variance is a small difference of the two means, which rounding would swamp.
        compress="unsafe" if centered else "nonnegative",
    )
    center = [State("mean_grad", attribute="mg", compress="unsafe")] if centered else []
    return Rule(rmsprop, (mean_square, State("moment"), *center))


class RMSProp(Optimizer):
    """RMSProp; a drop-in for `mindspore.nn.RMSProp`, that also has other libraries' forms.

        g = g + weight_decay * w
        ms = decay * ms + (1 - decay) * g ** 2
        mg = decay * mg + (1 - decay) * g            (if centered, else 0)
        moment = momentum * moment + lr * g / sqrt(ms - mg ** 2 + epsilon)
        w = w - moment

    `convention` chooses where `ms` starts, and where `epsilon` and the rate enter:

        "mindspore", "tf1"   as above, and `ms` starts at 1
        "tf2"                `ms` starts at 0; with momentum 0, `epsilon` is added after the root
        "torch"              `ms` starts at 0; `epsilon` is added after the root; `moment` is
                             kept without the rate, and w = w - lr * moment

    Tieleman and Hinton, "Neural networks for machine learning", lecture 6.5 (2012). Graves,
    "Generating sequences with recurrent neural networks" (2013), for the centered form.

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        decay: The decay of `ms` and `mg`; torch's `alpha` and Keras's `rho`.
        momentum: The decay of `moment`.
        epsilon: Keeps the divisor from zero.
        use_locking: Must be False.
        centered: Divide by the gradient's standard deviation.
        loss_scale: What the gradients are divided by.
        weight_decay: The L2 penalty. With a flat list, not for names with `beta` or `gamma`.
        convention: Whose form to follow. The defaults of the other arguments stay MindSpore's.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        _rule,
        {
            "decay": checks.FRACTION,
            "momentum": checks.NON_NEGATIVE,
            "epsilon": checks.POSITIVE,
            "weight_decay": checks.NON_NEGATIVE,
            "centered": checks.flag,
            "use_locking": NO_LOCKING,
            "convention": checks.one_of(*_FIRST_MEAN_SQUARE),
        },
        per_parameter=stock_decay_filter,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 0.1,
        decay: Any = 0.9,
        momentum: Any = 0.0,
        epsilon: Any = 1e-10,
        use_locking: bool = False,
        centered: bool = False,
        loss_scale: Any = 1.0,
        weight_decay: Any = 0.0,
        *,
        convention: str = "mindspore",
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            decay=decay,
            momentum=momentum,
            epsilon=epsilon,
            use_locking=use_locking,
            centered=centered,
            loss_scale=loss_scale,
            weight_decay=weight_decay,
            convention=convention,
        )
