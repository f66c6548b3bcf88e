"""Makes an optimizer class out of a user's rule."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from numbers import Real
from typing import Any

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks, modifiers
from ms_optim.engine.settings.options import OPTION_NAMES
from ms_optim.engine.settings.recipe import Recipe
from ms_optim.language.rule import Rule, State

_SUPPLIED = ("p", "g", "t", "lr")
_TAKEN = frozenset(
    {*OPTION_NAMES, *modifiers.SETTINGS}
    | {"params", "rule", "lr_scale", "order_params", "learning_rate", "options", "previous", "self"}
    | {"global_step", "parameters", "missed_steps", "master", "accumulated"}
)


def from_rule(
    function: Callable[..., Any],
    states: Iterable[State | str] = (),
    *,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    average: Callable[..., Any] | None = None,
    name: str | None = None,
) -> type[Optimizer]:
    """An optimizer class, with both backends and all options, from the update of one parameter.

        def signum(F, p, g, m, lr=1e-3, beta=0.9):
            m = beta * m + (1 - beta) * g
            return p - lr * F.sign(m), m

        Signum = from_rule(signum, ["m"], bounds={"beta": (0, 1)})

    `docs/writing-a-rule.md` describes the language.

    Args:
        function: Takes `F`, and then by name the weight `p`, the gradient `g`, the rate `lr`, the
            update count `t` (from 1; optional), its states and its settings. It returns the new
            weight, followed by the new states in the order of `states`. Its settings and their
            defaults become the class's arguments, with `lr` as `learning_rate`.
        states: Each a `State`, or the name of one that is shaped as the parameter and starts at 0.
        bounds: `(low, high)` for numeric settings, which must then be in `[low, high)`.
        average: Takes arguments as `function` does, but no `g`, and returns the weights that
            `averaged()` puts into the network.
        name: Of the class, and so in its checkpoints; the function's name in CamelCase by default.
    """
    if not inspect.isfunction(function):
        raise TypeError(f"function must be a Python function, got {function!r}")
    if average is not None and not callable(average):
        raise TypeError(f"average must be a function, got {average!r}")
    name = "".join(map(str.title, function.__name__.split("_"))) if name is None else name
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"name must be an identifier, got {name!r}; pass name=")
    declared = _states(states)
    rate, settings = _arguments(function, [state.name for state in declared])
    known = _checks(settings, declared, {} if bounds is None else bounds)
    signature = _signature(rate, settings)

    def __init__(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        _, params, *_ = bound.args
        given = {key: bound.arguments[key] for key in ("learning_rate", *known)}
        Optimizer.__init__(self, params, bound.arguments["options"], **given)

    __init__.__signature__ = signature  # type: ignore[attr-defined]
    members = {
        "__init__": __init__,
        "__doc__": function.__doc__,
        "__module__": function.__module__,
        "_recipe": Recipe(Rule(function, declared, average), known),
    }
    return type(name, (Optimizer,), members)


def _states(states: Any) -> tuple[State, ...]:
    if isinstance(states, (str, State)) or not isinstance(states, Iterable):
        raise TypeError(f"states must be a list of names or of State, got {states!r}")
    declared = tuple(State(each) if isinstance(each, str) else each for each in states)
    for state in declared:
        if not isinstance(state, State):
            raise TypeError(f"states must hold names or State, got {state!r}")
        if state.name in _SUPPLIED or sum(each.name == state.name for each in declared) > 1:
            raise ValueError(f"the state {state.name!r} needs a name of its own")
        attribute = state.attribute or state.name
        if hasattr(Optimizer, attribute):
            raise ValueError(
                f"every optimizer has an attribute {attribute!r}; give the state another name"
            )
    return declared


def _arguments(
    function: Callable[..., Any], states: list[str]
) -> tuple[Parameter, list[Parameter]]:
    """The function's `lr`, and its settings."""
    code = function.__code__
    where = f"{function.__name__} ({code.co_filename}, line {code.co_firstlineno})"
    listed = list(inspect.signature(function).parameters.values())
    if not listed or listed[0].name in (*_SUPPLIED, *states):
        raise TypeError(f"{where} must take F as its first argument")
    arguments = {each.name: each for each in listed[1:]}
    for each in arguments.values():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError(f"{where} gets its arguments by name, so it cannot take {each}")
        if each.name in _TAKEN:
            hint = "the rate is 'lr'" if each.name == "learning_rate" else "choose another name"
            raise ValueError(f"{where} takes {each.name!r}, which every optimizer uses; {hint}")
    if missing := [name for name in ("p", "g", "lr", *states) if name not in arguments]:
        raise TypeError(f"{where} must take {', '.join(map(repr, missing))}")
    others = [each for name, each in arguments.items() if name not in (*_SUPPLIED, *states)]
    return arguments["lr"], others


def _checks(
    settings: list[Parameter], states: tuple[State, ...], bounds: Any
) -> dict[str, checks.Check]:
    """A setting is a number, unless its default is a bool or a string."""
    if not isinstance(bounds, Mapping):
        raise TypeError(f"bounds must map names to (low, high), got {bounds!r}")
    starts = [state.init for state in states if isinstance(state.init, str)]
    known: dict[str, checks.Check] = {}
    numeric = []
    for each in settings:
        if isinstance(each.default, (bool, str)):
            known[each.name] = checks.flag if isinstance(each.default, bool) else _text
            continue
        number = _range(each.name, bounds.get(each.name), fixed=each.name in starts)
        known[each.name] = checks.optional(number) if each.default is None else number
        if each.default is not each.empty and each.default is not None:
            # Elsewhere a tuple is a value for each step, which `betas=(0.9, 0.99)` does not mean.
            number.number(f"the default of {each.name}", each.default)
        numeric.append(each.name)
    for argument, names in (("bounds", bounds), ("a state's init", starts)):
        for name in names:
            if name not in numeric:
                hint = checks.nearest(name, numeric) if numeric else "the rule has none"
                raise ValueError(f"{argument} names {name!r}, which is no numeric setting; {hint}")
    return known


def _range(name: str, bounds: Any, fixed: bool) -> checks.Range:
    if bounds is None:
        return checks.Range(includes_low=False, fixed=fixed)
    is_pair = isinstance(bounds, (tuple, list)) and len(bounds) == 2
    if not (is_pair and all(isinstance(each, Real) for each in bounds) and bounds[0] < bounds[1]):
        raise ValueError(f"the bounds of {name} must be (low, high), got {bounds!r}")
    return checks.Range(bounds[0], bounds[1], fixed=fixed)


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, got {value!r}")
    return value


def _signature(rate: Parameter, settings: list[Parameter]) -> inspect.Signature:
    positional = Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [
            Parameter("self", positional),
            Parameter("params", positional),
            Parameter("learning_rate", positional, default=rate.default),
            *(Parameter(each.name, each.KEYWORD_ONLY, default=each.default) for each in settings),
            Parameter("options", Parameter.VAR_KEYWORD),
        ]
    )
