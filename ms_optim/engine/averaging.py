"""Puts averaged weights into the network, and keeps a run from going on with them."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import mindspore as ms
import numpy as np

from ms_optim.backends import memory, transfer
from ms_optim.engine import readout
from ms_optim.support.signals import signals_held

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine


def _checksum(arrays: Iterable[np.ndarray]) -> int:
    total = 0
    for array in arrays:
        total = zlib.crc32(array.tobytes(), total)
    return total >> 1  # Checkpoints take int32.


_INSIDE = (
    "{} inside averaged() would mix the training state with the averaged weights; "
    "there, only evaluate or save the network"
)


_OPEN: list[Averaging] = []  # Those whose averaged weights are in.


def keep_until_block_ends(
    network: Iterable[ms.Parameter], statistics: Iterable[ms.Parameter]
) -> None:
    """Have `statistics` put back when the `averaged()` block ends that `network` is in, if any."""
    own, statistics = set(map(id, network)), list(statistics)
    if blocks := [each for each in _OPEN if own.intersection(map(id, each._weights))]:
        blocks[-1]._keep(statistics)


class Averaging:
    """Swaps an Engine's averaged weights in and out."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._weights = engine.weights
        self._own: dict[int, np.ndarray] | None = None  # The training weights, while they are out.
        self.suspected: int | None = None  # The mark of a state that was loaded.
        self._statistics: dict[int, tuple[ms.Parameter, np.ndarray]] = {}  # As they were.

    def _keep(self, statistics: Iterable[ms.Parameter]) -> None:
        for each in statistics:
            self._statistics.setdefault(id(each), (each, transfer.read(each).copy()))

    @contextlib.contextmanager
    def swapped(self, statistics: Iterable[ms.Parameter]) -> Iterator[None]:
        """Put the averages in for a block, and then the weights and `statistics` back."""
        if self._own is not None:  # They are in already.
            yield
            return
        averages, weights = readout.averaged_weights(self._engine), self._weights
        if not averages:
            title = self._engine.request.declaration.name
            raise ValueError(f"{title} keeps no average of the weights; pass ema=")
        own = {index: transfer.read(weights[index]).copy() for index in averages}
        _OPEN.append(self)
        try:
            self._own = own
            self._keep(statistics)
            self._engine.refuse_graphs(_INSIDE.format("a step"))
            for index, average in averages.items():
                dtype = memory.DTYPE_NAMES[weights[index].dtype]
                transfer.write(weights[index], memory.from_float32(average, dtype))
            yield
        finally:
            with signals_held():
                for index, values in own.items():
                    transfer.write(weights[index], values)
                for statistic, values in self._statistics.values():
                    transfer.write(statistic, values)
                self._own, self._statistics = None, {}
                _OPEN.remove(self)
                self._engine.refuse_graphs(None)

    @property
    def is_in(self) -> bool:
        """Whether the averages are in the network."""
        return self._own is not None

    def refuse(self, what: str) -> None:
        if self._own is not None:
            raise RuntimeError(_INSIDE.format(what))

    def mark(self) -> int | None:
        """Return the averaged weights' checksum while they are in, for a state that is saved."""
        if self._own is None:
            return None
        now = [each.asnumpy() for each in self._weights]
        training = (self._own.get(index, values) for index, values in enumerate(now))
        return None if _checksum(training) == _checksum(now) else _checksum(now)

    def check(self, mark: int | None) -> None:
        """Refuse weights that have the `mark` of a loaded state."""
        is_due = mark is not None and self._own is None
        if is_due and mark == _checksum(each.asnumpy() for each in self._weights):
            raise ValueError(
                "these are the weights from inside averaged(), and a run cannot resume from "
                "them; load the training weights"
            )

    def before_a_step(self) -> None:
        self.refuse("a step")
        if self.suspected is not None:  # The weights may have been loaded after the state.
            self.check(self.suspected)
            self.suspected = None
