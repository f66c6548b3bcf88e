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


def is_differentiated_eagerly() -> bool:
    """Tell whether the caller runs under `grad`, and not for a graph that is being compiled."""
    return is_recording_gradients() and _running("compile") is None


def is_compiled_under_grad() -> bool:
    """Tell whether a `jit` function is being compiled, which PyNative then differentiates."""
    return is_recording_gradients() and _running("compile") is not None


def cell_taking_a_parameter(unless_with: ms.Parameter) -> ms.nn.Cell | None:
    """Return the Cell that is being assigned a Parameter, or a list that lacks `unless_with`.

    A ParameterTuple does not count: training steps and optimizers keep their weights in one.
    """
    if frame := _running("insert_param_to_cell"):
        return frame.f_locals["self"] if frame.f_locals["check_name_contain_dot"] else None
    frame = _running("_set_attr_for_parameter_in_list_or_tuple")
    if frame is None or any(each is unless_with for each in frame.f_locals["value"]):
        return None
    return frame.f_locals["self"]


def is_saving() -> bool:
    return _running("save_checkpoint") is not None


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
