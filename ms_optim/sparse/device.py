"""A table on MindSpore's device, gathered from and updated by direct calls."""

from __future__ import annotations

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim._mindspore import wait_for_queued_ops
from ms_optim.backends import memory, transfer
from ms_optim.protocols import Tensor
from ms_optim.sparse.batches import Ids, Waiting, check_gradients, gradient_array, id_array
from ms_optim.sparse.pages import copy_of, first_state
from ms_optim.sparse.rows.updates import gather_rows, update_for
from ms_optim.sparse.table import Table, weight_array


class DeviceTable(Table):
    """A `HostTable`'s counterpart in Parameters on the current device.

    Call it from Python, in either mode; for lookups inside a graph there is `Embedding`. Ids are
    checked on the host, so NumPy ids spare a GPU the wait for its queue.

    Args:
        weights: A float32 array of shape (rows, width), which is copied.
        optimizer: The class whose rule updates a row, such as `ms_optim.Adagrad`.
        backend: `"fused"`, `"primitive"` or `"auto"`.
        **settings: The class's arguments. A schedule counts calls of `update`.

    Examples:
        >>> weights = np.ones((3, 2), np.float32)
        >>> table = ms_optim.sparse.DeviceTable(weights, ms_optim.SGD, learning_rate=0.5)
        >>> table.update([2], ms.Tensor([[1.0, 2.0]]))
        >>> print(table.gather([2]).asnumpy().tolist())
        [[0.5, 0.0]]
    """

    def __init__(
        self,
        weights: np.ndarray | Tensor,
        optimizer: type,
        *,
        backend: str = "auto",
        **settings: object,
    ) -> None:
        weights = weight_array(weights)
        super().__init__(weights.shape, optimizer, backend, settings)
        arrays = [copy_of(weights), *first_state(self._rule)]
        self._arrays = [memory.buffer(array) for array in arrays]
        self._count = np.zeros(1, np.int64)
        self._update = update_for(self._rule, self._arrays, self._requested, Waiting())

    @property
    def backend(self) -> str:
        """`"fused"` or `"primitive"`: which one runs."""
        return self._update.name

    @property
    def weights(self) -> ms.Parameter:
        return self._arrays[0]

    @property
    def state(self) -> dict[str, ms.Parameter]:
        return dict(zip(self._rule.names[1:], self._arrays[1:]))

    def gather(self, ids: Ids) -> ms.Tensor:
        """The rows, of shape `ids.shape + (width,)`."""
        return gather_rows(self.weights, id_array(ids, self.shape[0]))

    def update(self, ids: Ids, gradients: ms.Tensor | np.ndarray) -> None:
        """Apply the rule once to each row in `ids`, given a gradient row for each id."""
        ids = id_array(ids, self.shape[0])
        if not isinstance(gradients, ms.Tensor) or devices.is_on_host(gradients):
            gradients = gradient_array(gradients)
        check_gradients(gradients.shape, ids, self.shape[1])
        if ids.size:
            self._set_inputs()
            self._update.run(ids, gradients, self._inputs.tolist())
        self._count[0] += 1

    def flush(self) -> None:
        """Wait until the device has applied every update."""
        wait_for_queued_ops()

    def _arrays_on_host(self) -> list[np.ndarray]:
        return [transfer.read(each).reshape(each.shape) for each in self._arrays]

    def _put_back(self, arrays: list[np.ndarray]) -> None:
        for parameter, array in zip(self._arrays, arrays):
            transfer.write(parameter, array)
