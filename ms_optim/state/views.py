"""Parameters that show named state to MindSpore's checkpoints, and to `opt.ax` and its like."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import mindspore as ms
import numpy as np

from ms_optim import devices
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
        return ms.common.Parameter, (ms.Tensor(self.asnumpy().copy()), self.name, False)

    def __deepcopy__(self, memo: object) -> ms.Parameter:
        build, arguments = self.__reduce_ex__(None)
        return build(*arguments)


def _array_for(entry: StateEntry | DerivedEntry) -> np.ndarray:
    # Untouched zeros cost no memory.
    return entry.read() if entry.is_aliased else memory.zeros(entry.shape, entry.dtype)


class StateView(SpecialParameter):
    """A Parameter that shows one entry. float32 state shares the buffer's memory; other state is
    fetched when it is read.
    """

    entry: StateEntry | DerivedEntry
    counts: Counts | None
    copies: Copies | None = None
    _is_on_device = False

    @staticmethod
    def onto(entry: StateEntry | DerivedEntry, counts: Counts | None = None) -> StateView:
        view = memory.parameter_over(_array_for(entry), entry.key)
        if isinstance(entry, DerivedEntry):
            view.__class__ = _DerivedView
        elif entry.runs:
            view.__class__ = _ShardView
            view.layerwise_parallel = True  # MindSpore's mark for what it must not broadcast.
        else:
            view.__class__ = _CountView if entry.role is Role.COUNT else StateView
        view.entry, view.counts = entry, counts
        return view

    def follow(self, other: StateView) -> StateView:
        """Show from now on what `other` shows, which is the same state in other memory."""
        was_on_device, self._is_on_device = self._is_on_device, False
        self.entry, self.counts, self.copies = other.entry, other.counts, other.copies
        if isinstance(self.entry, StateEntry):
            ms.Tensor.assign_value(self, ms.Tensor.from_numpy(_array_for(self.entry)))
        return self.refreshed() if was_on_device and self.entry.is_aliased else self

    def refreshed(self) -> StateView:
        """Bring the tensor itself up to date, for ops, which bypass the methods below."""
        if not self._is_on_device:
            self._write_back()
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
        self._write_back()
        return self.entry.read()

    def _write_back(self) -> None:
        if self.copies is not None:
            self.copies.write_back(self.entry)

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
        if self.copies is not None:
            self.copies.outdate(self.entry)
        self.entry.write(array)
        if self.counts:
            self.counts.written(self.entry)

    @property
    def is_a_copy(self) -> bool:
        """Whether an op that wrote to it would miss the state."""
        if not isinstance(self.entry, StateEntry) or 0 in self.entry.shape:
            return False
        is_shared = devices.current().is_host or self.refreshed()._is_on_device
        return not (self.entry.is_aliased and is_shared)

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


@dataclass
class _Copy:
    view: weakref.ref[StateView]
    checksum: int  # Of its tensor, when that was last looked at.
    is_current: bool = True  # The state has not changed since it was made.


def _checksum(view: StateView) -> int:
    return zlib.crc32(ms.Tensor.asnumpy(view).tobytes())


class Copies:
    """Hands out views of state, and finds the writes of ops to those that are only copies.

    Ops cannot reach state that is compressed or offloaded. So a copy is checked before each step,
    for as long as anyone holds it.
    """

    def __init__(self) -> None:
        self._tuples: dict[str, ms.ParameterTuple] = {}  # Handed out since the state last changed.
        self._copies: dict[StateEntry | DerivedEntry, list[_Copy]] = {}
        self._held: list[StateView] = []  # So that a write outlives the user's reference.

    def handed_out(self, attribute: str, views: list[StateView]) -> ms.ParameterTuple:
        if attribute not in self._tuples:
            shown = [self._copy_of(each) if each.is_a_copy else each.refreshed() for each in views]
            if any(type(each) is not StateView for each in views):  # They follow the counts.
                return ms.ParameterTuple(shown)
            self._tuples[attribute] = ms.ParameterTuple(shown)
        return self._tuples[attribute]

    def _copy_of(self, view: StateView) -> StateView:
        copy = memory.parameter_over(view.asnumpy().copy(), view.name)
        copy.__class__ = StateView
        copy.entry, copy.counts, copy.copies = view.entry, view.counts, self
        copy._is_on_device = True  # Its tensor is to stay as the user has it.
        self._copies.setdefault(view.entry, []).append(_Copy(weakref.ref(copy), _checksum(copy)))
        self._held.append(copy)
        return copy

    def write_back(self, *entries: StateEntry | DerivedEntry) -> None:
        """Put what ops have written to copies of these entries, or of all, into the state."""
        for entry in entries or list(self._copies):
            for each in self._copies.get(entry, ()):
                view = each.view()
                if view is None or each.checksum == (checksum := _checksum(view)):
                    continue
                each.checksum = checksum
                if not each.is_current:
                    raise RuntimeError(
                        f"an op wrote to an old copy of {entry.key!r}, which is compressed or "
                        "offloaded; use set_data, or read the attribute again before the op"
                    )
                view.write(ms.Tensor.asnumpy(view))
                each.is_current = True

    def take_over(self, earlier: Copies, views: Mapping[str, StateView]) -> None:
        """Keep watching the copies that users hold of an earlier Engine's state."""
        earlier.forget()
        for entry, copies in earlier._copies.items():
            view = views[entry.key]
            self._copies[view.entry] = copies
            for each in copies:
                if (copy := each.view()) is not None:
                    copy.entry, copy.counts, copy.copies = view.entry, view.counts, self

    def outdate(self, entry: StateEntry) -> None:
        for each in self._copies.get(entry, ()):
            each.is_current = False
            self._tuples.pop(entry.attribute, None)

    def forget(self) -> None:
        """Take note that all state is about to change."""
        self._tuples, self._held = {}, []
        alive = {
            entry: [c for c in all_ if c.view() is not None] for entry, all_ in self._copies.items()
        }
        self._copies = {entry: copies for entry, copies in alive.items() if copies}
        for each in (each for copies in self._copies.values() for each in copies):
            each.is_current = False

    def before_a_step(self) -> None:
        if self._copies:
            self.write_back()
            self.forget()
