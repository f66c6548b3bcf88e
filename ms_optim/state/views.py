"""Parameters that show named state to MindSpore's checkpoints, and to `opt.ax` and its like."""

from __future__ import annotations

from collections.abc import Callable

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.state.counts import Counts
from ms_optim.state.entries import DerivedEntry, Role, StateEntry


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


class StateView(SpecialParameter):
    """A Parameter that shows one entry. float32 state shares the buffer's memory; other state is
    fetched when it is read.
    """

    entry: StateEntry | DerivedEntry
    counts: Counts | None
    _is_on_device = False

    @staticmethod
    def onto(entry: StateEntry | DerivedEntry, counts: Counts | None = None) -> StateView:
        # Untouched zeros cost no memory.
        array = entry.read() if entry.is_aliased else memory.zeros(entry.shape, entry.dtype)
        view = memory.parameter_over(array, entry.key)
        if isinstance(entry, DerivedEntry):
            view.__class__ = _DerivedView
        elif entry.runs:
            view.__class__ = _ShardView
            view.layerwise_parallel = True  # MindSpore's mark for what it must not broadcast.
        else:
            view.__class__ = _CountView if entry.role is Role.COUNT else StateView
        view.entry, view.counts = entry, counts
        return view

    def refreshed(self) -> StateView:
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

    def assign_value(self, value: ms.Tensor) -> StateView:
        """Write the entry. `set_data` arrives here."""
        if value.shape != self.entry.shape and {value.shape, self.entry.shape} != {(), (1,)}:
            raise ValueError(f"state {self.name!r} has shape {self.entry.shape}, got {value.shape}")
        self.write(memory.to_numpy(value).reshape(self.entry.shape))
        return self.refreshed() if self.entry.is_aliased else self

    def write(self, array: np.ndarray) -> None:
        assert isinstance(self.entry, StateEntry)
        self.entry.write(array)
        if self.counts:
            self.counts.written(self.entry)

    def copy_(self, src: ms.Tensor, non_blocking: bool = False) -> StateView:
        return self.assign_value(src)


class _CountView(StateView):
    """Shows a count, which may first have to be taken from `global_step`."""

    counts: Counts

    def refreshed(self) -> StateView:
        self.counts.of(self.entry.position)
        return super().refreshed()

    def asnumpy(self) -> np.ndarray:
        self.counts.of(self.entry.position)
        return super().asnumpy()


class _DerivedView(StateView):
    """Shows a computed value. What is written to it stays until our step changes that value, so
    that a subclass with a step of its own can keep its state here.
    """

    entry: DerivedEntry
    _stands_for: np.ndarray | float | None = None  # What was computed at the last write.

    def _is_current(self) -> bool:
        return self._stands_for is not None and np.array_equal(
            self._stands_for, self.entry.compute()
        )

    def refreshed(self) -> StateView:
        if not self._is_current():
            self.write(self.entry.read())
        return self

    def asnumpy(self) -> np.ndarray:
        return ms.Tensor.asnumpy(self) if self._is_current() else self.entry.read()

    def write(self, array: np.ndarray) -> None:
        self.entry.check(array)
        self._stands_for = self.entry.compute()
        ms.Tensor.assign_value(self, ms.Tensor.from_numpy(np.array(array, self.entry.dtype)))


class _ShardView(StateView):
    """Takes a whole value, and keeps this rank's part. It refuses to be read, and so saved.

    Gathering on demand would hang the many jobs that save on one rank only.
    """

    entry: StateEntry

    @property
    def data(self) -> ms.Tensor:
        return self  # Loading asks it for the shape.

    def offload_file_path(self) -> str:
        """Saving a Cell asks this of `data`, and then copies it past any method of ours."""
        self.entry.require_whole()
        return ""
