"""One call of an optimizer, as Cells: `construct` is its form in a graph, `__call__` in Python."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import mindspore as ms
from mindspore import ops

from ms_optim import devices
from ms_optim.backends.base import Backend
from ms_optim.backends.generated import EagerCell
from ms_optim.backends.gradients import WhileCompiling

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine


class Exchanged(tuple[ms.Tensor | None, ...]):
    """Gradients from an `Exchange`. The ranks have been compared, and these may differ."""


class GuardedStep(EagerCell):
    """Runs the Engine's checks, in each call from Python and once for each graph, and then steps.

    A graph that exists runs no Python, so it is stopped through `Engine.refuse_graphs`.
    """

    inner: EagerCell
    stand_in: GuardedStep  # In a graph that is exported.
    _engine: Engine

    def __init__(self, engine: Engine, inner: EagerCell) -> None:
        weak = weakref.ref(engine)  # MindSpore may keep a primitive for good.

        def before_a_graph(*_: object) -> bool:
            alive = weak()
            assert alive is not None
            alive.before_a_step()
            other = alive.check_graph(alive)
            alive.step.__dict__["stand_in"] = None if other is None else other.step
            return other is None

        super().__init__(
            inner=inner,
            compiles_itself=WhileCompiling(before_a_graph),
            step=engine.scalars["global_step"],
            _engine=engine,
        )

    def construct(self, gradients: Sequence[ms.Tensor | None]) -> ms.Tensor:
        if self.compiles_itself(self.step):
            return self.inner(gradients)
        return self.stand_in(gradients)

    def __call__(self, gradients: object) -> ms.Tensor:
        self._engine.before_a_step()
        if not isinstance(gradients, Exchanged):
            self._engine.agreement.before_a_step(gradients)
            self._engine.settle_window()
        return self.inner(gradients)


class _ByWindow(EagerCell):
    """The whole step for a window's last call, and a cheaper one for the others."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(
            update=engine.backend,
            accumulate=engine.accumulator,
            calls=engine.scalars["accumulated_calls"],
            last=engine.request.options["accumulate"] - 1,
        )

    def construct(self, gradients: Sequence[ms.Tensor | None]) -> ms.Tensor:
        if self.calls < self.last:
            return self.accumulate(gradients)
        return self.update(gradients)

    def __call__(self, gradients: object) -> None:
        (self.accumulate if self.calls.asnumpy() < self.last else self.update)(gradients)


class DenseStep(EagerCell):
    """Evaluates stock schedules, runs the backend, and says whether it updated."""

    backend: Backend | _ByWindow

    def __init__(self, engine: Engine) -> None:
        scalars = engine.scalars
        super().__init__(
            backend=engine.backend if engine.accumulator is None else _ByWindow(engine),
            step=scalars["global_step"],
            schedules=tuple(engine.program.fed),
            values=tuple(scalars[slot.name] for slot in engine.program.fed.values()),
            applied=scalars.get("applied"),
            answers=(ms.Tensor(False), ms.Tensor(True)),
            _zero=ms.Tensor(0, ms.int32),  # Kept, or each step would upload one.
            _on_cpu=devices.current().is_host,
        )

    def construct(self, gradients: Sequence[ms.Tensor | None]) -> ms.Tensor:
        self.evaluate_schedules()
        done = self.backend(gradients)
        if self.applied is None:
            return ops.depend(self.answers[1], done)
        return ops.depend(self.applied, done) > 0

    def __call__(self, gradients: object) -> ms.Tensor:
        return self.run(self.backend, gradients)

    def run(self, backend: Backend | _ByWindow, gradients: object) -> ms.Tensor:
        self.evaluate_schedules()
        backend(gradients)
        if self.applied is None:
            return self.answers[1]
        if self._on_cpu:  # An op would wake MindSpore's threads for a number that is already here.
            return self.answers[int(self.applied.asnumpy())]
        return ops.greater(self.applied, self._zero)

    def evaluate_schedules(self) -> None:
        for index in range(len(self.schedules)):  # MindSpore 2.7 loses a Cell in a nested tuple.
            value = ops.cast(self.schedules[index](self.step), ms.float32)
            ops.assign(self.values[index], value.reshape(()))
