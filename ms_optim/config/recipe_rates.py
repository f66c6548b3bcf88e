"""A recipe's warm-up and decay, which every group's rate follows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ms_optim import schedules
from ms_optim.config.values import look_up, value_of
from ms_optim.language.rule import Settings
from ms_optim.settings import checks
from ms_optim.settings.declaration import Declaration
from ms_optim.support.scalars import count

KEYS = ("schedule", "warmup_ratio", "warmup_steps", "total_steps", "min_lr_ratio")
_SHAPES = {name: name for name in ("constant", "linear", "cosine")}


@dataclass(frozen=True)
class Course:
    """How a rate moves over the run, whatever its peak."""

    declaration: Declaration
    shape: str
    warmup_steps: int
    total_steps: int | None
    min_lr_ratio: float
    own_warmup: Settings  # The argument of a class that warms up by itself.

    @property
    def is_flat(self) -> bool:
        return self.shape == "constant" and not self.warmup_steps

    def for_optimizer(self, settings: Settings) -> Settings:
        if self.is_flat:
            return {**settings, **self.own_warmup}
        peak = settings.get("learning_rate", self.declaration.arguments["lr"].default)
        if not isinstance(peak, (int, float)):
            got = f", got {peak!r}" if "learning_rate" in settings else ""
            raise TypeError(f"a warm-up or a schedule needs lr, its peak, to be a number{got}")
        return {**settings, **self.own_warmup, "learning_rate": self._from("lr", peak)}

    def for_group(self, group: Settings) -> Settings:
        """A group's own number is its peak. Its own schedule stays as it is."""
        keys = [key for key in ("lr", "learning_rate") if isinstance(group.get(key), (int, float))]
        return group if self.is_flat else {**group, **{k: self._from(k, group[k]) for k in keys}}

    def _from(self, name: str, value: object) -> schedules.Schedule:
        peak = checks.NON_NEGATIVE.number(name, value)
        if self.shape == "constant":
            return schedules.linear(0, peak, self.warmup_steps)
        assert self.total_steps is not None
        steps = self.warmup_steps, self.total_steps, self.total_steps - self.warmup_steps
        end = peak * self.min_lr_ratio
        return schedules.warmup_stable_decay(peak, *steps, end=end, shape=self.shape)


def read_course(recipe: Settings, declaration: Declaration) -> Course:
    given = {key: recipe[key] for key in KEYS if recipe.get(key) is not None}
    if not isinstance(named := given.pop("schedule", "constant"), str):
        raise TypeError(
            f"schedule must be one of {', '.join(_SHAPES)}, got {named!r}; "
            "any other schedule is the value of lr"
        )
    shape = look_up("schedule", named, _SHAPES)
    given = {key: value_of(key, value) for key, value in given.items() if value != "None"}
    total = count("total_steps", given["total_steps"], 1) if "total_steps" in given else None
    if total is None and (shape != "constant" or "warmup_ratio" in given):
        raise TypeError(
            f"{'warmup_ratio' if shape == 'constant' else f'a {shape} schedule'} needs "
            "total_steps, the number of updates in the run"
        )
    if "min_lr_ratio" in given and shape == "constant":
        raise ValueError(
            "min_lr_ratio is where a decay ends, so it needs schedule: linear or cosine"
        )
    floor = _share("min_lr_ratio", given.get("min_lr_ratio", 0))
    warmup = _warmup_steps(given, total)
    if total is not None and shape != "constant" and warmup >= total:
        raise ValueError(f"a warm-up of {warmup} updates leaves none of the {total} for the decay")
    if "warmup_steps" in declaration.arguments:
        return Course(declaration, shape, 0, total, floor, {"warmup_steps": warmup})
    return Course(declaration, shape, warmup, total, floor, {})


def _warmup_steps(given: Settings, total: int | None) -> int:
    if total is None or "warmup_ratio" not in given:
        steps = given.get("warmup_steps", 0)
        if (isinstance(steps, float) and 0 < steps < 1) or str(steps).endswith("%"):
            raise ValueError(f"warmup_steps is a count, got {steps!r}; a share is warmup_ratio")
        return count("warmup_steps", steps)
    if given.get("warmup_steps"):  # Hugging Face's configs have both, and one of them is 0.
        if given["warmup_ratio"]:
            raise ValueError("warmup_ratio and warmup_steps both set the warm-up; keep one")
        return _warmup_steps(given, None)
    # 0.07 * 100 is a little more than 7.
    return math.ceil(round(_share("warmup_ratio", given["warmup_ratio"]) * total, 6))


def _share(name: str, value: object) -> float:
    if isinstance(value, str) and value.endswith("%"):
        percent = value_of(name, value[:-1])
        value = percent / 100 if isinstance(percent, (int, float)) else value
    return checks.FRACTION.number(name, value)
