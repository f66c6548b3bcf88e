"""Gives a build what the Cell needs: something to call, and every entry of its checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim._mindspore import own_parameters
from ms_optim.backends import memory
from ms_optim.backends.generated import EagerCell
from ms_optim.engine import readout
from ms_optim.engine.averaging import Averaging
from ms_optim.engine.built import Built
from ms_optim.engine.rates import Rates
from ms_optim.engine.runner import Runner
from ms_optim.engine.sharding.runner import ShardedRunner
from ms_optim.state.compact import parts_of
from ms_optim.state.counts import Counts
from ms_optim.state.entries import Derived, Role, Stored
from ms_optim.state.saved import AVERAGED_KEY, FORMAT, FORMAT_KEY, GROUP_PREFIX, identity
from ms_optim.state.windows import Window


@dataclass(frozen=True, eq=False)
class Assembled:
    built: Built
    runner: Runner
    step: EagerCell  # The runner, or that with the updates of sparse tables around it.
    stored: Sequence[Stored]  # All state that users see.

    @property
    def is_one_call(self) -> bool:
        return self.step is self.runner and self.built.backend.is_one_call and not self.built.runs

    @cached_property
    def counts(self) -> Counts:
        new = (entry for entry in self.stored if entry.member >= self.built.first_new)
        return Counts(self.built.backend.layout, self.built.scalars, new)

    @cached_property
    def averaging(self) -> Averaging:
        return Averaging(self.built)

    @cached_property
    def rates(self) -> Rates:
        return Rates(self.built)

    def before_a_step(self) -> None:
        self.averaging.before_a_step()
        self.counts.before_a_step()

    def snapshot(self) -> dict[str, ms.Parameter]:
        """It holds no weights, so inside `averaged()` it only notes which it must not meet."""
        listed = {key: each for key, each in self.listed.items() if key != FORMAT_KEY}
        numbers = {FORMAT_KEY: FORMAT, AVERAGED_KEY: self.averaging.mark()}
        for key, number in numbers.items():
            if number is not None:
                listed[key] = memory.parameter_over(np.array(number, np.int32), key)
        return readout.snapshot(self.built, listed)

    def owner_of_buffers(self) -> nn.Cell:
        """`mindspore.export` writes only Parameters that a Cell lists, and picks those it needs."""
        if self.step is not self.runner:
            raise ValueError(
                "a sparse embedding's update calls back into Python, so it cannot be exported; "
                "use nn.Embedding in a step that is to run elsewhere"
            )
        owner, scalars = nn.Cell(auto_prefix=False), self.built.scalars
        own_parameters(owner).update({**memory.BUFFERS, **scalars})
        return owner

    @cached_property
    def _compacted(self) -> list[Stored]:
        is_compact = self.built.request.options["compact_checkpoints"]
        return [entry for entry in self.stored if is_compact and not entry.is_shared]

    @cached_property
    def entries(self) -> Sequence[Stored | Derived]:
        request = self.built.request
        groups = (
            Derived(GROUP_PREFIX + name, "", (), "int32", partial(int, group.number))
            for (name, _), group in zip(request.parameters, request.group_of_each)
            if request.has_own_rate(group)
        )
        refuse = partial(self.averaging.refuse, "a checkpoint of the optimizer")
        return [
            *self.stored,
            *(part for entry in self._compacted for part in parts_of(entry)),
            *readout.stock_state(self.built, self.counts),
            *groups,
            *identity(request.declaration.name, refuse),
        ]

    @cached_property
    def windows(self) -> dict[str, Window]:
        return {entry.key: Window.onto(entry, self.counts) for entry in self.entries}

    @cached_property
    def listed(self) -> dict[str, ms.Parameter]:
        """What checkpoints hold, apart from the weights."""
        left_out = {*self._compacted, *(each for each in self.entries if each.role is Role.UNSAVED)}
        saved = (key for key, each in self.windows.items() if each.entry not in left_out)
        return {**self.built.scalars.saved, **{key: self.windows[key] for key in saved}}

    @cached_property
    def attributes(self) -> dict[str, list[Window]]:
        by_attribute: dict[str, list[Window]] = {}
        for window in sorted(self.windows.values(), key=lambda each: each.entry.member):
            by_attribute.setdefault(window.entry.attribute, []).append(window)
        return by_attribute


def assemble(built: Built) -> Assembled:
    runner = (ShardedRunner if built.runs else Runner)(built)
    return Assembled(built, runner, runner, [each for each in built.stored if each.attribute])
