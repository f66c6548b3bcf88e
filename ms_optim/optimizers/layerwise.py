"""Lamb and LARS, the optimizers for large batches."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import mindspore as ms

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, Settings, stock_decay_filter
from ms_optim.engine.state.checkpoint import OPTIMIZER_KEY
from ms_optim.language.rule import Rule
from ms_optim.optimizers.adam import ADAM_CHECKS, moment_states
from ms_optim.rules import layerwise


def _lamb_decay_filter(settings: Settings, parameter: ms.Parameter, grouped: bool) -> Settings:
    excluded = settings["exclude_from_weight_decay"]
    if excluded is None:
        return stock_decay_filter(settings, parameter, grouped)
    is_excluded = any(re.search(pattern, parameter.name) for pattern in excluded)
    return {"weight_decay": 0.0} if is_excluded else {}


class Lamb(Optimizer):
    """LAMB as NVIDIA's BERT recipe has it, with the arguments and state of `mindspore.nn.Lamb`.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        u = m / (1 - beta1 ** t) / (sqrt(v / (1 - beta2 ** t)) + eps) + weight_decay * w
        w = w - lr * |w| / |u| * u                  (the ratio is 1 if either norm is 0)

    You et al., "Large batch optimization for deep learning: training BERT in 76 minutes" (2020).
    The recipe also clips the gradients first: pass `clip_norm=1.0`. For the results of the stock
    class, pass `max_trust_ratio=10, eps_in_norm_root=True`.

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other numbers may be.
        beta1: The decay of `m`, which is `opt.moments1`.
        beta2: The decay of `v`, which is `opt.moments2`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Part of `u`, and so scaled by the ratio.
        exclude_from_weight_decay: Regular expressions, searched for in each name. A match is not
            decayed, but keeps its ratio. If None, a flat list exempts `beta` and `gamma`.
        max_trust_ratio: The greatest `|w| / |u|`, or None for no limit.
        eps_in_norm_root: In `|u|`, though not in the step, add `eps` under the root.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        Rule(layerwise.lamb, moment_states(("moments1", "moments2"), ("lamb_m", "lamb_v"))),
        {
            **ADAM_CHECKS,
            "exclude_from_weight_decay": checks.optional(checks.patterns),
            "max_trust_ratio": checks.optional(checks.POSITIVE),
            "eps_in_norm_root": checks.flag,
        },
        per_parameter=_lamb_decay_filter,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        eps: Any = 1e-6,
        weight_decay: Any = 0.0,
        exclude_from_weight_decay: Any = None,
        *,
        max_trust_ratio: Any = None,
        eps_in_norm_root: bool = False,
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
            exclude_from_weight_decay=exclude_from_weight_decay,
            max_trust_ratio=max_trust_ratio,
            eps_in_norm_root=eps_in_norm_root,
        )


def _is_neither_bias_nor_layer_norm(parameter: ms.Parameter) -> bool:
    return "LayerNorm" not in parameter.name and "bias" not in parameter.name


def _lars_recipe(inner: Recipe, applies_to: Callable[[ms.Parameter], bool]) -> Recipe:
    scaled = functools.cache(layerwise.lars)

    def rule(settings: Settings, parameter: ms.Parameter) -> Rule:
        plain = inner.rule_for(settings, parameter)
        return scaled(plain) if applies_to(parameter) else plain

    def per_parameter(settings: Settings, parameter: ms.Parameter, grouped: bool) -> Settings:
        own = inner.per_parameter(settings, parameter, grouped) if inner.per_parameter else {}
        return own if applies_to(parameter) else {**own, "weight_decay": 0.0}

    return replace(
        inner,
        rule=rule,
        per_parameter=per_parameter,
        checks={
            **inner.checks,
            "epsilon": checks.NON_NEGATIVE,
            "coefficient": checks.POSITIVE,
            "use_clip": checks.flag,
        },
    )


class LARS(Optimizer):
    """Layer-wise rate scaling around another optimizer, with the arguments of `mindspore.nn.LARS`.

        trust = coefficient * |w| / (|g| + weight_decay * |w| + epsilon)    (1 if a norm is 0)
        g = trust * (g + weight_decay * w)

    `optimizer`'s rule then takes this gradient, with no decay of its own.
    You et al., "Large batch training of convolutional networks" (2017).

    Args:
        optimizer: One of this library's, usually `Momentum`. LARS takes over its parameters,
            settings, options and a copy of its state; step and save LARS, not `optimizer`.
        epsilon: Keeps the ratio finite.
        coefficient: The trust coefficient.
        use_clip: Use `min(trust / lr, 1)`, so that `lr` is the greatest rate.
        lars_filter: Given a parameter, whether to scale it. The others get no ratio and no decay.
        **options: See `ms_optim.Optimizer`; these override `optimizer`'s.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        epsilon: Any = 1e-5,
        coefficient: Any = 1e-3,
        use_clip: bool = False,
        lars_filter: Callable[[ms.Parameter], bool] = _is_neither_bias_nor_layer_norm,
        **options: Any,
    ) -> None:
        if not isinstance(optimizer, Optimizer) or isinstance(optimizer, LARS):
            raise TypeError(
                "optimizer must be another of ms_optim's, such as ms_optim.Momentum, "
                f"got {type(optimizer).__module__}.{type(optimizer).__name__}"
            )
        if "weight_decay" not in optimizer._recipe.checks or {"epsilon", "coefficient"} & set(
            optimizer._recipe.checks
        ):
            raise TypeError(
                f"LARS cannot wrap {type(optimizer).__name__}: it needs an optimizer "
                "with weight_decay, and with no epsilon or coefficient of its own"
            )
        if not callable(lars_filter):
            raise TypeError(f"lars_filter must be a function of a parameter, got {lars_filter!r}")
        object.__setattr__(self, "_recipe", _lars_recipe(optimizer._recipe, lars_filter))
        params, arguments = optimizer._as_built()
        super().__init__(
            params,
            {**arguments, **options},
            epsilon=epsilon,
            coefficient=coefficient,
            use_clip=use_clip,
        )
        state = optimizer.state_dict()
        del state[OPTIMIZER_KEY]
        self.load_state_dict(state, strict=False)
