"""One call of an optimizer: evaluate stock schedules, run the backend, say what happened."""

from __future__ import annotations

from collections.abc import Sequence

import mindspore as ms
from mindspore import ops

from ms_optim import devices
from ms_optim.backends.generated import EagerCell
from ms_optim.engine.built import Built


class _ByWindow(EagerCell):
    """The whole step for a window's last call, and a cheaper one for the others."""

    def __init__(self, built: Built) -> None:
        super().__init__(
            update=built.backend,
            accumulate=built.accumulator,
            calls=built.scalars["accumulated_calls"],
            last=built.request.options["accumulate"] - 1,
        )

    def construct(self, gradients: Sequence[ms.Tensor | None]) -> ms.Tensor:
        if self.calls < self.last:
            return self.accumulate(gradients)
        return self.update(gradients)

    def __call__(self, gradients: object) -> None:
        (self.accumulate if self.calls.asnumpy() < self.last else self.update)(gradients)


class Runner(EagerCell):
    def __init__(self, built: Built) -> None:
        scalars = built.scalars
        super().__init__(
            backend=built.backend if built.accumulator is None else _ByWindow(built),
            step=scalars["global_step"],
            schedules=tuple(built.program.fed),
            values=tuple(scalars[slot.name] for slot in built.program.fed.values()),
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
        self.evaluate_schedules()
        self.backend(gradients)
        if self.applied is None:
            return self.answers[1]
        if self._on_cpu:  # An op would wake MindSpore's threads for a number that is already here.
            return self.answers[int(self.applied.asnumpy())]
        return ops.greater(self.applied, self._zero)

    def evaluate_schedules(self) -> None:
        for index in range(len(self.schedules)):  # MindSpore 2.7 loses a Cell in a nested tuple.
            value = ops.cast(self.schedules[index](self.step), ms.float32)
            ops.assign(self.values[index], value.reshape(()))
