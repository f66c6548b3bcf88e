"""Encodes and decodes flat arrays on the host, a part at a time, so that temporaries stay small."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ms_optim.backends import memory
from ms_optim.compiler.codecs import Codec, Plain, Split, weight_slot
from ms_optim.language import host, nodes
from ms_optim.language.nodes import BLOCK, Level, Slot
from ms_optim.language.symbols import as_number, read

_WRITTEN = read(Slot("written", Level.ELEMENT))
_PART = 512 * BLOCK


def _parts(count: int) -> Iterator[slice]:
    return (slice(start, start + _PART) for start in range(0, count, _PART))


def decoded(codec: Codec, arrays: Sequence[np.ndarray], weight: np.ndarray | None) -> np.ndarray:
    """`arrays` has one for each slot. A split master needs its `weight` too."""
    held, root = dict(zip(codec.slots, arrays)), codec.decode().node
    if isinstance(codec, Split):
        assert weight is not None
        held[weight_slot(codec.dtype)] = weight
    result = np.empty(arrays[0].size, np.float32)
    for part in _parts(result.size):
        blocks = slice(part.start // BLOCK, part.stop // BLOCK)
        given = {
            nodes.load(slot): np.repeat(array[blocks], BLOCK)[: result[part].size]
            if slot.per_block
            else memory.to_numpy(array[part]).astype(np.float32)
            for slot, array in held.items()
        }
        result[part] = host.evaluate(root, given)
    return result


def encoded(codec: Codec, flat: np.ndarray) -> list[np.ndarray]:
    """An array for each slot, rounded to the nearest."""
    if isinstance(codec, Plain) or not flat.size:
        return [memory.from_float32(flat, slot.dtype) for slot in codec.slots]
    writes = [(slot, as_number(value)) for slot, value in codec.encode(_WRITTEN, None)]
    done: list[list[np.ndarray]] = [[] for _ in writes]
    for part in _parts(flat.size):
        for (slot, value), pieces in zip(writes, done):
            values = host.evaluate(value, {_WRITTEN.node: flat[part]})
            with np.errstate(invalid="ignore"):  # A weight that is NaN may have any byte beside it.
                pieces.append(values[:: BLOCK if slot.per_block else 1].astype(slot.dtype))
    return list(map(np.concatenate, done))
