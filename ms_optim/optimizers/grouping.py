"""Helpers that split parameters into groups.

Each takes what an optimizer takes as `params` and returns the same, so they nest. The result ends
with `order_params`: gradients keep the order of the list that the first helper was given. A sparse
embedding's handle counts as its table, with the table's name and shape.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

import mindspore as ms
from mindspore import nn

from ms_optim.arguments import Params
from ms_optim.language import Settings
from ms_optim.protocols import names_of, table_behind
from ms_optim.settings import checks
from ms_optim.settings.groups import LR_SCALE, as_dicts

Groups = list[Settings]
Layer: TypeAlias = str | nn.Cell | list[ms.Parameter]
_Kind = TypeVar("_Kind")
_NO_DECAY = {"weight_decay": 0.0}
_SHOWN = 6


def group_by_name(params: Params, settings: Mapping[str, Settings]) -> Groups:
    """Give settings to the parameters whose names match.

    Args:
        params: Parameters, or groups of them.
        settings: A group's keys for each regular expression, which is searched for in each name.
            The first match wins, and other parameters keep the optimizer's settings.

    Raises:
        ValueError: If a pattern matches no parameter, or only those that an earlier one took.

    Examples:
        >>> net = nn.SequentialCell(nn.Dense(2, 2), nn.Dense(2, 1))
        >>> groups = ms_optim.group_by_name(net.trainable_params(), {"^1": {"lr": 0.1}})
        >>> for group in groups[:-1]:
        ...     print([each.name for each in group["params"]], group.get("lr"))
        ['0.weight', '0.bias'] None
        ['1.weight', '1.bias'] 0.1
    """
    if not isinstance(settings, Mapping) or not all(
        isinstance(each, Mapping) for each in settings.values()
    ):
        raise TypeError(f"settings must map each pattern to a dict of settings, got {settings!r}")
    groups, parameters = as_dicts(params)
    chosen: dict[int, str] = {}
    for pattern in checks.patterns("settings", list(settings)):
        if "params" in settings[pattern]:
            raise ValueError(f"the settings of {pattern!r} cannot hold 'params'")
        free = [each for each in matching(pattern, parameters) if id(each) not in chosen]
        if not free:
            raise ValueError(f"all that {pattern!r} matches goes to earlier patterns; put it first")
        chosen.update(dict.fromkeys(map(id, free), pattern))
    return _split(groups, parameters, lambda each: chosen.get(id(each)), settings)


def group_no_decay(params: Params, also: str | Sequence[str] = ()) -> Groups:
    """Exempt biases and the scales of norm layers from weight decay.

    Args:
        params: Parameters, or groups of them. Those with fewer than two axes are exempted.
        also: Regular expressions for further names to exempt, such as embeddings.

    Raises:
        ValueError: If a pattern matches no parameter.

    Examples:
        >>> net = nn.SequentialCell(nn.Dense(2, 2), nn.Dense(2, 1))
        >>> groups = ms_optim.group_no_decay(net.trainable_params())
        >>> for group in groups[:-1]:
        ...     print([each.name for each in group["params"]], group.get("weight_decay"))
        ['0.weight', '1.weight'] None
        ['0.bias', '1.bias'] 0.0
    """
    groups, parameters = as_dicts(params)
    named = {
        id(each)
        for pattern in checks.patterns("also", also)
        for each in matching(pattern, parameters)
    }
    named |= {id(each) for each in parameters if len(weights_of(each).shape) < 2}
    return _split(groups, parameters, lambda each: id(each) in named, {True: _NO_DECAY})


def group_by_depth(params: Params, layers: Iterable[Layer], decay: float) -> Groups:
    """Layer-wise rate decay: the further a layer is from the output, the lower its rate.

    The last of `layers` gets `decay` times the rate, the one before it `decay ** 2`, and so on.
    Parameters in none of them, such as the head, keep the full rate. It works on schedules too.
    A frozen Cell keeps its place, so freezing it changes no other layer's rate.

    Args:
        params: Parameters, or groups of them.
        layers: From input to output: Cells, lists of Parameters, or regular expressions to search
            for in each name.
        decay: The factor from one layer to the one before it.

    Raises:
        ValueError: If a layer that is not frozen has none of the parameters, a pattern matches
            none, or two layers have the same one.

    Examples:
        >>> net = nn.SequentialCell(nn.Dense(2, 2), nn.Dense(2, 1))
        >>> groups = ms_optim.group_by_depth(net.trainable_params(), [net[0], net[1]], decay=0.5)
        >>> for group in groups[:-1]:
        ...     print([each.name for each in group["params"]], group.get("lr_scale"))
        ['0.weight', '0.bias'] 0.25
        ['1.weight', '1.bias'] 0.5
    """
    decay = checks.POSITIVE_FRACTION.number("decay", decay)
    if isinstance(layers, str) or not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list of Cells or patterns, got {layers!r}")
    listed = list(layers)
    if not listed:
        raise ValueError(f"layers must hold at least one layer, got {layers!r}")
    groups, parameters = as_dicts(params)
    depths: dict[int, int] = {}
    for depth, layer in enumerate(listed):
        for each in _parameters_of(f"layers[{depth}]", layer, parameters):
            if depths.setdefault(id(each), depth) != depth:
                raise ValueError(
                    f"parameter {each.name!r} is in both layers[{depths[id(each)]}] "
                    f"and layers[{depth}]; "
                    "keep it in one"
                )
    scales = {depth: {"lr_scale": decay ** (len(listed) - depth)} for depth in range(len(listed))}
    return _split(groups, parameters, lambda each: depths.get(id(each)), scales)


def _parameters_of(name: str, layer: object, parameters: list[ms.Parameter]) -> list[ms.Parameter]:
    if isinstance(layer, str):
        advice = "; name a frozen layer by its Cell"
        return matching(checks.patterns(name, layer)[0], parameters, advice)
    held = list(layer.get_parameters()) if isinstance(layer, nn.Cell) else layer
    if not isinstance(held, list) or not all(
        isinstance(each, ms.common.Parameter) for each in held
    ):
        raise TypeError(
            f"{name} must be a list of Parameters, a Cell or a regular expression, got {layer!r}"
        )
    own = {id(weights_of(each)) for each in held}
    found = [each for each in parameters if id(weights_of(each)) in own]
    if not found and (not own or any(each.requires_grad for each in held)):
        raise ValueError(f"{name}, a {type(layer).__name__}, holds none of the parameters")
    return found


def weights_of(parameter: ms.Parameter) -> ms.Parameter:
    table = table_behind(parameter)
    return parameter if table is None else table.weights


def matching(pattern: str, parameters: list[ms.Parameter], advice: str = "") -> list[ms.Parameter]:
    found = [each for each in parameters if any(re.search(pattern, n) for n in names_of(each))]
    if not found:
        names = ", ".join(repr(weights_of(each).name) for each in parameters[:_SHOWN])
        more = f" and {len(parameters) - _SHOWN} more" if len(parameters) > _SHOWN else ""
        raise ValueError(
            f"the pattern {pattern!r} matches no parameter; there are {names}{more}{advice}"
        )
    return found


def _split(
    groups: Groups,
    order: list[ms.Parameter],
    kind_of: Callable[[ms.Parameter], _Kind | None],
    settings: Mapping[_Kind, Settings],
) -> Groups:
    """Each group, divided by `kind_of`; a part gains the settings that its kind has."""
    parts = []
    for group in groups:
        kinds: dict[_Kind | None, list[ms.Parameter]] = {}
        for each in group["params"]:
            kinds.setdefault(kind_of(each), []).append(each)
        for kind, members in kinds.items():
            added = {} if kind is None else settings.get(kind, {})
            part = {**group, **added, "params": members}
            if "lr_scale" in group and "lr_scale" in added:
                first, second = (
                    LR_SCALE.number("lr_scale", each["lr_scale"]) for each in (group, added)
                )
                part["lr_scale"] = first * second
            parts.append(part)
    return [*parts, {"order_params": order}]
