"""All that the user asked for, as one value, and the Spec that follows from it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim import devices
from ms_optim.compiler.rates import RATE, of_group
from ms_optim.compiler.spec import (
    Bounded,
    CounterSpec,
    Fed,
    Live,
    LiveList,
    Number,
    Row,
    Spec,
    TableSpec,
    TensorSpec,
    Variant,
    first_value,
)
from ms_optim.devices import FLOAT_DTYPES
from ms_optim.language.nodes import Shape, Spread
from ms_optim.language.rule import Settings, State
from ms_optim.protocols import Cell, Parameter, SparseTable, table_of
from ms_optim.schedules.base import Listed, Schedule
from ms_optim.settings.checks import NON_NEGATIVE, Check, is_numeric, range_of
from ms_optim.settings.declaration import Declaration
from ms_optim.settings.groups import (
    Group,
    as_list,
    default_settings,
    read_group,
    read_groups,
    refuse_repeats,
)
from ms_optim.settings.options import MODIFIERS, OPTIONS, read_options
from ms_optim.settings.qk_clip import Scaling, scalings

SMALLEST_COMPRESSED = 4096  # Elements. Smaller tensors save little, and are often the touchy ones.
_PASSED_ON = (
    *("accumulate", "loss_scale", "seed", "statistics"),
    *("skip_nonfinite", "skip_spikes", "zclip"),
)


@dataclass(frozen=True)
class TableForm:
    """A table's name and shape, for the classes whose settings depend on the parameter."""

    name: str
    shape: Shape


class _AsMet:
    """A parameter under the name that it had, so that a new one changes none of its settings."""

    def __init__(self, name: str, parameter: Parameter) -> None:
        self.name, self.shape, self._parameter = name, parameter.shape, parameter

    def __getattr__(self, name: str) -> object:
        return getattr(self._parameter, name)


@dataclass(frozen=True)
class Request:
    declaration: Declaration
    options: Settings
    defaults: Settings  # The optimizer's own settings.
    groups: tuple[Group, ...] = ()
    # By the name that each had when the optimizer met it; a Cell that adopts one may rename it.
    parameters: tuple[tuple[str, Parameter], ...] = ()
    is_ordered: bool = False  # It had "order_params".
    shares_decay: bool = False  # It was given `weight_decay`, so groups with other rules get it.
    all_live: bool = False  # Every number of every group is a Parameter to assign to.
    in_turns: bool = False  # A step may come as several calls; see compiler/turns.py.
    hooks: frozenset[str] = frozenset()  # What a subclass supplies; see stock/hooks.py.
    keeps_all_state: bool = False  # Frozen parameters' too, for a subclass with a step of its own.

    @functools.cached_property
    def group_of_each(self) -> list[Group]:
        groups = {id(each): group for group in self.groups for each in group.parameters}
        return [groups[id(parameter)] for _, parameter in self.parameters]

    @functools.cached_property
    def tables(self) -> dict[int, SparseTable]:
        """The sparse embeddings, by the positions of their handles."""
        found = enumerate(table_of(parameter) for _, parameter in self.parameters)
        return {position: table for position, table in found if table is not None}

    @functools.cached_property
    def tied(self) -> dict[int, int]:
        """The positions of tables that a layer shares, each with that of its handle."""
        handles = {id(table.weights): position for position, table in self.tables.items()}
        listed = enumerate(id(parameter) for _, parameter in self.parameters)
        return {position: handles[each] for position, each in listed if each in handles}

    @functools.cached_property
    def dense(self) -> list[int]:
        """The positions of the parameters that are updated whole."""
        by_rows = {*self.tables, *self.tied}
        return [position for position in range(len(self.parameters)) if position not in by_rows]

    @functools.cached_property
    def slices(self) -> frozenset[int]:
        """The positions of the parameters of which each rank has a part of its own."""
        return frozenset(at for at in self.dense if self.parameters[at][1].layerwise_parallel)

    @functools.cached_property
    def scalings(self) -> dict[int, Scaling]:
        """How `qk_clip` scales parameters' rows, by their positions."""
        dense = {position: self.parameters[position][1] for position in self.dense}
        return scalings(self.options["qk_clip"], dense)

    @functools.cached_property
    def overrides_of_each(self) -> list[Settings]:
        return list(map(self._overrides, range(len(self.parameters))))

    def _overrides(self, position: int) -> Settings:
        group, (name, parameter) = self.group_of_each[position], self.parameters[position]
        table = self.tables.get(position)
        if position in self.tied or (table is not None and table.has_own_rule):
            return {}
        if table is not None:
            return group.overrides_for(TableForm(table.weights.name, table.weights.shape))
        return group.overrides_for(parameter if parameter.name == name else _AsMet(name, parameter))

    @functools.cached_property
    def settings_of_each(self) -> list[Settings]:
        pairs = zip(self.group_of_each, self.overrides_of_each)
        return [{**group.settings, **overrides} for group, overrides in pairs]

    def has_own_rule(self, position: int) -> bool:
        """Tell whether a parameter's group has another rule than the optimizer."""
        return self.group_of_each[position].declaration != self.declaration

    def has_own_rate(self, group: Group) -> bool:
        return self.all_live or "lr" in group.own

    def with_settings(self, changes: Settings, number: int | None = None) -> Request:
        """Return a copy with checked `changes` to one group's settings, or to the optimizer's."""

        def changed(group: Group) -> Group:
            if number is None:
                taken = {k: changes[k] for k in changes.keys() & group.settings.keys() - group.own}
                return replace(group, settings={**group.settings, **taken})
            return replace(
                group, settings={**group.settings, **changes}, own=group.own | {*changes}
            )

        groups = (changed(each) if number in (None, each.number) else each for each in self.groups)
        defaults = {**self.defaults, **changes} if number is None else self.defaults
        return replace(self, defaults=defaults, groups=tuple(groups))

    def with_groups(self, given: Sequence[Mapping[str, object]]) -> Request:
        groups = [
            read_group(each, number, self.declaration, self.defaults, self.shares_decay)
            for number, each in enumerate(given, self.groups[-1].number + 1)
        ]
        added = [parameter for group in groups for parameter in group.parameters]
        refuse_repeats([*(parameter for _, parameter in self.parameters), *added])
        return self._with(groups, added)

    def _with(self, groups: Sequence[Group], added: Sequence[Parameter]) -> Request:
        for number, parameter in enumerate(added, len(self.parameters)):
            # MindSpore's made-up names count the whole process's Parameters, so they never recur.
            if parameter.name.startswith("Parameter#"):
                parameter.name = f"Parameter${number}"
        named = (*self.parameters, *((parameter.name, parameter) for parameter in added))
        return replace(self, groups=(*self.groups, *groups), parameters=named)


