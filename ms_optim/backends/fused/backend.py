"""Puts a fused step together: the library, its tables, and the launches and calls in order."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from itertools import groupby

import mindspore as ms

from ms_optim import devices
from ms_optim._mindspore import without_gradients
from ms_optim.backends import cuda
from ms_optim.backends.base import Backend
from ms_optim.backends.calls import Temporaries, emit_calls
from ms_optim.backends.fused import iteration, library, tables
from ms_optim.backends.fused.c_text import native_text, preamble
from ms_optim.backends.fused.emit import Code, Segment
from ms_optim.backends.fused.launch import Launch, no_gradient
from ms_optim.backends.fused.launcher import Kernels
from ms_optim.backends.generated import EagerCell, Source, sequence
from ms_optim.backends.gradients import Checked
from ms_optim.backends.layout import Layout
from ms_optim.compiler.passes import Tick, tick_of
from ms_optim.compiler.program import Program

PREFETCH_BYTES = 2048  # How far a CPU pass reads ahead.


def _stages(segment: Segment) -> list[tuple[str, list[int]]]:
    """A kernel for each pass, and one for the scalar stages between two passes."""
    runs = groupby(segment.stages, lambda time: time if tick_of(time) is Tick.ELEMENT else None)
    return [("SCALARS" if time is None else "PASS", list(times)) for time, times in runs]


def _calls(times: list[int]) -> str:
    return " ".join(f"ON_{tick_of(time).name}(stage{time})" for time in times)


def source_of(code: Code, device: devices.Device) -> str:
    sizes = {**code.sizes, "PREFETCH_BYTES": PREFETCH_BYTES, "TEAM": cuda.THREADS}
    driver: tuple[str, ...] = (
        ("cuda_chunks.h", "cuda_launch.h") if device.is_cuda else ("cpu_launch.h",)
    )
    if code.names_axes:
        driver += ("axes.h", "cuda_axes.h" if device.is_cuda else "cpu_axes.h")
    if code.iterations:
        sizes, driver = {**sizes, **iteration.SIZES}, driver + iteration.HEADERS
    lines = [*preamble(device, sizes), *map(native_text, ("call.h", *driver)), *code.functions]
    for number, segment in enumerate(code.segments):
        kernels = [f"{kind}({times[0]}, {_calls(times)})" for kind, times in _stages(segment)]
        lines.append(f"SEGMENT({number}, {' '.join(kernels)})")
    return "\n".join(lines)


class FusedBackend(Backend):
    """Runs a program as generated kernels."""

    name = "fused"
    only: Launch | None  # The step's one launch, unless it has temporaries or ops.
    body: EagerCell  # All launches and ops, in order.

    def __init__(
        self,
        program: Program,
        weights: Sequence[ms.Parameter],
        scalars: Sequence[ms.Parameter],
        layout: Layout | None = None,
    ) -> None:
        device = devices.current()
        code = Code(program, iterates=device.is_host)
        text = source_of(code, device)
        built = library.for_gpu(text) if device.is_cuda else library.for_cpu(text)
        super().__init__(program, weights, layout or Layout(program))
        stand_ins = (no_gradient(),) * len(weights)
        self.__dict__.update(text=text, built=built, launches=[], stand_ins=stand_ins)
        self.__dict__["body"] = self._write_body(program, code, scalars)
        is_all = not (code.segments[0].calls or self.launches[0].has_outputs)
        self.__dict__["only"] = self.launches[0] if is_all else None
        self.__dict__["is_one_call"] = self.only is not None

    def __call__(self, gradients: object) -> None:
        if self.only is None or not self.only.try_fast_launch(gradients):
            super().__call__(gradients)

    def run_eagerly(self, gradients: Checked) -> None:
        with without_gradients():
            self.body(gradients, ())

    def refuse_graphs(self, reason: str | None) -> None:
        for launch in self.launches:
            launch.plan.refuse_graphs(reason)

    def _kernels(self, segment: Segment, chunks: int) -> Kernels:
        if not isinstance(self.built, cuda.Module):
            function = self.built[f"Segment{len(self.launches)}"]
            return Kernels(ctypes.cast(function, ctypes.c_void_p).value or 0, chunks)
        stages = _stages(segment)
        queued = [("receive", 1)] * (2 if stages[0][0] == "PASS" else 1)
        queued += [
            (f"{kind}_{times[0]}", chunks if kind == "PASS" else 1) for kind, times in stages
        ]
        return Kernels(on_gpu=[(self.built.function(name), blocks) for name, blocks in queued])

    def _write_body(
        self, program: Program, code: Code, scalars: Sequence[ms.Parameter]
    ) -> EagerCell:
        source, token = Source(), ""
        temporaries: Temporaries = {}
        weights = self.checker.weights
        shared = tables.shared(program, code)
        for segment in code.segments:
            buffers, taken, made = tables.inputs(
                segment, program, code, self.layout, shared, scalars
            )
            forms = [tables.forms(keys, program, code, self.layout) for keys in (taken, made)]
            kernels = self._kernels(segment, shared[0].shape[0])
            launch = Launch(kernels, buffers, weights, forms[0], forms[1], self.checker.shapes)
            self.launches.append(launch)
            results = source.effect(
                launch, "gradients", sequence([temporaries[key] for key in taken])
            )
            temporaries.update({key: f"{results}[{index}]" for index, key in enumerate(made)})
            token = f"{results}[{len(made)}]"
            for works in segment.calls:
                emit_calls(source, self.layout, works, temporaries, program)
        return source.build(token)
