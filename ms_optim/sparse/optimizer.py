"""Makes any optimizer class update sparse embeddings by rows, and other parameters as ever."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import mindspore as ms

from ms_optim import devices
from ms_optim.engine.assembly import Assembled, assemble
from ms_optim.engine.built import Built, build
from ms_optim.engine.optimizer import Optimizer
from ms_optim.language.rule import Settings
from ms_optim.settings.declaration import declaration_of
from ms_optim.settings.request import Request
from ms_optim.sparse.embedding import Lookups, embedding_of
from ms_optim.sparse.table_step import NOTE, StepWithTables, TableParts, build_table, plan_table

_NOT_FOR_TABLES = {"clip_value": None, "state_dtype": "float32", "shard": False}
_Class = TypeVar("_Class", bound=Optimizer)


def _refuse_what_rows_cannot_do(embedding: Lookups, options: Settings) -> None:
    for name, allowed in _NOT_FOR_TABLES.items():
        if options[name] != allowed:
            raise ValueError(
                f"{name}={options[name]!r} does not work on the sparse "
                f"embedding {embedding.handle.name!r}; give it an optimizer of its own"
            )
    if (mode := ms.get_auto_parallel_context("parallel_mode")) != "stand_alone":
        raise RuntimeError(
            f"parallel_mode={mode!r} would leave each rank with a different table, because "
            "gradient rows are not reduced; share a HostTable between processes instead"
        )


class RowUpdates(Optimizer):
    """Goes before an optimizer class among the bases. table_step.py tells how it works."""

    _rows_share_t = False  # Whether `t` counts the table's updates, and not each row's own.

    def _tables(self) -> Sequence[TableParts]:
        step = self.__dict__.get("_step")
        return step.tables if isinstance(step, StepWithTables) else ()

    def _build(self, request: Request, earlier: Built | None) -> Assembled:
        tables = list(self._tables())
        plans = [each.plan for each in tables]
        for index in range(len(earlier.program.members) if earlier else 0, len(request.parameters)):
            if (embedding := embedding_of(request.parameters[index][1])) is not None:
                _refuse_what_rows_cannot_do(embedding, request.options)
                group = request.group_of_each[index]
                shares_t = getattr(group.rule_class or self, "_rows_share_t", False)
                plans.append(plan_table(embedding, index, group, shares_t))
        if not plans:
            return super()._build(request, earlier)
        noting = replace(request, groups=(*request.groups, *(plan.group for plan in plans)))
        built = build(noting, self._ranks, earlier, takes_vetoes=devices.current().is_cuda)
        tables += [build_table(plan, built) for plan in plans[len(tables) :]]
        dense = assemble(built)
        entries = [entry for table in tables for entry in table.entries]
        shown = [each for each in dense.entries if not each.attribute.startswith(NOTE)]
        step = StepWithTables(dense.runner, tables, built)
        return replace(dense, step=step, entries=[*entries, *shown])

    def explain(self) -> str:
        """The groups' dense parameters, and then a line for each sparse embedding."""
        lines = [super().explain()]
        for table in self._tables():
            embedding, rate = (
                table.plan.embedding,
                float(self._settings_now("lr")[table.plan.index]),
            )
            rule = (
                f"{table.plan.group.declaration.name}, lr {rate:.6g}, "
                f"{sum(entry.bytes for entry in table.entries):,} state bytes"
                if table.plan.rule
                else "its host table's rule"
            )
            lines.append(
                f"{embedding.handle.name}: {embedding.vocab_size:,} rows of "
                f"{embedding.embedding_size:,}; {table.backend}; {rule}"
            )
        return "\n".join(lines)


def lazy(optimizer: type[_Class]) -> type[_Class]:
    """The subclass of an optimizer class that also takes sparse embeddings.

    `lazy(ms_optim.Adagrad)(net.trainable_params(), learning_rate=0.1)` updates the rows that a
    step looked up, each as if it were a parameter of its own, and all else as `Adagrad` does.
    """
    declaration_of("optimizer", optimizer)
    return _lazy(cast(Hashable, optimizer))


@functools.cache
def _lazy(optimizer: type) -> type:
    if issubclass(optimizer, RowUpdates):
        return optimizer
    members = {"__doc__": optimizer.__doc__, "__module__": optimizer.__module__}
    return type(optimizer.__name__, (RowUpdates, optimizer), members)
