"""Limited-memory BFGS (Liu and Nocedal, 1989), on one flat float64 vector."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ms_optim.rules.line_search import Trial, strong_wolfe

Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]  # To the loss and its gradient.
Pair = tuple[np.ndarray, np.ndarray]  # A move, and the change in the gradient that it made.

_LEAST_CURVATURE = 1e-10


@dataclass(frozen=True)
class Limits:
    max_iter: int
    max_eval: int
    tolerance_grad: float
    tolerance_change: float
    history_size: int
    line_search_fn: str | None


@dataclass(frozen=True)
class Memory:
    """What one iteration leaves for the next: past pairs, and its own move and gradient."""

    pairs: tuple[Pair, ...] = ()
    last: Pair | None = None

    def pairs_given(self, gradient: np.ndarray, most: int) -> tuple[Pair, ...]:
        """With the last move too, unless the loss did not curve upwards along it."""
        if self.last is None:
            return self.pairs
        move, change = self.last[0], gradient - self.last[1]
        is_convex = move @ change > _LEAST_CURVATURE
        return (*self.pairs, (move, change))[-most:] if is_convex else self.pairs


def _direction(pairs: tuple[Pair, ...], gradient: np.ndarray) -> np.ndarray:
    """The two-loop recursion: minus the gradient, times the inverse Hessian's estimate."""
    direction, shares = -gradient, []
    curvatures = [move @ change for move, change in pairs]
    for (move, change), curvature in zip(pairs[::-1], curvatures[::-1]):
        shares.append(move @ direction / curvature)
        direction -= shares[-1] * change
    if pairs:
        direction *= curvatures[-1] / (pairs[-1][1] @ pairs[-1][1])
    for (move, change), curvature, share in zip(pairs, curvatures, shares[::-1]):
        direction += (share - change @ direction / curvature) * move
    return direction


def minimize(
    objective: Objective, x: np.ndarray, memory: Memory, lr: float, limits: Limits
) -> tuple[np.ndarray, Memory, float]:
    """Iterate until a limit is met. Returns the new point, the new memory and the first loss."""
    evaluations = 0

    def along(origin: np.ndarray, direction: np.ndarray, length: float) -> Trial:
        nonlocal evaluations
        evaluations += 1
        loss, gradient = objective(origin + length * direction)
        with np.errstate(invalid="ignore"):
            return Trial(length, loss, float(gradient @ direction), gradient)

    first = here = along(x, np.zeros_like(x), 0)
    for iteration in range(1, limits.max_iter + 1):
        if not here.is_finite:
            raise FloatingPointError(
                f"the loss ({here.loss}) or its gradient is not finite in iteration {iteration}; "
                "check the closure, lower learning_rate, or pass line_search_fn='strong_wolfe'"
            )
        gradient = here.gradient
        if np.abs(gradient).max(initial=0) <= limits.tolerance_grad:
            break
        pairs = memory.pairs_given(gradient, limits.history_size)
        direction = _direction(pairs, gradient)
        start = Trial(0, here.loss, float(gradient @ direction), gradient)
        if start.slope > -limits.tolerance_change:
            break
        length = lr if memory.last else lr * min(1, 1 / np.abs(gradient).sum())
        trial, reach = partial(along, x, direction), np.abs(direction).max()
        if limits.line_search_fn:
            here = strong_wolfe(trial, start, length, reach, limits.max_eval - evaluations)
            length = here.length
        elif iteration < limits.max_iter:  # The next call starts by evaluating the last point.
            here = trial(length)
        x, memory = x + length * direction, Memory(pairs, (length * direction, gradient))
        change = min(length * reach, abs(here.loss - start.loss))
        if here.is_finite and (evaluations >= limits.max_eval or change <= limits.tolerance_change):
            break
    return x, memory, first.loss
