"""Names the gradients that made an update be skipped, and ends a run that skips every update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ms_optim.backends.transfer import LateReader
from ms_optim.compiler.rows import GRADIENT_SQUARES, SQUARES, of_table
from ms_optim.compiler.step import NONFINITE, OWN_SQUARES, SKIPS_IN_A_ROW, WAS_SPIKE

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine

MOST_IN_A_ROW = 100
_CALLS_BETWEEN_LOOKS = 25
_SHOWN = 5
_SHARE_NAMED = 0.9  # Of a spike's squared norm.


def culprits(engine: Engine) -> list[str]:
    """Name the gradients of the last attempt that were not finite, or that made it a spike."""
    if _was_spike(engine):
        return list(_shares_of_spike(engine))
    if engine.request.options["statistics"]:
        measured = engine.statistics().items()
        return [name for name, each in measured if not np.isfinite(each.gradient_norm)]
    found = [e.position for e in engine.entries if NONFINITE in e.places and e.read()]
    found += [at for at, squares in _squares_of_tables(engine).items() if not np.isfinite(squares)]
    return engine.names_of(engine.in_network_order(found))


def cause(engine: Engine) -> str | None:
    """Say why the last attempt was skipped, if it was."""
    if _was_spike(engine):
        shares = [f"{name!r} ({share:.0%})" for name, share in _shares_of_spike(engine).items()]
        norm = float(engine.scalars["grad_norm"].asnumpy())
        return f"a gradient norm of {norm:.4g}, whose square came from {_first_few(shares)}"
    names = list(map(repr, culprits(engine)))
    return f"inf or NaN in the gradient of {_first_few(names)}" if names else None


def _first_few(items: Sequence[str]) -> str:
    more = f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else ""
    return ", ".join(items[:_SHOWN]) + more


def _was_spike(engine: Engine) -> bool:
    return WAS_SPIKE in engine.scalars and bool(engine.scalars[WAS_SPIKE].asnumpy())


def _squares_of_tables(engine: Engine) -> dict[int, float]:
    name = GRADIENT_SQUARES if WAS_SPIKE in engine.scalars else SQUARES
    return {at: engine.scalars[of_table(name, at)].asnumpy().item() for at in engine.tables}


def _shares_of_spike(engine: Engine) -> dict[str, float]:
    """Return the fewest gradients that make up most of the squared norm, the largest first."""
    squares = {e.position: float(e.read()) for e in engine.entries if OWN_SQUARES in e.places}
    squares.update(_squares_of_tables(engine))
    positions = sorted(squares, key=squares.__getitem__, reverse=True)
    shares = np.array([squares[at] for at in positions]) / sum(squares.values())
    count = np.searchsorted(shares.cumsum(), _SHARE_NAMED) + 1
    return dict(zip(engine.names_of(positions[:count]), shares.tolist()))


class SkipWatch:
    """Looks at the count of skips now and then, without making a step wait for its device."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._calls = engine, 0
        self._reader = LateReader(engine.scalars[SKIPS_IN_A_ROW])

    def before_a_step(self) -> None:
        self._calls += 1
        if self._calls % _CALLS_BETWEEN_LOOKS or self._reader.read() < MOST_IN_A_ROW:
            return
        engine = self._engine
        skips = int(engine.scalars[SKIPS_IN_A_ROW].asnumpy())
        if skips >= MOST_IN_A_ROW:  # The run may have recovered since.
            engine.write_scalar(SKIPS_IN_A_ROW, 0)
            remedy = "raise skip_norm" if _was_spike(engine) else "check the data and the loss"
            raise FloatingPointError(
                f"the last {skips} updates were all skipped, for {cause(engine)}; {remedy}, or "
                "resume from a checkpoint at a lower rate"
            )
