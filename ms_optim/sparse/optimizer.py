"""Makes any optimizer class update sparse embeddings by rows, and other parameters as ever."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import mindspore as ms
from mindspore import nn

from ms_optim import devices
from ms_optim._mindspore import own_parameters
from ms_optim.engine.assembly import Assembled, assemble
from ms_optim.engine.built import Built, build
from ms_optim.engine.copying import blank
from ms_optim.engine.optimizer import Optimizer, State
from ms_optim.language.rule import Rule
from ms_optim.settings.declaration import optimizer_class
from ms_optim.settings.request import Request
from ms_optim.sparse.embedding import Lookups, embedding_of, table_of
from ms_optim.sparse.table_step import (
    NOTE,
    StepWithTables,
    TableParts,
    build_table,
    plan_table,
    with_rule,
)
from ms_optim.state.windows import Window

_NOT_FOR_TABLES = {"clip_value": None, "state_dtype": "float32", "shard": False, "offload": False}
_IDLE = Rule(lambda F, p, g, s: p)
_Class = TypeVar("_Class", bound=Optimizer)


def _refuse_what_rows_cannot_do(embedding: Lookups, request: Request, index: int) -> None:
    options = {**request.options, **request.group_of_each[index].settings}
    if "gradients" in request.hooks:
        raise ValueError(
            f"the stock hooks on gradients cannot see the gradient rows of "
            f"{embedding.handle.name!r}; give it an optimizer that overrides no hook"
        )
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
        step = self._assembled.step if "_assembled" in self.__dict__ else None
        return step.tables if isinstance(step, StepWithTables) else ()

    def _owners(self) -> list[nn.Cell]:
        return [table.plan.embedding for table in self._tables()]

    def _meet(self, network: nn.Cell) -> None:
        """A table that another layer shares has a dense gradient too, which must be taken."""
        cells = [cell for _, cell in network.cells_and_names()]
        uses = Counter(id(each) for cell in cells for each in own_parameters(cell).values())
        for table in map(table_of, self._owners()):
            if uses[id(table)] > 1 and all(table is not each for each in self.parameters):
                if isinstance(table, Window):
                    raise ValueError(
                        f"{table.name!r} lies on the host, so no layer can share it; "
                        "use sparse.Embedding for tied weights"
                    )
                table.requires_grad = True
                self.add_param_group({"params": [table]})

    def __reduce_ex__(
        self, protocol: object
    ) -> tuple[Callable[..., object], tuple[object, ...], State]:
        make, arguments, state = super().__reduce_ex__(protocol)
        base = vars(type(self)).get("_lazy_form_of")  # Such a class has no name to pickle.
        return (_blank_lazy, (base,), state) if base else (make, arguments, state)

    def _build(self, request: Request, earlier: Built | None) -> Assembled:
        tables = list(self._tables())
        plans = [each.plan for each in tables]
        for index in range(len(earlier.program.members) if earlier else 0, len(request.parameters)):
            if (embedding := embedding_of(request.parameters[index][1])) is not None:
                _refuse_what_rows_cannot_do(embedding, request, index)
                group = request.group_of_each[index]
                shares_t = getattr(group.rule_class or self, "_rows_share_t", False)
                shares_t = shares_t or group.settings.get("use_lazy", False)
                plans.append(plan_table(embedding, index, group, shares_t))
        if not plans:
            return super()._build(request, earlier)
        # A table that is a parameter too is updated once, by rows, so there it has no state.
        held = {id(table_of(plan.embedding)) for plan in plans}
        idle = {
            index: with_rule(request.group_of_each[index], each, _IDLE, {})
            for index, (_, each) in enumerate(request.parameters)
            if id(each) in held
        }
        groups = (*request.groups, *(plan.group for plan in plans), *idle.values())
        noting = replace(request, groups=groups)
        built = build(noting, self._ranks, earlier, takes_vetoes=devices.current().is_cuda)
        tables += [build_table(plan, built) for plan in plans[len(tables) :]]
        dense = assemble(built)
        entries = [entry for table in tables for entry in table.entries]
        shown = [
            e for e in dense.stored if not e.attribute.startswith(NOTE) and e.member not in idle
        ]
        step = StepWithTables(dense.runner, tables, built)
        return replace(dense, step=step, stored=[*entries, *shown])

    def explain(self) -> str:
        """The groups' dense parameters, and then a line for each sparse embedding."""
        lines = [super().explain()]
        for table in self._tables():
            embedding, rate = (
                table.plan.embedding,
                float(self._rates_at(self.global_step)[table.plan.index]),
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

    It updates the rows that a step looked up, each as if it were a parameter of its own. Other
    parameters are updated as by the class itself.

    Args:
        optimizer: One of this library's classes, or one from `from_rule`.

    Example:
        >>> layer = ms_optim.sparse.Embedding(4, 1, embedding_table="ones")
        >>> opt = ms_optim.sparse.lazy(ms_optim.SGD)(layer.trainable_params(), learning_rate=0.25)
        >>> updated = opt(ms.grad(layer, None, opt.parameters)(ms.Tensor([0, 2, 2])))
        >>> print(layer.embedding_table.asnumpy().ravel())
        [0.75 1.   0.5  1.  ]
    """
    return _lazy(cast(Hashable, optimizer_class("optimizer", optimizer)))


def _blank_lazy(optimizer: type) -> object:
    return blank(_lazy(optimizer))


@functools.cache
def _lazy(optimizer: type) -> type:
    if issubclass(optimizer, RowUpdates):
        return optimizer
    members = {
        "__doc__": optimizer.__doc__,
        "__module__": optimizer.__module__,
        "_lazy_form_of": optimizer,
    }
    return type(optimizer.__name__, (RowUpdates, optimizer), members)
