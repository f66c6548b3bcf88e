"""Reads the option `qk_clip`: which rows of which parameters each head's logits scale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from mindspore import nn

from ms_optim.protocols import LogitClip, Parameter


def clips_in(name: str, value: object) -> tuple[LogitClip, ...]:
    """Return the `QKClip` layers within a Cell, or within several."""
    given = value if isinstance(value, (list, tuple)) else () if value is None else [value]
    cells = [each for each in given if isinstance(each, nn.Cell)]
    if len(cells) < len(given):
        raise TypeError(f"{name} must be the network that holds the QKClip layers, got {value!r}")
    within = (cell for each in cells for _, cell in each.cells_and_names())
    found = {id(cell): cell for cell in within if "scaled_rows" in vars(cell)}
    if cells and not found:
        raise ValueError(
            f"{name} needs a network that calls a QKClip layer on its attention logits"
        )
    return tuple(found.values())


@dataclass(frozen=True)
class Scaling:
    """Each row of a parameter is multiplied by its head's `gamma` to its power."""

    axis: int
    heads: np.ndarray  # Counted through all clips.
    powers: np.ndarray


def scalings(clips: Sequence[LogitClip], parameters: Mapping[int, Parameter]) -> dict[int, Scaling]:
    """Return the scaling of each clipped parameter, by its position."""
    positions = {id(each): position for position, each in parameters.items()}
    found: dict[int, Scaling] = {}
    first = 0
    for clip in clips:
        for parameter, axis, rows, groups, power in clip.scaled_rows:
            if id(parameter) not in positions:
                raise ValueError(f"qk_clip scales {parameter.name!r}, so params must hold it")
            side = parameter.shape[axis]
            blank = Scaling(axis, np.full(side, -1), np.zeros(side))
            scaling = found.setdefault(positions[id(parameter)], blank)
            if scaling.axis != axis or (scaling.heads[rows] >= 0).any():
                raise ValueError(
                    f"qk_clip would scale rows of {parameter.name!r} twice; in a fused projection, "
                    "give the QKClip its query_rows and key_rows"
                )
            scaling.heads[rows], scaling.powers[rows] = first + groups, power
        first += clip.greatest.size
    return found
