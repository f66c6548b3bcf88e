"""An optimizer's settings as functions of the step, in the forms that stock scripts expect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

import mindspore as ms
import numpy as np
from mindspore.nn.learning_rate_schedule import LearningRateSchedule

from ms_optim._mindspore import call_eagerly
from ms_optim.backends.generated import EagerCell
from ms_optim.backends.primitive.step import cell_of
from ms_optim.engine.built import Built
from ms_optim.language import nodes
from ms_optim.language.nodes import Node
from ms_optim.state.windows import SpecialParameter


class Evaluated(EagerCell):
    """`evaluated(step)` gives a new float32 scalar for each of some settings, in a graph too."""

    def __init__(self, built: Built, settings: Sequence[Node]) -> None:
        used = set(nodes.walk(settings))
        fed = {cell: slot for cell, slot in built.program.fed.items() if nodes.load(slot) in used}
        held = {each.slot: built.scalars[each.slot.name] for each in built.program.scalars}
        [step] = [slot for slot in held if slot.name == "global_step"]
        super().__init__(body=cell_of(settings, held, [step, *fed.values()]), fed=tuple(fed))

    def construct(self, step: ms.Tensor) -> tuple[ms.Tensor, ...]:
        given: tuple[ms.Tensor, ...] = (step,)
        for cell in self.fed:
            given += (cell(step),)
        return self.body(given, ())


class SettingCell(LearningRateSchedule):
    """One setting at a step. As in the stock Cells, `learning_rate` is its number or its list."""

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
        """It goes on reading the optimizer, and so can stand in one graph with it."""
        return SettingCell(self.evaluated, self.learning_rate, self.is_scalar)


class _Rates(Protocol):
    @property
    def is_group_lr(self) -> bool: ...

    @property
    def rate_cell(self) -> SettingCell: ...

    @property
    def group_lr(self) -> list[ms.Parameter | ms.nn.Cell]: ...


class Rate(SpecialParameter):
    """`opt.learning_rate`: one number to read and set, that can also be called and indexed."""

    rates: _Rates

    def __call__(self, global_step: ms.Tensor | int) -> ms.Tensor:
        return self.rates.rate_cell(global_step)

    def __getitem__(self, index: object) -> ms.Tensor | ms.nn.Cell:
        if self.rates.is_group_lr and isinstance(index, (int, slice)):
            return self.rates.group_lr[index]
        return ms.Tensor.__getitem__(self, index)

    def __iter__(self) -> Iterator[ms.Tensor | ms.nn.Cell]:
        return (self[index] for index in range(len(self)))

    def __len__(self) -> int:
        return len(self.rates.group_lr) if self.rates.is_group_lr else ms.Tensor.__len__(self)

    @property
    def learning_rate(self) -> ms.Parameter | None:
        return self.rates.rate_cell.learning_rate


class Decay(float):
    """`opt.weight_decay`: the number as it was given, that also reads as the stock one does."""

    def asnumpy(self) -> np.ndarray:
        return np.array(self, np.float32)

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)


class GroupDecay(Decay):
    each: tuple[ms.Tensor | ms.nn.Cell, ...]  # One for each parameter.

    def __getitem__(self, index: int) -> ms.Tensor | ms.nn.Cell:
        return self.each[index]

    def __iter__(self) -> Iterator[ms.Tensor | ms.nn.Cell]:
        return iter(self.each)

    def __len__(self) -> int:
        return len(self.each)
