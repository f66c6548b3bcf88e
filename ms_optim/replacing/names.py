"""`install()` and `uninstall()`."""

from __future__ import annotations

import contextlib
import logging
import sys
import warnings
from collections.abc import MutableMapping
from types import ModuleType

from mindspore import mint, nn
from mindspore.experimental import optim as experimental

from ms_optim import torch_style
from ms_optim.cell import optimizer
from ms_optim.cell.optimizer import Optimizer
from ms_optim.replacing.classes import CLASSES

LOGGER = logging.getLogger("ms_optim")
_TORCH_STYLE = [getattr(torch_style, name) for name in torch_style.__all__ if name[0].isupper()]
_undo = contextlib.ExitStack()
_replaced: dict[type, type] = {}  # By the stock class.
_public_names: dict[type, str] = {}  # By ours.
_logged: set[str] = set()


def install() -> None:
    """Make MindSpore's names for its optimizers stand for this library's, until `uninstall()`.

    That covers `mindspore.nn`, `mindspore.experimental.optim` and `mindspore.mint.optim`, but not
    their base classes. Call it before importing code that takes a class by `from ... import`; a
    warning names the modules that already have. A second call changes nothing.

    Examples:
        >>> ms_optim.install()
        >>> opt = nn.Momentum(nn.Dense(2, 1).trainable_params(), 0.1, 0.9)
        >>> isinstance(opt, ms_optim.Optimizer)
        True
        >>> ms_optim.uninstall()
    """
    if _replaced:
        return
    for package, classes in (
        (nn, CLASSES),
        (nn.optim, CLASSES),
        (experimental, _TORCH_STYLE),
        (mint.optim, _TORCH_STYLE),
    ):
        for ours in classes:
            if isinstance(stock := vars(package).get(ours.__name__), type):
                _replaced[stock] = ours
                _public_names.setdefault(ours, f"{package.__name__}.{ours.__name__}")
                _set(vars(package), ours.__name__, ours)
    for name in {stock.__module__ for stock in _replaced}:
        _shadow(name)
    optimizer.OBSERVERS.append(_log)
    _undo.callback(optimizer.OBSERVERS.remove, _log)
    if late := _holders():
        warnings.warn(
            f"ms_optim.install() came too late for {', '.join(late)}, which stay MindSpore's; "
            "call it before importing them, or start the script with `ms-optim run`",
            stacklevel=2,
        )


def uninstall() -> None:
    """Give MindSpore's names their own classes back. Optimizers that exist go on working.

    Examples:
        >>> stock = nn.Adam
        >>> ms_optim.install()
        >>> ms_optim.uninstall()
        >>> nn.Adam is stock
        True
    """
    _undo.close()
    for record in (_replaced, _public_names, _logged):
        record.clear()


def has_replaced_any() -> bool:
    return bool(_logged)


def _set(names: MutableMapping[str, object], name: str, value: object) -> None:
    _undo.callback(names.__setitem__, name, names[name])
    names[name] = value


def _shadow(name: str) -> None:
    """Importers of a class's own module get a copy, since its code needs the stock names."""
    copy, (parent, _, child) = ModuleType(name), name.rpartition(".")
    for key, value in vars(sys.modules[name]).items():
        vars(copy)[key] = _replaced.get(value, value) if isinstance(value, type) else value
    _set(sys.modules, name, copy)  # type: ignore[arg-type]
    _set(vars(sys.modules[parent]), child, copy)


def _holders() -> list[str]:
    """The stock classes that other modules have bound."""
    stock = set(map(id, _replaced))
    return [
        f"{name}.{key}"
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in ("mindspore", "ms_optim") and type(module) is ModuleType
        for key, value in list(vars(module).items())
        if id(value) in stock
    ]


def _log(built: Optimizer) -> None:
    name = next(filter(None, map(_public_names.get, type(built).__mro__)), None)
    line = f"ms_optim: replaced {name}, on the {built.backend} backend"
    if name and line not in _logged:
        _logged.add(line)
        LOGGER.info(line)
