"""How `TrainStep` sends gradients when an AllReduce of each, in every call, would be wasteful.

Within a window of accumulation each rank keeps its own sums, and sends them in the last call.
Whatever else reads the window first has it `settle`d: the ranks' sums are reduced into the state.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import mindspore as ms
from mindspore import ops

from ms_optim import devices
from ms_optim.backends.layout import Region
from ms_optim.compiler.step import window_states
from ms_optim.engine.ranks.owners import ToOwners
from ms_optim.engine.ranks.step import Shares
from ms_optim.engine.step import Exchanged
from ms_optim.state.entries import StateEntry

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine

Gradients = list[ms.Tensor | None]
Reducer = Callable[[tuple[ms.Tensor, ...]], Sequence[ms.Tensor]]


class Exchange(ABC):
    """One call is `begin`, perhaps `take` for some gradients, and `finish`.

    It outlasts an Engine, whose parameters a rebuild keeps.
    """

    takes_early = False  # It can `take` gradients during the backward pass.

    def __init__(self, ranks: int, is_mean: bool) -> None:
        self._factor = 1 / ranks if is_mean else 1.0  # From the ranks' sum to the gradient.
        self._local: set[int] = set()  # The parameters of which this rank has sums of its own.

    @property
    def is_local(self) -> bool:
        return bool(self._local)

    def begin(self, engine: Engine) -> list[int]:
        """Start a call, and return the positions whose gradients it wants."""
        trained = [at for at, each in enumerate(engine.weights) if each.requires_grad]
        self._trained = engine.in_network_order(trained)[::-1]
        self._closes = engine.accumulated_calls + 1 >= engine.request.options["accumulate"]
        if not self._local.issubset(trained):  # Frozen within the window, whose update they share.
            self.settle(engine)
        return self._trained

    def take(self, position: int, gradient: ms.Tensor) -> None:
        raise NotImplementedError

    @abstractmethod
    def finish(self, engine: Engine, gradients: Gradients) -> Exchanged | None:
        """Return what the optimizer is to be called with, or None if it has nothing to do.

        It empties the list as it goes, so that the gradients are freed.
        """

    @abstractmethod
    def settle(self, engine: Engine) -> None:
        """Make the window's state that of all ranks. Every rank must call it."""

    @abstractmethod
    def after_a_load(self, engine: Engine) -> None: ...


def _window(engine: Engine) -> tuple[dict[int, StateEntry], dict[int, StateEntry]]:
    """Return each parameter's sum of gradients, and its flag of having had one."""
    sums, flags = (
        {entry.position: entry for entry in engine.entries if entry.prefix == spec.prefix}
        for spec in window_states()
    )
    return sums, flags


def _loss_scale(engine: Engine) -> float:
    held = engine.scalars.get("current_loss_scale")
    return engine.request.options["loss_scale"] if held is None else float(held.asnumpy())


def _wide(gradient: ms.Tensor) -> ms.Tensor:
    return gradient if gradient.dtype == ms.float64 else ops.cast(gradient, ms.float32)


