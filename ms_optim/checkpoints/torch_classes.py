"""Tells which class saved a torch state, and whether its flags are the optimizer's.

The state does not name its class, but the keys of its groups and of its slots give it away.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from ms_optim.checkpoints.saved import Saved
from ms_optim.checkpoints.torch_layouts import Fields
from ms_optim.language.rule import Settings
from ms_optim.settings.declaration import declaration_of
from ms_optim.settings.groups import Group


@dataclass(frozen=True)
class Receiver:
    """The class that updates a parameter, and its settings there."""

    title: str
    settings: Settings
    takes_any: bool  # A user's own rule, or a wrapper, may stand for any of torch's classes.

    @staticmethod
    def of(group: Group, settings: Settings) -> Receiver:
        declaration = (
            declaration_of("rule", rule) if (rule := group.rule_class) else group.declaration
        )
        title = declaration.name if settings.get("use_muon", True) else "AdamW"
        module = declaration.rule.update.__module__
        is_users = not module.startswith("ms_optim.") or module == "ms_optim.optimizers.custom"
        return Receiver(title, settings, is_users or title == "LARS")


@dataclass(frozen=True)
class _Class:
    name: str
    has: str  # Keys of a group, or slots.
    heirs: str  # Our classes that can go on with its state.
    lacks: str = ""


_ADAMS = "Adam AdamW LazyAdam"  # The flag `decoupled_weight_decay` tells them apart.
_CLASSES = (
    _Class("SGD", "dampening nesterov", "SGD Momentum"),
    _Class("Muon", "ns_steps", "Muon"),
    _Class("RMSprop", "alpha centered", "RMSProp"),
    _Class("Adadelta", "acc_delta", "Adadelta"),
    _Class("Adagrad", "lr_decay", "Adagrad"),
    _Class("ASGD", "lambd", "ASGD"),
    _Class("Rprop", "etas", "Rprop"),
    _Class("Adamax", "exp_inf", "AdaMax"),
    _Class("NAdam", "momentum_decay", "NAdam"),
    _Class("Adam or AdamW", "amsgrad exp_avg_sq", _ADAMS),
    _Class("RAdam", "decoupled_weight_decay exp_avg_sq", "RAdam", "amsgrad momentum_decay"),
    _Class("SparseAdam", "maximize exp_avg_sq", "Adam LazyAdam", "weight_decay"),
    _Class("FusedAdam", "bias_correction exp_avg_sq", f"{_ADAMS} AdamWeightDecay", "max_grad_norm"),
    _Class("Lamb", "grad_averaging exp_avg_sq", "Lamb"),
    _Class("ADOPT", "clip_exp", "ADOPT"),
)
# The names that our classes have for each flag.
_FLAGS = {
    "nesterov": ("nesterov", "use_nesterov"),
    "amsgrad": ("amsgrad", "use_amsgrad"),
    "maximize": ("maximize",),
    "centered": ("centered",),
    "decoupled_weight_decay": ("decoupled_weight_decay",),
    "bias_correction": ("bias_correction",),
    "caution": ("cautious",),
    "adjust_lr_fn": ("adjust_lr_fn",),
}


def another_class(keys: Collection[str], receiver: Receiver) -> str | None:
    """Name the class that has these keys of a group and slots, unless `receiver` is its heir."""
    found = [
        each
        for each in _CLASSES
        if all(key in keys for key in each.has.split())
        and not any(key in keys for key in each.lacks.split())
    ]
    # A wrapper or the user may add keys to a group, so one class that fits is enough.
    if receiver.takes_any or any(receiver.title in each.heirs.split() for each in found):
        return None
    return found[0].name if found else None


def flags_of(settings: Settings) -> dict[str, bool]:
    """Return those of torch's flags that a group of ours has, by torch's names."""
    pairs = ((flag, settings.get(name)) for flag, names in _FLAGS.items() for name in names)
    # `caution` is timm's, and an option that a resumed run may turn on or off.
    return {flag: held for flag, held in pairs if isinstance(held, bool) and flag != "caution"}


def note_flags(saved: Saved, group: Fields, number: int, receiver: Receiver) -> None:
    """Note where a saved group's flags are not those of a parameter in our group `number`."""
    for flag in _other_flags(group, receiver):
        saved.other_flags[number] = group
        doubt = f"the saved run had {flag} and this optimizer has not, so build it with that"
        if doubt not in saved.doubts:
            saved.doubts.append(doubt)


def _other_flags(group: Fields, receiver: Receiver) -> Iterator[str]:
    """Yield each flag of a saved group that the receiver has otherwise, as `name=value`."""
    built_in = {
        "decoupled_weight_decay": receiver.title == "AdamW",
        "bias_correction": receiver.title != "AdamWeightDecay",
    }
    for flag in filter(group.__contains__, _FLAGS):
        held = [receiver.settings[name] for name in _FLAGS[flag] if name in receiver.settings]
        ours = held[0] if held else built_in.get(flag)
        if (held or not receiver.takes_any) and _meaning(ours) != _meaning(group[flag]):
            yield f"{flag}={group[flag]!r}"


def _meaning(flag: object) -> object:
    return flag if flag and flag != "original" else False  # Muon's word for None.
