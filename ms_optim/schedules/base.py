"""What every schedule is: a formula of the step, traced once for the host and the device."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import overload

import numpy as np

from ms_optim.language import host
from ms_optim.language.functions import F, Functions
from ms_optim.language.nodes import Level, Slot
from ms_optim.language.symbols import Symbol, Value, as_number, read

Formula = Callable[[Functions, Symbol], Value]

_STEP = read(Slot("step", Level.STEP))


class Schedule:
    """A value for each number of updates already applied.

    The first update uses `schedule(0)`. An optimizer evaluates it inside its step, in float64, and
    steps are exact up to 2 ** 31 - 1. Called with a number it gives a float, and with a sequence an
    array. The built-in schedules print as the call that made them, and can be pickled.

    Args:
        formula: `formula(F, step)`. It is traced once, so it uses `F.where`, `F.minimum` and
            `F.cos` in place of `if`, `min` and `math.cos`.
        description: What `repr` shows.

    Examples:
        >>> rate = ms_optim.schedules.Schedule(lambda F, step: 1 / (1 + step), "inverse time")
        >>> print(rate([0, 1, 3]).round(3))
        [1.   0.5  0.25]
    """

    def __init__(self, formula: Formula, description: str = "custom schedule") -> None:
        self._formula, self._description = formula, description
        self._traced = self(_STEP).node

    @overload
    def __call__(self, step: Symbol) -> Symbol: ...

    @overload
    def __call__(self, step: float) -> float: ...

    @overload
    def __call__(self, step: Sequence[float] | np.ndarray) -> np.ndarray: ...

    def __call__(self, step: object) -> object:
        """A float for a number, an array for a sequence, a traced value for a traced one."""
        if isinstance(step, Symbol):
            return Symbol(as_number(self._formula(F, step)))
        steps = np.asarray(step, dtype=np.float64)
        if not np.all(steps >= 0):
            raise ValueError(f"a step must be 0 or more, got {step!r}")
        values = np.broadcast_to(self._at(steps), steps.shape)
        return values.astype(np.float64) if steps.ndim else float(values)

    def _at(self, steps: np.ndarray) -> np.ndarray:
        return host.evaluate(self._traced, {_STEP.node: steps})

    def __repr__(self) -> str:
        return self._description

    def __deepcopy__(self, memo: dict[int, object]) -> Schedule:
        return self  # It never changes, and traced nodes are known by their identity.


class Named(Schedule):
    """What `maker(**arguments)` returned: it prints and pickles as that call.

    `given` are the maker's `locals()`, among which its arguments have been checked.
    """

    def __init__(
        self, formula: Formula, maker: Callable[..., Schedule], given: Mapping[str, object]
    ) -> None:
        arguments = {name: given[name] for name in inspect.signature(maker).parameters}
        listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        super().__init__(formula, f"{maker.__name__}({listed})")
        self._remake = functools.partial(maker, **arguments)

    def __reduce__(self) -> tuple[Callable[[], Schedule], tuple[()]]:
        return self._remake, ()


class Listed(Schedule):
    """One value for each step; the last one holds. It is traced late, since it may be long."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self._description = values, f"list of {len(values)} values"
        self._formula = lambda F, step: F.lookup(values.tolist(), step)

    def _at(self, steps: np.ndarray) -> np.ndarray:
        return self.values[np.minimum(steps, len(self.values) - 1).astype(np.int64)]

    def __reduce__(self) -> tuple[type[Listed], tuple[np.ndarray]]:
        return Listed, (self.values,)
