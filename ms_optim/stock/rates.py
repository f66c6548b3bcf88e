"""An optimizer's settings as functions of the step, in the forms that stock scripts expect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mindspore as ms
from mindspore import nn, ops
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from ms_optim._mindspore import call_eagerly
from ms_optim.backends.generated import EagerCell
from ms_optim.backends.primitive.step import cell_of
from ms_optim.engine.engine import Engine
from ms_optim.language import nodes
from ms_optim.language.nodes import Node


class Evaluated(EagerCell):
    """Evaluates some settings at a step, each as a new float32 scalar, in a graph too."""

    def __init__(self, engine: Engine, settings: Sequence[Node]) -> None:
        used = set(nodes.walk(settings))
        fed = {cell: slot for cell, slot in engine.program.fed.items() if nodes.load(slot) in used}
        held = {each.slot: engine.scalars[each.slot.name] for each in engine.program.scalars}
        [step] = [slot for slot in held if slot.name == "global_step"]
        super().__init__(body=cell_of(settings, held, [step, *fed.values()]), fed=tuple(fed))

    def construct(self, step: ms.Tensor) -> tuple[ms.Tensor, ...]:
        given: tuple[ms.Tensor, ...] = (step,)
        for cell in self.fed:
            given += (cell(step),)
        return self.body(given, ())


SET_RATE_SCALE = (
    "read get_lr(), and to change the rates set rate_scale or use "
    "ms_optim.schedules.ReduceOnPlateau"
)


class _NotOneNumber:
    """Tells the user of `LearningRateScheduler`, which first calls `asnumpy()`, what to do."""

    def __getattr__(self, name: str) -> Any:
        if name == "asnumpy":
            raise AttributeError(
                f"with a schedule or group rates, learning_rate is not one number; {SET_RATE_SCALE}"
            )
        return getattr(super(), "__getattr__", self.__getattribute__)(name)


class GroupRates(_NotOneNumber, ms.ParameterTuple):
    """The optimizer's `learning_rate` where groups have numbers of their own."""

    def __new__(cls, rates: Sequence[ms.Parameter]) -> GroupRates:
        return tuple.__new__(cls, rates)


class GroupSchedules(_NotOneNumber, nn.CellList):
    """The optimizer's `learning_rate` where groups have their own, and one is a schedule."""


class ScaledRates(EagerCell):
    """Multiplies rates by `rate_scale`.

    While that is 1, Python gets the Parameters themselves: scripts assign to `get_lr()`'s result.
    """

    def __init__(self, scale: ms.Parameter) -> None:
        super().__init__(scale=scale)

    def construct(self, rates: ms.Tensor | tuple[ms.Tensor, ...]) -> object:
        scale = ops.cast(self.scale, ms.float32)
        return (
            tuple([each * scale for each in rates]) if isinstance(rates, tuple) else rates * scale
        )

    def __call__(self, rates: ms.Tensor | tuple[ms.Tensor, ...]) -> object:
        return rates if self.scale.asnumpy() == 1 else self.construct(rates)


class SettingCell(_NotOneNumber, LearningRateSchedule):
    """Gives one setting at a step. As in the stock Cells, `learning_rate` is its number or list."""

    def __init__(self, evaluated: Evaluated, held: ms.Parameter | None, is_scalar: bool) -> None:
        super().__init__()
        self.__dict__.update(evaluated=evaluated, learning_rate=held, is_scalar=is_scalar)

    def construct(self, global_step: ms.Tensor) -> ms.Tensor:
        value = self.evaluated(global_step)[0]
        return value if self.is_scalar else value.reshape(global_step.shape)

    def __call__(self, global_step: ms.Tensor | int) -> ms.Tensor:
        is_tensor = isinstance(global_step, ms.Tensor)
        return call_eagerly(self, global_step if is_tensor else ms.Tensor(global_step, ms.int32))

    def __deepcopy__(self, memo: object) -> SettingCell:
        """Return a Cell that goes on reading the optimizer, and so can share a graph with it."""
        return SettingCell(self.evaluated, self.learning_rate, self.is_scalar)
