"""Decides, as a toolkit's or a script's own optimizer is built, whether ours takes its place.

No name changes. `install()` gives MindSpore's base classes a `__new__`, which makes the instance
one of a class that derives from both ours and the toolkit's.
"""

from __future__ import annotations

import functools
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

import mindspore as ms
from mindspore import nn, ops

from ms_optim.cell.copying import blank
from ms_optim.cell.optimizer import Gradients, Optimizer, State
from ms_optim.config import registry
from ms_optim.language.rule import Settings
from ms_optim.replacing import choice, edits
from ms_optim.replacing.classes import CLASSES, TORCH_STYLE_CLASSES, Installed, listed, log_once
from ms_optim.replacing.toolkits import REPLACEMENTS, Replacement
from ms_optim.settings.declaration import Declaration
from ms_optim.settings.options import MODIFIERS, OPTIONS
from ms_optim.settings.request import Request
from ms_optim.stock.attributes import assigned_by
from ms_optim.stock.hooks import PerParameter

_STOCK = {vars(each)["_replaces"] for each in (*CLASSES, *TORCH_STYLE_CLASSES)}


def new_optimizer(cls: type, *args: object, **kwargs: object) -> nn.Cell:
    """Stands for `__new__`. A copy is made without arguments, and keeps its class."""
    chosen = class_to_build(cls, args, kwargs) if args or kwargs else cls
    return nn.Cell.__new__(chosen, *args, **kwargs)


def class_to_build(cls: type, args: tuple, kwargs: Mapping[str, object]) -> type:
    """Return the class that replaces `cls` for these arguments, or `cls` after saying why."""
    is_ours = any(each.__module__.startswith("ms_optim.") for each in cls.__mro__)
    if is_ours or cls in _STOCK or cls is nn.Optimizer:  # The last two are accounted for elsewhere.
        return cls
    if (reason := _reason_to_leave(cls, args, kwargs)) is None:
        return _replacing(cls)
    log_once(logging.WARNING, f"ms_optim: left {_dotted(cls)} as it is: {reason}; {_nearest(cls)}")
    return cls


