"""A table's parts of an optimizer's step. `engine/tables.py` says when each of them runs."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim.backends import memory, transfer
from ms_optim.backends.fused.launch import PythonLaunch
from ms_optim.backends.generated import EagerCell
from ms_optim.backends.layout import Region
from ms_optim.compiler.rows import APPLIED, GRADIENT_FACTOR, SQUARES, of_table, step_input
from ms_optim.compiler.statistics import ROW_FIELDS, ROW_SUMS, with_row_sums
from ms_optim.engine.callbacks import python_op
from ms_optim.engine.ranks.job import ranks_met
from ms_optim.engine.ranks.rounds import total
from ms_optim.engine.ranks.rounds_in_graph import RoundsCell
from ms_optim.engine.tables import TableUpdate
from ms_optim.settings.groups import Group
from ms_optim.settings.options import MODIFIERS
from ms_optim.settings.request import Request, variant_of
from ms_optim.sparse.batches import Waiting, summed_batch
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.host import HostTable
from ms_optim.sparse.mailbox import Mailbox
from ms_optim.sparse.pages import first_state
from ms_optim.sparse.pooling import Pool, check_mode
from ms_optim.sparse.receivers import DeviceReceiver, HostReceiver, Receiver
from ms_optim.sparse.rows.primitive import PrimitiveUpdate
from ms_optim.sparse.rows.rule import row_rule
from ms_optim.sparse.rows.updates import FusedUpdate, update_for
from ms_optim.state.entries import StateEntry, role_and_aliases
from ms_optim.state.scalars import Scalars

_NOT_FOR_TABLES = {"clip_value": None, "state_dtype": "float32", "shard": False, "offload": False}
_SWITCHES: tuple[str, ...] = (
    "maximize",
    "grad_centralization",
    "cautious",
    "lookahead",
    "swa_start",
    "ema",
)
_SWITCHES += ("cautious_decay", "corrected_decay")


def _unfollowed(group: Group, table: HostTable) -> str | None:
    """Name what a group asks of a host table, and the table does not do."""
    theirs = table._rule.settings
    if group.rule_class not in (None, table._optimizer):
        return f"the rule {group.declaration.name}"
    if "lr" in group.own and group.is_relative:
        return '"lr_scale"'
    for name, value in group.settings.items():
        if name == "lr":
            continue
        is_switched_on = name in _SWITCHES and value != MODIFIERS[name].default
        is_average = is_switched_on and name in ("ema", "swa_start")  # `averaged()` would miss it.
        if is_average or ((name in group.own or is_switched_on) and value != theirs.get(name, 0)):
            return f"{name}={value!r}"
    return None


def _refuse_two_groups(request: Request, handle: int) -> None:
    """A tied table is updated once, by the group of its handle."""
    group = request.group_of_each[handle]
    for position in (at for at, tied_to in request.tied.items() if tied_to == handle):
        other = request.group_of_each[position]
        if any(other.settings[name] != group.settings.get(name) for name in other.own):
            raise ValueError(
                f"the embedding_table {request.parameters[position][0]!r} and its handle "
                f"{request.parameters[handle][0]!r} are in groups with different settings; "
                "put them in one, as sparse.split does"
            )


class _Plan:
    """What both kinds of table check, and how they find their scalars."""

    variant: Hashable = None
    inputs: Sequence[str] = (GRADIENT_FACTOR, APPLIED)

    def __init__(self, mailbox: Mailbox, request: Request, position: int) -> None:
        self._mailbox, self._request, self._position = mailbox, request, position
        self._trained = [parameter for _, parameter in request.parameters]
        name, options = request.parameters[position][0], request.options
        options = {**options, **request.group_of_each[position].settings}
        if "gradients" in request.hooks:
            raise ValueError(
                f"the stock hooks on gradients cannot see the gradient rows of {name!r}; "
                "give it an optimizer that overrides no hook"
            )
        for option, allowed in _NOT_FOR_TABLES.items():
            if options[option] != allowed:
                raise ValueError(
                    f"{option}={options[option]!r} does not work on the sparse "
                    f"embedding {name!r}; give it an optimizer of its own"
                )
        check_mode()

    def _published(self, scalars: Scalars) -> tuple[ms.Parameter, ...]:
        return tuple(scalars[of_table(name, self._position)] for name in self.inputs)

    def _sums(self, scalars: Scalars) -> list[ms.Parameter]:
        """Return the vector for the statistics of the rows, if the optimizer keeps any."""
        name = of_table(ROW_SUMS, self._position)
        return [scalars[name]] if name in scalars else []

    def _for_receiver(self, scalars: Scalars) -> tuple[ms.Parameter, int, Scalars]:
        squares = scalars[of_table(SQUARES, self._position)]
        return squares, self._request.options["accumulate"], scalars


class HostPlan(_Plan):
    """Hands the rows to a `HostTable`, which has its own rule. A group can give it a rate."""

    def __init__(
        self, table: HostTable, is_divided: bool, mailbox: Mailbox, request: Request, position: int
    ) -> None:
        super().__init__(mailbox, request, position)
        self._table, self._is_divided = table, is_divided
        name, group = request.parameters[position][0], request.group_of_each[position]
        if asked := _unfollowed(group, table):
            raise ValueError(
                f"{name!r} stands for a host table, which has its own rate and rule, so {asked} "
                "would have no effect; set it on the HostTable, or give the group only an 'lr'"
            )
        if "lr" in group.own:
            self.inputs = (*self.inputs, "lr")
        self.variant = self.inputs

    def build(self, scalars: Scalars) -> TableUpdate:
        waiting = Waiting()
        sums, is_divided = self._sums(scalars), self._is_divided
        pool = Pool(self._mailbox, self._trained, self._table._rule, is_divided, self._table)
        receiver = HostReceiver(pool, waiting, *self._for_receiver(scalars))
        update = _HandOver(self._table, waiting, sums, is_divided, *self._published(scalars))
        if self._table.staleness and self._sums(scalars):
            warnings.warn(
                "to measure a host table's update, statistics=True waits for it, so "
                f"staleness={self._table.staleness} saves no time",
                stacklevel=2,
            )
        return TableUpdate(self.variant, receiver, update, self._table.backend)


class DevicePlan(_Plan):
    """Updates the rows of a Parameter with the rule of the handle's group."""

    def __init__(
        self, weights: ms.Parameter, mailbox: Mailbox, request: Request, position: int
    ) -> None:
        super().__init__(mailbox, request, position)
        _refuse_two_groups(request, position)
        declaration = request.group_of_each[position].declaration
        settings, lazy = request.settings_of_each[position], declaration.stock.is_lazy
        shares_t = settings[lazy] if isinstance(lazy, str) else lazy
        factor, applies = step_input(GRADIENT_FACTOR), step_input(APPLIED) != 0
        self._rule = row_rule(declaration, settings, weights.shape, shares_t, factor, applies)
        if request.options["statistics"]:
            self._rule = replace(self._rule, program=with_row_sums(self._rule.program, applies))
        if self._rule.program.kernels[0].average is not None:
            raise ValueError(
                f"averaged() would miss {weights.name!r}, because rows are averaged only when they "
                "are updated; put it in a group whose rule keeps no average, without ema or swa"
            )
        self._weights, self._imports = weights, declaration.imports
        self.variant, self.inputs = variant_of(declaration, settings), self._rule.inputs

    def build(self, scalars: Scalars) -> TableUpdate:
        rule, waiting = self._rule, Waiting()
        pool = Pool(self._mailbox, self._trained, rule)
        state, inputs = list(map(memory.buffer, first_state(rule))), self._published(scalars)
        arrays = [self._weights, *state, *self._sums(scalars)]
        rows = update_for(rule, arrays, self._request.options["backend"], waiting)
        receiver: Receiver
        update: EagerCell
        if isinstance(pool.mailbox, DeviceMailbox) and isinstance(rows, FusedUpdate):
            receiver = DeviceReceiver(pool, rows.kernel.grouping, *self._for_receiver(scalars))
            update = _FromDevice(rows, inputs)
        else:
            receiver = HostReceiver(pool, waiting, *self._for_receiver(scalars))
            update = _FromHost(rows, waiting, inputs, bool(rule.program.totals))
        entries = self._entries(state)
        return TableUpdate(self.variant, receiver, update, rows.name, entries, "t" in self.inputs)

    def _entries(self, state: Sequence[ms.Parameter]) -> list[StateEntry]:
        prefixes = self._imports.prefixes_for(self._rule.settings)
        return [
            StateEntry(
                spec.prefix,
                self._weights.name,
                spec.attribute,
                array.shape,
                spec.codec,
                {
                    each: Region(array, slice(0, array.size), each.dtype)
                    for each in spec.codec.slots
                },
                self._position,
                partial(float, first),
                *role_and_aliases(spec, prefixes, self._imports.recomputed),
            )
            for spec, array, first in zip(self._rule.states, state, self._rule.first_values)
        ]


