"""Parameters that show named state to MindSpore's checkpoints, and to `opt.ax` and its like."""

from __future__ import annotations

import math
from collections.abc import Callable

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.state.entries import Derived, Stored


class Window(ms.Parameter, ms.Tensor):
    """float32 state shares the buffer's memory. Other state is fetched when it is read."""

    entry: Stored | Derived
    _is_on_device = False

    @staticmethod
    def onto(entry: Stored | Derived) -> Window:
        if entry.is_shared and not entry.runs:
            array = entry.read()
        else:  # Untouched zeros cost no memory.
            array = memory.zeros(math.prod(entry.shape), entry.dtype).reshape(entry.shape)
        window = memory.parameter_over(array, entry.key)
        # `Parameter.__new__` makes no subclasses.
        window.__class__ = _ShardWindow if entry.runs else Window
        if entry.runs:
            window.layerwise_parallel = True  # MindSpore's mark for what it must not broadcast.
        window.entry = entry
        return window

    def refreshed(self) -> Window:
        """Bring the tensor itself up to date, for ops, which bypass the methods below."""
        if not self._is_on_device:
            alias = self.entry.on_device()
            self._is_on_device = alias is not None
            ms.Tensor.assign_value(
                self, ms.Tensor.from_numpy(self.entry.read()) if alias is None else alias
            )
        return self

    @property
    def data(self) -> ms.Tensor:
        return self.refreshed() if self.entry.is_shared else ms.Tensor.from_numpy(self.entry.read())

    def asnumpy(self) -> np.ndarray:
        return self.entry.read()

    def get_bytes(self) -> bytes:
        """What `save_checkpoint` writes, given a dict or list of Parameters."""
        return self.entry.read().tobytes()

    def assign_value(self, value: ms.Tensor) -> Window:
        """Where `set_data` and `load_param_into_net` arrive."""
        if value.shape != self.entry.shape and {value.shape, self.entry.shape} != {(), (1,)}:
            raise ValueError(f"state {self.name!r} has shape {self.entry.shape}, got {value.shape}")
        self.entry.write(memory.to_numpy(value).reshape(self.entry.shape))
        return self.refreshed() if self.entry.is_shared and not self.entry.runs else self

    def copy_(self, src: ms.Tensor, non_blocking: bool = False) -> Window:
        return self.assign_value(src)

    def __reduce_ex__(
        self, protocol: object
    ) -> tuple[Callable[..., ms.Parameter], tuple[object, ...]]:
        return ms.Parameter, (ms.Tensor(self.entry.read().copy()), self.name, False)

    def __deepcopy__(self, memo: object) -> ms.Parameter:
        build, arguments = self.__reduce_ex__(None)
        return build(*arguments)


class _ShardWindow(Window):
    """Takes a whole value, and keeps this rank's part. It refuses to be read, and so saved.

    Gathering on demand would hang the many jobs that save on one rank only.
    """

    entry: Stored

    @property
    def data(self) -> ms.Tensor:
        return self  # Loading asks it for the shape.

    def offload_file_path(self) -> str:
        """Saving a Cell asks this of `data`, and then copies it past any method of ours."""
        self.entry.require_whole()
        return ""
