"""Gathers from and updates a table that lies in Parameters, on either backend.

From Python it is `update.run(ids, gradients, inputs)`. In a graph it is `update(inputs)`, for the
ids and gradients that wait on the host. Its arrays are the rule's, and then a vector for the
program's totals, if it has any.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim._mindspore import without_gradients
from ms_optim.backends import transfer
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.fused.launch import PythonLaunch
from ms_optim.backends.fused.launcher import Buffer
from ms_optim.backends.generated import EagerCell
from ms_optim.sparse.batches import Waiting
from ms_optim.sparse.rows.kernel import Described, DeviceKernel, HostKernel, described
from ms_optim.sparse.rows.primitive import PrimitiveUpdate
from ms_optim.sparse.rows.rule import RowRule

_gather = ops.Gather()


def gather_rows(table: ms.Parameter, ids: np.ndarray) -> ms.Tensor:
    """Look up checked ids, from Python."""
    if not ids.size:
        return ms.Tensor.from_numpy(np.zeros((*ids.shape, table.shape[1]), np.float32))
    if devices.current().is_host:  # An op would cost far more than the copy.
        return ms.Tensor.from_numpy(transfer.read(table).reshape(table.shape).take(ids, 0))
    with without_gradients():
        return _gather(table, ms.Tensor(ids), 0)


class FusedUpdate(EagerCell):
    name = "fused"

    def __init__(self, rule: RowRule, arrays: Sequence[ms.Parameter], waiting: Waiting) -> None:
        device = devices.current()
        kernel = HostKernel(rule) if device.is_host else DeviceKernel(rule, device)
        super().__init__(kernel=kernel, arrays=arrays, _rule=rule, _waiting=waiting, _device=device)
        self.__dict__["launch"] = PythonLaunch(self._update_waiting, arrays)

    def construct(self, inputs: tuple[ms.Tensor, ...]) -> ms.Tensor:
        return self.launch(*inputs)

    def _update_waiting(self, buffers: list[Buffer], stream: int | None) -> None:
        inputs = [each.address for each in buffers[len(self.arrays) : -1]]
        self._update(buffers, inputs, self._waiting.ids, self._waiting.gradients, stream)

    def run(
        self,
        ids: np.ndarray,
        gradients: np.ndarray | ms.Tensor,
        inputs: Sequence[float | ms.Tensor],
    ) -> None:
        tensors = [each for each in inputs if not isinstance(each, float)]
        if not isinstance(gradients, np.ndarray):
            tensors.append(gradients if gradients.dtype == ms.float32 else gradients.float())
        buffers = self.launch.buffers(*tensors)
        addresses = (each.address for each in buffers[len(self.arrays) :])
        placed = [each if isinstance(each, float) else next(addresses) for each in inputs]
        self._update(buffers, placed, ids, next(addresses, gradients), self._device.stream())

    def update_grouped(self, buffers: list[Buffer], stream: int | None) -> None:
        """Update the batch in a GPU's `grouping`. The buffers are the arrays, then the inputs."""
        *inputs, _ = (each.address for each in buffers[len(self.arrays) :])
        self.kernel.queue_update(self._table(buffers), inputs, stream)

    def _table(self, buffers: list[Buffer]) -> Described:
        addresses = [each.address for each in buffers[: len(self.arrays)]]
        return described(self._rule, addresses)

    def _update(
        self,
        buffers: list[Buffer],
        inputs: Sequence[int | float],
        ids: np.ndarray,
        gradients: np.ndarray | int,
        stream: int | None,
    ) -> None:
        if not ids.size:
            return
        if isinstance(self.kernel, DeviceKernel):
            self.kernel.grouping.group(ids, gradients, stream)
            self.kernel.queue_update(self._table(buffers), inputs, stream)
            return
        read = ctypes.c_double.from_address
        values = np.array([read(each).value if isinstance(each, int) else each for each in inputs])
        gradients_at = gradients if isinstance(gradients, int) else gradients.ctypes.data
        self.kernel.update(self._table(buffers), values.ctypes.data, ids, gradients_at)


def update_for(
    rule: RowRule, arrays: Sequence[ms.Parameter], backend: str, waiting: Waiting
) -> FusedUpdate | PrimitiveUpdate:
    fused = fused_or_none(backend, lambda: FusedUpdate(rule, arrays, waiting))
    return PrimitiveUpdate(rule, arrays, waiting) if fused is None else fused
