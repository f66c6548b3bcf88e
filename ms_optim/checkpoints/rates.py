"""Decides which of a checkpoint's rates and other live settings replace the constructor's."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import numpy as np

from ms_optim.checkpoints.saved import GROUP_PREFIX, Saved, listing
from ms_optim.compiler.rates import FACTOR, RATE, SCALE, of_group
from ms_optim.engine.engine import Engine
from ms_optim.settings.groups import Group

OF_GROUP = re.compile(r"(\w+)_group_(\d+)")


def is_setting(engine: Engine, name: str) -> bool:
    """Tell whether a saved scalar is a rate or the like, which the constructor can supply."""
    live = engine.request.declaration.stock.live
    return name in (RATE, SCALE, FACTOR, *live) or bool(OF_GROUP.fullmatch(name))


@dataclass
class SavedSettings:
    """What a checkpoint gives of the settings."""

    engine: Engine
    saved: Saved
    values: dict[str, np.ndarray] = field(default_factory=dict)
    new_groups: list[Group] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def take_as_assigned(self) -> None:
        """Take the settings of a file that has no state, and leave the others."""
        for name, first in self.engine.scalars.initial.items():
            is_there = is_setting(self.engine, name) and name in self.saved
            if is_there and self.saved.peek(name).size == first.size:
                self.values[name] = self.saved.amount(name, first.shape)

    def take_as_resumed(self) -> None:
        """Take each saved number that is of the same kind and parameters as the constructor's."""
        saved, request, initial = self.saved, self.engine.request, self.engine.scalars.initial
        if self.engine.program.rate:
            self._take_optimizers_rate()
        by_group: dict[int, list[str]] = {}
        for name, first in initial.items():
            if match := OF_GROUP.fullmatch(name):
                by_group.setdefault(int(match[2]), []).append(match[1])
            elif name in (SCALE, *request.declaration.stock.live):
                value = saved.amount(name) if saved.has_number(name) else self._of_groups(name)
                self.values[name] = first if value is None else value
        for group in {each.number: each for each in request.group_of_each}.values():
            sources = self._saved_groups(self.engine.rates.owners.get(group.number, []))
            for setting in by_group.get(group.number, []):
                name = of_group(setting, group.number)
                value = self._agreed([of_group(setting, n) for n in sources], name)
                if value is not None:
                    self.values[name] = value
                elif name == self.engine.rates.knob(group.number):
                    self.new_groups.append(group)
                elif not initial[name].ndim:
                    self.values[name] = initial[name]
        for key in saved.values:
            if is_setting(self.engine, key) or key.startswith(GROUP_PREFIX):
                saved.use(key)

    def write(self) -> None:
        for name, value in self.values.items():
            self.engine.write_scalar(name, value)
        for group in self.new_groups:
            self.engine.rates.start(group)

    def _take_optimizers_rate(self) -> None:
        saved, initial, knob = self.saved, self.engine.scalars.initial, self.engine.rates.knob(None)
        self.values[knob] = initial[knob]
        is_list = RATE in initial and initial[RATE].ndim
        if is_list and (listed := self._agreed([RATE], RATE)) is not None:
            self.values[RATE] = listed
        was_scheduled = FACTOR in saved or (RATE in saved and not saved.has_number(RATE))
        keys = [knob]
        if not was_scheduled and RATE not in saved:  # torch's way: every group has its own.
            keys = [of_group(knob, n) for n in self._saved_groups(self.engine.rates.followers)]
        elif was_scheduled != (knob == FACTOR):
            kind = "schedule" if was_scheduled else "constant rate"
            self.notes.append(f"the constructor's rate replaces the saved {kind}")
            return
        if (value := self._agreed(keys, knob)) is not None:
            self.values[knob] = value

    def _of_groups(self, name: str) -> np.ndarray | None:
        """Return a setting that our groups share, from a file where each group has its own."""
        groups = enumerate(self.engine.request.group_of_each)
        sharing = [position for position, group in groups if name not in group.own]
        return self._agreed([of_group(name, n) for n in self._saved_groups(sharing)], name)

    def _saved_groups(self, positions: list[int]) -> list[int]:
        """Return the groups that these parameters were saved in."""
        keys = (GROUP_PREFIX + self.engine.request.parameters[each][0] for each in positions)
        return sorted({int(self.saved.amount(k, (), "int32")) for k in keys if k in self.saved})

    def _agreed(self, keys: list[str], name: str) -> np.ndarray | None:
        """Return the one value that `keys` have for the scalar `name`."""
        saved, first = self.saved, self.engine.scalars.initial[name]
        if first.ndim and not self.engine.request.declaration.stock.loads_rate_lists:
            return None  # A list is a schedule, and so the constructor's.
        keys = [key for key in keys if key in saved]
        fitting = [
            key
            for key in keys
            if saved.peek(key).size == first.size
            and (first.ndim or RATE not in key or key.replace(RATE, FACTOR) not in saved)
        ]
        values = [saved.amount(key, first.shape, first.dtype.name) for key in fitting]
        if unfit := [key for key in keys if key not in fitting]:
            self.notes.append(listing(f"{name!r} has another length or kind than the saved", unfit))
        if any(not np.array_equal(value, values[0]) for value in values):
            differing = f"the parameters of {name!r} come from groups that differ in"
            saved.doubts.append(listing(differing, fitting))
            return None
        return values[0] if values else None
