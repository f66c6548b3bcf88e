"""AdaMax, NAdam and RAdam."""

from dataclasses import replace

from mindspore import nn

from ms_optim.arguments import Beta, NonNegative, Options, Params, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Functions, Scope, State, X
from ms_optim.optimizers import drop_in
from ms_optim.rules.decay import decayed
from ms_optim.rules.moments import average, moment_states, nesterov_step, rectified_direction


class AdaMax(Optimizer, nn.AdaMax):
    """Adam with a decaying maximum in place of `v`; a drop-in for `mindspore.nn.AdaMax`.

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = max(beta2 * v, abs(g))
        w = w - lr / (1 - beta1 ** t) * m / (v + eps)

    Kingma and Ba, "Adam: a method for stochastic optimization" (2015).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.moment1`.
        beta2: The decay of `v`, which is `opt.moment2`.
        eps: Added to `v`.
        weight_decay: The L2 penalty. Without groups, names with `beta` or `gamma` are exempt.
        loss_scale: What the gradients are divided by.
        eps_in_max: Add `eps` to `|g|` instead, as torch does.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.AdaMax([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.23 -1.12]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.0,
        loss_scale: drop_in.LossScale = 1.0,
        *,
        eps_in_max: bool = False,
        **options: Unpack[drop_in.Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.Imports({"exp_avg.": "m", "exp_inf.": "v"})
    stock = drop_in.Stock(adds_decay=True, counters=(drop_in.beta_power("beta1", shape=(1,)),))
    states = moment_states(("moment1", "moment2"))

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = g + s.weight_decay * p
        s.m = average(s.m, g, s.beta1)
        s.v = F.maximum(s.beta2 * s.v, abs(g) + s.eps if s.eps_in_max else abs(g))
        return p - s.lr / (1 - s.beta1**s.t) * s.m / (s.v if s.eps_in_max else s.v + s.eps)


class NAdam(Optimizer):
    """Adam with Nesterov momentum, as `torch.optim.NAdam`.

        P = 1  # at the start
        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        mu = beta1 * (1 - 0.96 ** (t * momentum_decay) / 2)
        mu_next = beta1 * (1 - 0.96 ** ((t + 1) * momentum_decay) / 2)
        P = P * mu
        u = (1 - mu) / (1 - P) * g + mu_next / (1 - P * mu_next) * m
        w = w - lr * u / (sqrt(v / (1 - beta2 ** t)) + eps)

    Dozat, "Incorporating Nesterov momentum into Adam" (2016).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Applies to all parameters, including those of norm layers.
        momentum_decay: How fast `mu` rises from `beta1 / 2` to `beta1`.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, and leave `g` alone.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.NAdam([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.32 -1.25]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 2e-3,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.0,
        momentum_decay: NonNegative = 4e-3,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    _imports = replace(drop_in.adams_moments("nadam"), recomputed=("mu_product",))
    states = (*moment_states(), State("mu_product", init=1.0, per="tensor"))

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        p, g = decayed(p, g, s)
        return p - nesterov_step(F, g, s, s.t)


class RAdam(Optimizer):
    """Adam that warms itself up, as `torch.optim.RAdam`.

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        N = 2 / (1 - beta2) - 1
        n = N - 2 * t * beta2 ** t / (1 - beta2 ** t)
        r = sqrt((n - 4) * (n - 2) * N / ((N - 4) * (N - 2) * n))
        u = r * sqrt(1 - beta2 ** t) * m / (sqrt(v) + eps) if n > 5 else m
        w = w - lr / (1 - beta1 ** t) * u

    Liu et al., "On the variance of the adaptive learning rate and beyond" (2020).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of the uncorrected `v`.
        weight_decay: Applies to all parameters, including those of norm layers.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, and leave `g` alone.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.RAdam([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.19 -0.39]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 0.0,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = moment_states()

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        p, g = decayed(p, g, s)
        s.m, s.v = average(s.m, g, s.beta1), average(s.v, g * g, s.beta2)
        return p - s.lr * rectified_direction(F, s.m, s.v, s)
