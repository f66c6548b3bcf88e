"""The attributes that the stock classes set in their `__init__`, as views of an Engine.

Each is made when it is first read.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim.compiler.rates import RATE, SCALE, of_group
from ms_optim.engine.engine import Engine
from ms_optim.language import nodes
from ms_optim.language.nodes import Node
from ms_optim.language.symbols import Symbol
from ms_optim.settings.checks import is_numeric
from ms_optim.settings.groups import Group
from ms_optim.settings.request import first_of
from ms_optim.stock.rates import Evaluated, GroupRates, GroupSchedules, ScaledRates, SettingCell

_Value = TypeVar("_Value")
ABSENT = object()
_WITH_GROUPS_ONLY = ("group_", "grad_centralization_flags")


@functools.cache
def stock_class(cls: type) -> type | None:
    """The class of `mindspore.nn` that `cls` is a drop-in for."""
    bases = (base for each in cls.__mro__ for base in each.__bases__ if base is not nn.Optimizer)
    return next((each for each in bases if each.__module__.startswith("mindspore.nn.optim")), None)


@functools.cache
def _signature_and_attributes(stock: type) -> tuple[list[str], set[str]]:
    """Read a stock class's source: a decorator hides the signature, and building one may warn."""
    tree = list(ast.walk(ast.parse(inspect.getsource(stock))))
    init = next(n for n in tree if isinstance(n, ast.FunctionDef) and n.name == "__init__")
    assigned = (n for n in tree if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store))
    arguments = (*init.args.args, *init.args.kwonlyargs)
    return [each.arg for each in arguments], {each.attr for each in assigned}


def stock_arguments(stock: type) -> list[str]:
    """Return the names that a stock constructor takes. `nn.Adam` has two in its **kwargs."""
    return [*_signature_and_attributes(stock)[0], "use_lazy", "use_offload"]


def assigned_by(stock: type) -> set[str]:
    """Return the attributes that a class's own methods set."""
    return _signature_and_attributes(stock)[1]


def _dummy() -> list[ms.Parameter]:
    return [ms.common.Parameter(ms.Tensor(np.zeros(1, np.float32)), name="dummy")]


