"""Optimizers by name, with options as YAML and JSON give them."""

from __future__ import annotations

import difflib
import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping

from mindspore import nn

from ms_optim import optimizers
from ms_optim.arguments import Params
from ms_optim.cell.optimizer import Optimizer
from ms_optim.config import recipe_groups, recipe_rates
from ms_optim.config.values import is_list, look_up, value_of
from ms_optim.language.rule import Settings
from ms_optim.settings.groups import UnknownKeyError
from ms_optim.settings.options import MODIFIERS, OPTIONS

_RECIPE_KEYS = (*recipe_groups.KEYS, *recipe_rates.KEYS, "lr", "betas")


@functools.cache
def _classes() -> dict[str, type[Optimizer]]:
    modules = [
        importlib.import_module(found.name)
        for found in pkgutil.walk_packages(optimizers.__path__, f"{optimizers.__name__}.")
    ]
    return {
        name: member
        for module in modules
        for name, member in inspect.getmembers(module, inspect.isclass)
        if issubclass(member, Optimizer)
        and member.__module__ == module.__name__
        and not name.startswith("_")
        and hasattr(member, "_declaration")
        and "params" in inspect.signature(member.__init__).parameters
    }


def names() -> list[str]:
    """The names that `create` knows.

    Examples:
        >>> [name for name in ms_optim.names() if "SGD" in name]
        ['ASGD', 'ScheduleFreeSGD', 'SGD']
    """
    return sorted(_classes(), key=str.lower)


def create(name: str, params: Params | nn.Cell, **options: object) -> Optimizer:
    """Build an optimizer from a name and settings, as a YAML or JSON file gives them.

    Args:
        name: One of `names()`. Case, underscores and hyphens do not matter.
        params: A network, or a list of Parameters or of groups. A group's `"rule"` may be a name.
        **options: The optimizer's arguments, and the keys of a recipe, which `docs/recipes.md`
            lists. Here and in groups, a string that spells a number is that number, and a mapping
            with a `"name"` is that schedule or a `DynamicLossScale`.

    Examples:
        >>> net = nn.Dense(2, 1)
        >>> recipe = {"name": "adamw", "lr": "5e-1", "schedule": "linear", "no_decay": True}
        >>> opt = ms_optim.create(params=net, total_steps=1000, **recipe)
        >>> type(opt).__name__, float(opt.get_lr())
        ('AdamW', 0.5)
    """
    optimizer = class_named(name)
    build: Callable[..., Optimizer] = optimizer
    listed, arguments = arguments_for(optimizer, params, options)
    return build(listed, **arguments)


def class_named(name: object) -> type[Optimizer]:
    return look_up("optimizer", name, _classes())


def arguments_for(
    optimizer: type[Optimizer], params: Params | nn.Cell, recipe: Settings
) -> tuple[Params, Settings]:
    """Turn a recipe into the `params` and the keywords of a class."""
    _refuse_misspelled(recipe, optimizer)
    course = recipe_rates.read_course(recipe, optimizer._declaration)
    network = params if isinstance(params, nn.Cell) else None
    listed = params if network is None else network.trainable_params()
    listed = list(listed) if isinstance(listed, Iterator) else listed
    listed = recipe_groups.grouped(listed, recipe, network)
    if isinstance(listed, (list, tuple)):
        listed = [
            _group(each, optimizer, course) if isinstance(each, Mapping) else each
            for each in listed
        ]
    given = {k: recipe[k] for k in recipe if k not in (*recipe_groups.KEYS, *recipe_rates.KEYS)}
    if "lr" in given:
        if "learning_rate" in given:
            raise ValueError("'lr' and 'learning_rate' are one setting, so keep one")
        given["learning_rate"] = given.pop("lr")
    return listed, course.for_optimizer(_settings(given, optimizer, course.total_steps))


def _refuse_misspelled(recipe: Settings, optimizer: type[Optimizer]) -> None:
    """The class names the nearest of its own arguments, but knows no key of a recipe."""
    known = {*inspect.signature(optimizer.__init__).parameters, *OPTIONS, *MODIFIERS, *_RECIPE_KEYS}
    for key in recipe:
        close = [each for each in _RECIPE_KEYS if each.startswith(f"{key}_")]
        close += difflib.get_close_matches(key.lower(), known, n=1)
        if key not in known and close and close[0] in _RECIPE_KEYS:
            raise UnknownKeyError(f"unknown argument {key!r}; did you mean {close[0]!r}?")


def _group(group: Settings, optimizer: type[Optimizer], course: recipe_rates.Course) -> Settings:
    if isinstance(group.get("rule"), str):
        group = {**group, "rule": class_named(group["rule"])}
    rule = group.get("rule")
    if isinstance(rule, type) and issubclass(rule, Optimizer) and hasattr(rule, "_declaration"):
        optimizer = rule
    return course.for_group(_settings(group, optimizer, course.total_steps))


def _settings(given: Settings, optimizer: type[Optimizer], total_steps: int | None) -> Settings:
    def is_literal(name: str) -> bool:
        return name in ("params", "order_params", "name") or _takes_text(optimizer, name)

    settings = {k: v if is_literal(k) else value_of(k, v, total_steps) for k, v in given.items()}
    if "betas" in settings and "betas" not in inspect.signature(optimizer.__init__).parameters:
        betas = _betas(settings.pop("betas"), optimizer)
        for twice in betas.keys() & settings:
            raise ValueError(f"'betas' sets {twice!r}, which is given too; keep one")
        settings.update(betas)
    return settings


def _betas(given: object, optimizer: type[Optimizer]) -> Settings:
    names = [n for n in ("beta1", "beta2", "beta3") if n in optimizer._declaration.arguments]
    if names[:2] != ["beta1", "beta2"]:
        raise UnknownKeyError(f"{optimizer.__name__} has no pair of betas, so it takes no 'betas'")
    if not is_list(given) or not 2 <= len(given) <= len(names):
        raise ValueError(f"betas must be a list, [{', '.join(names)}], got {given!r}")
    return dict(zip(names, given))


def _takes_text(optimizer: type[Optimizer], name: str) -> bool:
    """Whether digits mean themselves to this setting, as they do in a pattern of names."""
    try:
        optimizer._declaration.arguments[name].check(name, "0")
    except (KeyError, TypeError, ValueError):
        return False
    return True
