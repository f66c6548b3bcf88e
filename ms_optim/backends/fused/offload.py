"""A step for weights on a GPU whose state lies on the host, where the CPU's kernel updates them.

The tensors go in turns: while the CPU works on one turn's, the others' copies go on. Weights come
down in each step too, since the user may have set them.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Sequence

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim._mindspore import address_of, without_gradients
from ms_optim.backends import cuda, memory
from ms_optim.backends.base import Backend
from ms_optim.backends.fused import library, tables
from ms_optim.backends.fused.backend import source_of
from ms_optim.backends.fused.emit import Code
from ms_optim.backends.fused.launch import KINDS, PythonLaunch, no_gradient
from ms_optim.backends.fused.launcher import Buffer, words
from ms_optim.backends.gradients import Checked
from ms_optim.backends.layout import Layout
from ms_optim.compiler.program import Program
from ms_optim.compiler.turns import LAST_TURN, TURNS, needs_all_gradients

_ALIGNMENT = 64


def _bytes(buffer: Buffer) -> int:
    return math.prod(buffer.shape) * memory.numpy_dtype(buffer.dtype).itemsize


class _HostStep:
    """Its inputs are the scalars, the weights and the gradients. Each has a twin on the host."""

    def __init__(
        self,
        program: Program,
        layout: Layout,
        weights: Sequence[ms.Parameter],
        scalars: Sequence[ms.Parameter],
    ) -> None:
        code = Code(program)
        if code.segments[0].calls:
            raise ValueError(
                "offload=True cannot serve a rule that works on whole matrices, as SOAP "
                "does, since MindSpore's ops for that run on the GPU; "
                "leave offload out, or give such parameters an optimizer of their own"
            )
        self._kernel = library.for_cpu(source_of(code, devices.CPU)).Segment0
        shared = tables.shared(program, code)
        self._buffers = tables.inputs(code.segments[0], program, code, layout, shared, scalars)[0]
        self._chunks = ctypes.c_int64(shared[0].shape[0])
        sizes = [each.nbytes for each in (*scalars, *weights)]
        sizes += [each.size * max(each.itemsize, 4) for each in weights]
        starts = list(itertools.accumulate((n + -n % _ALIGNMENT for n in sizes), initial=0))
        self._pinned = cuda.pinned(starts.pop())
        self._twins = [ctypes.addressof(self._pinned) + start for start in starts]
        twin_of = dict(zip(map(id, scalars), self._twins))
        self._addresses = words(
            [twin_of.get(id(each)) or address_of(each) for each in self._buffers]
            + self._twins[len(scalars) :]
        )
        slots = [scalar.slot for scalar in program.scalars]
        self._is_last = ctypes.c_int32.from_address(self._twins[slots.index(LAST_TURN)])
        self._scalars, self._count = range(len(scalars)), len(weights)
        ends = np.cumsum([each.size for each in weights])
        turns = 1 if needs_all_gradients(program) else TURNS
        self._turn_of = np.maximum(ends - 1, 0) * turns // max(ends[-1], 1)
        self._events = [cuda.Event() for _ in range(turns)]

    def run(self, inputs: list[Buffer], stream: int | None) -> None:
        def download(index: int) -> None:
            cuda.queue_copy(
                self._twins[index], inputs[index].address, _bytes(inputs[index]), stream
            )

        def upload(index: int) -> None:
            cuda.queue_copy(
                inputs[index].address, self._twins[index], _bytes(inputs[index]), stream
            )

        weight, gradient = len(self._scalars), len(self._scalars) + self._count
        kinds = np.array(
            [KINDS.get(memory.DTYPES[each.dtype], 0) for each in inputs[gradient:-1]], np.int8
        )
        turn_of = np.where(kinds, self._turn_of, len(self._events) - 1)
        turns = [np.flatnonzero(turn_of == turn).tolist() for turn in np.unique(turn_of)]
        for index in self._scalars:
            download(index)
        for members, event in zip(turns, self._events):
            for member in members:
                download(weight + member)
                if kinds[member]:
                    download(gradient + member)
            event.queue(stream)
        self._events[0].wait()
        ends_the_step = self._is_last.value
        for members, event in zip(turns, self._events):
            event.wait()
            self._is_last.value = ends_the_step if members is turns[-1] else 0
            all_kinds = np.zeros(len(self._addresses), np.int8)
            all_kinds[-self._count :][members] = kinds[members]
            self._kernel(self._addresses, all_kinds.tobytes(), self._chunks)
            for member in members:
                upload(weight + member)
        for index in self._scalars:
            upload(index)


class OffloadedBackend(Backend):
    name = "fused"
    is_one_call = False

    def __init__(
        self, program: Program, weights: Sequence[ms.Parameter], scalars: Sequence[ms.Parameter]
    ) -> None:
        if not devices.current().is_cuda:
            raise ValueError(f"offload=True needs a GPU, not {devices.current().name}")
        super().__init__(program, weights, Layout(program, stays_on_host=True))
        step = _HostStep(program, self.layout, weights, scalars)
        self.__dict__.update(
            launch=PythonLaunch(step.run, (*scalars, *weights)),
            stand_ins=(no_gradient(),) * len(weights),
        )

    def body(self, gradients: tuple[ms.Tensor, ...], present: tuple[bool, ...]) -> ms.Tensor:
        return self.launch(*gradients)

    def run_eagerly(self, gradients: Checked) -> None:
        with without_gradients():
            self.launch(*(self.stand_ins[0] if each is None else each for each in gradients))

    def refuse_graphs(self, reason: str | None) -> None:
        self.launch.plan.refuse_graphs(reason)
