"""Muon."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from ms_optim.arguments import Beta, NonNegative, Options, Params, Positive, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Described, Functions, Scope, Settings, State, X, with_settings
from ms_optim.optimizers.adam import AdamW
from ms_optim.rules import newton_schulz
from ms_optim.rules.moments import average, moment_states
from ms_optim.rules.stacks import is_matrix, matrix_shape, squarable
from ms_optim.settings import checks

_Steps = Annotated[int, checks.integer(at_least=1, at_most=99)]  # Each is written out in the graph.


def _coefficients(name: str, value: object) -> object:
    check = checks.one_of("polar_express") if isinstance(value, str) else _THREE_NUMBERS
    return check(name, value)


_THREE_NUMBERS = checks.numbers(*[checks.FINITE] * 3)
_Coefficients = Annotated[Sequence[float] | str, _coefficients]


class Muon(Optimizer):
    """Orthogonalized momentum for matrices, as `torch.optim.Muon`, and AdamW for the rest.

        m = momentum * m + (1 - momentum) * g
        x = momentum * m + (1 - momentum) * g if nesterov else m
        x = x / max(norm(x), eps)
        x = a * x + b * (x @ x.T) @ x + c * (x @ x.T) @ (x @ x.T) @ x  # ns_steps times
        w = w * (1 - lr * weight_decay) - lr * s * x

    A parameter of more than two dimensions is the matrix of its first by all the others, for `s`
    too. Vectors and scalars take `AdamW`'s step, at the same rate and decay. Embeddings and output
    layers do better with AdamW as well: `{"params": embeddings, "rule": ms_optim.AdamW}`.

    The iteration runs in float32. torch's runs in bfloat16, for which MindSpore has no matrix
    product on CPU, so the two agree only up to bfloat16's rounding.

    Jordan et al., "Muon: an optimizer for hidden layers in neural networks" (2024); Liu et al.,
    "Muon is scalable for LLM training" (2025).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        weight_decay: Applies to all parameters, including those of norm layers.
        momentum: The decay of `m`, which is `opt.momentum_buffer`.
        nesterov: Look ahead along the momentum.
        ns_coefficients: `(a, b, c)`, or `"polar_express"` for those of Amsel et al. (2025), which
            differ from step to step and bring `x` nearer to orthogonal.
        eps: The least norm that `x` is divided by.
        ns_steps: The number of Newton-Schulz steps.
        adjust_lr_fn: None or `"original"` for `s = sqrt(max(1, rows / columns))`, which wants a
            rate near 0.02. `"match_rms_adamw"` for `s = 0.2 * sqrt(max(rows, columns))`, with
            which AdamW's rate suits matrices and vectors alike.
        beta1: For vectors: the decay of `opt.exp_avg`.
        beta2: For vectors: the decay of `opt.exp_avg_sq`.
        adamw_eps: For vectors: AdamW's `eps`.
        experts: Take a parameter of three dimensions for a stack of matrices, and treat each as
            a parameter of its own. A group can set it.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([[1.0, -2.0], [3.0, 1.0]], "w")
        >>> opt = ms_optim.Muon([w], learning_rate=0.05)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().ravel().round(2))
        [ 0.79 -1.6   2.33  0.79]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        weight_decay: NonNegative = 0.1,
        momentum: Beta = 0.95,
        nesterov: bool = True,
        ns_coefficients: _Coefficients = (3.4445, -4.775, 2.0315),
        eps: Positive = 1e-7,
        ns_steps: _Steps = 5,
        adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        adamw_eps: NonNegative = 1e-8,
        *,
        experts: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (
        State("momentum_buffer", when=lambda settings: not settings["is_vector"]),
        *(replace(each, when="is_vector") for each in moment_states()),
    )

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        if not is_matrix(parameter.shape):
            return {"is_vector": True}
        is_stack = settings["experts"] and len(parameter.shape) == 3
        rows, columns = matrix_shape(parameter.shape[is_stack:])
        factor = math.sqrt(max(1, rows / columns))
        if settings["adjust_lr_fn"] == "match_rms_adamw":
            factor = 0.2 * math.sqrt(max(rows, columns))
        return {"is_vector": False, "experts": is_stack, "shape_factor": factor}

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        if s.is_vector:
            return AdamW.rule(F, p, g, with_settings(s, eps=s.adamw_eps, amsgrad=False))
        s.momentum_buffer = m = average(s.momentum_buffer, g, s.momentum)
        direction = average(m, g, s.momentum) if s.nesterov else m
        before, steps, after = newton_schulz.plan(s.ns_coefficients, s.ns_steps)
        if s.experts:
            values = squarable(F, direction), s.eps
            direction = F.matrix(newton_schulz.of_experts, *values, settings=(before, steps))
        else:
            direction = direction * (before / F.maximum(F.norm(direction), s.eps))
            direction = F.matrix(newton_schulz.iterated, direction, settings=(steps,))
        return p * (1 - s.lr * s.weight_decay) - s.lr * s.shape_factor * after * direction
