"""The optimizer that updates the tables' rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

import ms_optim
from ms_optim import sparse
from ms_optim.settings.checks import nearest

DEFAULT = sparse.RowAdagrad.__name__

_Table = TypeVar("_Table")


@dataclass(frozen=True)
class Defaults:
    rate: float
    settings: Mapping[str, object] = field(default_factory=dict)
    # An L2 distance reaches gamma only once the rows have grown to many times their first size.
    factors: Mapping[str, float] = field(default_factory=lambda: {"TransE_l2": 3})


# Where a step grows with the gradient, the rate makes up for how that differs between models.
_UNNORMALIZED = {
    "TransE_l1": 0.1,
    "TransE_l2": 4,
    "TransR": 0.1,
    "RESCAL": 0.3,
    "RotatE": 0.04,
    "SimplE": 2,
}

# A row's gradient is so small that an accumulator or an epsilon of the usual size would swamp it.
DEFAULTS = {
    DEFAULT: Defaults(0.1, factors={}),
    "Adagrad": Defaults(0.1, {"accum": 0, "eps": 1e-10, "eps_in_root": False}),
    "ProximalAdagrad": Defaults(0.1, {"accum": 1e-20}),
    "FTRL": Defaults(0.1, {"initial_accum": 1e-20}),
    **dict.fromkeys(("Adam", "LazyAdam", "AdamW", "AdamWeightDecay", "NAdam"), Defaults(0.01)),
    **dict.fromkeys(("RAdam", "AdaBelief", "AdEMAMix"), Defaults(0.01)),
    **dict.fromkeys(("AdaMax", "Adan", "ScheduleFreeAdamW"), Defaults(0.02)),
    **dict.fromkeys(("ADOPT", "Lion"), Defaults(0.003)),
    "Lamb": Defaults(0.01, factors={}),  # Its steps grow with the rows.
    "RMSProp": Defaults(0.01, {"convention": "torch"}),  # MindSpore's starts its mean at 1.
    "Rprop": Defaults(0.01, {"step_sizes": (0.003, 0.03)}),  # Noise would shrink steps to nothing.
    **dict.fromkeys(("SGD", "ScheduleFreeSGD", "Adadelta"), Defaults(25, {}, _UNNORMALIZED)),
    "ASGD": Defaults(25, {"lambd": 0}, _UNNORMALIZED),  # Its decay grows with the rate.
    "Momentum": Defaults(2.5, {"momentum": 0.9}, _UNNORMALIZED),
}


def defaults_of(optimizer: str, model: str) -> tuple[float, Mapping[str, object]]:
    """Return a rate and settings that train. A class that has none is refused by its table."""
    defaults = DEFAULTS.get(optimizer, DEFAULTS[DEFAULT])
    factor = defaults.factors.get("TransE_l2" if model == "TransE" else model, 1)
    return round(float(defaults.rate * factor), 9), defaults.settings


def known_name(text: str) -> str:
    names = {name.lower(): name for name in (DEFAULT, *ms_optim.names())}
    if text.lower() not in names:
        raise ValueError(f"there is no optimizer {text!r}; {nearest(text, names.values())}")
    return names[text.lower()]


@dataclass(frozen=True)
class RowOptimizer:
    name: str = DEFAULT
    settings: Mapping[str, object] = field(default_factory=dict)  # All but the learning rate.

    @property
    def takes_lookups_in_turn(self) -> bool:
        """Whether it updates once for each lookup, as DGL-KE does, and not once in a step."""
        return self.name == DEFAULT

    def table(
        self,
        kind: Callable[..., _Table],
        rows: np.ndarray | tuple[int, int],
        learning_rate: float,
        **options: object,
    ) -> _Table:
        rule = sparse.RowAdagrad if self.name == DEFAULT else getattr(ms_optim, self.name)
        if own := {"learning_rate", "shared", "staleness", "backend"} & self.settings.keys():
            raise ValueError(f"--optimizer_args cannot set {min(own)}; the rate is --lr")
        try:
            return kind(rows, rule, learning_rate=learning_rate, **options, **self.settings)
        except (TypeError, ValueError) as error:
            raise ValueError(f"--optimizer {self.name}: {error}") from error
