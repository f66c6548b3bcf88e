"""The one warning where the fused one cannot run."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TypeVar

from ms_optim.backends.fused.compilers import FusedUnavailableError

_Built = TypeVar("_Built")
_reasons_given: set[str] = set()


def fused_or_none(requested: str, build: Callable[[], _Built]) -> _Built | None:
    """None where the primitive backend is to run. Under "auto", a warning says why, once."""
    if requested == "primitive":
        return None
    try:
        return build()
    except FusedUnavailableError as error:
        if requested == "fused":
            raise
        reason = str(error).splitlines()[0]
        if reason not in _reasons_given:
            _reasons_given.add(reason)
            message = f"ms_optim is using its slower primitive backend: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
