"""Muon's iteration `x = (a + b A + c A^2) x`, where `A` is `x x^T` on the smaller side."""

from __future__ import annotations

import mindspore as ms
from mindspore import Tensor, ops

from ms_optim.rules.stacks import as_matrices, each_scaled, gram, plus_identity, product

Coefficients = tuple[float, float, float]
Steps = tuple[Coefficients, ...]

# Amsel, Persson, Musco and Gower, "The Polar Express" (2025). Later steps repeat the last.
_POLAR_EXPRESS: Steps = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
_SAFETY = 1.01  # Theirs: the first `x`, and that of each step but the repeated one, shrinks so.
# Rounding can leave a Gram matrix with a negative eigenvalue, which a step on that matrix alone
# multiplies by `a ** 2`. This much keeps it harmless; five steps of Muon's own come to 2.4e5.
_MOST_GROWTH, _LONGEST_RUN = 2.5e5, 5


def plan(coefficients: Coefficients | str, count: int) -> tuple[float, Steps, float]:
    """A factor for `x`, steps, and a factor for the result.

    The factors make each `c` 1 where they can, which saves an operation.
    """
    if isinstance(coefficients, str):
        *early, last = _POLAR_EXPRESS
        steps = [(a / _SAFETY, b / _SAFETY**3, c / _SAFETY**5) for a, b, c in early]
        return 1 / _SAFETY, tuple([*steps, *[last] * count][:count]), 1.0
    a, b, c = coefficients
    if c <= 0:
        return 1.0, (coefficients,) * count, 1.0
    return c**0.25, ((a, b / c**0.5, 1.0),) * count, c**-0.25


@ms.constexpr
def _runs(steps: Steps, is_oblong: bool) -> tuple[Steps, ...]:
    """The steps between two Gram matrices of `x` itself."""
    runs: list[Steps] = []
    growth = 0.0
    for step in steps:
        growth *= step[0] ** 2
        if runs and is_oblong and growth <= _MOST_GROWTH and len(runs[-1]) < _LONGEST_RUN:
            runs[-1] += (step,)
        else:
            runs.append((step,))
            growth = step[0] ** 2
    return tuple(runs)


def iterated(stack: Tensor, steps: Steps) -> Tensor:
    """A step costs two products of `x`'s size and one of `A`'s, or four of `A`'s size if it is
    taken on `A` alone. The second way is cheaper once one side is 1.5 times the other.
    """
    x = as_matrices(stack)
    axis = 1 if x.shape[1] <= x.shape[2] else 2
    for run in _runs(steps, 2 * x.shape[3 - axis] > 3 * x.shape[axis]):
        factor = _factor_of_steps(gram(x, axis), run)
        x = product(factor, x) if axis == 1 else product(x, factor)
    return x.reshape(stack.shape)


def of_experts(stack: Tensor, eps: Tensor, norm: float, steps: Steps) -> Tensor:
    """Of parameters that are stacks themselves. Each matrix is scaled to `norm` first."""
    count, experts, rows, columns = stack.shape
    x = stack.reshape((count * experts, rows, columns))
    norms = ops.sqrt(ops.square(x).reshape((count, experts, -1)).sum(2))
    factors = norm / ops.maximum(norms, eps.reshape((count, 1)))
    return iterated(each_scaled(x, factors), steps).reshape(stack.shape)


def _factor_of_steps(square: Tensor, steps: Steps) -> Tensor:
    """What the steps multiply `x` by, given its Gram matrix. All these matrices commute."""
    factor = _polynomial(square, steps[0])
    total = factor
    for step in steps[1:]:
        square = product(product(factor, square), factor)
        factor = _polynomial(square, step)
        total = product(total, factor)
    return total


def _polynomial(square: Tensor, coefficients: Coefficients) -> Tensor:
    a, b, c = coefficients
    return plus_identity(product(square, plus_identity(square if c == 1 else square * c, b)), a)
