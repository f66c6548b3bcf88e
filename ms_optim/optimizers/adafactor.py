"""AdaFactor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from numbers import Real
from typing import Any

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, Settings
from ms_optim.engine.state.entries import Derived
from ms_optim.language.rule import Rule, State
from ms_optim.rules import adafactor
from ms_optim.rules.stacks import is_matrix


def _state(name: str, attribute: str, used: bool, **form: Any) -> State:
    """The stock class keeps one unused number in place of what a parameter does not need."""
    form = form if used else {"per": "tensor", "dtype": "float32"}
    return State(name, attribute=attribute, prefix=f"{attribute}_", **form)


@functools.cache
def _rule(factored: bool, has_first_moment: bool) -> Rule:
    states = (
        _state("rows", "exp_avg_sq_row", factored, shape=lambda shape: shape[:-1]),
        _state("columns", "exp_avg_sq_col", factored, shape=lambda shape: shape[:-2] + shape[-1:]),
        _state("v", "exp_avg_sq", not factored, compress="nonnegative"),
        *[State("m", attribute="exp_avg", prefix="exp_avg.")] * has_first_moment,
    )
    return Rule(adafactor.adafactor, states)


def _check_rate(settings: Settings) -> None:
    if settings["relative_step"] and settings["lr"] != 0:
        raise ValueError(
            f"relative_step=True sets the rate itself, got learning_rate={settings['lr']!r}; "
            "pass relative_step=False to use that"
        )
    if settings["warmup_init"] and not settings["relative_step"]:
        raise ValueError("warmup_init=True needs relative_step=True, got relative_step=False")


class AdaFactor(Optimizer):
    """Adafactor; a drop-in for `mindspore.nn.AdaFactor`.

        beta2 = 1 - t ** -decay_rate
        v = beta2 * v + (1 - beta2) * (g ** 2 + eps[0])
        rate = min(0.01, 1 / sqrt(t)) * max(eps[1], rms(w))
        u = g / sqrt(v);  u = rate * u / max(1, rms(u) / clip_threshold)
        m = beta1 * m + (1 - beta1) * u
        w = w * (1 - rate * weight_decay) - m

    A vector's `v` is `opt.exp_avg_sq`. Anything else keeps only the means of `v` along its last two
    axes, `opt.exp_avg_sq_row` and `opt.exp_avg_sq_col`, and uses `row * col / mean(row)`.

    Shazeer and Stern, "Adafactor: adaptive learning rates with sublinear memory cost" (2018).

    Args:
        params: Parameters, or groups of them.
        learning_rate: With `relative_step=False`, replaces `min(0.01, 1 / sqrt(t))`. As in the
            stock class, a list or a schedule turns `scale_parameter` off.
        eps: Two numbers, as above.
        clip_threshold: The greatest root mean square of `u`.
        decay_rate: The power in `beta2`.
        beta1: The decay of `m`, which is `opt.exp_avg`. With None or 0 there is no `m`.
        weight_decay: Applies to every parameter that a group does not exempt.
        scale_parameter: Multiply the rate by `max(eps[1], rms(w))`.
        relative_step: Take the rate from `t`.
        warmup_init: Use `1e-6 * t` in place of 0.01.
        compression: Makes `"bfloat16"` the default of `state_dtype`.
        loss_scale: What the gradients are divided by.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        lambda settings, parameter: _rule(
            is_matrix(parameter.shape), settings["beta1"] not in (None, 0)
        ),
        {
            "eps": checks.numbers(checks.NON_NEGATIVE, checks.NON_NEGATIVE),
            "clip_threshold": checks.POSITIVE,
            "decay_rate": checks.Range(0, 1, includes_low=False, includes_high=True),
            "beta1": checks.optional(checks.BETA),
            "weight_decay": checks.NON_NEGATIVE,
            "scale_parameter": checks.flag,
            "relative_step": checks.flag,
            "warmup_init": checks.flag,
        },
        validate=_check_rate,
        per_parameter=lambda _, parameter, __: {"factored": is_matrix(parameter.shape)},
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = None,
        eps: Sequence[float] = (1e-30, 1e-3),
        clip_threshold: Any = 1.0,
        decay_rate: Any = 0.8,
        beta1: Any = 0.9,
        weight_decay: Any = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        compression: bool = False,
        loss_scale: Any = 1.0,
        **options: Any,
    ) -> None:
        if learning_rate is None:
            if not checks.flag("relative_step", relative_step):
                raise ValueError("relative_step=False needs a learning_rate, got None")
            learning_rate = 0.0
        if checks.flag("compression", compression):
            options.setdefault("state_dtype", "bfloat16")
        scales = checks.flag("scale_parameter", scale_parameter)
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            eps=eps,
            clip_threshold=clip_threshold,
            decay_rate=decay_rate,
            beta1=beta1,
            weight_decay=weight_decay,
            scale_parameter=scales and isinstance(learning_rate, Real),
            relative_step=relative_step,
            warmup_init=warmup_init,
            loss_scale=loss_scale,
        )

    def _derived_state(self) -> list[Derived]:
        return [Derived("afactor_step", "step", (1,), "float32", self.global_step.asnumpy)]
