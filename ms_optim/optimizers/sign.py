"""Lion and Rprop."""

from __future__ import annotations

from typing import Any

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, stock_decay_filter
from ms_optim.language.rule import Rule, State
from ms_optim.rules import sign


class Lion(Optimizer):
    """Lion: the sign of a momentum, with half of Adam's state.

        w = w * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * g)
        m = beta2 * m + (1 - beta2) * g

    Chen et al., "Symbolic discovery of optimization algorithms" (2023).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be. Take a third
            to a tenth of AdamW's, and raise the decay by the same factor.
        beta1: The share of `m` in the step.
        beta2: The decay of `m`, which is `opt.exp_avg`.
        weight_decay: Decoupled; applies to every parameter that a group does not exempt.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(sign.lion, (State("m", attribute="exp_avg", prefix="exp_avg."),)),
        {"beta1": checks.BETA, "beta2": checks.BETA, "weight_decay": checks.NON_NEGATIVE},
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-4,
        beta1: Any = 0.9,
        beta2: Any = 0.99,
        weight_decay: Any = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            beta1=beta1,
            beta2=beta2,
            weight_decay=weight_decay,
        )


def _rising_pair(first: checks.Range, second: checks.Range) -> checks.Check:
    def check(name: str, value: Any) -> tuple[float, float]:
        low, high = checks.numbers(first, second)(name, value)
        if low > high:
            raise ValueError(f"{name} must give the lesser number first, got {value!r}")
        return low, high

    return check


class Rprop(Optimizer):
    """Resilient backpropagation, for full batches; a drop-in for `mindspore.nn.Rprop`.

        g = g + weight_decay * w
        step_size = step_size * (etas[1] if g * prev > 0 else etas[0] if g * prev < 0 else 1)
        step_size = clip(step_size, *step_sizes)
        prev = 0 if g * prev < 0 else g
        w = w - sign(prev) * step_size

    Riedmiller and Braun, "A direct adaptive method for faster backpropagation learning: the RPROP
    algorithm" (1993). `torch.optim.Rprop` is the same, with a default rate of 0.01.

    Args:
        params: Parameters, or groups of them.
        learning_rate: Where `opt.step_size` starts. Only the first update reads it.
        etas: What a step size is multiplied by when the sign flips, and when it holds.
        step_sizes: The least and the greatest step size.
        weight_decay: The L2 penalty. With a flat list, not for names with `beta` or `gamma`.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        # Rounding would lose the sign of a small gradient, and the smallest step sizes.
        Rule(sign.rprop, (State("prev", compress="unsafe"), State("step_size", compress="unsafe"))),
        {
            "etas": _rising_pair(
                checks.Range(0, 1, includes_low=False), checks.Range(1, includes_low=False)
            ),
            "step_sizes": _rising_pair(checks.NON_NEGATIVE, checks.Range(0, includes_high=True)),
            "weight_decay": checks.NON_NEGATIVE,
        },
        per_parameter=stock_decay_filter,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 0.1,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50.0),
        weight_decay: Any = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            etas=etas,
            step_sizes=step_sizes,
            weight_decay=weight_decay,
        )