class StockView:
    """The stock attributes of an optimizer: each cached property is the one of that name."""

    def __init__(self, engine: Engine, cls: type) -> None:
        self._engine, self._request, self._stock = engine, engine.request, stock_class(cls)
        self._groups = engine.request.group_of_each
        self._asked = engine.program.asked
        scale = self._request.options["loss_scale"]
        self._scale = scale if isinstance(scale, float) else 1.0  # The step applies a dynamic one.

    def get(self, name: str) -> object:
        """Return an attribute in its stock form or else as it was given, or `ABSENT`."""
        if (found := self._of_stock_class(name)) is not ABSENT:
            return found
        if isinstance(getattr(StockView, name, None), cached_property):
            is_there = self.is_group or not name.startswith(_WITH_GROUPS_ONLY)
            return getattr(self, name) if is_there else ABSENT
        if name in vars(self._base_twin):
            return self._widened(vars(self._base_twin)[name])
        return ABSENT if name == "lr" else self._request.defaults.get(name, ABSENT)

    def _of_stock_class(self, name: str) -> object:
        """Return an op or a setting from a stock optimizer that is built on a dummy."""
        if self._stock is None or name not in assigned_by(self._stock):
            return ABSENT
        if name == "decay_flags":  # It depends on the parameters.
            return ABSENT
        if name in ("params", "lens"):
            return self.parameters if name == "params" else self.param_length
        found = vars(self._twin).get(name, ABSENT) if self._twin is not None else ABSENT
        return (
            ABSENT
            if isinstance(found, (ms.common.Parameter, ms.ParameterTuple))
            else self._widened(found)
        )

    def is_stock_setting(self, name: str) -> bool:
        return self._stock is not None and name in _signature_and_attributes(self._stock)[0]

    def _widened(self, value: object) -> object:
        return value * self.param_length if isinstance(value, tuple) and len(value) == 1 else value

    @cached_property
    def _base_twin(self) -> nn.Optimizer:
        return nn.Optimizer(0.0, _dummy(), loss_scale=self._scale)

    @cached_property
    def _twin(self) -> nn.Optimizer | None:
        assert self._stock is not None
        known = {**self._request.defaults, "loss_scale": self._scale}
        known["learning_rate"] = None if known.get("relative_step") else known["lr"]
        names = stock_arguments(self._stock)
        given = {
            name: first_of(known[name]) if is_numeric(known[name]) else known[name]
            for name in names
            if name in known and (self.is_stock_setting(name) or known[name])
        }
        try:
            return self._stock(_dummy(), **given)
        except (TypeError, ValueError, KeyError, AttributeError):  # It refuses these settings.
            return None

    def _for_each(self, make: Callable[[int, Group], _Value]) -> list[_Value]:
        """Make a value for each group, and list it for each of the group's parameters."""
        made: dict[int, _Value] = {}
        for index, group in enumerate(self._groups):
            if group.number not in made:
                made[group.number] = make(index, group)
        return [made[group.number] for group in self._groups]

    @cached_property
    def backend(self) -> str:
        return self._engine.backend.name

    @cached_property
    def parameters(self) -> ms.ParameterTuple:
        return ms.ParameterTuple([parameter for _, parameter in self._request.parameters])

    @cached_property
    def param_length(self) -> int:
        return len(self._groups)

    @cached_property
    def is_group(self) -> bool:
        return any(group.explicit for group in self._request.groups)

    @cached_property
    def is_group_params_ordered(self) -> bool:
        return self._request.is_ordered

    @cached_property
    def group_params(self) -> list[ms.Parameter]:
        return list(self.parameters)

    @cached_property
    def is_group_lr(self) -> bool:
        groups = self._request.groups
        return len(groups) > 1 if self._request.all_live else any("lr" in g.own for g in groups)

    @cached_property
    def dynamic_lr(self) -> bool:
        rates = [self._request.defaults["lr"], *(group.settings["lr"] for group in self._groups)]
        return not all(isinstance(rate, float) for rate in rates)

    def held_rate(self, group: Group) -> ms.Parameter | None:
        """Return the Parameter with a group's number or list."""
        number = group.number if self._request.has_own_rate(group) else None
        return self._engine.scalars.get(of_group(RATE, number))

    def rate_parameter(self, position: int) -> ms.Parameter | nn.Cell:
        held = self.held_rate(self._groups[position])
        return self.group_lr[position] if held is None else held

    def _stock_rate(self, index: int, group: Group) -> ms.Parameter | nn.Cell:
        given, held = group.settings["lr"], self.held_rate(group)
        if isinstance(given, nn.Cell):
            return given
        if isinstance(given, float) and not (self.is_group_lr and self.dynamic_lr):
            return held
        evaluated = Evaluated(self._engine, [self._engine.program.unscaled_rates[index]])
        return SettingCell(evaluated, held, isinstance(given, float))

    @cached_property
    def group_lr(self) -> list[ms.Parameter | nn.Cell]:
        if self.is_group_lr:
            return self._for_each(self._stock_rate)
        return [self._stock_rate(0, self._groups[0])] * self.param_length

    @cached_property
    def learning_rate(self) -> ms.Parameter | ms.ParameterTuple | nn.Cell:
        if not self.is_group_lr:
            return self.group_lr[0]
        if self.dynamic_lr:
            return GroupSchedules(self.group_lr, auto_prefix=False)
        return GroupRates(self.group_lr)

    @cached_property
    def _scaled_rates(self) -> ScaledRates:
        return ScaledRates(self._engine.scalars[SCALE])

    @cached_property
    def _supplied(self) -> tuple[ms.Parameter | None, ...]:
        """The vectors in which hooks leave the rates and the decays."""
        return tuple(self._engine.scalars.get(f"supplied_{n}") for n in ("lr", "weight_decay"))

    @cached_property
    def _rates_at(self) -> Evaluated:
        return Evaluated(self._engine, [row["lr"] for row in self._asked])

    def _decay_of(self, index: int) -> Node:
        return self._asked[index].get("weight_decay", nodes.constant(0.0))

    @cached_property
    def _decays_at(self) -> Evaluated:
        """Evaluates each parameter's decay or, with no groups, that of the first that decays."""
        first = self.decay_flags.index(True) if any(self.decay_flags) else 0
        indices = range(self.param_length) if self.is_group else [first]
        return Evaluated(self._engine, [self._decay_of(index) for index in indices])

    @cached_property
    def _decays(self) -> list[object]:
        """Each parameter's decay as given or, with no groups, the optimizer's alone."""
        settings = self._request.settings_of_each if self.is_group else [self._request.defaults]
        return [each.get("weight_decay", 0.0) for each in settings]

    def _stock_decay(self, index: int, given: object) -> float | nn.Cell:
        """The stock classes add it to gradients that are still scaled."""
        if isinstance(given, float):
            return given * self._scale
        scaled = Symbol(self._decay_of(index)) * self._scale
        return SettingCell(Evaluated(self._engine, [scaled.node]), None, is_scalar=False)

    @cached_property
    def group_weight_decay(self) -> list[float | nn.Cell]:
        made: dict[object, float | nn.Cell] = {}
        first = self.decay_flags.index(True) if any(self.decay_flags) else 0
        for index, given in enumerate(self._decays, 0 if self.is_group else first):
            if given not in made:
                made[given] = self._stock_decay(index, given)
        return [made[given] for given in self._decays]

    @cached_property
    def weight_decay(self) -> object:
        each = tuple(
            ms.Tensor(decay, ms.float32) if isinstance(decay, float) else decay
            for decay in self.group_weight_decay
        )
        return each if self.is_group else each[0]

    @cached_property
    def decay_flags(self) -> tuple[bool, ...]:
        if self.is_group:
            return tuple(decay != 0 for decay in self._decays)
        return tuple(each.get("weight_decay") != 0 for each in self._request.overrides_of_each)

    @cached_property
    def dynamic_decay_flags(self) -> tuple[bool, ...] | bool:
        flags = tuple(not isinstance(decay, float) for decay in self._decays)
        return flags if self.is_group else flags[0]

    @cached_property
    def dynamic_weight_decay(self) -> bool:
        decays = [self._request.defaults.get("weight_decay", 0.0), *self._decays]
        return not all(isinstance(decay, float) for decay in decays)

    @cached_property
    def exec_weight_decay(self) -> bool:
        return any(decay != 0 for decay in self._decays)

    @cached_property
    def group_grad_centralization(self) -> list[bool]:
        return [group.settings["grad_centralization"] for group in self._groups]

    @cached_property
    def grad_centralization_flags(self) -> tuple[bool, ...]:
        return tuple(self.group_grad_centralization)

    @cached_property
    def grad_centralization(self) -> bool:
        """The stock attribute is left at the last group's that has the key."""
        key = "grad_centralization"
        own = [group.settings[key] for group in self._request.groups if key in group.own]
        return own[-1] if own else self._request.defaults[key]

    @cached_property
    def _centralized(self) -> tuple[bool, ...]:
        return tuple(each["grad_centralization"] for each in self._request.settings_of_each)
