"""Puts a fused step together: the library, its tables, and the launches and calls in order."""

from __future__ import annotations

from typing import Any

from ms_optim._mindspore import without_gradients
from ms_optim.backends import memory, transfer
from ms_optim.backends.base import Backend
from ms_optim.backends.calls import Temporaries, emit_calls
from ms_optim.backends.fused import library, tables
from ms_optim.backends.fused.emit import emit
from ms_optim.backends.fused.inspector import Inspector
from ms_optim.backends.fused.launch import Launch, no_gradient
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
        device = memory.device_target()
        timetable = arrange(program)
        code = emit(program, timetable)
        built = library.load(code.source(device), device)
        super().__init__(program, Layout(program, stack_all=False))
        self.__dict__.update(
            code=code, built=built, launches=[], stand_ins=(no_gradient(),) * len(program.members)
        )
        self.__dict__["body"] = self._write_body(program, timetable)
        is_one_launch = len(code.segments) == 1
        self.__dict__["inspector"] = (
            Inspector(self.launches[0].leading, self.checker.weights) if is_one_launch else None
        )

    def __call__(self, gradients: Any) -> Any:
        inspector = self.inspector
        if inspector and inspector.accepts(gradients):
            return self.launches[0].run_at(inspector.addresses, inspector.kinds)
        return super().__call__(gradients)

    def run_eagerly(self, gradients: Checked) -> Any:
        with without_gradients():
            return self.body(gradients, ())

    def retire(self) -> None:
        # A CPU launch refuses a table of no tensors.
        for launch in self.launches:
            if memory.device_target() == "CPU":
                transfer.write(launch.fixed[0], 0, slice(0, 1))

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
            outputs = [
                (self.layout.buckets[bucket].count(slot), slot.dtype) for bucket, slot in made
            ]
            path, loaded = self.built
            launch = Launch(path, loaded, len(self.launches), leading, weights, outputs)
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
