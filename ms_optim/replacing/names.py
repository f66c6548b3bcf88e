"""`install()` and `uninstall()`."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import MutableMapping
from types import ModuleType

from mindspore import mint, nn
from mindspore.experimental import optim as experimental

from ms_optim.replacing.classes import CLASSES, LOGGED, TORCH_STYLE_CLASSES
from ms_optim.replacing.toolkit_classes import new_optimizer

_undo = contextlib.ExitStack()
_replaced: dict[type, type] = {}  # By the stock class.


def install() -> None:
    """Make MindSpore's names for its optimizers stand for this library's, until `uninstall()`.

    That covers `mindspore.nn`, `mindspore.experimental.optim` and `mindspore.mint.optim`, but not
    their base classes. Call it before importing code that takes a class by `from ... import`; a
    warning names the modules that already have. A second call changes nothing.

    The optimizers of mindcv, mindone and mindformers that `docs/toolkits.md` lists are replaced
    too, unless their code was edited. For any other, one logged line names our nearest class.

    On Ascend, without a compiler and under automatic parallelism, such a name still builds
    MindSpore's class, unless it is given one of our keywords. One logged line says why.

    Examples:
        >>> ms_optim.install()
        >>> opt = nn.Momentum(nn.Dense(2, 1).trainable_params(), 0.1, 0.9)
        >>> isinstance(opt, ms_optim.Optimizer)
        True
        >>> ms_optim.uninstall()
    """
    if _replaced:
        return
    _replaced.update({vars(ours)["_replaces"]: ours for ours in (*CLASSES, *TORCH_STYLE_CLASSES)})
    for package in (nn, nn.optim, experimental, mint.optim):
        for stock, ours in _replaced.items():
            if vars(package).get(ours.__name__) is stock:
                _set(vars(package), ours.__name__, ours)
    for name in {stock.__module__ for stock in _replaced}:
        _shadow(name)
    for base in (nn.Optimizer, experimental.optimizer.Optimizer):
        base.__new__ = staticmethod(new_optimizer)
        _undo.callback(delattr, base, "__new__")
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
    _replaced.clear()
    LOGGED.clear()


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
