"""The keyword options that apply to an optimizer as a whole."""

# ruff: noqa: RUF009 (`_option` gives a dataclass field)
from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any

from ms_optim.backends.fallback import requested_backend
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.loss_scale import DynamicLossScale

_LIMIT = checks.optional(checks.Range(0, math.inf, includes_low=False, includes_high=True))


def _loss_scale(name: str, value: Any) -> float | DynamicLossScale:
    return value if isinstance(value, DynamicLossScale) else checks.POSITIVE.number(name, value)


def _option(default: Any, check: checks.Check) -> Any:
    return field(default=default, metadata={"check": check})


@dataclass
class Options:
    backend: str = _option("auto", lambda _, value: requested_backend(value))
    clip_norm: Any = _option(None, _LIMIT)
    clip_value: Any = _option(None, _LIMIT)
    accumulate: int = _option(1, checks.integer(at_least=1))
    loss_scale: float | DynamicLossScale = _option(1.0, _loss_scale)
    skip_nonfinite: bool = _option(False, checks.flag)
    master_weights: bool = _option(True, checks.flag)
    state_dtype: str = _option("float32", checks.one_of("float32", "bfloat16", "int8"))
    seed: int = _option(0, checks.integer(at_least=0))
    shard: bool = _option(False, checks.flag)

    def __post_init__(self) -> None:
        for each in fields(self):
            setattr(self, each.name, each.metadata["check"](each.name, getattr(self, each.name)))
        self.skip_nonfinite |= isinstance(self.loss_scale, DynamicLossScale)

    @property
    def needs_norm(self) -> bool:
        return self.skip_nonfinite or self.clip_norm is not None


OPTION_NAMES = frozenset(each.name for each in fields(Options))
