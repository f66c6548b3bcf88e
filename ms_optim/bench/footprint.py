"""The most memory that the process, or its device, has held."""

from __future__ import annotations

import ctypes
import gc
import re
from pathlib import Path

import mindspore as ms

from ms_optim import devices


def reset_peak() -> int | None:
    """Gives the bytes held now, or None where the peak cannot be reset."""
    if not devices.current().is_host:
        ms.runtime.reset_max_memory_allocated()
        return peak()
    gc.collect()
    try:
        ctypes.CDLL(None).malloc_trim(0)  # Or the step would reuse memory that is counted already.
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError):
        return None
    return peak()


def peak() -> int:
    if not devices.current().is_host:
        return ms.runtime.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
