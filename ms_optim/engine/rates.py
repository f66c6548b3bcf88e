"""Reads and changes the groups' rates on the host. compiler/rates.py says how they are made up."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ms_optim.compiler.rates import FACTOR, RATE, SCALE, of_group
from ms_optim.engine import readout
from ms_optim.language import host
from ms_optim.settings.groups import Group

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine


class Rates:
    """Changes the rates of an Engine's groups.

    `owners` has the positions in each group with its own rate; `followers`, all the others.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scalars = engine, engine.scalars
        self.owners: dict[int, list[int]] = {}
        self.followers: list[int] = []
        for position, group in enumerate(engine.request.group_of_each):
            if engine.request.has_own_rate(group):
                self.owners.setdefault(group.number, []).append(position)
            else:
                self.followers.append(position)

    def knob(self, group: int | None) -> str:
        """Name the scalar that a group's rate, or the optimizer's, is a multiple of."""
        factor = of_group(FACTOR, group)
        return factor if factor in self._scalars else of_group(RATE, group)

    def numbers_of(self, group: Group) -> dict[str, float]:
        """Return those of a group's settings that are scalars of its own."""
        names = {name: _scalar_of(name, group) for name in group.settings}
        return {name: self._read(held) for name, held in names.items() if held in self._scalars}

    def set_numbers(self, group: Group, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items() if group.parameters else ():
            self._engine.write_scalar(_scalar_of(name, group), value)

    def set_only_rate(self, rate: float) -> None:
        """Set the number that all groups have."""
        self._engine.write_scalar(of_group(RATE, next(iter(self.owners), None)), rate)

    def start(self, group: Group) -> None:
        """Give a joining group its rate. One with "lr_scale" takes the optimizer's as it is now."""
        if group.number not in self.owners:
            return
        knob, base, initial = self.knob(group.number), self.knob(None), self._scalars.initial
        follows = group.is_relative and base in initial and initial[base]
        ratio = self._read(base) / float(initial[base]) if follows else 1.0
        self._engine.write_scalar(knob, initial[knob] * ratio)

    def lower(self, lowered: Callable[[float], float], factor: float) -> bool:
        """Give each group the rate `lowered(its rate)`. Returns whether any that is in use fell."""
        engine, now = self._engine, readout.now(self._engine)
        rates: dict[int | None, float] = {
            number: readout.current_setting(engine, now, positions[0], "lr")
            for number, positions in self.owners.items()
        }
        if engine.program.rate:
            rates[None] = float(host.evaluate(engine.program.rate, now)) * self._read(SCALE)
        used = [rate for number, rate in rates.items() if number is not None or self.followers]
        if all(lowered(rate) == rate for rate in used):
            return False
        for number, rate in rates.items():
            ratio = lowered(rate) / rate if rate else factor  # A schedule at 0 falls with the rest.
            engine.write_scalar(self.knob(number), self._read(self.knob(number)) * ratio)
        return True

    def _read(self, name: str) -> float:
        return float(self._scalars[name].asnumpy())


def _scalar_of(setting: str, group: Group) -> str:
    return of_group(RATE if setting == "lr" else setting, group.number)
