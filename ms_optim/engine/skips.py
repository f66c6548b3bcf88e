"""Ends a run whose every update is skipped, and names the gradients that are not finite."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ms_optim.backends.transfer import LateReader
from ms_optim.compiler.rows import SQUARES, of_table
from ms_optim.compiler.step import NONFINITE, SKIPS_IN_A_ROW

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine

MOST_IN_A_ROW = 100
_CALLS_BETWEEN_LOOKS = 25
_SHOWN = 5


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
        skips, names = int(engine.scalars[SKIPS_IN_A_ROW].asnumpy()), self._culprits()
        if skips >= MOST_IN_A_ROW:  # The run may have recovered since.
            engine.write_scalar(SKIPS_IN_A_ROW, 0)
            more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
            raise FloatingPointError(
                f"the last {skips} updates were all skipped, for inf or NaN in the gradient of "
                f"{', '.join(map(repr, names[:_SHOWN]))}{more}; check the data and the loss, or "
                "resume from a checkpoint at a lower rate"
            )

    def _culprits(self) -> list[str]:
        engine = self._engine
        found = [e.position for e in engine.entries if NONFINITE in e.places and e.read()]
        squares = {at: engine.scalars[of_table(SQUARES, at)].asnumpy() for at in engine.tables}
        found += [at for at, value in squares.items() if not np.isfinite(value).all()]
        return [engine.request.parameters[position][0] for position in sorted(found)]
