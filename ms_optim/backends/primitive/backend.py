"""Runs a program with MindSpore's own ops, on any device. Tensors of one shape go together."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import numpy as np

from ms_optim._mindspore import without_gradients
from ms_optim.backends import memory
from ms_optim.backends.base import Backend
from ms_optim.backends.generated import OwnGraph
from ms_optim.backends.gradients import Checked
from ms_optim.backends.layout import Layout
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.step import StepWriter
from ms_optim.backends.program import Program


class PrimitiveBackend(Backend):
    name = "primitive"

    def __init__(self, program: Program) -> None:
        _refuse_missing_kernels(program)
        super().__init__(program, Layout(program, stack_all=True))
        step = StepWriter(program, self.layout).write()
        self.__dict__.update(step=step, _alone=OwnGraph(step), stand_ins=self.checker.weights)
        self.enable_tuple_broaden = True

    def body(self, gradients: tuple[ms.Tensor, ...], present: tuple[bool, ...]) -> ms.Tensor:
        return self.step(gradients, op.presence(present, len(gradients)))

    def run_eagerly(self, gradients: Checked) -> Any:
        present = tuple(gradient is not None for gradient in gradients)
        filled = tuple(
            memory.tensor_of(np.zeros(weight.shape, np.float32), memory.DTYPE_NAMES[weight.dtype])
            if gradient is None
            else _plain(gradient)
            for weight, gradient in zip(self.stand_ins, gradients)
        )
        with without_gradients():
            return self._alone(filled, op.presence(present, len(present)))


def _plain(gradient: ms.Tensor) -> ms.Tensor:
    """A graph is compiled anew for each Parameter that it is given."""
    return ms.Tensor(gradient) if isinstance(gradient, ms.Parameter) else gradient


def _refuse_missing_kernels(program: Program) -> None:
    dtypes = {store.slot.dtype for kernel in program.kernels for store in kernel.stores}
    if "bfloat16" in dtypes and memory.device_target() == "GPU":
        raise TypeError('MindSpore has no bfloat16 kernels on GPU; use backend="fused"')
