"""Limits on the global gradient norm that follow the recent norms.

A norm of zero teaches them nothing, since a limit of zero could never rise again.
"""

from __future__ import annotations

from typing import NamedTuple

from ms_optim.compiler.program import Store, store, store_at
from ms_optim.compiler.rates import Numbers
from ms_optim.language.functions import F
from ms_optim.language.nodes import Level, node
from ms_optim.language.symbols import Symbol

PREFIX = "ms_optim.spikes."  # Of their state in checkpoints.
_WINDOW, _DEVIATIONS = 128, 6
_MOST_JOINING = 10  # Times the limit. One huge spike would hide all others for a whole window.
_ROUNDING = 1e-6  # Of the mean, so that equal norms are no rise.
_ZCLIP_WARMUP, _ZCLIP_DECAY, _ZCLIP_THRESHOLD, _ZCLIP_EPS = 25, 0.97, 2.5, 1e-6


class Limit(NamedTuple):
    value: Symbol  # Infinite where there is none.
    stores: list[Store]


def moving_limit(numbers: Numbers, norm: Symbol, is_new: Symbol) -> Limit:
    """Six standard deviations above the mean of the last 128 norms, once there are 64."""
    window = numbers.vector(f"{PREFIX}norms", _WINDOW, is_saved=True)
    seen = numbers.scalar(f"{PREFIX}seen", "int32")
    total, squares = (
        Symbol(node("power_sum", attr=(window, power), level=Level.STEP)) for power in (1, 2)
    )
    place, count = seen % _WINDOW, F.clip(seen, 2, _WINDOW)
    mean = total / count
    deviation = F.sqrt(F.maximum(squares - total * mean, 0) / (count - 1))
    limit = mean * (1 + _ROUNDING) + _DEVIATIONS * deviation
    limit = F.where(seen >= _WINDOW // 2, limit, float("inf"))

    joins, wraps = is_new & (norm > 0), place == _WINDOW - 1
    stores = [
        store_at(window, place, F.minimum(norm, _MOST_JOINING * limit), joins),
        store(seen, F.where(wraps, _WINDOW, seen + 1), joins),
    ]
    return Limit(limit, stores)


def zclip_limit(numbers: Numbers, norm: Symbol, is_new: Symbol) -> Limit:
    """The norm that ZClip (Kumar et al., 2025) scales a spike down to."""
    seen = numbers.scalar(f"{PREFIX}zclip_seen", "int32")
    mean = numbers.scalar(f"{PREFIX}zclip_mean", "float64")
    variance = numbers.scalar(f"{PREFIX}zclip_variance", "float64")
    is_warm, deviation = seen >= _ZCLIP_WARMUP, F.sqrt(variance)
    score = (norm - mean) / (deviation + _ZCLIP_EPS)
    is_spike = is_warm & (score > _ZCLIP_THRESHOLD)
    limit = F.where(is_spike, mean + _ZCLIP_THRESHOLD**2 * deviation / score, float("inf"))

    new, share = F.minimum(norm, limit), F.where(is_warm, 1 - _ZCLIP_DECAY, 1 / (seen + 1))
    new_mean = mean + share * (new - mean)
    # In the warm-up this is Welford's recurrence for the population variance.
    spread = F.abs((new - new_mean) * (new - F.where(is_warm, new_mean, mean)))
    joins = is_new & (norm > 0)
    stores = [
        store(seen, F.minimum(seen + 1, _ZCLIP_WARMUP), joins),
        store(mean, new_mean, joins),
        store(variance, variance + share * (spread - variance), joins),
    ]
    return Limit(limit, stores)
