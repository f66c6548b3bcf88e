"""Muon."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import mindspore as ms

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, Settings
from ms_optim.language.rule import Rule, State
from ms_optim.optimizers.adam import ADAM_CHECKS, ADAMW_MOMENTS
from ms_optim.rules import adam, muon
from ms_optim.rules.modifiers import with_arguments
from ms_optim.rules.stacks import is_matrix, matrix_shape

_MUON = Rule(muon.muon, (State("momentum_buffer"),))
_ADAMW = with_arguments(
    Rule(adam.adamw, ADAMW_MOMENTS),
    lambda F, adamw_eps: {"eps": adamw_eps},
)
_MOST_STEPS = 99  # Each is written out in the graph.


def _shape_factor(settings: Settings, parameter: ms.Parameter, grouped: bool) -> Settings:
    if not is_matrix(parameter.shape):
        return {}
    rows, columns = matrix_shape(parameter.shape)
    if settings["adjust_lr_fn"] == "match_rms_adamw":
        return {"shape_factor": 0.2 * math.sqrt(max(rows, columns))}
    return {"shape_factor": math.sqrt(max(1, rows / columns))}


def _steps(name: str, value: Any) -> int:
    if checks.integer(at_least=1)(name, value) > _MOST_STEPS:
        raise ValueError(f"{name} must be at most {_MOST_STEPS}, got {value!r}")
    return int(value)


class Muon(Optimizer):
    """Orthogonalized momentum for matrices, as `torch.optim.Muon`, and AdamW for the rest.

        m = momentum * m + (1 - momentum) * g
        x = momentum * m + (1 - momentum) * g if nesterov else m
        x = x / max(|x|, eps)
        x = a * x + b * (x x^T) x + c * (x x^T)^2 x           (ns_steps times, in float32)
        w = w * (1 - lr * weight_decay) - lr * s * x

    A parameter of more than two dimensions is the matrix of its first by all the others, for `s`
    too. Vectors and scalars take `AdamW`'s step, at the same rate and decay. Embeddings and output
    layers do better with AdamW as well: `{"params": embeddings, "rule": ms_optim.AdamW}`.

    Jordan et al., "Muon: an optimizer for hidden layers in neural networks" (2024); Liu et al.,
    "Muon is scalable for LLM training" (2025).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other single numbers may be.
        weight_decay: Applies to every parameter that a group does not exempt.
        momentum: The decay of `m`, which is `opt.momentum_buffer`.
        nesterov: Look ahead along the momentum.
        ns_coefficients: `(a, b, c)`.
        eps: The least norm that `x` is divided by.
        ns_steps: The number of Newton-Schulz steps.
        adjust_lr_fn: None or `"original"` for `s = sqrt(max(1, rows / columns))`, which wants a
            rate near 0.02. `"match_rms_adamw"` for `s = 0.2 * sqrt(max(rows, columns))`, with
            which AdamW's rate suits matrices and vectors alike.
        beta1: For vectors: the decay of `opt.exp_avg`.
        beta2: For vectors: the decay of `opt.exp_avg_sq`.
        adamw_eps: For vectors: AdamW's `eps`.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(
        lambda _, parameter: _MUON if is_matrix(parameter.shape) else _ADAMW,
        {
            **ADAM_CHECKS,
            "momentum": checks.BETA,
            "nesterov": checks.flag,
            "ns_coefficients": checks.numbers(*[checks.FINITE] * 3),
            "eps": checks.POSITIVE,
            "ns_steps": _steps,
            "adjust_lr_fn": checks.one_of(None, "original", "match_rms_adamw"),
            "adamw_eps": checks.NON_NEGATIVE,
        },
        per_parameter=_shape_factor,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        weight_decay: Any = 0.1,
        momentum: Any = 0.95,
        nesterov: bool = True,
        ns_coefficients: Sequence[float] = (3.4445, -4.775, 2.0315),
        eps: Any = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        beta1: Any = 0.9,
        beta2: Any = 0.999,
        adamw_eps: Any = 1e-8,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            beta1=beta1,
            beta2=beta2,
            adamw_eps=adamw_eps,
        )