def _dotted(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _reason_to_leave(cls: type, args: tuple, kwargs: Mapping[str, object]) -> str | None:
    if (replacement := REPLACEMENTS.get(_dotted(cls))) is None:
        return "ms_optim does not know its mathematics"
    if difference := edits.difference(cls, replacement.digest):
        return difference
    theirs, _ = _split(cls, args, kwargs)
    if reason := replacement.unless(theirs):
        return reason
    if choice.asks_for_ours(Optimizer, cls, args, kwargs):
        return None
    return choice.reason_for_stock(cls) or choice.reason_for_mindones()


def _nearest(cls: type) -> str:
    """Name the class of ours whose name is the longest part of this one's, or of a base's."""
    for base in cls.__mro__:
        folded = re.sub(r"[\W_]", "", base.__name__).lower()
        if found := [name for name in registry.names() if name.lower() in folded]:
            return f"the nearest class is ms_optim.{max(found, key=len)}"
    return "no class of ms_optim has a like name, but ms_optim.from_rule makes one from formulas"


def _split(
    theirs: type, args: tuple, kwargs: Mapping[str, object]
) -> tuple[dict[str, object], dict[str, object]]:
    """Return the arguments of a toolkit's class with its defaults, and our own keywords."""
    *_, init = (
        each for each in edits.functions_in(vars(theirs)["__init__"]) if each.__name__ == "__init__"
    )
    signature = inspect.signature(init)
    own = {name: kwargs[name] for name in kwargs.keys() & {*OPTIONS, *MODIFIERS}}
    own = {name: own[name] for name in own if name not in signature.parameters}
    try:
        bound = signature.bind(None, *args, **{k: v for k, v in kwargs.items() if k not in own})
    except TypeError as error:
        raise TypeError(f"{theirs.__name__}: {error}") from None
    bound.apply_defaults()
    del bound.arguments["self"]
    return bound.arguments, own


class _Replacing(Installed):
    """Ours, with the arguments of the toolkit's class."""

    _theirs: ClassVar[type]
    _replacement: ClassVar[Replacement]

    def __init__(self, *args: object, **kwargs: object) -> None:
        theirs, own = _split(self._theirs, args, kwargs)
        params = listed(theirs.pop("params"))
        if isinstance(params, (list, tuple)):
            params = list(map(self._without_ignored_keys, params))
        super().__init__(params, **{**self._replacement.arguments(**theirs), **own})
        del theirs["learning_rate"]
        self.__dict__["init_args"] = {**theirs, **own}
        name = _dotted(self._theirs)
        log_once(logging.INFO, f"ms_optim: replaced {name}, on the {self.backend} backend")

    def _read_request(self, params: object, given: Settings) -> Request:
        """The toolkit's class expects state for frozen parameters too. Ours overrides no hook."""
        request = super()._read_request(params, given)
        return replace(request, hooks=frozenset(), keeps_all_state=True)

    def _without_ignored_keys(self, group: object) -> object:
        if not isinstance(group, Mapping):
            return group
        return {key: group[key] for key in group if key not in self._replacement.ignored_keys}

    def __setattr__(self, name: str, value: object) -> None:
        """What the toolkit's step would read takes effect, or is refused."""
        if "_started_with" in self.__dict__ and name in assigned_by(self._theirs):
            if name in self._engine.request.defaults and name != "weight_decay":
                self._change_setting(name, value)
            elif not hasattr(self, name):  # Such as `clip`.
                Optimizer._refuse_assignment(self, name)
        super().__setattr__(name, value)

    def __reduce_ex__(
        self, protocol: object
    ) -> tuple[Callable[..., object], tuple[object, ...], State]:
        return _blank, (self._theirs,), super().__reduce_ex__(protocol)[2]


def _blank(theirs: type) -> object:
    return blank(_replacing(theirs))


class _StepsInGetLr(_Replacing):
    """mindcv's trainer calls `get_lr()` to advance a schedule in a step that only accumulates."""

    _rate_now = Optimizer.get_lr

    def get_lr(self) -> PerParameter:
        rate = self._rate_now()
        if self.dynamic_lr or self.dynamic_weight_decay:
            ops.assign_add(self.global_step, self.global_step_increase_tensor)
        return rate


class _HoldsConstantStep(_StepsInGetLr):
    """Keeps `global_step` as mindcv's NAdam must find it, to resume with the same momentum."""

    _update = Optimizer.construct  # In a graph, `super()` starts after the instance's type.

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        # Our own keywords count by it.
        self.__dict__["_holds"] = not choice.asks_for_ours(Optimizer, self._theirs, args, kwargs)

    def construct(self, gradients: Gradients) -> ms.Tensor:  # type: ignore[override]
        updated = self._update(gradients)
        if self._holds and not (self.dynamic_lr or self.dynamic_weight_decay):
            ops.assign_sub(self.global_step, self.global_step_increase_tensor)
        return updated


def _declaration(replacement: Replacement) -> Declaration:
    """Ours, with the toolkit's names for the state. Files with our names still load."""
    own, names = replacement.ours._declaration, replacement.names
    states = tuple(
        replace(each, attribute=names[each.name][0], prefix=names[each.name][1])
        if each.name in names
        else each
        for each in own.rule.states
    )
    renamed = (each for each in own.rule.states if each.name in names)
    prefixes = {each.prefix or f"{each.name}.": each.name for each in renamed}
    return replace(
        own,
        rule=replace(own.rule, states=states),
        stock=replacement.stock,
        imports=replace(own.imports, prefixes={**own.imports.prefixes, **prefixes}),
    )


@functools.cache
def _replacing(theirs: type) -> type:
    replacement = REPLACEMENTS[_dotted(theirs)]
    base = _StepsInGetLr if replacement.steps_in_get_lr else _Replacing
    base = _HoldsConstantStep if replacement.holds_constant_step else base
    members = {
        "__module__": __name__,
        "__doc__": theirs.__doc__,
        "_theirs": theirs,
        "_replacement": replacement,
        "_declaration": _declaration(replacement),
    }
    return type(nn.Cell)(theirs.__name__, (base, replacement.ours, theirs), members)
