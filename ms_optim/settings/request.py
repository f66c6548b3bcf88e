"""All that the user asked for, as one value, and the Spec that follows from it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim.compiler.spec import Fed, Live, Number, Spec, TensorSpec, Variant
from ms_optim.language.rule import Settings, State
from ms_optim.protocols import Cell, Parameter
from ms_optim.schedules.base import Schedule
from ms_optim.settings.checks import FLOAT_DTYPES, is_numeric
from ms_optim.settings.declaration import Declaration
from ms_optim.settings.groups import (
    Group,
    default_settings,
    read_group,
    read_groups,
    refuse_repeats,
)
from ms_optim.settings.options import OPTIONS, read_options

SMALLEST_COMPRESSED = 4096  # Elements. Smaller tensors save little, and are often the touchy ones.


@dataclass(frozen=True)
class Request:
    declaration: Declaration
    options: Settings
    defaults: Settings  # The optimizer's own settings.
    groups: tuple[Group, ...] = ()
    # By the name that each had when the optimizer met it; a Cell that adopts one may rename it.
    parameters: tuple[tuple[str, Parameter], ...] = ()

    @functools.cached_property
    def group_of_each(self) -> list[Group]:
        """Of two groups that list a parameter, the later counts."""
        groups = {id(each): group for group in self.groups for each in group.parameters}
        return [groups[id(parameter)] for _, parameter in self.parameters]

    @functools.cached_property
    def settings_of_each(self) -> list[Settings]:
        return [
            {**group.settings, **group.overrides_for(parameter)}
            for group, (_, parameter) in zip(self.group_of_each, self.parameters)
        ]

    def with_group(self, given: Mapping[str, object]) -> Request:
        group = read_group(given, self.groups[-1].number + 1, self.declaration, self.defaults)
        refuse_repeats([*(parameter for _, parameter in self.parameters), *group.parameters])
        return self._with([group], group.parameters)

    def _with(self, groups: Sequence[Group], added: Sequence[Parameter]) -> Request:
        for number, parameter in enumerate(added, len(self.parameters)):
            parameter.init_data()
            # MindSpore's made-up names count the whole process's Parameters, so they never recur.
            if parameter.name.startswith("Parameter#"):
                parameter.name = f"Parameter${number}"
        named = (*self.parameters, *((parameter.name, parameter) for parameter in added))
        return replace(self, groups=(*self.groups, *groups), parameters=named)


def read_request(declaration: Declaration, params: object, given: Settings) -> Request:
    options = read_options(given)
    defaults = default_settings(declaration, {k: v for k, v in given.items() if k not in OPTIONS})
    return Request(declaration, options, defaults)._with(
        *read_groups(params, declaration, defaults)
    )


def value_of_cell(cell: Cell, step: int) -> float:
    return float(cell(ms.Tensor(np.array([step], np.int32))).asnumpy().reshape(()))


def first_of_state(state: State, settings: Settings) -> float:
    value = settings[state.init] if isinstance(state.init, str) else state.init
    if isinstance(value, nn.Cell):
        raise TypeError(f"{state.init} sets the first value of state, so it cannot be a Cell")
    return value(0) if isinstance(value, Schedule) else value


def variant_of(declaration: Declaration, settings: Settings) -> Variant:
    flags = sorted((name, value) for name, value in settings.items() if not is_numeric(value))
    numbers = sorted(name for name, value in settings.items() if is_numeric(value))
    return Variant(declaration.rule.given(settings), declaration.name, tuple(flags), tuple(numbers))


def _number(value: float | Schedule | Cell) -> Number:
    return value if isinstance(value, (float, Schedule)) else Fed(value, value_of_cell(value, 0))


def spec_of(request: Request, ranks: int, takes_vetoes: bool) -> Spec:
    options, rows = request.options, dict[Hashable, int]()
    tensors, table = [], list[dict[str, Number]]()

    def row_of(group: Group, settings: Settings) -> dict[str, Number]:
        row = {name: _number(value) for name, value in settings.items() if is_numeric(value)}
        for name in group.declaration.stock.live:
            if name not in group.own and isinstance(settings[name], float):
                row[name] = Live(name, settings[name])
        if "lr" not in group.own:
            del row["lr"]
        elif isinstance(row["lr"], float):
            row["lr"] = Live(group.rate_name, row["lr"])
        return row

    for (name, parameter), group, settings in zip(
        request.parameters, request.group_of_each, request.settings_of_each
    ):
        row = rows.setdefault((group.number, *settings.items()), len(rows))
        if row == len(table):
            table.append(row_of(group, settings))
        variant, dtype = variant_of(group.declaration, settings), FLOAT_DTYPES[parameter.dtype]
        _refuse_unsafe_compression(variant, options["state_dtype"])
        variant = replace(
            variant,
            dtype=dtype,
            has_master=dtype != "float32" and options["master_weights"],
            state_dtype=options["state_dtype"]
            if parameter.size >= SMALLEST_COMPRESSED
            else "float32",
        )
        tensors.append(TensorSpec(name, parameter.shape, variant, row))
    return Spec(
        tuple(tensors),
        tuple(table),
        rate=_number(request.defaults["lr"]),
        clip_norm=options["clip_norm"] and _number(options["clip_norm"]),
        clip_value=options["clip_value"] and _number(options["clip_value"]),
        ranks=ranks,
        takes_vetoes=takes_vetoes,
        **{name: options[name] for name in ("accumulate", "loss_scale", "skip_nonfinite", "seed")},
    )


def _refuse_unsafe_compression(variant: Variant, state_dtype: str) -> None:
    for state in variant.rule.states:
        if state.compress == "unsafe" and state_dtype != "float32":
            raise ValueError(
                f"{variant.title} cannot take state_dtype={state_dtype!r}: "
                f"its state {state.name!r} is not safe to round"
            )
