"""Muon's iteration within the CPU's launch: its call and its tables, for native/newton_schulz.h.

Its products are symmetric, which MindSpore's ops cannot use, and on small matrices leaving the
launch for those ops costs more than they do.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

import numpy as np

from ms_optim.compiler.passes import Call
from ms_optim.language.nodes import Level, Shape, Slot
from ms_optim.rules import newton_schulz
from ms_optim.rules.blocks import division
from ms_optim.rules.coefficients import in_runs

HEADERS = ("multiply_add.h", "tiles.h", "newton_schulz.h")
# In tiles: the most room of a block that one thread takes alone, and what is worth another thread.
SIZES = {"SMALL_ROOM": 512, "TILES_PER_THREAD": 64}
PLAN = Slot("plan", Level.TENSOR, "int64", temporary=True)
_SIDE = 32
TILE = _SIDE**2


def can_run(call: Call) -> bool:
    functions = newton_schulz.orthogonalized, newton_schulz.with_even_rows
    is_matrix = call.source.op == "matrix"
    return (
        is_matrix and call.source.attr.function in functions and call.inputs[0].dtype == "float32"
    )


def text_of(call: Call, kernel: int, number: Callable[[Slot], int]) -> list[str]:
    """Return the lines that make a call, given each slot's number."""
    steps = ", ".join(
        f"{{{{{a!r}, {b!r}, {c!r}}}, {str(position == len(run)).lower()}}}"
        for run in in_runs(call.source.attr.settings[0])
        for position, (a, b, c) in enumerate(run, 1)
    )
    fields = kernel, "steps", len(call.source.attr.settings[0]), *map(number, (PLAN, *call.inputs))
    return [
        f"const NewtonSchulzStep steps[] = {{{steps}}};",
        f"orthogonalize(c, {{{', '.join(map(str, fields))}}});",
    ]


def room_for(call: Call, shape: Shape) -> int:
    """Return the tiles of two copies of a parameter's largest block, and of four Gram matrices."""
    found = division(shape, call.source.attr.settings[1])
    longest = (max(part.length for part in parts) for parts in (found.rows, found.columns))
    width, height = sorted(-(-side // _SIDE) for side in longest)
    return (2 * (height | 1) + 4 * (width | 1)) * width


def plan_for(call: Call, shape: Shape) -> np.ndarray:
    _, split, adjustment, _ = call.source.attr.settings
    count, height, width, rows, columns = division(shape, split)
    head = count, height, width, len(rows), len(columns), room_for(call, shape)
    factors = [
        newton_schulz.shape_factor(down.length, across.length, adjustment)
        for down, across in product(rows, columns)
    ]
    parts = np.array([*rows, *columns]).ravel()
    return np.concatenate([head, parts, np.array(factors).view(np.int64)], dtype=np.int64)
