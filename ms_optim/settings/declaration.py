"""What an optimizer's class says: its arguments, its rule, and how it stands in for a stock one."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal, Protocol, get_args, get_origin

from ms_optim.language.nodes import Shape
from ms_optim.language.rule import Described, Rule, Settings
from ms_optim.settings import checks
from ms_optim.settings.checks import Check

REQUIRED = inspect.Parameter.empty
NO_SETTING = object()  # Marks an argument that `__init__` uses up.
_PLAIN: dict[object, Check] = {
    bool: checks.flag,
    str: checks.text,
    int: checks.integer(at_least=0),
    float: checks.FINITE,
}


@dataclass(frozen=True)
class Argument:
    check: Check
    default: object = REQUIRED


@dataclass(frozen=True)
class StockState:
    """State like each parameter, which the stock class keeps and which follows from the count.

    It is saved, and never loaded.
    """

    attribute: str
    prefix: str
    value: Callable[[int], float]


@dataclass(frozen=True)
class StockCounter:
    """The Parameter in which a stock class counts its updates; see `compiler/counts.py`."""

    attribute: str
    key: str
    shape: Shape = ()
    dtype: str = "float32"
    beta: str | None = None  # The setting that it is a power of. With None, it is the count.


@dataclass(frozen=True)
class Stock:
    """The habits of MindSpore's or a toolkit's class that an optimizer is a drop-in for."""

    exempts_norm_layers: bool = True  # From decay, in a flat list: names with "beta" or "gamma".
    live: tuple[str, ...] = ()  # Settings that, like the rate, are Parameters to assign to.
    derived: tuple[StockState, ...] = ()
    counters: tuple[StockCounter, ...] = ()
    loads_rate_lists: bool = False  # A saved list of rates replaces one of the same length.
    adds_decay: bool = False  # To the gradient, through the hook `decay_weight`.
    is_lazy: bool | str = False  # It updates only a RowTensor's rows; or the flag that says so.
    # Each key that holds one number for all parameters, with the per-tensor state that it is.
    shared: tuple[tuple[str, str], ...] = ()
    saves_every_master: bool = False  # Of float32 weights too.
    saves_every_state: bool = False  # A single 0 stands for one that a parameter does not need.
    saves_suffixes: bool = False  # Those of its `Imports`, in place of our prefixes.


@dataclass(frozen=True)
class Imports:
    """How other libraries' checkpoints hold an optimizer's state."""

    prefixes: Mapping[str, str] = field(default_factory=dict)  # Theirs, and the state that it is.
    recomputed: tuple[str, ...] = ()  # Numbers that some leave out, and that follow from `t`.
    when: Callable[[Settings], bool] | None = None  # Only so does their state mean the same.
    suffixes: Mapping[str, str] = field(default_factory=dict)  # Theirs, and our prefix for it.

    def prefixes_for(self, settings: Settings) -> Mapping[str, str]:
        return self.prefixes if self.when is None or self.when(settings) else {}


def _no_overrides(settings: Settings, parameter: Described) -> Settings:
    return {}


@dataclass(frozen=True)
class Declaration:
    name: str = field(compare=False)  # Checkpoints record it.
    arguments: Mapping[str, Argument]  # The settings, with the rate as "lr".
    rule: Rule
    stock: Stock = Stock(exempts_norm_layers=False)
    settings_for: Callable[[Settings, Described], Settings] = _no_overrides
    validate: Callable[[Settings], None] | None = None
    imports: Imports = field(default_factory=Imports)


def check_of(annotation: object) -> Check | None:
    """The check that an annotation carries, or that its plain type implies."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return None if parts[1] is NO_SETTING else parts[1]
    if origin is Literal:
        return checks.one_of(*parts)
    if origin in (typing.Union, types.UnionType) and len(parts) == 2 and type(None) in parts:
        inner = check_of(parts[parts[0] is type(None)])
        return inner and checks.optional(inner)
    if annotation not in _PLAIN:
        raise TypeError(f"{annotation!r} says nothing of how to check a value")
    return _PLAIN[annotation]


def arguments_of(
    function: Callable[..., None], skipped: typing.Container[str]
) -> dict[str, Argument]:
    """Read an `__init__`'s arguments. One with no annotation is checked as its default suggests."""
    arguments = {}
    for name, each in inspect.signature(function).parameters.items():
        if name in skipped or each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        annotation = each.annotation
        if isinstance(annotation, str):  # One at a time: the skipped ones need not resolve.
            annotation = eval(annotation, inspect.unwrap(function).__globals__)
        try:
            check = checks.like(each.default) if annotation is each.empty else check_of(annotation)
        except TypeError as error:
            raise TypeError(
                f"{function.__qualname__}, {name}: {error}; see ms_optim.arguments"
            ) from None
        if name == "learning_rate":
            name, check = "lr", checks.NON_NEGATIVE if check == checks.FINITE else check
        if check:
            arguments[name] = Argument(check, each.default)
    return arguments


class Declared(Protocol):
    _declaration: ClassVar[Declaration]


def optimizer_class(name: str, optimizer: object) -> type[Declared]:
    """Check that the argument `name` holds an optimizer class."""
    if not isinstance(optimizer, type) or not hasattr(optimizer, "_declaration"):
        raise TypeError(
            f"{name} must be an optimizer class such as ms_optim.AdamW, got {optimizer!r}"
        )
    return optimizer


def declaration_of(name: str, optimizer: object) -> Declaration:
    """Return a class's declaration, for a use that does not run its `__init__`."""
    found = optimizer_class(name, optimizer)
    if hasattr(found, "_configure_as_torch"):  # It would lose torch's defaults and form.
        raise TypeError(
            f"{name} cannot be torch_style.{found.__name__}; use the main class, "
            f"ms_optim.{found._declaration.name}, with its own names for the settings"
        )
    return found._declaration


def defaults_of(optimizer: type) -> dict[str, object]:
    """Return the defaults of a class's settings. A subclass with no rule may have its own."""
    declared = declaration_of("optimizer", optimizer).arguments
    own = inspect.signature(optimizer.__init__).parameters  # type: ignore[misc]
    names = {"learning_rate" if name == "lr" else name: each for name, each in declared.items()}
    return {name: own.get(name, each).default for name, each in names.items()}
