"""From groups to something that runs: the traced program, its backend and its named state."""

from __future__ import annotations

import math
import zlib
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.fused.backend import FusedBackend
from ms_optim.backends.primitive.backend import PrimitiveBackend
from ms_optim.backends.program import Member, Program
from ms_optim.engine.settings.checks import is_numeric
from ms_optim.engine.settings.groups import Group
from ms_optim.engine.settings.options import Options
from ms_optim.engine.settings.rates import Rates
from ms_optim.engine.settings.recipe import Settings, first_value
from ms_optim.engine.sharding.partition import NOTHING, Runs, load_of, partition
from ms_optim.engine.sharding.ranks import Ranks
from ms_optim.engine.state.entries import Stored
from ms_optim.engine.state.scalars import Scalars
from ms_optim.engine.state.storage import MASTER, SMALLEST_COMPRESSED, Plain, Storage
from ms_optim.engine.step import ACCUMULATED, MISSED, SEEN, StepTracer, Traced, Variant
from ms_optim.language.nodes import Level, Node, Shape


@dataclass
class Planned:
    """One parameter, with all that was decided for it."""

    parameter: ms.Parameter
    name: str  # As it was when the optimizer met it; a Cell that adopts it may rename it.
    group: Group
    settings: Settings
    traced: Traced
    member: Member


