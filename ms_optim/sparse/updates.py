"""Gathers from and updates a table that lies in Parameters, on either backend.

From Python it is `update.run(ids, gradients, inputs)`. In a graph it is `update(batch, inputs)`,
where `batch` describes the ids and gradients that wait on the host.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim._mindspore import address_of, current_stream, wait_for_queued_ops, without_gradients
from ms_optim.backends import memory, transfer
from ms_optim.backends.fused.library import graph_op
from ms_optim.backends.generated import EagerCell
from ms_optim.sparse.batches import Waiting
from ms_optim.sparse.kernel import RowKernel, kernel_for
from ms_optim.sparse.primitive import PrimitiveUpdate
from ms_optim.sparse.trace import RowStep

_gather = ops.Gather()


def gather_rows(table: ms.Parameter, ids: np.ndarray) -> ms.Tensor:
    """From Python, with checked ids."""
    if not ids.size:
        return ms.Tensor.from_numpy(np.zeros((*ids.shape, table.shape[1]), np.float32))
    if memory.device_target() == "CPU":  # An op would cost far more than the copy.
        return ms.Tensor.from_numpy(transfer.read(table).reshape(table.shape).take(ids, 0))
    with without_gradients():
        return _gather(table, ms.Tensor(ids), 0)


class FusedUpdate(EagerCell):
    name = "fused"

    def __init__(self, kernel: RowKernel, arrays: Sequence[ms.Parameter]) -> None:
        op = graph_op(kernel.path, "UpdateInGraph")
        on_gpu = memory.device_target() == "GPU"
        super().__init__(
            op=op, arrays=tuple(arrays), _shape=arrays[0].shape, _kernel=kernel, _on_gpu=on_gpu
        )

    def construct(self, batch: ms.Tensor, inputs: tuple[ms.Tensor, ...]) -> ms.Tensor:
        return self.op(batch, *(self.arrays + inputs))

    def run(self, ids: np.ndarray, gradients: Any, inputs: Sequence[Any]) -> None:
        """Gradients and inputs may lie on the device, as Tensors, or on the host."""
        table = self.arrays[0]
        if (table.shape, table.dtype) != (self._shape, ms.float32):
            raise ValueError(
                f"{table.name!r} must stay float32 of shape {self._shape}, "
                f"got {table.dtype} of shape {table.shape}"
            )
        transfer.own_memory(table)
        if self._on_gpu and any(each.device == "CPU" for each in self.arrays):
            self.construct(ms.Tensor(np.zeros(4, np.int64)), ())  # No rows: this only moves them.
        if isinstance(gradients, ms.Tensor):
            gradients = ops.cast(gradients, ms.float32).contiguous()
        wait_for_queued_ops()
        *addresses, gradients_at = map(_address, (*self.arrays, *inputs, gradients))
        self._kernel.update(
            (ctypes.c_void_p * len(addresses))(*addresses),
            self._shape,
            ids,
            gradients_at,
            current_stream() if self._on_gpu else None,
        )


def _address(values: Any) -> int:
    return values.ctypes.data if isinstance(values, np.ndarray) else address_of(values)


def update_for(
    step: RowStep, arrays: Sequence[ms.Parameter], backend: str, waiting: Waiting | None = None
) -> FusedUpdate | PrimitiveUpdate:
    kernel = kernel_for(step, memory.device_target(), backend)
    if kernel:
        return FusedUpdate(kernel, arrays)
    return PrimitiveUpdate(step, arrays, waiting or Waiting())
