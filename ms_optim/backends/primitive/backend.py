"""Runs a program with MindSpore's own ops, on any device. Tensors of one shape go together."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim.backends import memory, transfer
from ms_optim.backends.base import Backend
from ms_optim.backends.calls import Temporaries, emit_calls
from ms_optim.backends.generated import EagerCell, Source
from ms_optim.backends.gradients import Checked
from ms_optim.backends.layout import Bucket, Layout, has_room
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.bucket import BucketColumns, PieceElements
from ms_optim.backends.primitive.eager import EagerStep
from ms_optim.backends.primitive.matched import MatchedElements, StockCall, stock_calls
from ms_optim.backends.primitive.settled import Settled
from ms_optim.backends.primitive.step import OpsRenderer, StepOps
from ms_optim.compiler.passes import Timetable, Work, arrange
from ms_optim.compiler.program import Program
from ms_optim.compiler.specialize import specialized

_assert = ops.Assert()
# Below these sizes, tensors of one shape are stacked: copies cost less than an op for each.
_ALONE_FOR_SINGLE_OPS, _ALONE_AMONG_MANY, _ALONE_AMONG_FEW = 1 << 16, 1 << 14, 64
_MANY_TENSORS = 512  # The time to compile an op for each grows faster than their number.


def _alone_for_a_stock_op(program: Program) -> int:
    if not devices.current().is_host:
        return 0
    return _ALONE_AMONG_MANY if len(program.members) >= _MANY_TENSORS else _ALONE_AMONG_FEW


def _stacks(pieces: Sequence[Bucket], alone_from: int) -> list[list[Bucket]]:
    """Small tensors that lie alone for a stock op go together where it cannot be used."""
    stacks: list[list[Bucket]] = []
    filling: dict[object, list[Bucket]] = {}
    for piece in (each for each in pieces if each.elements):
        if not piece.is_alone or piece.elements >= alone_from:
            stacks.append([piece])
        elif (stack := filling.get(piece.first.form)) and has_room(len(stack), piece.first):
            stack.append(piece)
        else:
            stacks.append([piece])
            filling[piece.first.form] = stacks[-1]
    return stacks


class _Dense(OpsRenderer):
    def __init__(
        self,
        program: Program,
        layout: Layout,
        weights: Sequence[ms.Parameter],
        scalars: Sequence[ms.Parameter],
        calls: Mapping[int, StockCall] | None,
    ) -> None:
        """With `calls`, which are by member, the step is for a gradient of every tensor."""
        source = Source()
        held = {each.slot: source.ref(scalar) for each, scalar in zip(program.scalars, scalars)}
        step, self.layout = StepOps(source, program, held, after="present"), layout
        self.temporaries: Temporaries = {}
        columns, elements, found = [], [], calls or {}
        for bucket in layout.buckets:
            alone_from = 0 if found.keys() & bucket.members else _ALONE_FOR_SINGLE_OPS
            stacks = _stacks(bucket.pieces or [bucket], alone_from)
            alone = {first.members[0] for first, *rest in stacks if first.is_alone and not rest}
            own = BucketColumns(step, bucket, list(alone), self.temporaries)
            columns.append((bucket.kernel, own))
            elements += [
                (
                    bucket.kernel,
                    MatchedElements(own, stack[0], weights, call)
                    if stack[0].is_alone and (call := found.get(stack[0].members[0]))
                    else PieceElements(own, stack, weights, all_present=calls is not None),
                )
                for stack in stacks
            ]
        # Largest first, so that MindSpore's pool fits later temporaries into the same memory.
        super().__init__(step, columns, sorted(elements, key=lambda each: -each[1].size))

    def call(self, time: int, works: Mapping[int, Work]) -> None:
        emit_calls(self.step.source, self.layout, works, self.temporaries, self.step.program)


def _planned(program: Program) -> tuple[Program, Timetable, dict[int, StockCall]]:
    """Plan the step for a gradient of every tensor."""
    complete = specialized(program, all_present=True)
    timetable = arrange(complete)
    return complete, timetable, stock_calls(complete, timetable)


class PrimitiveBackend(Backend):
    """It has two steps: one for a gradient of every tensor, and a slower one that takes a mask."""

    name = "primitive"
    needs_shapes = can_be_exported = True

    def __init__(
        self,
        program: Program,
        weights: Sequence[ms.Parameter],
        scalars: Sequence[ms.Parameter],
        layout: Layout | None = None,
    ) -> None:
        _refuse_missing_kernels(weights)
        settled = Settled.of(program, scalars)
        complete, timetable, calls = _planned(settled.program())
        matched = {program.members[index].kernel for index in calls}
        alone_from = [
            _alone_for_a_stock_op(program) if kernel in matched else _ALONE_FOR_SINGLE_OPS
            for kernel in range(len(program.kernels))
        ]
        layout = layout or Layout(program, alone_from)
        super().__init__(program, weights, layout)
        self.__dict__.update(
            step=_Dense(complete, layout, weights, scalars, calls).cell(timetable),
            stand_ins=self.checker.weights,
            may_run=memory.buffer(np.ones(1, np.int32)),
            can_refuse=devices.current().has_assert,
            _settled=settled,
            _scalars=scalars,
            _graphs={},
            _presence=functools.lru_cache(8)(lambda present: op.presence(present, len(present))),
        )
        self.enable_tuple_broaden = True

    @functools.cached_property
    def masked_step(self) -> EagerCell:
        """Most runs never need it."""
        program = specialized(self._settled.program(), all_present=False)
        renderer = _Dense(program, self.layout, self.checker.weights, self._scalars, None)
        return renderer.cell(arrange(program))

    def settled_numbers(self) -> Mapping[str, float]:
        if (settled := self._settled.updated()) is not self._settled:
            complete, timetable, calls = _planned(settled.program())
            renderer = _Dense(complete, self.layout, self.checker.weights, self._scalars, calls)
            step = renderer.cell(timetable)
            self.__dict__.pop("masked_step", None)
            self.__dict__.update(step=step, _graphs={}, _settled=settled)
        return settled.values

    def body(self, gradients: tuple[ms.Tensor, ...], present: tuple[bool, ...]) -> ms.Tensor:
        mask = op.presence(present, len(gradients))
        if self.can_refuse:
            mask = ops.depend(mask, _assert(self.may_run > 0, (self.may_run,)))
        if present:
            return self.masked_step(gradients, mask)
        if not op.has_parameters(op.type_of(gradients)):
            return self.step(gradients, mask)
        # A graph copies a Parameter that is read both before and after a write. So a gradient that
        # is one of the weights keeps its old value, and no other is copied.
        done = self.step(op.values_after(mask, gradients), mask)
        return ops.depend(done, op.values_after(done, gradients))

    def refuse_graphs(self, reason: str | None) -> None:
        transfer.write(self.may_run, reason is None)

    def run_eagerly(self, gradients: Checked) -> None:
        present = tuple(gradient is not None for gradient in gradients)
        name = "step" if all(present) else "masked_step"
        if name not in self._graphs:
            scalars = [each for each in self._scalars if each.name not in self._settled.values]
            self._graphs[name] = EagerStep(getattr(self, name), self.checker, scalars)
        self._graphs[name](gradients, self._presence(present))


def _refuse_missing_kernels(weights: Sequence[ms.Parameter]) -> None:
    for weight in weights:
        if weight.dtype == ms.bfloat16 and not devices.current().has_bfloat16_ops:
            raise TypeError(
                f"no op of MindSpore's can read {weight.name!r}, since it has no bfloat16 "
                f'kernels on {devices.current().name}; use backend="fused"'
            )
