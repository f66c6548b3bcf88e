"""Says which of an optimizer's parameters each of torch's numbers or names stands for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from ms_optim.checkpoints.saved import StateError, listing
from ms_optim.checkpoints.torch_layouts import Fields, Nested, listed

if TYPE_CHECKING:
    from ms_optim.checkpoints.importers import Target

# What MindSpore's norm and embedding layers call torch's parameters.
_SPELLINGS = {"weight": ("gamma", "embedding_table"), "bias": ("beta",)}
_BY_HAND = "pass rename={number: name}"


def ids_of(group: Fields) -> list[str]:
    return [str(each) for each in listed(group, "params")]


def our_names(theirs: Nested, target: Target, rename: Mapping[str, str]) -> dict[str, str]:
    """Name torch's parameters: as `rename` says, or by the names they have, or by position."""
    groups = theirs["param_groups"]
    ids = [each for group in groups for each in ids_of(group)]
    named = _saved_names(theirs, target)
    if unknown := rename.keys() - {*(ids or rename), *theirs["state"], *named.values()}:
        raise StateError(listing("rename names what the saved state lacks:", sorted(unknown)))
    if not named and not any(old.isdecimal() for old in rename):
        ours = _in_torchs_order(groups, target)
        return dict(zip(ids or map(str, range(len(ours))), ours))
    taken = {*named.values(), *rename.values()}
    found = {
        each: rename.get(name) or _spelled(name, target, taken) for each, name in named.items()
    }
    found.update({old: new for old, new in rename.items() if old not in named.values()})
    found = {each: target.holders.get(name, name) for each, name in found.items()}
    if twice := [name for name, count in Counter(found.values()).items() if count > 1]:
        raise StateError(f"{listing('two saved parameters would load into', twice)}; keep one")
    return found


def _saved_names(theirs: Nested, target: Target) -> dict[str, str]:
    named = {each: each for each in theirs["state"] if not each.isdecimal()}
    for group in theirs["param_groups"]:
        named.update(zip(ids_of(group), map(str, listed(group, "param_names"))))
        texts = (each for each in listed(group, "params") if isinstance(each, str))
        named.update({each: each for each in texts if each in target.order or not each.isdecimal()})
    return named


def _spelled(name: str, target: Target, taken: Collection[str]) -> str:
    """Return the name that the optimizer knows a saved name by."""
    path, dot, last = name.rpartition(".")
    others = (path + dot + each for each in _SPELLINGS.get(last, ()))
    for each in (name, *(other for other in others if other not in taken)):
        if (met := each if each in target.holders else target.renamed.get(each)) is not None:
            return met
    return name


def _in_torchs_order(groups: Sequence[Fields], target: Target) -> list[str]:
    """List our parameters group by group if torch had our groups, and else as they were given."""
    by_group, as_given = (
        list(dict.fromkeys(target.holders.get(name, name) for name in names))
        for names in (target.groups, target.order)
    )
    groups = [group for group in groups if ids_of(group)]
    sizes = [len(ids_of(group)) for group in groups]
    if sizes and sum(sizes) != len(as_given):
        raise StateError(
            f"torch's optimizer had {sum(sizes)} parameters and this one has {len(as_given)}, so "
            f"positions cannot match them; {_BY_HAND}"
        )
    ours = Counter(target.groups[name] for name in by_group)
    if sizes == list(ours.values()) and not _are_exchanged(groups, by_group, target):
        return by_group
    if sizes != list(ours.values()) and (len(sizes) == 1 or by_group == as_given):
        return as_given
    raise StateError(
        "torch's state has no names, and its groups are not this optimizer's in their order, so "
        f"positions cannot match the parameters; build the groups as torch had them, or {_BY_HAND}"
    )


def _are_exchanged(groups: Sequence[Fields], names: Sequence[str], target: Target) -> bool:
    """Tell whether the decays show that a grouping helper has put the groups in another order."""
    theirs = [group.get("weight_decay") for group in groups for _ in ids_of(group)]
    ours = [target.rules[name].settings.get("weight_decay") for name in names]
    are_numbers = all(isinstance(each, (int, float)) for each in (*theirs, *ours))
    return (
        target.request.is_ordered
        and are_numbers
        and theirs != ours
        and Counter(theirs) == Counter(ours)
    )
