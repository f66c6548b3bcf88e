"""Runs a program with MindSpore's own ops, on any device. Tensors of one shape go together."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim._mindspore import without_gradients
from ms_optim.backends import memory, transfer
from ms_optim.backends.base import Backend
from ms_optim.backends.calls import Temporaries, emit_calls
from ms_optim.backends.generated import OwnGraph, Source
from ms_optim.backends.gradients import Checked
from ms_optim.backends.layout import Layout
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.bucket import BucketOps
from ms_optim.backends.primitive.step import OpsRenderer, StepOps
from ms_optim.compiler.passes import Work
from ms_optim.compiler.program import Program

_assert = ops.Assert()


class _Dense(OpsRenderer):
    def __init__(
        self,
        program: Program,
        layout: Layout,
        weights: Sequence[ms.Parameter],
        scalars: Sequence[ms.Parameter],
    ) -> None:
        source = Source()
        held = {each.slot: source.ref(scalar) for each, scalar in zip(program.scalars, scalars)}
        step, self.layout = StepOps(source, program, held), layout
        self.temporaries: Temporaries = {}
        stacks = [
            (bucket.kernel, BucketOps(step, bucket, weights, self.temporaries), bucket.elements)
            for bucket in layout.buckets
        ]
        super().__init__(step, stacks)

    def call(self, works: Mapping[int, Work]) -> None:
        emit_calls(self.step.source, self.layout, works, self.temporaries, self.step.program.ranks)


class PrimitiveBackend(Backend):
    name = "primitive"
    needs_shapes = True

    def __init__(
        self, program: Program, weights: Sequence[ms.Parameter], scalars: Sequence[ms.Parameter]
    ) -> None:
        _refuse_missing_kernels(weights)
        super().__init__(program, weights, Layout(program, for_ops=True))
        step = _Dense(program, self.layout, weights, scalars).cell()
        self.__dict__.update(
            step=step,
            stand_ins=self.checker.weights,
            is_current=memory.buffer(np.ones(1, np.int32)),
            checks_currency=devices.current().has_assert,
            _alone=OwnGraph(step),
            _presence=functools.lru_cache(8)(lambda present: op.presence(present, len(present))),
        )
        self.enable_tuple_broaden = True

    def body(self, gradients: tuple[ms.Tensor, ...], present: tuple[bool, ...]) -> ms.Tensor:
        mask = op.presence(present, len(gradients))
        if self.checks_currency:
            mask = ops.depend(mask, _assert(self.is_current > 0, (self.is_current,)))
        return self.step(gradients, mask)

    def retire(self) -> None:
        transfer.write(self.is_current, 0)

    def run_eagerly(self, gradients: Checked) -> None:
        present = tuple(gradient is not None for gradient in gradients)
        filled = tuple(
            memory.tensor_of(np.zeros(weight.shape, np.float32), memory.DTYPE_NAMES[weight.dtype])
            if gradient is None
            else _plain(gradient)
            for weight, gradient in zip(self.stand_ins, gradients)
        )
        with without_gradients():
            self._alone(filled, self._presence(present))


def _plain(gradient: ms.Tensor) -> ms.Tensor:
    """A graph is compiled anew for each Parameter that it is given."""
    return ms.Tensor(gradient) if isinstance(gradient, ms.Parameter) else gradient


def _refuse_missing_kernels(weights: Sequence[ms.Parameter]) -> None:
    for weight in weights:
        if weight.dtype == ms.bfloat16 and not devices.current().has_bfloat16_ops:
            raise TypeError(
                f"no op of MindSpore's can read {weight.name!r}, since it has no bfloat16 "
                f'kernels on {devices.current().name}; use backend="fused"'
            )