class Plan:
    def __init__(
        self,
        groups: Sequence[Group],
        parameters: dict[str, ms.Parameter],
        options: Options,
        scalars: Scalars,
        rates: Rates,
        tracer: StepTracer,
        ranks: Ranks,
        settled: Sequence[Runs] = (),
    ) -> None:
        """`settled` are the `runs` of the plan that this one extends."""
        self.ranks = ranks
        self._options, self._scalars, self._rates = options, scalars, rates
        group_of = {id(parameter): group for group in groups for parameter in group.parameters}
        variants: dict[Variant, tuple[int, Traced]] = {}
        rows: dict[Hashable, int] = {}
        settings_table: list[dict[str, Node]] = []
        self.parameters: list[Planned] = []
        for name, parameter in parameters.items():
            group = group_of[id(parameter)]
            overrides = group.overrides_for(parameter)
            settings = {**group.settings, **overrides}
            row = rows.setdefault((group.number, tuple(overrides.items())), len(rows))
            if row == len(settings_table):
                settings_table.append(self._traced_settings(group, overrides))
            variant = self._variant(group, settings, parameter)
            if variant not in variants:
                variants[variant] = len(variants), tracer.variant(variant)
                self._refuse_unsafe_compression(group, variants[variant][1])
            kernel, traced = variants[variant]
            member = Member(
                parameter,
                kernel,
                row,
                zlib.crc32(name.encode()),
                parameter.shape,
                0,
                parameter.size,
            )
            self.parameters.append(Planned(parameter, name, group, settings, traced, member))
        self.runs = self._share_out(settled) if ranks.count > 1 else []
        stores = tracer.step_stores()
        self.program = Program(
            [traced.kernel for _, traced in variants.values()],
            [each.member for each in self.parameters],
            settings_table,
            dict(scalars.parameters),
            stores,
            ranks.count,
        )
        fused = fused_or_none(options.backend, lambda: FusedBackend(self.program))
        self.backend = PrimitiveBackend(self.program) if fused is None else fused
        self.entries = [
            entry for index in range(len(self.parameters)) for entry in self._entries_of(index)
        ]
        for entry in self.entries:
            initial = entry.initial()
            if isinstance(initial, np.ndarray) or initial != 0:  # Buffers start as zeros.
                entry.write(initial)

    def _share_out(self, settled: Sequence[Runs]) -> list[Runs]:
        loads = [load_of(each.member, each.traced.kernel) for each in self.parameters]
        self.ranks.require_same(
            [(each.name, each.member.shape, each.traced.weight) for each in self.parameters]
            + [*loads],
            "with shard=True, all ranks must build the same optimizer for the same parameters",
        )
        runs = partition(loads, self.ranks.count, settled)
        for planned, each in zip(self.parameters, runs):
            planned.member.start, planned.member.stop = each[self.ranks.own]
        return runs

    def _runs_of(self, index: int, level: Level, shape: Shape) -> Runs:
        """Every rank keeps the per-tensor numbers. State of its own shape follows the tensor."""
        if not self.runs or level is Level.TENSOR:
            return ()
        if level is Level.ELEMENT:
            return self.runs[index]
        return tuple(run if run == NOTHING else (0, math.prod(shape)) for run in self.runs[index])

    def _traced_settings(self, group: Group, overrides: Settings) -> dict[str, Node]:
        traced = {}
        for name, value in {**group.settings, **overrides}.items():
            inherited = name not in group.own and name not in overrides
            if name == "lr":
                traced[name] = self._rates.of_group(group).node
            elif name in group.recipe.live and inherited and isinstance(value, float):
                traced[name] = self._scalars.declare(name, "float32", value).node
            elif is_numeric(value):
                traced[name] = self._rates.traced(value).node
        return traced

    def _variant(self, group: Group, settings: Settings, parameter: ms.Parameter) -> Variant:
        is_large = parameter.size >= SMALLEST_COMPRESSED
        return Variant(
            group.recipe.rule_for(settings, parameter),
            tuple(
                sorted((name, value) for name, value in settings.items() if not is_numeric(value))
            ),
            tuple(sorted(name for name, value in settings.items() if is_numeric(value))),
            memory.DTYPE_NAMES[parameter.dtype],
            self._options.state_dtype if is_large else "float32",
        )

    def _refuse_unsafe_compression(self, group: Group, traced: Traced) -> None:
        for state in traced.rule.states:
            if state.compress == "unsafe" and self._options.state_dtype != "float32":
                raise ValueError(
                    f"{group.rule_name} cannot take state_dtype={self._options.state_dtype!r}: "
                    f"its state {state.name!r} is not safe to round"
                )

    def _entries_of(self, index: int) -> Iterator[Stored]:
        planned = self.parameters[index]
        traced, member = planned.traced, planned.member

        def entry(
            prefix: str, attribute: str, storage: Storage, initial: Any = lambda: 0, **marks: bool
        ) -> Stored:
            slot = storage.slots[0]
            shape = () if slot.level is Level.TENSOR else member.shape
            if slot.shape:  # The layout keeps no such state for an empty tensor.
                shape = slot.shape(member.shape) if member.size else (0,)
            return Stored(
                prefix + planned.name,
                attribute,
                tuple(shape),
                self.backend.layout,
                index,
                storage,
                initial,
                runs=self._runs_of(index, slot.level, shape),
                rank=self.ranks.own,
                **marks,
            )

        own_states = planned.group.recipe.rule_for(planned.settings, planned.parameter).states
        for state in traced.rule.states:
            first = first_value(state, planned.settings)
            yield entry(
                state.prefix or f"{state.name}.",
                state.attribute or state.name,
                traced.storages[state.name],
                lambda first=first: first,
                in_stock_checkpoints=state in own_states,
                is_common=state.per == "step",
            )
        yield entry("missed_steps.", "missed_steps", Plain(MISSED))
        if traced.weight.has_master:
            yield entry(
                "master.",
                "master_weights",
                Plain(MASTER),
                lambda: memory.to_numpy(planned.parameter),
            )
        if self._options.accumulate > 1:
            yield entry("accumulated.", "accumulated", Plain(ACCUMULATED))
            yield entry("accumulated_any.", "accumulated_any", Plain(SEEN))

    def take_over(self, earlier: Plan, global_step: int) -> None:
        """Go on from the state of a plan that had only the first of these parameters."""
        known = {entry.key: entry for entry in earlier.entries}
        for entry in self.entries:
            if entry.key in known:
                entry.write_own(known[entry.key].read_own())
            elif entry.attribute == "missed_steps":
                entry.write(global_step)
            elif entry.is_common:
                peers = (old.read() for old in earlier.entries if old.storage == entry.storage)
                entry.write(next(peers, entry.initial()))
