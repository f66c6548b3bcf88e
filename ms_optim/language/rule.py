"""How a rule and its state are declared, and what the rule sees."""

from __future__ import annotations

import difflib
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from ms_optim.language.functions import Functions, RuleFunctions
from ms_optim.language.nodes import Shape
from ms_optim.language.symbols import Symbol, TraceError, Value

Settings = Mapping[str, Any]  # Each has the type that its annotation gives it.


class Described(Protocol):
    """What a class's `settings_for` sees of a Parameter or a table: its `name` and `shape`.

    Examples:
        >>> def settings_for(settings, parameter):
        ...     return {"is_matrix": len(parameter.shape) > 1}
        >>> settings_for({}, nn.Dense(2, 2).weight)
        {'is_matrix': True}
    """

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class State:
    """One piece of state that a rule keeps for each parameter.

    Args:
        name: What the rule calls it.
        init: Its first value: a number, or the name of the setting that holds one.
        per: `"element"` for state shaped as the parameter, `"tensor"` for one number, or
            `"step"` for one number that also moves when the parameter has no gradient.
        shape: For state that only `F.matrix` reads: a function from the parameter's shape to its
            own, or the name of the setting that holds one.
        compress: How `state_dtype` may round it. `"nonnegative"` suits second moments, and never
            rounds to 0. `"never"` keeps float32, for averages and copies of weights. `"unsafe"`
            makes the optimizer refuse `state_dtype`.
        attribute: The optimizer's attribute that lists it; `name` by default.
        prefix: What precedes the parameter's name in checkpoints; `name + "."` by default.
        dtype: Of a per-tensor number: `"float64"`, `"float32"` or `"int32"`.
        when: It is kept only if the setting of this name is true, or this function of them all.
        axis: It has one number for all elements along this axis or these, as `F.mean(x, axis)`.

    Examples:
        >>> def counting(F, p, g, seen, lr=0.1):
        ...     return p - lr * g, seen + F.dot(g, g)
        >>> Counting = ms_optim.from_rule(counting, [ms_optim.State("seen", per="tensor")])
        >>> opt = Counting([ms.Parameter([0.0, 0.0], "w")])
        >>> updated = opt([ms.Tensor([3.0, 4.0])])
        >>> float(opt.seen[0].asnumpy())
        25.0
    """

    name: str
    init: float | str = 0.0
    per: Literal["element", "tensor", "step"] = "element"
    shape: Callable[[Shape], Shape] | str | None = None
    compress: Literal["signed", "nonnegative", "never", "unsafe"] = "signed"
    attribute: str | None = None
    prefix: str | None = None
    dtype: str = "float64"
    when: str | Callable[[Settings], bool] | None = None
    axis: int | tuple[int, ...] | None = None

    @property
    def is_like_the_parameter(self) -> bool:
        return self.per == "element" and self.shape is None and self.axis is None

    def __post_init__(self) -> None:
        if self.axis is not None and (self.shape or self.per != "element"):
            raise ValueError(f"state {self.name!r} has an axis, so leave out its shape and per")
        for field, allowed in (
            ("per", ("element", "tensor", "step")),
            ("compress", ("signed", "nonnegative", "never", "unsafe")),
            ("dtype", ("float64", "float32", "int32")),
        ):
            if getattr(self, field) not in allowed:
                raise ValueError(
                    f"state {self.name!r}: {field} must be one of {allowed}, "
                    f"got {getattr(self, field)!r}"
                )


class Scope:
    """A rule's `s`: its settings, the rate `lr`, the count `t` and its state, as attributes.

    Only state can be assigned. It has no methods, so that every name is free for a rule.

    Args:
        settings: By name. Numbers are traced values; flags and the like are as they were given.
        states: By name; assignments change this dict.

    Examples:
        >>> s = ms_optim.language.Scope({"beta": 0.5}, {"m": 4.0})
        >>> s.m = s.beta * s.m
        >>> s.m
        2.0
    """

    __slots__ = ("_settings_", "_states_")

    def __init__(self, settings: Settings, states: dict[str, Value]) -> None:
        object.__setattr__(self, "_settings_", settings)
        object.__setattr__(self, "_states_", states)

    def __getattr__(self, name: str) -> Any:
        known = everything(self)
        if name not in known:
            raise TraceError(f"s has no setting or state {name!r}; {nearest(name, known)}")
        return known[name]

    def __setattr__(self, name: str, value: Value) -> None:
        if name not in self._states_:
            kept = ", ".join(self._states_) or "none"
            raise TraceError(f"only state can be assigned, not {name!r}; the rule keeps {kept}")
        self._states_[name] = value


def everything(s: Scope) -> Settings:
    return {**s._settings_, **s._states_}


def with_settings(s: Scope, **settings: object) -> Scope:
    """`s` with other settings and the same state, for a rule that calls another.

    Args:
        s: The calling rule's scope.
        **settings: The values to add or replace.

    Examples:
        >>> s = ms_optim.language.Scope({"lr": 0.1}, {})
        >>> ms_optim.language.with_settings(s, lr=0.5).lr, s.lr
        (0.5, 0.1)
    """
    return Scope({**s._settings_, **settings}, s._states_)


def for_a_trial(s: Scope) -> Scope:
    """`s` with state of its own, so that assignments do not count."""
    return Scope(s._settings_, dict(s._states_))


def nearest(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = sorted(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"the known ones are {', '.join(names)}"


Update = Callable[[RuleFunctions, Symbol, Symbol, Scope], Symbol]
Average = Callable[[Functions, Symbol, Scope], Symbol]


@dataclass(frozen=True)
class Rule:
    """`update(F, p, g, s)` gives the new weight, and `average(F, p, s)` one to evaluate with.

    `observe(F, new, old, s)` sees the weight in every update, also in one that leaves it alone.
    """

    update: Update
    states: tuple[State, ...] = ()
    average: Average | None = None
    observe: Callable[[RuleFunctions, Symbol, Symbol, Scope], None] | None = None

    def given(self, settings: Settings) -> Rule:
        """Without the state that these settings do not need, and with the shapes that they give."""
        kept = (
            replace(state, shape=settings[state.shape]) if isinstance(state.shape, str) else state
            for state in self.states
            if state.when is None
            or (settings[state.when] if isinstance(state.when, str) else state.when(settings))
        )
        return replace(self, states=tuple(kept))


def traced(function: Callable[..., Value], *arguments: object) -> Value:
    """Call a rule or an average. An error points at the line of the author's that caused it."""
    try:
        result = function(*arguments)
    except (TypeError, AttributeError, NameError) as error:
        package = Path(__file__).parents[1]
        frames = traceback.extract_tb(error.__traceback__)
        outside = [frame for frame in frames if package not in Path(frame.filename).parents]
        if not outside:
            raise TraceError(str(error)) from error
        frame = [frame for frame in outside if frame.filename == outside[0].filename][-1]
        raise TraceError(
            f"cannot trace {frame.name} ({frame.filename}, line {frame.lineno}): "
            f"{error}\n    {frame.line}"
        ) from error
    if not isinstance(result, (Symbol, int, float)):
        raise TraceError(f"a rule returns the new weight and assigns state to `s`, got {result!r}")
    return result
