"""The settings that a step of ops holds as constants, though the user may change them.

Each number in a torch-style group is a scalar, but most never change. As a constant, a decay of 0
costs no ops, and a beta can go to one of MindSpore's optimizer ops. A change needs a new step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import mindspore as ms
import numpy as np

from ms_optim import devices
from ms_optim.compiler.program import Program
from ms_optim.compiler.specialize import with_scalars
from ms_optim.language.nodes import walk

_MOST_CHANGES = 2  # One that changes more often is scheduled, and so is read in each step.


@dataclass(frozen=True)
class Settled:
    """`values` has those numbers by their scalars' names."""

    _program: Program
    _held: Mapping[str, ms.Parameter]
    values: Mapping[str, float]
    _changes: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of(program: Program, scalars: Sequence[ms.Parameter]) -> Settled:
        stores = [each for kernel in program.kernels for each in kernel.stores]
        found = walk(part for each in stores for part in (each.value, each.when))
        names = {each.attr for each in found if each.op == "setting"}
        used = walk(row[name] for row in program.settings for name in names & row.keys())
        slots = {each.attr for each in used if each.op == "load"}
        pairs = zip(program.scalars, scalars)
        own = [(each, held) for each, held in pairs if each.is_set_by_python and each.slot in slots]
        first = {each.slot.name: float(each.first) for each, _ in own}
        return Settled(program, {each.slot.name: held for each, held in own}, first).updated()

    def program(self) -> Program:
        slots = {each.slot.name: each.slot for each in self._program.scalars}
        return with_scalars(self._program, {slots[k]: v for k, v in self.values.items()})

    def updated(self) -> Settled:
        """Return this, or if a scalar has changed, another for today's values."""
        changed = {name for name, value in self.values.items() if not self._holds(name, value)}
        if not changed:
            return self
        values, changes = dict(self.values), self._changes + Counter(changed)
        for name in changed:
            if changes[name] > _MOST_CHANGES or not devices.is_on_host(self._held[name]):
                del values[name]
            else:
                values[name] = float(self._held[name].asnumpy())
        return replace(self, values=values, _changes=changes)

    def _holds(self, name: str, value: float) -> bool:
        """One that an op has moved to a device counts as changed, since reading it would wait."""
        if not devices.is_on_host(self._held[name]):
            return False
        now = self._held[name].asnumpy()
        return bool(now == np.array(value, now.dtype))
