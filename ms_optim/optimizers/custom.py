"""Makes an optimizer class out of a user's rule."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from numbers import Real

from ms_optim.cell.declaring import RESERVED, SUPPLIED, checked_states
from ms_optim.cell.optimizer import Optimizer, reserved_attributes
from ms_optim.language.functions import Functions
from ms_optim.language.rule import Rule, Scope, State, everything
from ms_optim.language.symbols import Symbol, TraceError, as_number
from ms_optim.settings import checks
from ms_optim.settings.declaration import Argument, Declaration

Function = Callable[..., object]


def from_rule(
    function: Function,
    states: Iterable[State | str] = (),
    *,
    bounds: Mapping[str, tuple[float, float]] | None = None,
    average: Function | None = None,
    name: str | None = None,
) -> type[Optimizer]:
    """Make an optimizer class from a rule: a function that updates one parameter.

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

    Examples:
        >>> def signum(F, p, g, m, lr=1e-3, beta=0.9):
        ...     m = beta * m + (1 - beta) * g
        ...     return p - lr * F.sign(m), m
        >>> Signum = ms_optim.from_rule(signum, ["m"], bounds={"beta": (0, 1)})
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> updated = Signum([w], learning_rate=0.5)([2 * w])
        >>> print(w.asnumpy())
        [ 0.5 -1.5]
    """
    if not inspect.isfunction(function):
        raise TypeError(f"function must be a Python function, got {function!r}")
    if average is not None and not callable(average):
        raise TypeError(f"average must be a function, got {average!r}")
    name = "".join(map(str.title, function.__name__.split("_"))) if name is None else name
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"name must be an identifier, got {name!r}; pass name=")
    declared = checked_states(states, reserved_attributes())
    rate, settings = _arguments(function, [state.name for state in declared])
    known = _checks(settings, declared, {} if bounds is None else bounds)
    signature = _signature(rate, settings)

    def __init__(self: Optimizer, *args: object, **kwargs: object) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        Optimizer.configure(self, bound.arguments)

    arguments = {each.name: Argument(known[each.name], each.default) for each in settings}
    arguments["lr"] = Argument(checks.NON_NEGATIVE, rate.default)
    __init__.__signature__ = signature  # type: ignore[attr-defined]
    members = {
        "__init__": __init__,
        "__doc__": function.__doc__,
        "__module__": function.__module__,
        "_declaration": Declaration(name, arguments, _as_rule(function, declared, average)),
    }
    return type(name, (Optimizer,), members)


def _origin(function: Function) -> str:
    code = getattr(function, "__code__", None)
    return (
        f"{function.__name__} ({code.co_filename}, line {code.co_firstlineno})"
        if code
        else repr(function)
    )


def _call_by_name(function: Function, F: Functions, s: Scope, **more: Symbol) -> object:
    """One that takes `**values` gets everything."""
    values, arguments = {**everything(s), **more}, {}
    for parameter in list(inspect.signature(function).parameters.values())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments.update(values)
        elif parameter.name in values:
            arguments[parameter.name] = values[parameter.name]
        elif parameter.default is parameter.empty:
            known = ", ".join(values)
            raise TraceError(
                f"{_origin(function)} takes {parameter.name!r}, which is none of {known}"
            )
    return function(F, **arguments)


def _as_rule(function: Function, states: tuple[State, ...], average: Function | None) -> Rule:
    def update(F: Functions, p: Symbol, g: Symbol, s: Scope) -> Symbol:
        result = _call_by_name(function, F, s, p=p, g=g)
        weight, *new = result if isinstance(result, (tuple, list)) else (result,)
        if len(new) != len(states) or not isinstance(weight, (Symbol, int, float)):
            wanted = ", ".join(["p", *(state.name for state in states)])
            raise TraceError(f"{_origin(function)} must return ({wanted}), got {result!r}")
        for state, value in zip(states, new):
            setattr(s, state.name, value)
        return Symbol(as_number(weight))

    def evaluated(F: Functions, p: Symbol, s: Scope) -> Symbol:
        assert average
        return Symbol(as_number(_call_by_name(average, F, s, p=p)))

    return Rule(update, states, evaluated if average else None)


def _arguments(function: Function, states: list[str]) -> tuple[Parameter, list[Parameter]]:
    """The function's `lr`, and its settings."""
    where = _origin(function)
    listed = list(inspect.signature(function).parameters.values())
    if not listed or listed[0].name in (*SUPPLIED, *states):
        raise TypeError(f"{where} must take F as its first argument")
    arguments = {each.name: each for each in listed[1:]}
    for each in arguments.values():
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise TypeError(f"{where} gets its arguments by name, so it cannot take {each}")
        if each.name in RESERVED:
            hint = "the rate is 'lr'" if each.name == "learning_rate" else "choose another name"
            raise ValueError(f"{where} takes {each.name!r}, which every optimizer uses; {hint}")
    if missing := [name for name in ("p", "g", "lr", *states) if name not in arguments]:
        raise TypeError(f"{where} must take {', '.join(map(repr, missing))}")
    others = [each for name, each in arguments.items() if name not in (*SUPPLIED, *states)]
    return arguments["lr"], others


def _checks(
    settings: list[Parameter], states: tuple[State, ...], bounds: object
) -> dict[str, checks.Check]:
    """A setting is a number, unless its default is a bool or a string."""
    if not isinstance(bounds, Mapping):
        raise TypeError(f"bounds must map names to (low, high), got {bounds!r}")
    starts = [state.init for state in states if isinstance(state.init, str)]
    known: dict[str, checks.Check] = {}
    numeric = []
    for each in settings:
        if isinstance(each.default, (bool, str)):
            known[each.name] = checks.like(each.default)
            continue
        number = _range(each.name, bounds.get(each.name), fixed=each.name in starts)
        known[each.name] = checks.like(each.default, number)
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


def _range(name: str, bounds: object, fixed: bool) -> checks.Range:
    if bounds is None:
        return checks.Range(includes_low=False, fixed=fixed)
    pair = bounds if isinstance(bounds, (tuple, list)) else ()
    if not (len(pair) == 2 and all(isinstance(each, Real) for each in pair) and pair[0] < pair[1]):
        raise ValueError(f"the bounds of {name} must be (low, high), got {bounds!r}")
    return checks.Range(pair[0], pair[1], fixed=fixed)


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
