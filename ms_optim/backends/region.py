"""Part of a buffer, to read and write where it lies."""

from __future__ import annotations

from dataclasses import dataclass

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim._mindspore import address_of
from ms_optim.backends import memory, transfer
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.fused.launcher import launcher
from ms_optim.language.nodes import Shape


@dataclass(frozen=True, eq=False)
class Region:
    buffer: ms.Parameter
    span: slice
    dtype: str  # Of the values. Where ops lack bfloat16, the buffer holds its bits as int16.
    stays_on_host: bool = False

    @property
    def bytes(self) -> int:
        return (self.span.stop - self.span.start) * self.buffer.itemsize

    def read(self) -> np.ndarray:
        """The buffer's own memory on the host, a copy from a device."""
        values = transfer.read(self.buffer, self.span)
        return values.view(memory.numpy_dtype(memory.held_as(self.dtype)))

    def write(self, values: np.ndarray) -> None:
        held = memory.numpy_dtype(memory.DTYPE_NAMES[self.buffer.dtype])
        is_bits = self.dtype in ("bfloat16", "int16")
        transfer.write(self.buffer, values.view(held) if is_bits else values, self.span)

    def on_device(self, shape: Shape) -> ms.Tensor | None:
        """A tensor over its memory on a GPU, as a NumPy view is on the host.

        None on other devices, and where the launcher cannot reach into MindSpore's tensors.
        """
        if not devices.current().is_cuda or 0 in shape or self.stays_on_host:
            return None
        loaded = fused_or_none("auto", launcher)
        if loaded is None or not loaded.reads_tensors:
            return None
        transfer.to_device(self.buffer)
        address = address_of(self.buffer) + self.span.start * self.buffer.itemsize
        return loaded.tensor_at(address, shape, self.dtype)
