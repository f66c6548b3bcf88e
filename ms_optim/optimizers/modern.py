"""AdaBelief, ADOPT, Adan and AdEMAMix."""

from ms_optim.arguments import Beta, NonNegative, Options, Params, Positive, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Functions, Scope, State, X, with_settings
from ms_optim.rules.decay import decayed
from ms_optim.rules.moments import (
    average,
    corrected_direction,
    moment_states,
    rectified_direction,
)


class AdaBelief(Optimizer):
    """Adam that divides by the gradient's spread, not by its size.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * (g - m) ** 2 + eps
        w = w * (1 - lr * weight_decay)
        w = w - lr / (1 - beta1 ** t) * m / (sqrt(v / (1 - beta2 ** t)) + eps)

    Zhuang et al., "AdaBelief optimizer: adapting stepsizes by the belief in observed gradients"
    (2020).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_var`.
        eps: It enters `v`, so 1e-16 here is about Adam's 1e-8.
        weight_decay: Applies to all parameters, including those of norm layers.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, and leave `g` alone.
        rectify: Warm up as `RAdam` does. The authors' package has this on by default.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.AdaBelief([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [-0.13 -0.71]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        eps: NonNegative = 1e-16,
        weight_decay: NonNegative = 0.0,
        decoupled_weight_decay: bool = True,
        rectify: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = moment_states(("exp_avg", "exp_avg_var"))

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        p, g = decayed(p, g, s)
        s.m = average(s.m, g, s.beta1)
        s.v = average(s.v, (g - s.m) ** 2, s.beta2) + s.eps
        direction = rectified_direction if s.rectify else corrected_direction
        return p - s.lr * direction(F, s.m, s.v, s)


class ADOPT(Optimizer):
    """Adam that normalises by the previous `v`, and so converges for any `beta2`.

        g = g + weight_decay * w
        c = (t - 1) ** clip_power
        m = beta1 * m + (1 - beta1) * clip(g / max(sqrt(v), eps), -c, c)
        w = w - lr * m
        v = g ** 2 if t == 1 else beta2 * v + (1 - beta2) * g ** 2

    The first update sets `v = g ** 2` and moves nothing.
    Taniguchi et al., "ADOPT: modified Adam can converge with any beta2 with the optimal rate"
    (2024).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: The least divisor; above 0.
        weight_decay: Applies to all parameters, including those of norm layers.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, and leave `g` alone.
        clip_power: None does not clip, which is unstable where a first gradient is near 0.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.ADOPT([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.68 -1.66]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        beta1: Beta = 0.9,
        beta2: Beta = 0.9999,
        eps: Positive = 1e-6,
        weight_decay: NonNegative = 0.0,
        decoupled_weight_decay: bool = False,
        clip_power: NonNegative | None = 0.25,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = moment_states()

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        is_first = s.t == 1
        s = with_settings(s, lr=F.where(is_first, 0, s.lr))
        p, g = decayed(p, g, s)
        normalized = g / F.maximum(F.sqrt(s.v), s.eps)
        if s.clip_power is not None:
            limit = (s.t - 1) ** s.clip_power
            normalized = F.clip(normalized, -limit, limit)
        s.m = F.where(is_first, s.m, average(s.m, normalized, s.beta1))
        s.v = average(s.v, g * g, F.where(is_first, 0, s.beta2))
        return p - s.lr * s.m


class Adan(Optimizer):
    """Adaptive Nesterov momentum, from the change between successive gradients.

        change = 0 if t == 1 else g - previous
        previous = g
        m = beta1 * m + (1 - beta1) * g
        d = beta2 * d + (1 - beta2) * change
        v = beta3 * v + (1 - beta3) * (g + beta2 * change) ** 2
        u = m / (1 - beta1 ** t) + beta2 * d / (1 - beta2 ** t)
        w = (w - lr * u / (sqrt(v / (1 - beta3 ** t)) + eps)) / (1 + lr * weight_decay)

    Xie et al., "Adan: adaptive Nesterov momentum algorithm for faster optimizing deep models"
    (2024). Each beta is one minus the paper's, as in its authors' code.

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `d`, which is `opt.exp_avg_diff`.
        beta3: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Applies to all parameters, including those of norm layers.
        no_prox: Decay as AdamW does, by `1 - lr * weight_decay` before the step.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.Adan([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.06 -1.01]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        beta1: Beta = 0.98,
        beta2: Beta = 0.92,
        beta3: Beta = 0.99,
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.0,
        no_prox: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (*moment_states(), State("exp_avg_diff"), State("previous_grad"))

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        change = F.where(s.t == 1, 0, g - s.previous_grad)
        s.m, s.previous_grad = average(s.m, g, s.beta1), g
        s.exp_avg_diff = d = average(s.exp_avg_diff, change, s.beta2)
        s.v = average(s.v, (g + s.beta2 * change) ** 2, s.beta3)
        ahead = 1 / (1 - s.beta1**s.t) * s.m + s.beta2 / (1 - s.beta2**s.t) * d
        root = F.sqrt(1 - s.beta3**s.t)
        kept = 1 - s.lr * s.weight_decay if s.no_prox else 1 / (1 + s.lr * s.weight_decay)
        rate = s.lr if s.no_prox else s.lr * kept
        return p * kept - rate * root * ahead / (F.sqrt(s.v) + s.eps * root)


class AdEMAMix(Optimizer):
    """AdamW with a second, much slower momentum, for long runs.

        m = beta1 * m + (1 - beta1) * g
        slow = beta3 * slow + (1 - beta3) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        u = (m / (1 - beta1 ** t) + alpha * slow) / (sqrt(v / (1 - beta2 ** t)) + eps)
        w = w - lr * (u + weight_decay * w)

    Pagliardini et al., "The AdEMAMix optimizer: better, faster, older" (2025).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        beta3: The decay of `slow`, which is `opt.exp_avg_slow`.
        alpha: The weight of `slow`. Its authors' code has a default of 2.
        eps: Added to the root of the corrected `v`.
        weight_decay: Decoupled; applies to all parameters, including those of norm layers.
        slow_warmup_steps: Over this many updates `alpha` rises linearly from 0, and the half-life
            of `slow` from that of `m`. The paper uses the length of the run.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.AdEMAMix([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.07 -1.02]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        beta3: Beta = 0.9999,
        alpha: NonNegative = 5.0,
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.0,
        slow_warmup_steps: int = 0,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (*moment_states(), State("exp_avg_slow"))

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        alpha, beta3 = s.alpha, s.beta3
        if s.slow_warmup_steps:
            done = F.minimum(s.t / s.slow_warmup_steps, 1)
            alpha = done * alpha
            beta3 = F.exp(1 / average(1 / F.log(beta3), 1 / F.log(s.beta1), done))
        s.m, s.v = average(s.m, g, s.beta1), average(s.v, g * g, s.beta2)
        s.exp_avg_slow = average(s.exp_avg_slow, g, beta3)
        mixed = s.m + alpha * (1 - s.beta1**s.t) * s.exp_avg_slow  # Only `m` is to be corrected.
        return p * (1 - s.lr * s.weight_decay) - s.lr * corrected_direction(F, mixed, s.v, s)
