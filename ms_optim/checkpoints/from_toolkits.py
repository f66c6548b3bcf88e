"""Reads the state of toolkits' own optimizers, where it is more than our state under other keys."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ms_optim.checkpoints.saved import Saved
from ms_optim.protocols import Cell
from ms_optim.schedules.base import Schedule
from ms_optim.settings.request import value_of_cell

if TYPE_CHECKING:
    from ms_optim.checkpoints.importers import Target

MUONS_SUM = "muon_m."  # Of the gradients, each times a power of the momentum.


def take_suffixed(saved: Saved, target: Target) -> None:
    """Take keys that end with the state's name, and drop the zeros that stand for no state."""
    keys = {
        prefix + each.name for each in target.entries for prefix in (each.prefix, *each.aliases)
    }
    for name, group in zip(target.order, target.request.group_of_each):
        imports = group.declaration.imports
        moves = {name + suffix: prefix + name for suffix, prefix in imports.suffixes.items()}
        if all(key in saved for key in moves):  # One alone may be a weight, such as `weight_v`.
            saved.move(moves)
        for key in (prefix + name for prefix in (*imports.prefixes, *imports.suffixes.values())):
            if key not in keys and _is_dummy(saved, key):
                saved.drop([key])


def _is_dummy(saved: Saved, key: str) -> bool:
    return getattr(saved.values.get(key), "shape", None) in ((), (1,)) and not saved.peek(key).any()


def hand_out_shared(saved: Saved, target: Target) -> None:
    """Give each parameter the numbers that a toolkit's class keeps once for all."""
    for key, state in target.request.declaration.stock.shared:
        for name in target.order if key in saved else ():
            saved.values[f"{state}.{name}"] = saved.amount(key)


def take_muons(saved: Saved, target: Target) -> None:
    """mindone's and mindformers' Muon list every state for every parameter, some as dummies."""
    for name, receiver in target.rules.items():
        summed, m, v = MUONS_SUM + name, f"exp_avg.{name}", f"exp_avg_sq.{name}"
        if "denom" in saved and m in saved and (v not in saved or not saved.peek(v).size):
            saved.drop([v])  # mindone's.
            saved.move({m: summed})
        elif summed in saved:  # mindformers'.
            adams = {f"adam_m.{name}": m, f"adam_v.{name}": v}
            if saved.peek(summed).ndim > 1:
                saved.drop(adams)
            else:
                saved.drop([summed])
                if receiver.title == "AdamW":
                    saved.move({old: new for old, new in adams.items() if old in saved})
        if summed in saved and receiver.title == "Muon":
            share = 1 - _at_saved_step(receiver.settings["momentum"], saved)
            saved.values[summed] = share * saved.peek(summed).astype("float32")
            saved.move({summed: f"momentum_buffer.{name}"})


def _at_saved_step(setting: float | Schedule | Cell, saved: Saved) -> float:
    if isinstance(setting, float):
        return setting
    step = next((int(saved.amount(k)) for k in ("global_step", "state_step") if k in saved), 0)
    return setting(step) if isinstance(setting, Schedule) else value_of_cell(setting, step)
