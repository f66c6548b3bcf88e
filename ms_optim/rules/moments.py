"""Moving averages of the gradient, and Adam's step along them (Kingma and Ba, 2015)."""

from __future__ import annotations

from ms_optim.language import X
from ms_optim.language.functions import Functions
from ms_optim.language.rule import Scope, State


def moment_states(
    attributes: tuple[str, str] = ("exp_avg", "exp_avg_sq"), prefixes: tuple[str, str] | None = None
) -> tuple[State, State]:
    """`m` and `v`, under the names that users and checkpoints know them by."""
    first, second = prefixes or attributes
    return (
        State("m", attribute=attributes[0], prefix=f"{first}."),
        State("v", attribute=attributes[1], prefix=f"{second}.", compress="nonnegative"),
    )


def average(old: X, new: X, beta: X) -> X:
    """One step of an exponential moving average."""
    return beta * old + (1 - beta) * new


def corrected_direction(F: Functions, m: X, v: X, s: Scope, eps_after_correction: bool = True) -> X:
    """m / (sqrt(v) + eps) on the bias-corrected moments, with one division for each element."""
    root = F.sqrt(1 - s.beta2**s.t)
    eps = s.eps * root if eps_after_correction else s.eps
    return root / (1 - s.beta1**s.t) * m / (F.sqrt(v) + eps)


def nesterov_step(F: Functions, g: X, s: Scope, step: X | int) -> X:
    """Update NAdam's state, and return what it takes off the weight. `mu` is that of `step`."""
    s.m, s.v = average(s.m, g, s.beta1), average(s.v, g * g, s.beta2)
    mu, next_mu = (s.beta1 * (1 - 0.5 * 0.96 ** (t * s.momentum_decay)) for t in (step, step + 1))
    s.mu_product = product = s.mu_product * mu
    ahead = (1 - mu) / (1 - product) * g + next_mu / (1 - product * next_mu) * s.m
    root = F.sqrt(1 - s.beta2**s.t)
    return s.lr * root * ahead / (F.sqrt(s.v) + s.eps * root)


def rectified_direction(F: Functions, m: X, v: X, s: Scope) -> X:
    """Plain momentum until `v` has seen enough to be trusted, and then a damped Adam."""
    longest = 2 / (1 - s.beta2) - 1
    length = longest - 2 * s.t * s.beta2**s.t / (1 - s.beta2**s.t)
    ratio = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
    adaptive = corrected_direction(F, m, v, s, eps_after_correction=False)
    return F.where(length > 5, F.sqrt(ratio) * adaptive, 1 / (1 - s.beta1**s.t) * m)