class _FromDevice(EagerCell):
    """Updates the rows that a `DeviceReceiver` has grouped."""

    def __init__(self, rows: FusedUpdate, inputs: tuple[ms.Parameter, ...]) -> None:
        launch = PythonLaunch(rows.update_grouped, (*rows.arrays, *inputs))
        super().__init__(launch=launch, _rows=rows)

    def construct(self, applied: ms.Tensor) -> ms.Tensor:
        return self.launch()


class _FromHost(EagerCell):
    """Updates the rows that a `HostReceiver` has left waiting."""

    def __init__(
        self,
        rows: FusedUpdate | PrimitiveUpdate,
        waiting: Waiting,
        inputs: tuple[ms.Parameter, ...],
        measures: bool,
    ) -> None:
        super().__init__(
            rows=rows, others=inputs[:-1], last=inputs[-1], _waiting=waiting, _measures=measures
        )

    def construct(self, applied: ms.Tensor) -> ms.Tensor:
        # Python reads the batch once it has the last input, so that must follow the step.
        return self.rows(self.others + (ops.depend(self.last, applied) * 1,))  # noqa: RUF005

    def __call__(self, applied: ms.Tensor) -> None:
        if self._waiting.ids.size and (self._measures or applied.asnumpy()):
            self.rows.run(self._waiting.ids, self._waiting.gradients, [*self.others, self.last])