def read_request(declaration: Declaration, params: object, given: Settings) -> Request:
    options = read_options(given)
    defaults = default_settings(declaration, {k: v for k, v in given.items() if k not in OPTIONS})
    listed = as_list("params", params)
    is_ordered = any(isinstance(each, Mapping) and "order_params" in each for each in listed)
    decay = declaration.arguments.get("weight_decay")
    # `configure` passes every argument on, so one that was left out is the default object itself.
    shares = decay is not None and given.get("weight_decay", decay.default) is not decay.default
    request = Request(declaration, options, defaults, is_ordered=is_ordered, shares_decay=shares)
    return request._with(*read_groups(listed, declaration, defaults, shares))


def value_of_cell(cell: Cell, step: int) -> float:
    return float(cell(ms.Tensor(np.array([step], np.int32))).asnumpy().reshape(()))


def first_of(value: float | Schedule | Cell) -> float:
    """A numeric setting at step 0."""
    return first_value(_number(value))


def first_of_state(state: State, settings: Settings) -> float:
    value = settings[state.init] if isinstance(state.init, str) else state.init
    if isinstance(value, nn.Cell):
        raise TypeError(
            f"{state.init} sets the first value of state, so it cannot be a Cell; pass a number"
        )
    return value(0) if isinstance(value, Schedule) else value


def variant_of(declaration: Declaration, settings: Settings) -> Variant:
    flags = sorted((name, value) for name, value in settings.items() if not is_numeric(value))
    numbers = sorted(name for name, value in settings.items() if is_numeric(value))
    return Variant(declaration.rule.given(settings), declaration.name, tuple(flags), tuple(numbers))


def _number(value: float | Schedule | Cell) -> Number:
    return value if isinstance(value, (float, Schedule)) else Fed(value, value_of_cell(value, 0))


def _bounded(number: Number, check: Check | None) -> Number:
    """Keep a schedule within its argument's range."""
    bounds = range_of(check)
    if bounds is None or not isinstance(number, (Schedule, Fed)):
        return number
    return Bounded(number, *bounds.closed())


def _rate(value: float | Schedule | Cell, group: int | None) -> Number:
    if isinstance(value, Listed):
        return LiveList(of_group(RATE, group), value.values)
    return (
        Live(of_group(RATE, group), value)
        if isinstance(value, float)
        else _bounded(_number(value), NON_NEGATIVE)
    )


def _row(request: Request, group: Group, settings: Settings) -> Row:
    checks = {
        name: each.check for name, each in {**group.declaration.arguments, **MODIFIERS}.items()
    }
    row = {
        name: _bounded(_number(settings[name]), checks.get(name))
        for name in settings
        if name != "lr" and is_numeric(settings[name])
    }
    for name, value in row.items():
        if isinstance(value, float) and request.all_live:
            row[name] = Live(of_group(name, group.number), value, "float64", is_set_by_python=True)
        elif isinstance(value, float) and name in {*group.declaration.stock.live} - group.own:
            row[name] = Live(name, value)
    if request.has_own_rate(group):
        row["lr"] = _rate(settings["lr"], group.number)
    return Row(group.number, row)


