"""Chooses between an installed class and the stock class that it replaces.

A script that asks for nothing of ours keeps the stock class wherever ours would be slower, or would
refuse to run.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable, Mapping

import mindspore as ms

from ms_optim import devices
from ms_optim.backends.fused import nvrtc
from ms_optim.backends.fused.compilers import FusedUnavailableError
from ms_optim.backends.fused.launcher import launcher
from ms_optim.backends.gradients import slicing_mode
from ms_optim.optimizers.drop_in import StandsIn
from ms_optim.protocols import table_behind
from ms_optim.settings.options import MODIFIERS, OPTIONS, PRESET, requested_backend
from ms_optim.stock.attributes import stock_arguments

_STOCK_GROUP_KEYS = {"params", "order_params", "lr", "weight_decay", "grad_centralization"}
# The stock classes that cannot train on a device, so that even our slower backend is a gain.
_FOR_ASCEND = ("mindspore.mint.", "mindone.trainers.adamw_")
_WITHOUT_KERNELS = {
    devices.CPU: (*_FOR_ASCEND, "mindspore.nn.optim.lamb", "mindformers.core.optim.came"),
    devices.GPU: _FOR_ASCEND,
}


def reason_for_stock(stock: type) -> str | None:
    """Say why ours would do no better than the stock class here, or return None if it would."""
    if mode := slicing_mode():
        return f"parallel_mode={mode!r} slices weights, which ms_optim cannot update"
    device = devices.current()
    if requested_backend() != "auto" or stock.__module__.startswith(
        _WITHOUT_KERNELS.get(device, ())
    ):
        return None
    if device not in devices.WITH_FUSED_KERNELS:
        return f"ms_optim has no faster kernel for {device.name}"
    try:
        launcher()
        if device.is_cuda:
            nvrtc.for_this_card()
    except FusedUnavailableError as error:
        return str(error).splitlines()[0].removesuffix(":")
    return None


def reason_for_mindones() -> str | None:
    """Say why a toolkit's class stays in a job where mindone's ZeRO may yet take it, if it does."""
    is_parallel = ms.get_auto_parallel_context("parallel_mode") == ms.ParallelMode.DATA_PARALLEL
    if is_parallel and "mindone" in sys.modules and requested_backend() == "auto":
        return "mindone's ZeRO may slice its state (without ZeRO, set MS_OPTIM_BACKEND=fused)"
    return None


def asks_for_ours(ours: type, stock: type, args: tuple, kwargs: Mapping[str, object]) -> bool:
    """Tell whether a constructor's arguments hold one of our keywords, group keys or objects."""
    theirs = set(stock_arguments(stock))
    own = {*inspect.signature(ours.__init__).parameters, *OPTIONS, *MODIFIERS}  # type: ignore[misc]
    if PRESET or kwargs.keys() & (own - theirs):
        return True
    # torch's groups may set any argument, and those of `mindspore.nn` only a few.
    group_keys = {"params", *theirs} if "lr" in theirs else _STOCK_GROUP_KEYS
    return _holds_ours((*args, *kwargs.values()), {*own, "rule", "lr_scale"} - group_keys)


def _holds_ours(values: Iterable[object], keys: set[str]) -> bool:
    def is_ours(value: object) -> bool:
        if isinstance(value, Mapping):
            return bool(value.keys() & keys) or _holds_ours(value.values(), keys)
        if isinstance(value, (list, tuple)):
            return _holds_ours(value, keys)
        if isinstance(value, ms.common.Parameter):
            return table_behind(value) is not None
        return any(each.__module__.startswith("ms_optim.") for each in type(value).__mro__)

    return any(map(is_ours, values))


class _WithoutOurBases(StandsIn):
    """Of a script's subclass of an installed class, as if it derived from the stock class."""

    def mro(cls) -> list[type]:
        installed, stock = vars(cls)["_installed"], cls.__bases__[1]
        ours = set(installed.__mro__) - set(stock.__mro__)
        form, script, *rest = (each for each in super().mro() if each not in ours)
        return [script, form, *rest]  # In a graph, `super()` starts after the instance's type.


@functools.cache
def stock_form(cls: type, installed: type) -> type:
    """Return what `cls` would be without `install()`. It is `installed`, or a subclass of that.

    An instance can change to the result in the midst of `cls.__init__`, whose `super()` then leads
    to the stock class.
    """
    stock = vars(installed)["_replaces"]
    if cls is installed:
        return stock
    members = {"__module__": cls.__module__, "_installed": installed}
    return _WithoutOurBases(cls.__name__, (cls, stock), members)
