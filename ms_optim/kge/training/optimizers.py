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
        self, kind: Callable[..., _Table], rows: np.ndarray, learning_rate: float, **options: object
    ) -> _Table:
        rule = sparse.RowAdagrad if self.name == DEFAULT else getattr(ms_optim, self.name)
        if own := {"learning_rate", "shared", "staleness", "backend"} & self.settings.keys():
            raise ValueError(f"--optimizer_args cannot set {min(own)}; the rate is --lr")
        try:
            return kind(rows, rule, learning_rate=learning_rate, **options, **self.settings)
        except (TypeError, ValueError) as error:
            raise ValueError(f"--optimizer {self.name}: {error}") from error