def _spread_of(request: Request, position: int, ranks: int) -> Spread:
    if ranks > 1 and position in request.slices:
        return Spread.SLICED
    return Spread.SHARDED if ranks > 1 and request.options["shard"] else Spread.WHOLE


def _variant_for(request: Request, position: int, ranks: int) -> Variant:
    options, settings = request.options, request.settings_of_each[position]
    name, parameter = request.parameters[position]
    declaration = request.group_of_each[position].declaration
    if "gradients" in request.hooks:
        settings = {**settings, "grad_centralization": False}
    variant, lazy = variant_of(declaration, settings), declaration.stock.is_lazy
    dtype = FLOAT_DTYPES.get(parameter.dtype, "float32")
    _refuse_unsafe_compression(variant, settings["state_dtype"])
    if dtype == "float64":
        _check_float64(name, {**options, **settings})
    has_master = dtype in ("float16", "bfloat16") and options["master_weights"]
    is_large = parameter.size >= SMALLEST_COMPRESSED
    return replace(
        variant,
        dtype=dtype,
        master_bits=options["master_bits"] if has_master else None,
        state_dtype=settings["state_dtype"] if is_large else "float32",
        accumulate_dtype=options["accumulate_dtype"] if is_large else "float32",
        clipped_along=_other_axes(parameter, request.scalings.get(position)),
        is_lazy=settings[lazy] if isinstance(lazy, str) else lazy,
        obeys_counters=not request.has_own_rule(position),
        spread=_spread_of(request, position, ranks),
    )


def _other_axes(parameter: Parameter, scaling: Scaling | None) -> tuple[int, ...] | None:
    if scaling is None:
        return None
    return tuple(each for each in range(len(parameter.shape)) if each != scaling.axis)


def spec_of(request: Request, ranks: int, table_inputs: Mapping[int, Sequence[str]]) -> Spec:
    """Freeze a request. `table_inputs` are what each table's row update reads."""
    options, defaults = dict(request.options), request.defaults
    supplied = tuple(sorted(request.hooks & {"lr", "weight_decay"}))
    if "gradients" in request.hooks:  # They come unscaled, centralized and maybe decayed.
        if request.declaration.stock.adds_decay:
            supplied = tuple(sorted({*supplied, "weight_decay"}))
        if isinstance(options["loss_scale"], float):
            options["loss_scale"] = 1.0

    numbers, rows, row_of_each = dict[Hashable, int](), list[Row](), list[int]()
    for position, group in enumerate(request.group_of_each):
        settings = request.settings_of_each[position]
        key = position if supplied else (group.number, *settings.items())
        row_of_each.append(numbers.setdefault(key, len(numbers)))
        if len(rows) < len(numbers):
            rows.append(_row(request, group, settings))
    tensors = (
        TensorSpec(name, each.shape, _variant_for(request, position, ranks), row_of_each[position])
        for position in request.dense
        for name, each in [request.parameters[position]]
    )
    tables = (
        TableSpec(position, row_of_each[position], tuple(names), not request.has_own_rule(position))
        for position, names in table_inputs.items()
    )
    counters = (
        CounterSpec(
            each.key, each.shape, each.dtype, _number(defaults[each.beta]) if each.beta else None
        )
        for each in request.declaration.stock.counters
    )

    def limit(name: str) -> Number | None:
        return options[name] and _bounded(_number(options[name]), OPTIONS[name].check)

    return Spec(
        tuple(tensors),
        tuple(tables),
        tuple(rows),
        tuple(row_of_each),
        rate=None if request.all_live else _rate(defaults["lr"], None),
        counters=tuple(counters),
        clip_norm=limit("clip_norm"),
        clip_value=limit("clip_value"),
        skip_norm=limit("skip_norm"),
        ranks=ranks,
        takes_vetoes=bool(table_inputs) and devices.current().is_cuda,
        supplied=supplied,
        in_turns=request.in_turns or options["offload"],
        **{name: options[name] for name in _PASSED_ON},
    )


def _check_float64(name: str, options: Settings) -> None:
    if not devices.current().has_float64:
        raise TypeError(f"{devices.current().name} has no float64; make {name!r} float32")
    if options["state_dtype"] != "float32":
        raise ValueError(
            f"{name!r} is float64, and so is its state; leave state_dtype out for that parameter"
        )
    if options["accumulate_dtype"] != "float32":
        raise ValueError(f"{name!r} is float64, and so is its sum; leave accumulate_dtype out")
    if options["shard"]:
        raise ValueError(
            f"shard=True cannot gather {name!r}, since MindSpore's collectives lack float64; "
            "make it float32, or leave shard out"
        )


def _refuse_unsafe_compression(variant: Variant, state_dtype: str) -> None:
    for state in variant.rule.states:
        if state.compress == "unsafe" and state_dtype != "float32":
            raise ValueError(
                f"{variant.title} cannot take state_dtype={state_dtype!r}: "
                f"its state {state.name!r} is not safe to round; "
                "leave state_dtype at 'float32'"
            )
