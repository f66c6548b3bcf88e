"""Runs a program with MindSpore's own ops, on any device. Tensors of one shape go together."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Mapping, Sequence

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim._mindspore import address_of, without_gradients
from ms_optim.backends import memory, transfer
from ms_optim.backends.base import Backend
from ms_optim.backends.calls import Temporaries, emit_calls
from ms_optim.backends.generated import EagerCell, OwnGraph, Source
from ms_optim.backends.gradients import Checked
from ms_optim.backends.layout import Bucket, Layout, has_room
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.bucket import BucketColumns, PieceElements
from ms_optim.backends.primitive.matched import MatchedElements, StockCall
from ms_optim.backends.primitive.matching import find_match
from ms_optim.backends.primitive.step import OpsRenderer, StepOps
from ms_optim.backends.primitive.stock_ops import stock_ops_of
from ms_optim.compiler.passes import Tick, Timetable, Work, arrange, tick_of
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


def _stock_calls(program: Program, timetable: Timetable) -> dict[int, StockCall]:
    """By kernel, where the last pass is one of MindSpore's optimizer ops."""
    calls = {}
    for index, (kernel, works) in enumerate(zip(program.kernels, timetable.kernels)):
        last = max((time for time in works if tick_of(time) is Tick.ELEMENT), default=None)
        if last is None or kernel.whole_tensors:
            continue
        if match := find_match(works[last], stock_ops_of(devices.current())):
            calls[index] = StockCall(match, last)
    return calls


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
        """With `calls`, the step is for a gradient of every tensor."""
        source = Source()
        held = {each.slot: source.ref(scalar) for each, scalar in zip(program.scalars, scalars)}
        step, self.layout = StepOps(source, program, held, after="present"), layout
        self.temporaries: Temporaries = {}
        columns, elements = [], []
        for bucket in layout.buckets:
            call = (calls or {}).get(bucket.kernel)
            stacks = _stacks(bucket.pieces or [bucket], 0 if call else _ALONE_FOR_SINGLE_OPS)
            alone = {first.members[0] for first, *rest in stacks if first.is_alone and not rest}
            own = BucketColumns(step, bucket, list(alone), self.temporaries)
            columns.append((bucket.kernel, own))
            elements += [
                (
                    bucket.kernel,
                    MatchedElements(own, stack[0], weights, call)
                    if call and stack[0].is_alone
                    else PieceElements(own, stack, weights, all_present=calls is not None),
                )
                for stack in stacks
            ]
        super().__init__(step, columns, elements)

    def call(self, works: Mapping[int, Work]) -> None:
        emit_calls(self.step.source, self.layout, works, self.temporaries, self.step.program)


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
        complete = specialized(program, all_present=True)
        timetable = arrange(complete)
        calls = _stock_calls(complete, timetable)
        alone_from = [
            _alone_for_a_stock_op(program) if kernel in calls else _ALONE_FOR_SINGLE_OPS
            for kernel in range(len(program.kernels))
        ]
        layout = layout or Layout(program, alone_from)
        super().__init__(program, weights, layout)
        step = _Dense(complete, layout, weights, scalars, calls).cell(timetable)
        self.__dict__.update(
            step=step,
            stand_ins=self.checker.weights,
            may_run=memory.buffer(np.ones(1, np.int32)),
            can_refuse=devices.current().has_assert,
            _parts=(program, scalars),
            _graphs={},
            _presence=functools.lru_cache(8)(lambda present: op.presence(present, len(present))),
        )
        self.enable_tuple_broaden = True

    @functools.cached_property
    def masked_step(self) -> EagerCell:
        """Most runs never need it."""
        program, scalars = self._parts
        program = specialized(program, all_present=False)
        renderer = _Dense(program, self.layout, self.checker.weights, scalars, None)
        return renderer.cell(arrange(program))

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
        filled = tuple(
            _zeros_like(weight) if gradient is None else _plain(gradient)
            for weight, gradient in zip(self.stand_ins, _apart_from(self.stand_ins, gradients))
        )
        name = "step" if all(present) else "masked_step"
        if name not in self._graphs:
            self._graphs[name] = OwnGraph(getattr(self, name))
        with without_gradients():
            self._graphs[name](filled, self._presence(present))


def _apart_from(weights: Sequence[ms.Tensor], gradients: Checked) -> Checked:
    """With copies of those that lie in a weight, which an earlier op of the step may update."""
    spans = sorted((address_of(each), each.nbytes) for each in weights if each.size)

    def is_in_a_weight(gradient: ms.Tensor) -> bool:
        address = address_of(gradient)
        start, size = spans[bisect.bisect(spans, (address, math.inf)) - 1]
        return 0 < start <= address < start + size

    return [
        ms.Tensor.from_numpy(each.asnumpy().copy())
        if each is not None and each.size and is_in_a_weight(each)
        else each
        for each in gradients
    ]


def _zeros_like(weight: ms.Parameter) -> ms.Tensor:
    return ms.Tensor.from_numpy(memory.zeros(weight.shape, memory.DTYPE_NAMES[weight.dtype]))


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
