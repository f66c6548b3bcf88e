"""Reads an optimizer's declaration from the body of its class."""

from __future__ import annotations

from collections.abc import Container, Iterable

from ms_optim.language.rule import Rule, State
from ms_optim.settings.declaration import Declaration, Imports, arguments_of
from ms_optim.settings.options import MODIFIERS, OPTIONS

SUPPLIED = ("p", "g", "t", "lr")
RESERVED = frozenset(
    {*OPTIONS, *MODIFIERS}
    | {"params", "rule", "lr_scale", "order_params", "learning_rate", "options", "previous", "self"}
    | {"global_step", "parameters", "update_counts", "master", "accumulated"}
)


def read_declaration(cls: type, attributes: Container[str]) -> Declaration:
    """Read a class with a `rule`. It has the settings of its base and of its own `__init__`."""
    if not isinstance(vars(cls)["rule"], staticmethod):
        raise TypeError(f"{cls.__name__}.rule must be a @staticmethod of F, p, g and s")
    base: Declaration | None = getattr(cls, "_declaration", None)
    own = {}
    if "__init__" in vars(cls):
        own = arguments_of(vars(cls)["__init__"], {"self", "params", *OPTIONS, *MODIFIERS})
    arguments = {**(base.arguments if base else {}), **own}
    if "lr" not in arguments:
        raise TypeError(f"{cls.__name__}.__init__ must take learning_rate")
    if taken := sorted(own.keys() & {*RESERVED, "t"}):
        raise ValueError(
            f"{cls.__name__} takes {taken[0]!r}, which every optimizer uses; rename it"
        )
    states = checked_states(getattr(cls, "states", ()), attributes)
    for state in states:
        if state.name in arguments:
            raise ValueError(
                f"{cls.__name__} has a state and a setting named {state.name!r}; rename one"
            )
    rule = Rule(vars(cls)["rule"].__func__, states, getattr(cls, "average", None))
    hooks = {
        name: getattr(cls, name)
        for name in ("stock", "settings_for", "validate")
        if hasattr(cls, name)
    }
    return Declaration(
        cls.__name__, arguments, rule, imports=getattr(cls, "_imports", Imports()), **hooks
    )


def checked_states(states: object, attributes: Container[str]) -> tuple[State, ...]:
    """Check the states' names. `attributes` are those of every optimizer."""
    if isinstance(states, (str, State)) or not isinstance(states, Iterable):
        raise TypeError(f"states must be a list of names or of State, got {states!r}")
    declared = tuple(State(each) if isinstance(each, str) else each for each in states)
    for state in declared:
        if not isinstance(state, State):
            raise TypeError(f"states must hold names or State, got {state!r}")
        twins = [each for each in declared if getattr(each, "name", None) == state.name]
        if state.name in SUPPLIED or (len(twins) > 1 and state.when is None):
            raise ValueError(f"the state {state.name!r} needs a name of its own")
        if (attribute := state.attribute or state.name) in attributes:
            raise ValueError(
                f"every optimizer has an attribute {attribute!r}; give the state another name"
            )
    return declared
