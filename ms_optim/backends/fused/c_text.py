"""Small pieces of C++ text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from importlib import resources

from ms_optim import devices
from ms_optim.backends.fused.compilers import FusedUnavailableError
from ms_optim.language.nodes import Axes, Node

C_TYPES = {
    "float32": "float",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float64": "double",
    "int8": "int8_t",
    "uint8": "uint8_t",
    "int32": "int32_t",
}
_LANGUAGE = {
    devices.CPU: (
        "basics.h",
        "cpu_lanes.h",
        "values.h",
        "formats.h",
        "cpu_loops.h",
        "thread_pool.h",
    ),
    devices.GPU: ("basics.h", "cuda_lanes.h", "values.h", "formats.h", "cuda_loops.h"),
}


def literal(value: float | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if math.isfinite(value):
        return repr(value)
    return "not_a_number()" if math.isnan(value) else f"{'-' * (value < 0)}infinity()"


def operation(found: Node, args: Iterable[str]) -> str:
    dtype = f"<{C_TYPES[found.attr]}>" if found.op == "round" else ""
    return f"op_{found.op}{dtype}({', '.join(args)})"


def mask(axes: Axes) -> str:
    return bin(sum(1 << axis for axis in axes))


def block(head: str, lines: Iterable[str], tail: str = "") -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), f"}}{tail}"]


def native_text(name: str, package: str = "ms_optim.backends.fused") -> str:
    return (resources.files(package) / "native" / name).read_text()


def preamble(device: devices.Device, sizes: Mapping[str, float]) -> list[str]:
    """What a kernel starts with: its constants, and the language's operations on `device`."""
    if device not in _LANGUAGE:
        raise FusedUnavailableError(f"fused kernels exist for CPU and GPU, not for {device.name}")
    return [
        *(f"constexpr auto {name} = {value};" for name, value in sizes.items()),
        *map(native_text, _LANGUAGE[device]),
    ]
