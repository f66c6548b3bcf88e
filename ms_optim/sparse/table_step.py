"""A table's parts of an optimizer's step. `engine/tables.py` says when each of them runs."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim.backends import memory
from ms_optim.backends.fused.launch import PythonLaunch
from ms_optim.backends.generated import EagerCell
from ms_optim.backends.layout import Region
from ms_optim.compiler.rows import APPLIED, GRADIENT_FACTOR, SQUARES, of_table, step_input
from ms_optim.engine.tables import TableUpdate
from ms_optim.settings.request import Request, variant_of
from ms_optim.sparse.batches import Waiting
from ms_optim.sparse.callbacks import python_op
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.host import HostTable
from ms_optim.sparse.mailbox import Mailbox
from ms_optim.sparse.pages import first_state
from ms_optim.sparse.receivers import DeviceReceiver, HostReceiver
from ms_optim.sparse.rows.primitive import PrimitiveUpdate
from ms_optim.sparse.rows.rule import row_rule
from ms_optim.sparse.rows.updates import FusedUpdate, update_for
from ms_optim.state.entries import StateEntry, role_and_aliases
from ms_optim.state.scalars import Scalars

_NOT_FOR_TABLES = {"clip_value": None, "state_dtype": "float32", "shard": False, "offload": False}


class _Plan:
    """What both kinds of table check, and how they find their scalars."""

    variant: Hashable = None
    inputs: Sequence[str] = (GRADIENT_FACTOR, APPLIED)

    def __init__(self, mailbox: Mailbox, request: Request, position: int) -> None:
        self._mailbox, self._request, self._position = mailbox, request, position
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
        if (mode := ms.get_auto_parallel_context("parallel_mode")) != "stand_alone":
            raise RuntimeError(
                f"parallel_mode={mode!r} would leave each rank with a different table, because "
                "gradient rows are not reduced; share a HostTable between processes instead"
            )

    def _published(self, scalars: Scalars) -> tuple[ms.Parameter, ...]:
        return tuple(scalars[of_table(name, self._position)] for name in self.inputs)

    def _for_receiver(self, scalars: Scalars) -> tuple[ms.Parameter, int, Scalars]:
        squares = scalars[of_table(SQUARES, self._position)]
        return squares, self._request.options["accumulate"], scalars


class HostPlan(_Plan):
    """Hands the rows to a `HostTable`, which has its own rule."""

    def __init__(self, table: HostTable, mailbox: Mailbox, request: Request, position: int) -> None:
        super().__init__(mailbox, request, position)
        self._table = table

    def build(self, scalars: Scalars) -> TableUpdate:
        waiting = Waiting()
        receiver = HostReceiver(self._mailbox, waiting, *self._for_receiver(scalars))
        update = _HandOver(self._table, waiting, *self._published(scalars))
        return TableUpdate(self.variant, receiver, update, self._table.backend)


class DevicePlan(_Plan):
    """Updates the rows of a Parameter with the rule of the handle's group."""

    def __init__(
        self, weights: ms.Parameter, mailbox: Mailbox, request: Request, position: int
    ) -> None:
        super().__init__(mailbox, request, position)
        declaration = request.group_of_each[position].declaration
        settings, lazy = request.settings_of_each[position], declaration.stock.is_lazy
        shares_t = settings[lazy] if isinstance(lazy, str) else lazy
        factor, applies = step_input(GRADIENT_FACTOR), step_input(APPLIED) != 0
        self._rule = row_rule(declaration, settings, weights.shape, shares_t, factor, applies)
        if self._rule.program.kernels[0].average is not None:
            raise ValueError(
                f"averaged() would miss {weights.name!r}, because rows are averaged only when they "
                "are updated; put it in a group whose rule keeps no average, without ema or swa"
            )
        self._weights, self._imports = weights, declaration.imports
        self.variant, self.inputs = variant_of(declaration, settings), self._rule.inputs

    def build(self, scalars: Scalars) -> TableUpdate:
        rule, mailbox, waiting = self._rule, self._mailbox, Waiting()
        state, inputs = list(map(memory.buffer, first_state(rule))), self._published(scalars)
        rows = update_for(rule, [self._weights, *state], self._request.options["backend"], waiting)
        receiver: EagerCell
        update: EagerCell
        if isinstance(mailbox, DeviceMailbox) and isinstance(rows, FusedUpdate):
            receiver = DeviceReceiver(mailbox, rows.kernel.grouping, *self._for_receiver(scalars))
            update = _FromDevice(rows, inputs)
        else:
            receiver = HostReceiver(mailbox, waiting, *self._for_receiver(scalars))
            update = _FromHost(rows, waiting, inputs)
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
    ) -> None:
        super().__init__(rows=rows, others=inputs[:-1], last=inputs[-1], _waiting=waiting)

    def construct(self, applied: ms.Tensor) -> ms.Tensor:
        # Python reads the batch once it has the last input, so that must follow the step.
        return self.rows(self.others + (ops.depend(self.last, applied) * 1,))  # noqa: RUF005

    def __call__(self, applied: ms.Tensor) -> None:
        if self._waiting.ids.size and applied.asnumpy():
            self.rows.run(self._waiting.ids, self._waiting.gradients, [*self.others, self.last])


class _HandOver(EagerCell):
    """Gives a host table the rows that wait, unscaled, averaged and clipped."""

    def __init__(
        self, table: HostTable, waiting: Waiting, factor: ms.Parameter, applied: ms.Parameter
    ) -> None:
        op = python_op(self._hand_over, (1,), ms.float32, ordered=True)
        super().__init__(op=op, factor=factor, applied=applied, _table=table, _waiting=waiting)

    def construct(self, applied: ms.Tensor) -> ms.Tensor:
        return self.op(ops.depend(self.factor, applied) * 1, ops.depend(self.applied, applied) * 1)

    def __call__(self, applied: ms.Tensor) -> None:
        self._hand_over(self.factor.asnumpy(), self.applied.asnumpy())

    def _hand_over(self, factor: np.ndarray, applied: np.ndarray) -> np.ndarray:
        if applied.item() and self._waiting.ids.size:
            gradients, times = self._waiting.gradients, np.float32(factor.item())
            self._table.update(self._waiting.ids, gradients if times == 1 else gradients * times)
        return np.zeros(1, np.float32)
