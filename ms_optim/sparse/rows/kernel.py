"""A built row update, and the direct call into it."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from ms_optim import devices
from ms_optim.backends import cuda
from ms_optim.backends.fused import library
from ms_optim.backends.fused.c_text import block, native_text, preamble
from ms_optim.backends.fused.emit import Code
from ms_optim.backends.fused.launcher import words
from ms_optim.compiler.passes import Tick, tick_of
from ms_optim.sparse.batches import out_of_range
from ms_optim.sparse.rows.grouping import Grouping, blocks_for
from ms_optim.sparse.rows.rule import RowRule

_OUT_OF_RANGE, _OUT_OF_MEMORY = -1, -2  # As in native/cpu_rows.h.

Described = ctypes.Array[ctypes.c_int64]


def described(rule: RowRule, addresses: Sequence[int]) -> Described:
    """A `Table` of native/table.h, given where the rule's arrays lie, and then any totals."""
    arrays, totals = addresses[: len(rule.slots)], addresses[-1] if rule.program.totals else 0
    widths = (
        np.dtype(slot.dtype).itemsize * math.prod(rule.shape_of(slot)[1:]) for slot in rule.slots
    )
    return words([*rule.shape, *arrays, *widths, totals])


def _source(rule: RowRule, device: devices.Device) -> tuple[str, np.ndarray]:
    """The text, and the constants that it reads."""
    code = Code(rule.program, rule.slots[1:])
    sizes = {
        **code.sizes,
        "PREFETCH_BYTES": 0,  # What follows a row is seldom the next one wanted.
        "TEAM": cuda.WARP,
        "ARRAYS": len(rule.slots),
        "INPUTS": len(rule.inputs),
        "CONSTANTS": len(code.numbers),
    }
    kind, times = "cuda" if device.is_cuda else "cpu", code.segments[0].stages
    headers = "rows.h", f"{kind}_groups.h", "repeats.h", "table.h", f"{kind}_rows.h"
    of_step = [f"stage{time}(c, S);" for time in times if tick_of(time) is Tick.STEP]
    of_row = [f"stage{time}(t, S, T);" for time in times if tick_of(time) is not Tick.STEP]
    lines = [
        *preamble(device, sizes),
        *(native_text(name, "ms_optim.sparse.rows") for name in headers),
        *code.functions,
        *block("DEVICE void compute_step(const Step& c, double* S)", of_step),
        *block("DEVICE void update_member(Member& t, const double* S, double* T)", of_row),
    ]
    return "\n".join(lines), np.array([*code.numbers, 0.0])


class HostKernel:
    def __init__(self, rule: RowRule) -> None:
        text, self._constants = _source(rule, devices.CPU)
        self._update, self._constants_at = library.for_cpu(text).Update, self._constants.ctypes.data
        pointer, size = ctypes.c_void_p, ctypes.c_int64
        self._update.argtypes = [*[pointer] * 4, size, pointer, size]

    def update(self, table: Described, inputs_at: int, ids: np.ndarray, gradients_at: int) -> None:
        status = self._update(
            table,
            self._constants_at,
            inputs_at,
            ids.ctypes.data,
            ids.itemsize,
            gradients_at,
            ids.size,
        )
        if status == _OUT_OF_RANGE:
            raise out_of_range(ids, table[0])
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"no memory is left to group {ids.size} ids; use smaller batches")


class DeviceKernel:
    def __init__(self, rule: RowRule, device: devices.Device) -> None:
        text, self._constants = _source(rule, device)
        self._module, self.grouping = library.for_gpu(text), Grouping(rule.shape[1])

    def queue_update(
        self, table: Described, inputs: Sequence[int | float], stream: int | None
    ) -> None:
        """Update the batch that was grouped last. An input is a float, or its address."""
        addresses = [each if isinstance(each, int) else 0 for each in inputs]
        values = np.array([*inputs, 0, *self._constants], np.float64).view(np.int64).tolist()
        arguments = [*self.grouping.groups, *table, *addresses, 0, *values]
        blocks = blocks_for(self.grouping.count * cuda.WARP)
        self._module.launch("update_rows", blocks, stream, arguments)
