"""Shows a table's arrays to the engine's checkpoints, as it shows its own buffers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np

from ms_optim.backends import transfer
from ms_optim.backends.aliases import run_on_device
from ms_optim.engine.state.entries import Stored
from ms_optim.engine.state.storage import Plain
from ms_optim.language.nodes import Slot


@dataclass
class _OneArray:
    """The part of a `Layout` that an entry uses."""

    size: int
    read: Callable[[], np.ndarray]
    overwrite: Callable[[np.ndarray], None]
    buffer: ms.Parameter | None = None

    def span(self, index: int, slot: Slot) -> slice:
        return slice(0, self.size)

    def on_device(self, index: int, slot: Slot, shape: tuple[int, ...]) -> ms.Tensor | None:
        span = self.span(index, slot)
        return None if self.buffer is None else run_on_device(self.buffer, span, shape)

    def view(self, index: int, slot: Slot) -> np.ndarray:
        return self.read().reshape(-1)

    def write(self, index: int, slot: Slot, values: np.ndarray) -> None:
        self.overwrite(values)


def host_entry(key: str, slot: Slot, current: Callable[[], np.ndarray]) -> Stored:
    """`current()` gives the array itself, once it is up to date."""
    array = current()
    layout: Any = _OneArray(array.size, current, lambda new: np.copyto(current().reshape(-1), new))
    return Stored(key, slot.name, array.shape, layout, 0, Plain(slot), lambda: 0)


def device_entry(key: str, slot: Slot, array: ms.Parameter, first: float) -> Stored:
    layout: Any = _OneArray(
        array.size, partial(transfer.read, array), partial(transfer.write, array), array
    )
    return Stored(key, slot.name, array.shape, layout, 0, Plain(slot), lambda: first)
