"""Limited-memory BFGS (Liu and Nocedal, 1989), on one flat float64 vector."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

_DECREASE, _CURVATURE = 1e-4, 0.9
_SHORTEST_MOVE = 1e-9
_MARGIN = 0.1  # Of a bracket: a trial this near to an end narrows it too little.


@dataclass(frozen=True)
class Trial:
    """The loss at one length along the direction."""

    length: float
    loss: float
    slope: float
    gradient: np.ndarray

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.slope)


def _cubic_minimum(a: Trial, b: Trial, low: float, high: float) -> float:
    """The minimum of the cubic through both losses and slopes (equation 3.59), within bounds."""
    a, b = sorted((a, b), key=lambda trial: trial.length)
    with np.errstate(all="ignore"):
        width = np.float64(b.length - a.length)
        bend = a.slope + b.slope - 3 * (b.loss - a.loss) / width
        root = np.sqrt(bend**2 - a.slope * b.slope)
        length = b.length - width * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    return (low + high) / 2 if np.isnan(length) else float(np.clip(length, low, high))


def strong_wolfe(
    try_length: Callable[[float], Trial], start: Trial, length: float, reach: float, retries: int
) -> Trial:
    """The accepted trial or, after `retries` beyond the first, the lowest that descends enough.

    `reach` is the direction's largest element. A trial that is not finite counts as too long.
    """

    def descends(trial: Trial) -> bool:
        return trial.is_finite and trial.loss <= start.loss + _DECREASE * trial.length * start.slope

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * start.slope

    previous, trial, tried = start, try_length(length), 0
    while descends(trial) and (tried < 2 or trial.loss < previous.loss):
        if is_flat(trial) or tried >= retries:
            return trial
        if trial.slope >= 0:
            break
        least = trial.length + 0.01 * (trial.length - previous.length)
        further = _cubic_minimum(previous, trial, least, 10 * trial.length)
        previous, trial, tried = trial, try_length(further), tried + 1

    is_better = descends(trial) and trial.loss < previous.loss
    best, other = (trial, previous) if is_better else (previous, trial)
    hugged_an_end = False
    for _ in range(retries - tried):
        low, high = sorted((best.length, other.length))
        if (high - low) * reach < _SHORTEST_MOVE:
            break
        length, margin = _cubic_minimum(best, other, low, high), _MARGIN * (high - low)
        inside = min(max(length, low + margin), high - margin)
        # One trial near an end may be right; a second in a row is a search that stalls.
        hugged_an_end = inside != length and low < length < high and not hugged_an_end
        trial = try_length(length if hugged_an_end else inside)
        if not descends(trial) or trial.loss >= best.loss:
            other = trial
        elif is_flat(trial):
            return trial
        else:
            other = best if trial.slope * (other.length - best.length) >= 0 else other
            best = trial
    return best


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


@dataclass(frozen=True)
class Progress:
    """What one call of `minimize` did."""

    first_loss: float
    iterations: int
    evaluations: int
    stop_reason: str  # The name of the limit that was met.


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
) -> tuple[np.ndarray, Memory, Progress]:
    """Iterate until a limit is met. Returns the new point, the new memory and how it went."""
    evaluations, moves, reason = 0, 0, "max_iter"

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
            reason = "tolerance_grad"
            break
        pairs = memory.pairs_given(gradient, limits.history_size)
        direction = _direction(pairs, gradient)
        start = Trial(0, here.loss, float(gradient @ direction), gradient)
        if start.slope > -limits.tolerance_change:
            reason = "tolerance_change"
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
        moves = iteration
        if iteration == limits.max_iter and not limits.line_search_fn:  # The change is unknown.
            break
        if here.is_finite and (evaluations >= limits.max_eval or change <= limits.tolerance_change):
            reason = "tolerance_change" if change <= limits.tolerance_change else "max_eval"
            break
    return x, memory, Progress(first.loss, moves, evaluations, reason)
