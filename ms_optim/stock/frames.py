"""Reads the stack frames of MindSpore's loader, exporter and compiler, which offer no hooks."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FrameType

import mindspore as ms

from ms_optim._mindspore import is_recording_gradients


def _running(function: str) -> FrameType | None:
    """Return the frame of MindSpore's function of this name, if it is among our callers."""
    frame = inspect.currentframe()
    while frame and not (
        frame.f_code.co_name == function
        and frame.f_globals.get("__name__", "").startswith("mindspore.")
    ):
        frame = frame.f_back
    return frame


def may_be_differentiated() -> bool:
    """Tell whether the caller runs under `grad`, or a graph is being compiled from it."""
    return is_recording_gradients() or _running("compile") is not None


def is_exporting() -> bool:
    return _running("export") is not None


def export_wants_parameters() -> bool:
    """Tell whether `mindspore.export` has its graph, and is looking up the Parameters in it."""
    return _running("parameters_dict") is not None and is_exporting()


@dataclass
class Load:
    """A call of `load_param_into_net`."""

    net: ms.nn.Cell
    saved: Mapping[str, object]
    is_strict: bool
    stand_ins: dict[int, ms.nn.Cell] = field(default_factory=dict)  # By the optimizers' ids.


def load_in_progress() -> Load | None:
    """Return the running `load_param_into_net`. It shows a Cell one tensor at a time, but its
    frame has them all.
    """
    if (frame := _running("load_param_into_net")) is None:
        return None
    own = frame.f_locals
    if not {"net", "parameter_dict", "strict_load"} <= own.keys():
        warnings.warn(
            f"ms_optim cannot see the file that MindSpore {ms.__version__} is loading, so the "
            "state is neither checked nor migrated; use opt.load_state_dict instead",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return own.setdefault("ms_optim", Load(own["net"], own["parameter_dict"], own["strict_load"]))
