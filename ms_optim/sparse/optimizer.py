"""Makes any optimizer class update sparse embeddings by rows, and other parameters as ever."""

from __future__ import annotations

import functools
from typing import Any

import mindspore as ms

from ms_optim import devices
from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings.groups import Group
from ms_optim.engine.settings.recipe import recipe_of
from ms_optim.engine.state.windows import Window
from ms_optim.sparse.embedding import HostEmbedding, Lookups, embedding_of, split
from ms_optim.sparse.table_step import DeviceTableStep, HostTableStep, StepWithTables, TableStep

_NOT_FOR_TABLES = {"clip_value": None, "state_dtype": "float32", "shard": False}


class RowUpdates(Optimizer):
    """Goes before an optimizer class among the bases. table_step.py tells how it works."""

    _rows_share_t = False  # Whether `t` counts the table's updates, and not each row's own.

    @property
    def _vetoes(self) -> bool:  # type: ignore[override]
        return devices.current().is_cuda

    def _adopt(self, groups: list[Group], added: list[ms.Parameter]) -> None:
        tables: dict[int, TableStep] = dict(self.__dict__.get("_tables", {}))
        for_engine = list(groups)  # Of two groups that list a parameter, the plan takes the later.
        for group in groups:
            for handle in split(group.parameters)[0]:
                if id(handle) not in tables:
                    tables[id(handle)] = self._step_for(embedding_of(handle), group)
                for_engine.append(tables[id(handle)].group_for_engine(group))
        super()._adopt(for_engine, added)
        self.__dict__.update(_groups=groups, _tables=tables, _step=self._runner)
        if tables:
            self._show_tables()
            self.__dict__["_step"] = StepWithTables(
                self._runner, tables.values(), self.param_length
            )

    def _step_for(self, embedding: Lookups | None, group: Group) -> TableStep:
        assert embedding is not None
        for name, allowed in _NOT_FOR_TABLES.items():
            if getattr(self._options, name) != allowed:
                raise ValueError(
                    f"{name}={getattr(self._options, name)!r} does not work on the sparse "
                    f"embedding {embedding.handle.name!r}; give it an optimizer of its own"
                )
        if (mode := ms.get_auto_parallel_context("parallel_mode")) != "stand_alone":
            raise RuntimeError(
                f"parallel_mode={mode!r} would leave each rank with a different table, because "
                "gradient rows are not reduced; share a HostTable between processes instead"
            )
        if isinstance(embedding, HostEmbedding):
            return HostTableStep(embedding, self._options, self._scalars)
        return DeviceTableStep(
            embedding, self._options, self._scalars, group, group.rule_class or type(self)
        )

    def _show_tables(self) -> None:
        """Put the tables' state where the engine has put the handles' notes."""
        notes, entries = set(), []
        for index, parameter in enumerate(self.parameters):
            if table := self._tables.get(id(parameter)):
                notes |= {entry.key for entry in table.find_notes(self._plan.entries, index)}
                entries += table.entries
        self._entries = [*entries, *(each for each in self._entries if each.key not in notes)]
        for key in notes:
            self._windows.pop(self._params.pop(key).entry.attribute, None)
        for entry in entries:
            self._params[entry.key] = Window.onto(entry)
            windows = self._windows.setdefault(entry.attribute, [])
            windows.append(self._params[entry.key])
            windows.sort(key=lambda window: getattr(window.entry, "member", 0))

    def construct(self, gradients: Any) -> ms.Tensor:
        return self._step(gradients)

    def explain(self) -> str:
        """The groups' dense parameters, and then a line for each sparse embedding."""
        lines = [super().explain()]
        for table in self._tables.values():
            embedding, rate = table.embedding, float(self._settings_now("lr")[table.index])
            rule = (
                "its host table's rule"
                if isinstance(table, HostTableStep)
                else f"{self._plan.parameters[table.index].group.rule_name}, lr {rate:.6g}, "
                f"{sum(entry.bytes for entry in table.entries):,} state bytes"
            )
            lines.append(
                f"{embedding.handle.name}: {embedding.vocab_size:,} rows of "
                f"{embedding.embedding_size:,}; {table.backend}; {rule}"
            )
        return "\n".join(lines)


@functools.cache
def lazy(optimizer: Any) -> Any:
    """The subclass of an optimizer class that also takes sparse embeddings.

    `lazy(ms_optim.Adagrad)(net.trainable_params(), learning_rate=0.1)` updates the rows that a
    step looked up, each as if it were a parameter of its own, and all else as `Adagrad` does.
    """
    recipe_of("optimizer", optimizer)
    if issubclass(optimizer, RowUpdates):
        return optimizer
    members = {"__doc__": optimizer.__doc__, "__module__": optimizer.__module__}
    return type(optimizer.__name__, (RowUpdates, optimizer), members)
