"""Tensors that share the memory of part of a buffer on a GPU, as NumPy's views do on the host."""

from __future__ import annotations

import mindspore as ms

from ms_optim import devices
from ms_optim._mindspore import address_of
from ms_optim.backends import memory, transfer
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.fused.launcher import launcher
from ms_optim.language.nodes import Shape


def run_on_device(buffer: ms.Parameter, span: slice, shape: Shape) -> ms.Tensor | None:
    """None on other devices, and where the launcher cannot reach into MindSpore's tensors."""
    if not devices.current().is_cuda or 0 in shape:
        return None
    loaded = fused_or_none("auto", launcher)
    if loaded is None or not loaded.reads_tensors:
        return None
    transfer.to_device(buffer)
    address = address_of(buffer) + span.start * buffer.itemsize
    return loaded.tensor_at(address, shape, memory.DTYPE_NAMES[buffer.dtype])
