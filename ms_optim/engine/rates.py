"""Changes and loads the groups' rates on the host. compiler/rates.py says how they are made up."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ms_optim.backends import transfer
from ms_optim.compiler.rates import FACTOR, RATE, coupling, of_group, scale_in
from ms_optim.engine import readout
from ms_optim.engine.built import Built
from ms_optim.language import host
from ms_optim.schedules.base import Schedule
from ms_optim.settings.groups import Group
from ms_optim.state.saved import GROUP_PREFIX, Saved, listing

_OF_GROUP = re.compile(r"(\w+)_group_(\d+)")
_COUPLING = (*coupling(True), *coupling(False))


def is_setting(built: Built, name: str) -> bool:
    """Whether a saved scalar is a rate or the like, which the constructor can supply instead."""
    live = built.request.declaration.stock.live
    return name in (*_COUPLING, FACTOR, *live) or bool(_OF_GROUP.fullmatch(name))


@dataclass
class Carried:
    """What a checkpoint gives of the settings."""

    values: dict[str, np.ndarray | float] = field(default_factory=dict)
    new_groups: list[Group] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Rates:
    def __init__(self, built: Built) -> None:
        self._built, self._request, self._scalars = built, built.request, built.scalars
        self._is_scheduled = not isinstance(self._request.defaults["lr"], float)
        self._coupling = () if self._request.as_stock else coupling(self._is_scheduled)
        self._members: dict[int, list[int]] = {}  # Of the groups that have a rate of their own.
        self._followers: list[int] = []
        for index, group in enumerate(self._request.group_of_each):
            is_own = self._request.has_own_rate(group)
            (self._members.setdefault(group.number, []) if is_own else self._followers).append(
                index
            )

    def given(self) -> dict[int, np.ndarray | None]:
        """Each group's own number or list, as the constructor got it."""
        return {n: self._scalars.initial.get(of_group(RATE, n)) for n in self._members}

    def _read(self, name: str) -> float:
        return float(self._scalars[name].asnumpy())

    def _write(self, name: str, value: float | np.ndarray) -> None:
        transfer.write(self._scalars[name], value)

    def _scale(self) -> float:
        return scale_in({name: self._read(name) for name in self._coupling})

    def _knob(self, number: int | None) -> str:
        """The scalar that a rate is proportional to."""
        factor = of_group(FACTOR, number)
        return factor if factor in self._scalars else of_group(RATE, number)

    def numbers_of(self, group: Group) -> dict[str, float]:
        """Those of a group's settings that are scalars of its own."""
        names = {name: self._scalar_of(name, group) for name in group.settings}
        return {name: self._read(held) for name, held in names.items() if held in self._scalars}

    def set_numbers(self, group: Group, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items() if group.parameters else ():
            self._write(self._scalar_of(name, group), value)

    def _scalar_of(self, setting: str, group: Group) -> str:
        return of_group(RATE if setting == "lr" else setting, group.number)

    def start(self, group: Group) -> None:
        """A group that joins has the rate that it was given, whatever callbacks did before."""
        if group.number not in self._members:
            return
        knob, initial = self._knob(group.number), self._scalars.initial
        if group.is_relative and self._built.program.rate:  # As far as plateaus have lowered it.
            base = (
                self._knob(None) if self._is_scheduled or not self._coupling else self._coupling[1]
            )
            ratio = self._read(base) / float(initial[base]) if initial[base] else 1.0
        else:
            ratio = 1 / (self._scale() or 1)
        self._write(knob, initial[knob] * ratio)

    def lower(self, lowered: Callable[[float], float], factor: float) -> bool:
        """Give each group the rate `lowered(its rate)`. Returns whether any that is in use fell."""
        built, now = self._built, readout.now(self._built)
        rates: dict[int | None, float] = {
            number: readout.current_setting(built, now, members[0], "lr")
            for number, members in self._members.items()
        }
        if built.program.rate:
            rates[None] = float(host.evaluate(built.program.rate, now))
        used = [rate for number, rate in rates.items() if number is not None or self._followers]
        if all(lowered(rate) == rate for rate in used):
            return False
        scale = self._scale()
        for number, rate in rates.items():
            names = {self._knob(number), *(self._coupling[:2] if number is None else ())}
            for name in names:  # A schedule that is at 0 now falls with the others.
                self._write(name, self._read(name) * (lowered(rate) / rate if rate else factor))
        if self._coupling:
            self._write(self._coupling[2], scale)
        return True

    def carried(self, saved: Saved) -> Carried:
        """A saved number replaces the constructor's, if it is of the same kind and parameters."""
        initial, carried = self._scalars.initial, Carried()
        found = {n: float(saved.amount(n)) for n in _COUPLING if saved.has_number(n)}
        scale, kept = scale_in(found), self._carry_default(saved, carried, found)
        by_group: dict[int, list[str]] = {}
        for name, first in initial.items():
            if match := _OF_GROUP.fullmatch(name):
                by_group.setdefault(int(match[2]), []).append(match[1])
            elif name in self._request.declaration.stock.live:
                carried.values[name] = saved.amount(name) if saved.has_number(name) else first
        for group in {each.number: each for each in self._request.group_of_each}.values():
            sources = self._sources(saved, self._members.get(group.number, []))
            for setting in by_group.get(group.number, []):
                name = of_group(setting, group.number)
                value = self._agreed(saved, [of_group(setting, n) for n in sources], name, carried)
                if name != self._knob(group.number):
                    if value is not None or not initial[name].ndim:
                        carried.values[name] = initial[name] if value is None else value
                elif value is None:
                    carried.new_groups.append(group)
                else:
                    carried.values[name] = value if kept == scale else value * scale
        for key in saved.values:
            if is_setting(self._built, key) or key.startswith(GROUP_PREFIX):
                saved.use(key)
        return carried

    def _carry_default(self, saved: Saved, carried: Carried, found: dict[str, float]) -> float:
        """Gives the callbacks' factor that holds afterwards."""
        initial, knob = self._scalars.initial, self._knob(None)
        if not self._built.program.rate:
            return 1.0
        carried.values.update({name: initial[name] for name in (*self._coupling, knob)})
        if RATE in initial and initial[RATE].ndim:
            listed = self._agreed(saved, [RATE], RATE, carried)
            carried.values.update({} if listed is None else {RATE: listed})
        was_scheduled = FACTOR in saved or (RATE in saved and RATE not in found)
        keys = [knob]
        if not was_scheduled and RATE not in saved:  # torch's way: every group has its own.
            sources = self._sources(saved, self._followers)
            keys = [of_group(knob, number) for number in sources]
        elif was_scheduled != self._is_scheduled:
            kinds = "schedule" if was_scheduled else "constant rate"
            carried.notes.append(f"the constructor's rate replaces the saved {kinds}")
            return 1.0
        if (value := self._agreed(saved, keys, knob, carried)) is None:
            return 1.0
        if self._coupling and found.keys() >= set(self._coupling):
            carried.values.update({knob: value, **{name: found[name] for name in self._coupling}})
            return scale_in(found)
        if self._is_scheduled:
            carried.values[knob] = value * scale_in(found)
        else:
            carried.values.update(dict.fromkeys((knob, *self._coupling[:2]), value))
        return 1.0

    def _sources(self, saved: Saved, members: list[int]) -> list[int]:
        """The saved groups that these parameters were in."""
        keys = (GROUP_PREFIX + self._request.parameters[index][0] for index in members)
        return sorted({int(saved.amount(key, (), "int32")) for key in keys if key in saved})

    def _agreed(
        self, saved: Saved, keys: list[str], name: str, carried: Carried
    ) -> np.ndarray | None:
        """The one value that `keys` have for the scalar `name`."""
        first, keys = self._scalars.initial[name], [key for key in keys if key in saved]
        if first.ndim and not self._request.as_stock:
            return None  # A list is a schedule, and so the constructor's.
        fitting = [
            key
            for key in keys
            if saved.peek(key).size == first.size
            and (first.ndim or RATE not in key or key.replace(RATE, FACTOR) not in saved)
        ]
        values = [saved.amount(key, first.shape, first.dtype.name) for key in fitting]
        if unfit := [key for key in keys if key not in fitting]:
            carried.notes.append(
                listing(f"{name!r} has another length or kind than the saved", unfit)
            )
        if any(not np.array_equal(value, values[0]) for value in values):
            differing = f"the parameters of {name!r} come from groups that differ in"
            saved.doubts.append(listing(differing, fitting))
            return None
        return values[0] if values else None

    def load(self, carried: Carried) -> None:
        """`global_step` must be in place."""
        for name, value in carried.values.items():
            self._write(name, value)
        for group in carried.new_groups:
            self.start(group)
        self.show()

    def show(self) -> None:
        """Make `learning_rate` the next update's, after `global_step` or the schedule changed."""
        schedule = self._request.defaults["lr"]
        if self._coupling and isinstance(schedule, Schedule):
            reference = schedule(max(self._scalars.global_step, 0)) * self._read(FACTOR)
            if not math.isclose(reference, self._read(self._coupling[1]), rel_tol=1e-6):
                scale, reference = self._scale(), float(np.float32(reference))
                for name, value in zip(self._coupling, (reference * scale, reference, scale)):
                    self._write(name, value)
