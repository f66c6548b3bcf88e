"""Rules that scale each tensor's step by a ratio of norms."""

from __future__ import annotations

from typing import Any

from ms_optim.language.rule import Rule
from ms_optim.rules.adam import corrected_direction, moments
from ms_optim.rules.modifiers import with_arguments
from ms_optim.rules.typing import Functions, Update, X


def lamb(
    F: Functions,
    p: X,
    g: X,
    m: X,
    v: X,
    t: X,
    lr: X,
    beta1: X,
    beta2: X,
    eps: X,
    weight_decay: X,
    max_trust_ratio: X | None,
    eps_in_norm_root: bool,
) -> Update:
    """LAMB (You et al., 2020), with a trust ratio of 1 where either norm is 0."""
    m, v = moments(m, v, g, beta1, beta2)
    update = corrected_direction(F, m, v, t, beta1, beta2, eps) + weight_decay * p
    measured = update
    if eps_in_norm_root:
        root = F.sqrt(1 / (1 - beta2**t) * v + eps)
        measured = 1 / (1 - beta1**t) * m / root + weight_decay * p
    weight_norm, update_norm = F.norm(p), F.norm(measured)
    trust = F.where((weight_norm > 0) & (update_norm > 0), weight_norm / update_norm, 1)
    if max_trust_ratio is not None:
        trust = F.minimum(trust, max_trust_ratio)
    return p - lr * trust * update, m, v


def _lars_arguments(
    F: Functions, p: X, g: X, lr: X, weight_decay: X, epsilon: X, coefficient: X, use_clip: bool
) -> dict[str, Any]:
    weight_norm, gradient_norm = F.norm(p), F.norm(g)
    ratio = coefficient * weight_norm / (gradient_norm + weight_decay * weight_norm + epsilon)
    if use_clip:
        ratio = F.where(ratio < lr, ratio / lr, 1)
    trust = F.where((weight_norm > 0) & (gradient_norm > 0), ratio, 1)
    return {"g": trust * (g + weight_decay * p), "weight_decay": 0.0}


def lars(rule: Rule) -> Rule:
    """LARS (You et al., 2017): `rule` gets the decayed gradient, scaled by the trust ratio."""
    return with_arguments(rule, _lars_arguments)
