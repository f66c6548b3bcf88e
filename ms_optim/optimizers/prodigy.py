"""Prodigy."""

import math
from typing import Annotated

from ms_optim.arguments import (
    Beta,
    NonNegative,
    Options,
    Params,
    Positive,
    Range,
    Scheduled,
    Unpack,
)
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Functions, Scope, State, X, with_settings
from ms_optim.rules.decay import decayed
from ms_optim.rules.moments import average, moment_states


class Prodigy(Optimizer):
    """Adam that finds its own rate: `d`, an estimate of the distance from `p0` to a solution.

        d = d0  # at the start
        p0 = w  # at the start
        m = beta1 * m + (1 - beta1) * d * g
        v = beta2 * v + (1 - beta2) * (d * g) ** 2
        r = beta3 * r + lr * d ** 2 * sum(g * (p0 - w))
        s = beta3 * s + lr * d ** 2 * g
        w = w * (1 - lr * d * weight_decay) - lr * d * m / (sqrt(v) + d * eps)
        d = max(d, d_coef * r / sum(abs(s)))

    The sums run over all parameters whose rate is above 0. `opt.d[0]` is the current estimate.
    Mishchenko and Defazio, "Prodigy: an expeditiously adaptive parameter-free learner" (2024).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: Multiplies `d`. Leave it at 1, or pass a schedule whose peak is 1.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        beta3: The decay of `r` and `s`; None is `sqrt(beta2)`.
        eps: Added, times `d`, to the root of `v`; above 0.
        weight_decay: Applies to all parameters, including those of norm layers.
        decoupled_weight_decay: False adds the decay to the gradient instead.
        use_bias_correction: Multiply the rate by Adam's `sqrt(1 - beta2 ** t) / (1 - beta1 ** t)`.
        safeguard_warmup: Leave `lr` out of `s`, so that a warm-up does not inflate `d`.
        d0: Where `d` starts.
        d_coef: Scales the estimate; tune this, not the rate.
        growth_rate: After its first rise, `d` grows by at most this factor in an update.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.Prodigy([w], d0=0.01, growth_rate=1.2)
        >>> for _ in range(5):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2), opt.d[0].asnumpy().round(3))
        [ 0.62 -1.62] 0.027
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1.0,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        beta3: Beta | None = None,
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.0,
        decoupled_weight_decay: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: Annotated[float, Range(0, includes_low=False, fixed=True)] = 1e-6,
        d_coef: Positive = 1.0,
        growth_rate: Annotated[Scheduled, Range(1, includes_high=True)] = math.inf,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (
        *moment_states(),
        # Its L1 norm sets the rate, and the noise of rounding would only ever add to that.
        State("s", compress="never"),
        State("p0", compress="never"),
        State("d", init="d0", per="step"),
        State("d_max", init="d0", per="step"),
        State("d_numerator", per="step"),
    )

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        # The weights use the `d` from before this step, as in the paper, so one pass does it all.
        d, beta3 = s.d, F.sqrt(s.beta2) if s.beta3 is None else s.beta3
        rate = d * s.lr
        if s.use_bias_correction:
            rate = rate * (F.sqrt(1 - s.beta2**s.t) / (1 - s.beta1**s.t))
        kept, g = decayed(p, g, with_settings(s, lr=rate))
        s.m, s.v = average(s.m, d * g, s.beta1), average(s.v, (d * g) * (d * g), s.beta2)

        s.p0 = F.where(s.t == 1, p, s.p0)
        weight = d / s.d0  # Dividing both sums by d0 keeps `s` clear of underflow.
        moves = s.lr > 0  # A parameter that stands still says nothing of the distance.
        s.s = F.where(moves, beta3 * s.s + weight * (d if s.safeguard_warmup else rate) * g, s.s)
        s.d_numerator = beta3 * s.d_numerator + F.total(weight * rate * F.dot(g, s.p0 - p))
        denominator = F.total(F.where(moves, F.sum(abs(s.s)), 0))
        estimate = F.where(denominator > 0, s.d_coef * s.d_numerator / denominator, 0)
        s.d_max = F.maximum(s.d_max, estimate)
        s.d = F.where(
            d <= s.d0, s.d_max, F.minimum(s.d_max, d * s.growth_rate)
        )  # The first is free.
        return kept - rate * s.m / (F.sqrt(s.v) + d * s.eps)
