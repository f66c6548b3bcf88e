"""Puts a fused step together: the library, its tables, and the launches and calls in order."""

from __future__ import annotations

import ctypes
from typing import Any

from ms_optim import devices
from ms_optim._mindspore import without_gradients
from ms_optim.backends import cuda, memory
from ms_optim.backends.base import Backend
from ms_optim.backends.calls import Temporaries, emit_calls
from ms_optim.backends.fused import library, tables
from ms_optim.backends.fused.emit import Segment, emit
from ms_optim.backends.fused.launch import Launch, no_gradient
from ms_optim.backends.fused.launcher import Kernels
from ms_optim.backends.generated import EagerCell, Source, sequence
from ms_optim.backends.gradients import Checked
from ms_optim.backends.layout import Layout
from ms_optim.backends.passes import Timetable, arrange
from ms_optim.backends.program import Program, is_external
from ms_optim.language.nodes import Slot

_TABLES = 5  # The inputs that precede the scalars; see `Input` in native/call.h.
_Key = tuple[int, Slot]


class FusedBackend(Backend):
    name = "fused"

    def __init__(self, program: Program) -> None:
        device = devices.current()
        timetable = arrange(program)
        code = emit(program, timetable)
        built = (library.for_gpu if device.is_cuda else library.for_cpu)(code.source(device))
        super().__init__(program, Layout(program, for_ops=False))
        self.__dict__.update(
            code=code, built=built, launches=[], stand_ins=(no_gradient(),) * len(program.members)
        )
        self.__dict__["body"] = self._write_body(program, timetable)
        self.__dict__["only"] = self.launches[0] if len(code.segments) == 1 else None

    def __call__(self, gradients: Any) -> Any:
        if self.only is None or not self.only.ran_as_usual(gradients):
            super().__call__(gradients)

    def run_eagerly(self, gradients: Checked) -> Any:
        with without_gradients():
            return self.body(gradients, ())

    def retire(self) -> None:
        for launch in self.launches:
            launch.plan.retire()

    def _kernels(self, segment: Segment, chunks: int) -> Kernels:
        if not isinstance(self.built, cuda.Module):
            function = self.built[f"Segment{len(self.launches)}"]
            return Kernels(ctypes.cast(function, ctypes.c_void_p).value or 0, chunks)
        stages = [(f"run_{name}", chunks if is_pass else 1) for name, is_pass in segment.stages]
        receiving = [("receive", 1)] * (2 if segment.stages[0][1] else 1)
        return Kernels(on_gpu=[(self.built.function(name), n) for name, n in receiving + stages])

    def _write_body(self, program: Program, timetable: Timetable) -> EagerCell:
        source, token = Source(), ""
        temporaries: Temporaries = {}
        weights = self.checker.weights
        shared = [
            memory.buffer(table)
            for table in (
                tables.chunks(program),
                tables.numbers(program, self.code),
                tables.workspace(program, self.code),
            )
        ]
        for segment in self.code.segments:
            if segment.is_ops:
                for time in segment.times:
                    emit_calls(source, self.layout, timetable, time, temporaries, program.ranks)
                continue
            kept, taken, made = self._slots_in(timetable, segment.times)
            first_buffer = _TABLES + len(program.scalars)
            first_weight = first_buffer + len(kept)
            inputs = {key: index for index, key in enumerate(kept, first_buffer)}
            inputs.update(
                {
                    key: index
                    for index, key in enumerate(taken + made, first_weight + 2 * len(weights))
                }
            )
            count = first_weight + 2 * len(weights) + len(taken + made) + 1
            leading = [
                memory.buffer(
                    tables.tensors(program, self.layout, self.code, first_weight, inputs)
                ),
                *shared,
                memory.buffer(memory.zeros(2 * count, "int64")),  # A GPU's copy of the addresses.
                *program.scalars.values(),
                *(self.layout.buckets[bucket].buffers[slot] for bucket, slot in kept),
            ]
            forms = [
                [((self.layout.buckets[bucket].count(slot),), slot.dtype) for bucket, slot in keys]
                for keys in (taken, made)
            ]
            launch = Launch(self._kernels(segment, shared[0].shape[0]), leading, weights, *forms)
            self.launches.append(launch)
            results = source.effect(
                launch, "gradients", sequence([temporaries[key] for key in taken])
            )
            temporaries.update({key: f"{results}[{index}]" for index, key in enumerate(made)})
            token = f"{results}[{len(made)}]"
        return source.build(token)

    def _slots_in(
        self, timetable: Timetable, times: list[int]
    ) -> tuple[list[_Key], list[_Key], list[_Key]]:
        """The buffers that a launch uses, the temporaries it takes, and those it makes."""
        kept: dict[_Key, None] = {}
        taken: dict[_Key, None] = {}
        made: dict[_Key, None] = {}
        for bucket in self.layout.buckets:
            for work in filter(None, map(timetable.kernels[bucket.kernel].get, times)):
                read = [
                    found.attr
                    for found in (*work.values, *work.needed)
                    if found.op in ("load", "reload")
                ]
                for slots, temporary in ((read, taken), ([s.slot for s in work.stores], made)):
                    for slot in slots:
                        if not is_external(slot) and bucket.count(slot):
                            (temporary if slot.temporary else kept)[bucket.index, slot] = None
        return list(kept), list(taken), list(made)
