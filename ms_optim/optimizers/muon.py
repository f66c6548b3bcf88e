"""Muon."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from mindspore import Tensor

from ms_optim.arguments import Beta, NonNegative, Options, Params, Positive, Unpack
from ms_optim.engine.optimizer import Optimizer
from ms_optim.language import Described, Functions, Scope, Settings, State, X, with_settings
from ms_optim.optimizers.adam import AdamW
from ms_optim.rules.moments import average, moment_states
from ms_optim.rules.stacks import as_matrices, gram, is_matrix, matrix_shape, plus_identity, product
from ms_optim.settings import checks

Coefficients = tuple[float, float, float]
_Steps = Annotated[int, checks.integer(at_least=1, at_most=99)]  # Each is written out in the graph.
_Coefficients = Annotated[Sequence[float], checks.numbers(*[checks.FINITE] * 3)]

# Steps between two Gram matrices of the iterate itself. Rounding can leave a Gram matrix with a
# negative eigenvalue, which each step multiplies by about 12; five steps keep it harmless.
_LONGEST_RUN = 5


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
        ns_coefficients: `(a, b, c)`.
        eps: The least norm that `x` is divided by.
        ns_steps: The number of Newton-Schulz steps.
        adjust_lr_fn: None or `"original"` for `s = sqrt(max(1, rows / columns))`, which wants a
            rate near 0.02. `"match_rms_adamw"` for `s = 0.2 * sqrt(max(rows, columns))`, with
            which AdamW's rate suits matrices and vectors alike.
        beta1: For vectors: the decay of `opt.exp_avg`.
        beta2: For vectors: the decay of `opt.exp_avg_sq`.
        adamw_eps: For vectors: AdamW's `eps`.
        **options: The keywords of `ms_optim.Optimizer`.

    Example:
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
        rows, columns = matrix_shape(parameter.shape)
        if settings["adjust_lr_fn"] == "match_rms_adamw":
            return {"is_vector": False, "shape_factor": 0.2 * math.sqrt(max(rows, columns))}
        return {"is_vector": False, "shape_factor": math.sqrt(max(1, rows / columns))}

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        if s.is_vector:
            return AdamW.rule(F, p, g, with_settings(s, eps=s.adamw_eps, amsgrad=False))
        s.momentum_buffer = m = average(s.momentum_buffer, g, s.momentum)
        direction = average(m, g, s.momentum) if s.nesterov else m
        unit, coefficients = _monic(s.ns_coefficients)
        direction = direction * (unit / F.maximum(F.norm(direction), s.eps))
        direction = F.matrix(newton_schulz, direction, settings=(coefficients, s.ns_steps))
        return p * (1 - s.lr * s.weight_decay) - s.lr * s.shape_factor / unit * direction


def _monic(coefficients: Coefficients) -> tuple[float, Coefficients]:
    """A factor for `x`, with which the same iteration has `c = 1` and so one operation fewer."""
    a, b, c = coefficients
    return (c**0.25, (a, b / c**0.5, 1.0)) if c > 0 else (1.0, coefficients)


def newton_schulz(stack: Tensor, coefficients: Coefficients, steps: int) -> Tensor:
    """`x = (a + b A + c A^2) x`, `steps` times, where `A` is `x x^T` on the smaller side.

    A step costs two products of `x`'s size and one of `A`'s, or four of `A`'s size if it is taken
    on `A` alone. The second way is cheaper once one side is 1.5 times the other.
    """
    x = as_matrices(stack)
    axis = 1 if x.shape[1] <= x.shape[2] else 2
    run = _LONGEST_RUN if 2 * x.shape[3 - axis] > 3 * x.shape[axis] else 1
    for done in range(0, steps, run):
        factor = _factor_of_steps(gram(x, axis), coefficients, min(run, steps - done))
        x = product(factor, x) if axis == 1 else product(x, factor)
    return x.reshape(stack.shape)


def _factor_of_steps(square: Tensor, coefficients: Coefficients, steps: int) -> Tensor:
    """What `steps` steps multiply `x` by, given its Gram matrix. All these matrices commute."""
    factor = _polynomial(square, coefficients)
    total = factor
    for _ in range(steps - 1):
        square = product(product(factor, square), factor)
        factor = _polynomial(square, coefficients)
        total = product(total, factor)
    return total


def _polynomial(square: Tensor, coefficients: Coefficients) -> Tensor:
    a, b, c = coefficients
    return plus_identity(product(square, plus_identity(square if c == 1 else square * c, b)), a)