class _HandOver(EagerCell):
    """Gives a host table the rows that wait, unscaled, averaged and clipped.

    The table's kernel was built without an optimizer, so NumPy measures the rows for `sums`.
    """

    def __init__(
        self,
        table: HostTable,
        waiting: Waiting,
        sums: Sequence[ms.Parameter],
        is_divided: bool,
        factor: ms.Parameter,
        applied: ms.Parameter,
        rate: ms.Parameter | None = None,
    ) -> None:
        method = self._hand_over if rate is None else self._hand_over_at
        wide, over_ranks = memory.held_as("float64"), None
        if sums and is_divided:
            task = "adding up the statistics of a divided table"
            over_ranks = RoundsCell(ranks_met(), task, total, list, memory.DTYPES[wide])
        super().__init__(
            op=python_op(method, (len(ROW_FIELDS),), memory.DTYPES[wide], ordered=True),
            over_ranks=over_ranks,
            sums=sums[0] if sums else None,
            inputs=(factor, applied) if rate is None else (factor, applied, rate),
            _table=table,
            _wide=wide,
            _waiting=waiting,
        )

    def construct(self, applied: ms.Tensor) -> ms.Tensor:
        sums = self.op(*[ops.depend(each, applied) * 1 for each in self.inputs])
        sums = sums if self.over_ranks is None else self.over_ranks(sums)
        return sums if self.sums is None else ops.assign(self.sums, self.sums + sums)

    def __call__(self, applied: ms.Tensor) -> None:
        sums = self._hand_over_at(*(each.asnumpy() for each in self.inputs))
        sums = sums if self.over_ranks is None else self.over_ranks.on_host(sums)
        if self.sums is not None and (self._waiting.ids.size or self._waiting.is_elsewhere):
            transfer.write(self.sums, sums)

    def _hand_over(self, factor: np.ndarray, applied: np.ndarray) -> np.ndarray:
        """An op takes as many inputs as its function has arguments."""
        return self._hand_over_at(factor, applied)

    def _hand_over_at(
        self, factor: np.ndarray, applied: np.ndarray, rate: np.ndarray | None = None
    ) -> np.ndarray:
        ids, gradients, table = self._waiting.ids, self._waiting.gradients, self._table

        def update() -> None:
            if applied.item() and (ids.size or self._waiting.is_elsewhere):
                times = np.float32(factor.item())
                scaled = gradients if times == 1 else gradients * times
                table._update_at(None if rate is None else rate.item(), ids, scaled)

        if self.sums is None or not ids.size:
            update()
            return np.zeros(len(ROW_FIELDS), self._wide)
        rows, summed, _ = summed_batch(ids, gradients)
        before = table.weights[rows].astype(np.float64)
        update()
        with np.errstate(invalid="ignore"):
            terms = {
                "weight_squares": before**2,
                "update_squares": (table.weights[rows] - before) ** 2,
                "nonfinite": ~np.isfinite(summed),
            }
        return np.array([terms[name].sum() for name in ROW_FIELDS], self._wide)
