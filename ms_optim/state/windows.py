"""Parameters that show named state to MindSpore's checkpoints, and to `opt.ax` and its like."""

from __future__ import annotations

from collections.abc import Callable

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.state.counts import Counts
from ms_optim.state.entries import Derived, Role, Stored


class SpecialParameter(ms.Parameter, ms.Tensor):
    """The base of our Parameters, whose copies are plain ones.

    `Parameter.__new__` makes no subclasses, so one is made by assigning to `__class__`.
    """

    def __reduce_ex__(
        self, protocol: object
    ) -> tuple[Callable[..., ms.Parameter], tuple[object, ...]]:
        return ms.Parameter, (ms.Tensor(self.asnumpy().copy()), self.name, False)

    def __deepcopy__(self, memo: object) -> ms.Parameter:
        build, arguments = self.__reduce_ex__(None)
        return build(*arguments)


class Window(SpecialParameter):
    """float32 state shares the buffer's memory. Other state is fetched when it is read."""

    entry: Stored | Derived
    counts: Counts | None
    _is_on_device = False

    @staticmethod
    def onto(entry: Stored | Derived, counts: Counts | None = None) -> Window:
        # Untouched zeros cost no memory.
        array = entry.read() if entry.is_aliased else memory.zeros(entry.shape, entry.dtype)
        window = memory.parameter_over(array, entry.key)
        if isinstance(entry, Derived):
            window.__class__ = _DerivedWindow
        elif entry.runs:
            window.__class__ = _ShardWindow
            window.layerwise_parallel = True  # MindSpore's mark for what it must not broadcast.
        else:
            window.__class__ = _CountWindow if entry.role is Role.COUNT else Window
        window.entry, window.counts = entry, counts
        return window

    def handed_out(self) -> Window:
        if self.counts and isinstance(self.entry, Stored):
            self.counts.handed_out(self.entry)
        return self.refreshed()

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
        return self.refreshed() if self.entry.is_aliased else ms.Tensor.from_numpy(self.asnumpy())

    def asnumpy(self) -> np.ndarray:
        return self.entry.read()

    def get_bytes(self) -> bytes:
        """What `save_checkpoint` writes, given a dict or list of Parameters."""
        return self.asnumpy().tobytes()

    def assign_value(self, value: ms.Tensor) -> Window:
        """Where `set_data` arrives."""
        if value.shape != self.entry.shape and {value.shape, self.entry.shape} != {(), (1,)}:
            raise ValueError(f"state {self.name!r} has shape {self.entry.shape}, got {value.shape}")
        self.write(memory.to_numpy(value).reshape(self.entry.shape))
        return self.refreshed() if self.entry.is_aliased else self

    def write(self, array: np.ndarray) -> None:
        assert isinstance(self.entry, Stored)
        self.entry.write(array)
        if self.counts:
            self.counts.written(self.entry)

    def copy_(self, src: ms.Tensor, non_blocking: bool = False) -> Window:
        return self.assign_value(src)


class _CountWindow(Window):
    counts: Counts

    def refreshed(self) -> Window:
        self.counts.settle()
        return super().refreshed()

    def asnumpy(self) -> np.ndarray:
        self.counts.settle()
        return super().asnumpy()


class _DerivedWindow(Window):
    """What is written to it stays until our step changes the value, so a subclass that brings its
    own step can keep `beta1_power` and its like here.
    """

    entry: Derived
    _stands_for: np.ndarray | float | None = (
        None  # The computed value, when the tensor was last written.
    )

    def _is_current(self) -> bool:
        return self._stands_for is not None and np.array_equal(
            self._stands_for, self.entry.compute()
        )

    def refreshed(self) -> Window:
        if not self._is_current():
            self.write(self.entry.read())
        return self

    def asnumpy(self) -> np.ndarray:
        return ms.Tensor.asnumpy(self) if self._is_current() else self.entry.read()

    def write(self, array: np.ndarray) -> None:
        self.entry.check(array)
        self._stands_for = self.entry.compute()
        ms.Tensor.assign_value(self, ms.Tensor.from_numpy(np.array(array, self.entry.dtype)))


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
