"""Brings the checkpoints of earlier releases to today's format, one format at a time.

Each migration returns a new value, and reads only the file and what `Loader` says.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ms_optim.checkpoints.saved import Saved
from ms_optim.compiler.counts import COUNT_PREFIX
from ms_optim.compiler.rates import FACTOR, RATE, SCALE, of_group

MISSED_PREFIX = "missed_steps."


@dataclass(frozen=True)
class Loader:
    """What earlier files do not say of their run, and the loading optimizer does."""

    scheduled_groups: Collection[int]
    handles: Collection[str]


def migrated(saved: Saved, number: int, loader: Loader) -> Saved:
    """Return a file of format `number` in today's."""
    for migration in (_from_1_to_2, _from_2_to_3)[number - 1 :]:
        saved = migration(saved, loader)
    return saved


def _from_1_to_2(old: Saved, loader: Loader) -> Saved:
    """Format 1 has how far each count is behind `global_step`, and no factors on schedules."""
    new = old.copy()
    step = new.amount("global_step", (1,), "int32") if "global_step" in new else None
    for key in [key for key in old.values if key.startswith(MISSED_PREFIX)]:
        missed = new.array(key, (), "int32")
        if step is not None:
            count = COUNT_PREFIX + key.removeprefix(MISSED_PREFIX)
            new.move({key: count})
            new.values[count] = np.maximum(step - missed, 0)
    if f"scheduled_{RATE}" in old:
        new.values[FACTOR] = 1.0
    for number in loader.scheduled_groups:
        if of_group(RATE, number) not in old:
            new.values[of_group(FACTOR, number)] = 1.0
    return new


def _from_2_to_3(old: Saved, loader: Loader) -> Saved:
    """Format 2 has the rate as assigned, the rate as it would be without that, and their last
    ratio, which scaled every group. It also has an unused window for each table's handle.
    """
    new = old.copy()
    for prefix in ("", "scheduled_"):
        keys = [prefix + name for name in (RATE, "rate_reference", SCALE)]
        found = [float(new.amount(key)) for key in keys if old.has_number(key)]
        new.drop(keys if prefix else keys[1:])
        if len(found) < len(keys):
            continue
        assigned, reference, scale = found
        if reference and assigned != float(np.float32(reference * scale)):
            scale = assigned / reference
        if prefix:
            new.values[SCALE] = scale
        elif any(key.startswith((f"{RATE}_group_", f"{FACTOR}_group_")) for key in old.values):
            new.values.update({SCALE: scale, RATE: assigned / scale if scale else reference})
        # Otherwise `learning_rate` is the one rate, and callbacks go on setting it.
    prefixes = ("accumulated.", "accumulated_any.")
    new.drop([prefix + name for prefix in prefixes for name in loader.handles])
    return new
