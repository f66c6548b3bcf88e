"""Reads the statistics that the step has left on the device. compiler/statistics.py writes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim import devices
from ms_optim._mindspore import without_gradients
from ms_optim.backends import transfer
from ms_optim.compiler.rows import of_table
from ms_optim.compiler.statistics import (
    ATTEMPTS,
    DEPTH,
    OPEN_ATTEMPT,
    ROW_FIELDS,
    ROW_SUMS,
    STEP_FIELDS,
    TENSOR_FIELDS,
    Outcome,
    history_of,
)

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine


class Statistics(NamedTuple):
    """What one attempt at an update did to one parameter. The norms are L2 norms.

    Attributes:
        gradient_norm: Of the gradient, unscaled and averaged over its window, before any clipping.
        weight_norm: Of the weights before the update, or of their master.
        update_norm: Of the change in those, as it was stored. It is 0 if the update was skipped.
        nonfinite: How many elements of that gradient were inf or NaN.

    Examples:
        >>> w = ms.Parameter([3.0, 4.0], "w")
        >>> opt = ms_optim.SGD([w], learning_rate=0.5, statistics=True)
        >>> updated = opt([ms.Tensor([0.0, 2.0])])
        >>> opt.statistics()["w"]
        Statistics(gradient_norm=2.0, weight_norm=5.0, update_norm=1.0, nonfinite=0)
    """

    gradient_norm: float
    weight_norm: float
    update_norm: float
    nonfinite: int


@dataclass(frozen=True, eq=False)
class Attempt:
    """One attempt at an update, as `opt.statistics_history()` lists them.

    Args:
        step: Its number, from 1. It counts skipped updates too, and goes on after a resume.
        global_step: `opt.global_step` afterwards.
        outcome: `"applied"`, or why it was skipped: `"nonfinite"` or `"spike"`. With a sparse
            embedding on a GPU, `"refused"` stands for a step that raises an error.
        gradient_norm: The global norm, before any clipping.
        weight_norm: Of all parameters together.
        update_norm: Likewise.
        loss_scale: What the gradients were divided by.
        clip_factor: What `clip_norm` or `zclip` multiplied them by.
        spike_limit: The norm above which it would have been dropped, or inf.
        learning_rates: By the group's number and name.
        names: Of the parameters.
        table: An array with a row for each name: the fields of `Statistics`, and then its rate.

    Examples:
        >>> w = ms.Parameter([3.0, 4.0], "w")
        >>> opt = ms_optim.SGD([w], statistics=True, skip_norm=5.0)
        >>> updated = [opt([ms.Tensor([0.0, size])]) for size in (2.0, 8.0)]
        >>> [(each.step, each.outcome, each.gradient_norm) for each in opt.statistics_history()]
        [(1, 'applied', 2.0), (2, 'spike', 8.0)]
    """

    step: int
    global_step: int
    outcome: str
    gradient_norm: float
    weight_norm: float
    update_norm: float
    loss_scale: float
    clip_factor: float
    spike_limit: float
    learning_rates: Mapping[str, float]
    names: Sequence[str] = field(repr=False)
    table: np.ndarray = field(repr=False)

    @property
    def largest_gradient(self) -> tuple[str, float] | None:
        """The name of the largest gradient and its share of the squared norm, if there is one."""
        if not 0 < self.gradient_norm < np.inf:
            return None
        row = int(self.table[:, 0].argmax())
        return self.names[row], float(self.table[row, 0] / self.gradient_norm) ** 2

    @cached_property
    def statistics(self) -> dict[str, Statistics]:
        """Each parameter's, by its name."""
        rows = zip(self.names, self.table.tolist())
        return {name: Statistics(g, w, u, round(count)) for name, (g, w, u, count, _) in rows}


class History:
    """An Engine's ring of attempts. Reading it waits for the device."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._scalars = engine, engine.scalars
        self._positions = [*engine.request.dense, *engine.tables]  # By column.

    @property
    def count(self) -> int:
        """How many attempts there have been, including those that the ring has lost."""
        return int(transfer.read(self._scalars[ATTEMPTS]).item())

    def attempt_of_last_call(self) -> int | ms.Tensor:
        """Return its number, from 1. From a device it comes as a Tensor, so that nothing waits."""
        held = self._scalars[OPEN_ATTEMPT]
        if devices.current().is_host:
            return int(held.asnumpy())
        with without_gradients():
            return ops.abs(held)

    @property
    def positions(self) -> list[int]:
        """Those of the parameters that have statistics, in the network's order."""
        return self._engine.in_network_order(self._positions)

    def read(self, first: int, count: int) -> list[Attempt]:
        """Return those from number `first`, counted from 0, to the last of today's `count`."""
        first = max(first, count - DEPTH, 0)
        if first >= count:
            return []
        engine, positions = self._engine, self.positions
        of_step = {name: self._rows(name, first, count).ravel().tolist() for name in STEP_FIELDS}
        sums = {name: self._rows(name, first, count) for name in TENSOR_FIELDS}
        for column, position in enumerate(engine.tables, len(engine.request.dense)):
            latest = transfer.read(self._scalars[of_table(ROW_SUMS, position)])
            for name, value in zip(ROW_FIELDS, latest):
                sums[name][-1, column] = value
        norms = [np.sqrt(sums[f"{name}_squares"]) for name in ("gradient", "weight", "update")]
        column_of = {position: column for column, position in enumerate(self._positions)}
        columns = [column_of[at] for at in positions]
        tables = np.stack([*norms, sums["nonfinite"], sums["learning_rate"]], -1)[:, columns]
        gradient, weight, update = (np.linalg.norm(each, axis=1).tolist() for each in norms)
        of_each = engine.request.group_of_each
        by_group = sorted(positions, key=lambda at: of_each[at].number)
        groups = {of_each[at].label: column_of[at] for at in by_group}
        names = engine.names_of(positions)
        return [
            Attempt(
                step=int(of_step["step"][row]),
                global_step=int(of_step["global_step"][row]),
                outcome=Outcome(of_step["outcome"][row]).name.lower(),
                gradient_norm=gradient[row],
                weight_norm=weight[row],
                update_norm=update[row],
                loss_scale=of_step["loss_scale"][row],
                clip_factor=of_step["clip_factor"][row],
                spike_limit=of_step["spike_limit"][row],
                learning_rates=dict(
                    zip(groups, sums["learning_rate"][row, list(groups.values())].tolist())
                ),
                names=names,
                table=tables[row],
            )
            for row in range(count - first)
        ]

    def _rows(self, name: str, first: int, stop: int) -> np.ndarray:
        vector = self._scalars[history_of(name)]
        width, start, count = vector.size // DEPTH, first % DEPTH, stop - first
        runs = [(start, min(start + count, DEPTH)), (0, start + count - DEPTH)]
        parts = [transfer.read(vector, slice(a * width, b * width)) for a, b in runs if a < b]
        return np.concatenate(parts, dtype=np.float64).reshape(count, width)

    def take_over(self, earlier: History) -> None:
        """Keep the rows of an Engine that had only some of these parameters."""
        columns = [self._positions.index(position) for position in earlier._positions]
        for name in TENSOR_FIELDS if earlier._positions != self._positions else ():
            rows = np.zeros((DEPTH, len(self._positions)))
            rows[:, columns] = earlier._rows(name, 0, DEPTH)
            transfer.write(self._scalars[history_of(name)], rows)