class ShardedExchange(Exchange):
    """Gives each rank its runs of the gradients. A window's own sums are whole, in float32."""

    takes_early = True

    def __init__(self, ranks: int, is_mean: bool) -> None:
        super().__init__(ranks, is_mean)
        self._sums: dict[int, ms.Tensor] = {}

    def begin(self, engine: Engine) -> list[int]:
        wanted = super().begin(engine)
        self._to_owners = ToOwners(engine.ranks, engine.runs, wanted, self._factor)
        self._due = set(wanted)
        return wanted

    def take(self, position: int, gradient: ms.Tensor) -> None:
        if position not in self._due:
            raise RuntimeError(
                "a parameter got two gradients in one backward pass, and the first has gone to "
                "its rank; use nn.TrainOneStepCell, which sends them when the pass has ended"
            )
        self._due.remove(position)
        if position in self._local:
            gradient = self._sums.pop(position) + _wide(gradient)
            self._local.remove(position)
        if self._closes:
            self._to_owners.take(position, gradient)
        else:
            self._sums[position] = _wide(gradient)
            self._local.add(position)

    def finish(self, engine: Engine, gradients: Gradients) -> Exchanged | None:
        for position in self._trained:
            if position in self._due:
                self.take(position, gradients[position])
            gradients[position] = None
        shares = self.__dict__.pop("_to_owners").shares
        if not self._closes:
            engine.count_a_call()
            return None
        nothing, members = ops.zeros(1, ms.float32), engine.backend_for_shares.checker.shapes
        return Shares(
            shares[at].reshape(shape) if at in shares else nothing if shape == (1,) else None
            for at, shape in enumerate(members)
        )

    def settle(self, engine: Engine) -> None:
        if not self._local:
            return
        order, (sums, flags) = sorted(self._local), _window(engine)
        to_owners = ToOwners(engine.ranks, engine.runs, order, self._factor / _loss_scale(engine))
        for position in order:
            to_owners.take(position, self._sums.pop(position))
            flags[position].write(1)
        self._local.clear()
        for position, share in to_owners.shares.items():
            sums[position].write_own(sums[position].read_own() + share.asnumpy())

    def after_a_load(self, engine: Engine) -> None:
        self._sums.clear()
        self._local.clear()


class WindowExchange(Exchange):
    """For whole state, whose sums are this rank's until the window closes.

    Their mean over the ranks is the true sum, so a window can be settled at any time.
    """

    def __init__(self, ranks: int, is_mean: bool, reduce: Reducer) -> None:
        super().__init__(ranks, is_mean)
        self._reduce = reduce
        self._weight = self._factor * ranks  # Of this rank's gradient in its sums.

    def finish(self, engine: Engine, gradients: Gradients) -> Exchanged | None:
        if not self._closes:
            shared = [at for at in self._trained if at not in engine.request.slices]
            self._local.update(shared)
            for at in shared if self._weight != 1 else ():
                gradients[at] = _wide(gradients[at]) * self._weight
            return Exchanged(gradients)
        sums, unit = _window(engine)[0], _loss_scale(engine) / self._weight
        for at in self._local:
            gradients[at] = _wide(gradients[at]) + _as_tensor(sums[at]) * unit
        _clear([sums[at] for at in self._local], self._local == sums.keys() - engine.idle_positions)
        self._local.clear()
        reduced = Exchanged(self._reduce(tuple(gradients)))
        gradients.clear()
        return reduced

    def settle(self, engine: Engine) -> None:
        if not self._local:
            return
        sums = _window(engine)[0]
        means = self._reduce(tuple(_as_tensor(sums[at]) for at in range(len(sums))))
        for at in self._local:
            sums[at].write(means[at].asnumpy() / self._weight)
        self._local.clear()

    def after_a_load(self, engine: Engine) -> None:
        """Each rank may have loaded sums of its own."""
        shared = set(engine.request.dense) - engine.request.slices - engine.idle_positions
        self._local = shared if engine.accumulated_calls else set()


def _region_of(entry: StateEntry) -> Region | None:
    """Return where an entry lies, if ops can use it there."""
    regions = (each for each in entry.places.values() if isinstance(each, Region))
    return next((each for each in regions if entry.is_shared and not each.stays_on_host), None)


def _as_tensor(entry: StateEntry) -> ms.Tensor:
    if (region := _region_of(entry)) is None:
        return ms.Tensor(entry.read())
    return region.buffer.reshape(-1)[region.span].reshape(entry.shape)


def _clear(entries: Sequence[StateEntry], are_all: bool) -> None:
    """Write zeros. On a device, ops do that if the entries `are_all` that their buffers hold."""
    buffers, by_ops = {}, are_all and not devices.current().is_host
    for entry in entries:
        if by_ops and (region := _region_of(entry)):
            buffers[id(region.buffer)] = region.buffer
        else:
            entry.write(0)
    for buffer in buffers.values():
        ops.assign(buffer, ops.zeros_like(buffer))
