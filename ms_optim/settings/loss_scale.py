"""A loss scale that finds its own level."""

from __future__ import annotations

from dataclasses import dataclass

from ms_optim.language.functions import F
from ms_optim.language.symbols import Symbol
from ms_optim.settings import checks

_FLOAT32_LIMIT = 2.0**127


@dataclass(frozen=True)
class DynamicLossScale:
    """Pass as `loss_scale=`: the scale falls on an overflow, and rises after a run of good steps.

    The scale and its counter live in the optimizer, on the device, and in its checkpoints.
    See Micikevicius et al., "Mixed Precision Training" (2018).

    Args:
        initial: The first scale.
        growth_interval: Finite updates in a row after which the scale grows.
        growth_factor: What it is then multiplied by.
        backoff_factor: What it is multiplied by when a gradient holds inf or NaN.
        min_scale: The floor.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.SGD([w], loss_scale=ms_optim.DynamicLossScale(initial=1024))
        >>> print(opt([ms.Tensor([np.inf, 0.0])]), float(opt.current_loss_scale))
        False 512.0
    """

    initial: float = 2.0**16
    growth_interval: int = 2000
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    min_scale: float = 1.0

    def __post_init__(self) -> None:
        checks.POSITIVE.number("min_scale", self.min_scale)
        checks.Range(self.min_scale, _FLOAT32_LIMIT).number("initial", self.initial)
        checks.integer(at_least=1)("growth_interval", self.growth_interval)
        checks.Range(1).number("growth_factor", self.growth_factor)
        checks.Range(0, 1, includes_low=False).number("backoff_factor", self.backoff_factor)

    def _after(self, scale: Symbol, good_steps: Symbol, finite: Symbol) -> tuple[Symbol, Symbol]:
        """The scale and the run of good steps after one more update."""
        due = good_steps + 1 >= self.growth_interval
        grown = scale * self.growth_factor
        kept = F.where(due & (grown < _FLOAT32_LIMIT), grown, scale)
        lowered = F.maximum(scale * self.backoff_factor, self.min_scale)
        return F.where(finite, kept, lowered), F.where(finite & ~due, good_steps + 1, 0)
