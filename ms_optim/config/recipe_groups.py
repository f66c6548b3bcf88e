"""A recipe's groups: by pattern, by depth, for LoRA+ and without weight decay."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

import mindspore as ms
from mindspore import nn

from ms_optim.arguments import Params
from ms_optim.config.values import is_list, value_of
from ms_optim.language.rule import Settings
from ms_optim.optimizers.grouping import group_by_depth, group_by_name, group_no_decay, matching
from ms_optim.protocols import names_of
from ms_optim.settings import checks
from ms_optim.settings.groups import LR_SCALE, as_dicts

KEYS = ("groups", "no_decay", "layer_decay", "layers", "loraplus_lr_ratio")
_LORA_B = r"(?i)lora_(embedding_)?(b|up)(?![a-z])"  # As peft, mindpet and diffusers name it.
_STACK = re.compile(r"((?:[^.]+\.)*?)\d+\.")  # What precedes a name's first number.
_EMBEDDING = re.compile(r"(?i)emb|wte|wpe|_token$")


def grouped(params: Params, recipe: Settings, network: nn.Cell | None) -> Params:
    """Return `params`, divided as the recipe says. The `network` has the frozen layers too."""
    given = {key: recipe[key] for key in KEYS if recipe.get(key) not in (None, "None")}
    if "layers" in given and "layer_decay" not in given:
        raise ValueError("layers needs layer_decay, the factor from one to the one before it")
    if given.get("groups", []) != []:
        params = group_by_name(params, _by_pattern(given["groups"]))
    if "layer_decay" in given:
        decay = checks.POSITIVE_FRACTION.number("layer_decay", value_of("", given["layer_decay"]))
        every = as_dicts(params)[1] if network is None else list(network.get_parameters())
        patterns = _patterns("layers", given["layers"]) if "layers" in given else _stack_of(every)
        layers = [layer for pattern in patterns for layer in _layers(pattern, every)]
        params = group_by_depth(params, layers, decay)
    if "loraplus_lr_ratio" in given:
        ratio = LR_SCALE.number("loraplus_lr_ratio", value_of("", given["loraplus_lr_ratio"]))
        advice = "; loraplus_lr_ratio is for LoRA's B matrices, so add the adapters first"
        matching(_LORA_B, as_dicts(params)[1], advice)
        params = group_by_name(params, {_LORA_B: {"lr_scale": ratio}})
    if (spared := given.get("no_decay", False)) is not False:
        decayed = _decayed_groups(params)
        params = group_no_decay(params, () if spared is True else _patterns("no_decay", spared))
        for name in decayed - _decayed_groups(params):
            raise ValueError(
                f"no_decay spares every parameter of group {name!r}, so its weight_decay would do "
                "nothing; leave one of the two out"
            )
    return params


def _decayed_groups(params: Params) -> set[str]:
    """Return the names of the groups that set a weight decay."""
    groups = (each for each in as_dicts(params)[0] if "name" in each)
    return {each["name"] for each in groups if value_of("", each.get("weight_decay"))}


def _patterns(name: str, given: object) -> tuple[str, ...]:
    listed = list(given) if is_list(given) else [given]
    for each in listed:
        if not isinstance(each, str):
            raise TypeError(f"{name} takes regular expressions, got {each!r}; put it in quotes")
        if each.startswith("*"):
            raise ValueError(
                f"{name} takes regular expressions, which are searched for in each name, "
                f"got {each!r}; leave the first * out, and write .* for any other"
            )
    return checks.patterns(name, listed)


def _by_pattern(groups: object) -> dict[str, Settings]:
    if not is_list(groups):
        raise TypeError(f"groups must be a list, in YAML with '- ' before each, got {groups!r}")
    by_pattern: dict[str, Settings] = {}
    for number, group in enumerate(groups):
        where = f"groups[{number}]"
        if not isinstance(group, Mapping) or group.get("match") in (None, "", []):
            raise ValueError(f"{where} needs 'match', the pattern of its names, got {group!r}")
        patterns = _patterns(f"match of {where}", group["match"])
        for pattern in patterns:
            if pattern in by_pattern:
                raise ValueError(f"the pattern {pattern!r} of {where} came earlier too; keep one")
            settings = {key: value for key, value in group.items() if key != "match"}
            if "lr_scale" in settings:  # The helpers multiply it.
                settings["lr_scale"] = value_of("lr_scale", settings["lr_scale"])
            by_pattern[pattern] = {"name": "|".join(patterns), **settings}
    return by_pattern


def _layers(pattern: str, parameters: list[ms.Parameter]) -> list[list[ms.Parameter]]:
    """Return one layer or, if the pattern captures a number, one for each number."""
    layers = defaultdict(list)
    for each in matching(pattern, parameters):
        found = next(filter(None, (re.search(pattern, name) for name in names_of(each))))
        numbers = (int(text) for text in found.groups() if text and text.isdecimal())
        layers[tuple(numbers)].append(each)
    return [layers[numbers] for numbers in sorted(layers)]


def _stack_of(parameters: list[ms.Parameter]) -> list[str]:
    """Return the patterns of a network that is embeddings, one numbered stack and a head."""
    names = [each.name for each in parameters]
    stacks = [found[1] if (found := _STACK.match(name)) else None for name in names]
    distinct = list(dict.fromkeys(each for each in stacks if each is not None))
    numbered = ["^" + re.escape(each) + r"(\d+)\." for each in distinct]
    advice = "list the patterns from input to output under 'layers'"
    if len(distinct) != 1:
        found_too = f", but these: {', '.join(numbered)}" if numbered else ""
        raise ValueError(
            f"layer_decay finds no single stack of numbered layers{found_too}; {advice}"
        )
    first = stacks.index(distinct[0])
    for place, name in enumerate(names):
        if stacks[place] is None and bool(_EMBEDDING.search(name)) != (place < first):
            raise ValueError(
                f"layer_decay cannot tell whether {name!r} comes before or after the layers "
                f"{numbered[0]}; {advice}"
            )
    embeddings = "|".join(f"^{re.escape(name)}$" for name in names[:first])
    return [embeddings, *numbered] if embeddings else numbered
