"""Small state in a checkpoint as it lies in memory: `ms_optim.compact.FORMAT.` before its key."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ms_optim.backends import memory
from ms_optim.backends.layout import Region, blocks_in
from ms_optim.checkpoints.saved import Bundle, StateError, as_array
from ms_optim.compiler.codecs import SMALL_CODECS, Codec, Plain, Split
from ms_optim.language.nodes import Slot
from ms_optim.state.entries import StateEntry, decoded

_CODECS = {codec.format: codec for codec in SMALL_CODECS}
_KEY = re.compile(rf"(.*?)ms_optim\.compact\.({'|'.join(_CODECS)})\.(.*)", re.DOTALL)


def _prefix(codec: Codec, slot: Slot) -> str:
    return f"ms_optim.compact.{'scales' if slot.per_block else codec.format}."


def _dtype(slot: Slot) -> str:
    """NumPy has no bfloat16, and so neither have most readers of files."""
    return "int16" if slot.dtype == "bfloat16" else slot.dtype


def parts_of(entry: StateEntry) -> list[StateEntry]:
    """An entry for each buffer of small state."""
    parts = []
    for slot, place in entry.places.items():
        assert isinstance(place, Region)
        raw, count = replace(slot, dtype=_dtype(slot)), place.span.stop - place.span.start
        prefix, shape = _prefix(entry.codec, slot), (count,) if slot.per_block else entry.shape
        places = {raw: replace(place, dtype=raw.dtype)}
        parts.append(StateEntry(prefix + entry.prefix, entry.name, "", shape, Plain(raw), places))
    return parts


@dataclass
class Compact(Bundle):
    codec: Codec
    values: list[object]  # One for each slot.
    weight: object | None  # Of a split master, if the file has it.

    def _arrays(self) -> list[np.ndarray]:
        arrays = [as_array(each).reshape(-1) for each in self.values]
        for key, slot, array in zip(self.keys, self.codec.slots, arrays):
            count = blocks_in(arrays[0].size) if slot.per_block else array.size
            if (array.dtype, array.size) != (_dtype(slot), count):
                raise StateError(
                    f"{key!r} must hold {count} numbers of {_dtype(slot)}, "
                    f"got {array.size} of {array.dtype}"
                )
        return arrays

    def taken_by(self, entry: StateEntry) -> dict[StateEntry, np.ndarray]:
        """What to write, and where."""
        arrays = self._arrays()
        if self.codec.format == entry.codec.format and entry.places and not entry.runs:
            return dict(zip(parts_of(entry), arrays))
        weight = None
        if isinstance(self.codec, Split):
            is_saved = getattr(self.weight, "shape", None) == entry.shape
            weight = as_array(self.weight if is_saved else entry.initial()).reshape(-1)
        arrays[0] = arrays[0].view(memory.numpy_dtype(self.codec.slots[0].dtype))
        return {entry: decoded(self.codec, arrays, weight)[entry.own].astype(entry.dtype)}


def bundled(state: Mapping[str, object]) -> Mapping[str, object]:
    """Gather each piece of small state into one value, under the key that it has in float32."""
    result = dict(state)
    for found in filter(None, map(_KEY.fullmatch, state)):
        path, codec, key = found[1], _CODECS[found[2]], found[3]
        keys = [path + _prefix(codec, slot) + key for slot in codec.slots]
        if keys[-1] not in state:
            raise StateError(
                f"the saved state has {keys[0]!r}, but lacks {keys[-1]!r}; keep both keys"
            )
        values, weight = [state[each] for each in keys], state.get(key.removeprefix("master."))
        result[path + key] = Compact(keys, getattr(values[0], "shape", ()), codec, values, weight)
    return result
