"""Embedding layers whose lookups yield gradient rows, and never a gradient of the whole table."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.common.initializer import initializer

from ms_optim import devices
from ms_optim._mindspore import own_parameters
from ms_optim.backends import memory
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.generated import EagerCell
from ms_optim.compiler.codecs import Plain
from ms_optim.engine.ranks.job import ranks_met
from ms_optim.engine.ranks.rounds import run
from ms_optim.language.nodes import Level, Slot
from ms_optim.protocols import table_behind
from ms_optim.settings import checks
from ms_optim.settings.options import requested_backend
from ms_optim.settings.request import Request
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.divided import DividedTable
from ms_optim.sparse.host import HostTable
from ms_optim.sparse.lookups import (
    AllRows,
    DeviceRows,
    DividedRows,
    HostRows,
    Tracked,
    TrackedTable,
)
from ms_optim.sparse.mailbox import Mailbox
from ms_optim.sparse.pages import copy_of
from ms_optim.sparse.pooling import Pool
from ms_optim.sparse.table import weight_array
from ms_optim.sparse.table_step import DevicePlan, HostPlan
from ms_optim.sparse.tickets import AT_REST, TICKETS
from ms_optim.sparse.weights import DeviceWeights, DividedWeights, HostWeights, ShareView, Weights
from ms_optim.state.entries import StateEntry
from ms_optim.state.views import StateView
from ms_optim.stock.frames import is_differentiated_eagerly

# Made at their first use, because the device may be chosen after the network is built.
_FOR_LOOKUPS, _FOR_DENSE_USES = ("_mailbox", "_rows", "_tracked"), ("all_rows", "_tracked_table")
_State = tuple[object, dict[str, Any]]  # As a Cell pickles.


def split(params: Iterable[ms.Parameter]) -> tuple[list[ms.Parameter], list[ms.Parameter]]:
    """Separate the Parameters that stand for sparse embeddings from the others.

    Args:
        params: Usually `net.trainable_params()`.

    Examples:
        >>> net = nn.SequentialCell(ms_optim.sparse.Embedding(10, 4), nn.Dense(4, 1))
        >>> tables, others = ms_optim.sparse.split(net.trainable_params())
        >>> [each.name for each in tables], [each.name for each in others]
        (['0.handle'], ['1.weight', '1.bias'])
    """
    listed = list(params)
    return (
        [each for each in listed if table_behind(each) is not None],
        [each for each in listed if table_behind(each) is None],
    )


class _WholeTable(property):
    """The attribute `embedding_table`. Where it may be differentiated, it depends on the handle.

    A graph compiles the property's function.
    """

    def __get__(self, embedding: Lookups | None, owner: type | None = None) -> Any:
        if embedding is None:
            return self
        return embedding._whole_table() if is_differentiated_eagerly() else embedding.weights


class Lookups(nn.Cell):
    """What both kinds of embedding do. `handle` stands for the table among trainable Parameters."""

    _is_divided = False

    def __init_subclass__(cls) -> None:
        cls.embedding_table = _WholeTable(cls._whole_table)  # A graph misses inherited properties.

    def _connect(self, shape: tuple[int, ...], padding_idx: int | None) -> None:
        self.vocab_size, self.embedding_size = shape
        self.padding_idx = padding_idx
        self.handle = ms.common.Parameter(
            ms.Tensor(np.full(TICKETS, AT_REST, np.float32)), name="handle"
        )
        self.handle.sparse_table = self

    @property
    def weights(self) -> Weights:
        return own_parameters(self)["embedding_table"]

    @property
    def is_shared(self) -> bool:
        """Whether another layer holds the weights."""
        return bool(self.weights.sharers)

    def __getattr__(self, name: str) -> Any:
        if name not in (*_FOR_LOOKUPS, *_FOR_DENSE_USES):
            return super().__getattr__(name)
        if (owner := self.handle.sparse_table) is not self:
            return getattr(owner, name)
        if name in _FOR_LOOKUPS:
            mailbox, rows = self._parts()
            self.__dict__.update(_mailbox=mailbox, _rows=rows, _tracked=Tracked(mailbox))
        else:
            all_rows = AllRows(self._mailbox, self.handle)
            self.__dict__.update(
                all_rows=all_rows, _tracked_table=TrackedTable(self._mailbox, all_rows.ids)
            )
        return self.__dict__[name]

    def _whole_table(self) -> ms.Tensor:
        """Give all rows, such that their gradient goes to the handle."""
        raise NotImplementedError

    def _parts(self) -> tuple[Mailbox, EagerCell]:
        """Make the mailbox in which gradient rows wait, and the Cell that looks rows up."""
        raise NotImplementedError

    def construct(self, ids: ms.Tensor) -> ms.Tensor:
        return self._look_up(ids)

    def _look_up(self, ids: ms.Tensor) -> ms.Tensor:
        return self._tracked(ops.stop_gradient(self._rows(ids, self.training)), ids, self.handle)

    def row_gradients(self, gradient: ms.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Turn `handle`'s gradient into ids and a gradient row for each, for a step of your own.

        Repeats are not summed. This uses the gradient up, as an optimizer does. Under data
        parallelism every rank must call it, and gets the rows of all, or of a `DividedTable` those
        that it holds.
        """
        pool = Pool(self._mailbox, [self.handle], None, self._is_divided)
        tickets = memory.to_numpy(gradient)
        if (ranks := pool.ranks()) is None:
            return self._mailbox.joined(pool.collect_alone(tickets))
        pooled = pool.pooled(pool.claim(tickets, ranks), ranks, pool.is_divided)
        return run(ranks, "calling row_gradients()", pooled)[0]

    def __getstate__(self) -> _State:
        base, attributes = super().__getstate__()
        parts = (*_FOR_LOOKUPS, *_FOR_DENSE_USES)
        return base, {name: each for name, each in attributes.items() if name not in parts}

    def extend_repr(self) -> str:
        return f"vocab_size={self.vocab_size}, embedding_size={self.embedding_size}"


def _checked_padding(padding_idx: object, rows: int) -> int | None:
    if padding_idx is None:
        return None
    if (padding_idx := checks.integer(at_least=0)("padding_idx", padding_idx)) >= rows:
        raise ValueError(f"padding_idx must be below vocab_size, {rows}, got {padding_idx!r}")
    return padding_idx


class Embedding(Lookups):
    """A float32 table on the device. `embedding(ids)` has the shape `ids.shape + (width,)`.

    This library's optimizers update only the rows that were looked up. The weights are the
    Parameter `embedding_table`, as in `mindspore.nn.Embedding`. Other layers can share it, and
    `embedding_table.requires_grad = False` freezes it. The layer takes no `use_one_hot`.

    One gradient holds up to 1,023 lookups into a table, which a job's ranks share equally. Each
    is of any size, but in a graph that size cannot be dynamic.

    Args:
        vocab_size: The number of rows.
        embedding_size: Their width.
        embedding_table: An initializer, its name, a number, or the weights to copy.
        padding_idx: A row that starts as zeros and is never updated.

    Examples:
        >>> layer = ms_optim.sparse.Embedding(1000, 8)
        >>> layer(ms.Tensor([[3, 7, 3]])).shape
        (1, 3, 8)
    """

    has_own_rule = False

    def __init__(
        self,
        vocab_size: int,
        embedding_size: int,
        *,
        embedding_table: object = "normal",
        padding_idx: int | None = None,
    ) -> None:
        super().__init__()
        positive = checks.integer(at_least=1)
        shape = positive("vocab_size", vocab_size), positive("embedding_size", embedding_size)
        padding_idx = _checked_padding(padding_idx, shape[0])
        if not isinstance(embedding_table, (np.ndarray, ms.Tensor)):
            embedding_table = initializer(embedding_table, shape, ms.float32).init_data()
        weights = copy_of(weight_array(embedding_table))
        if weights.shape != shape:
            raise ValueError(f"embedding_table must have shape {shape}, got {weights.shape}")
        if padding_idx is not None:
            weights[padding_idx] = 0
        own_parameters(self)["embedding_table"] = memory.parameter_over(weights, "embedding_table")
        self._connect(shape, padding_idx)
        DeviceWeights.make(self.weights, self, is_dense=False)

    def __setattr__(self, name: str, value: object) -> None:
        if name != "embedding_table" or not isinstance(value, ms.common.Parameter):
            super().__setattr__(name, value)
        elif value is not self.weights:
            self._replace_weights(value)

    def _replace_weights(self, weights: ms.Parameter) -> None:
        """Take new weights, or another layer's. A sparse embedding's come with its handle."""
        shape, other = self.weights.shape, table_behind(weights)
        if (weights.shape, weights.dtype) != (shape, ms.float32):
            raise ValueError(
                f"embedding_table must be float32 of shape {shape}, "
                f"got {weights.dtype} of shape {weights.shape}"
            )
        if other is not None:
            if not isinstance(other, Embedding) or other.padding_idx != self.padding_idx:
                raise ValueError(
                    "two embeddings can share an embedding_table only if both are "
                    "sparse.Embedding, with the same padding_idx"
                )
            own_parameters(self).update(embedding_table=weights, handle=other.handle)
        else:
            self.insert_param_to_cell("embedding_table", weights.init_data())
            name = self.handle.name
            self._connect(shape, self.padding_idx)  # The old handle may be another embedding's too.
            self.handle.name, self.handle.requires_grad = name, weights.requires_grad
            DeviceWeights.make(weights, self, is_dense=True)  # Another layer may hold it.
        for part in (*_FOR_LOOKUPS, *_FOR_DENSE_USES):
            self.__dict__.pop(part, None)

    def _whole_table(self) -> ms.Tensor:
        return self._tracked_table(self.weights, self.handle)

    def _parts(self) -> tuple[Mailbox, EagerCell]:
        table, device = self.weights, devices.current()
        stays_on_gpu = device.is_cuda and ranks_met().count == 1  # Ranks exchange on the host.
        mailbox = fused_or_none(
            requested_backend() if stays_on_gpu else "primitive",
            lambda: DeviceMailbox(table.shape, self.padding_idx, device.stream()),
        ) or Mailbox(table.shape, self.padding_idx)
        if isinstance(mailbox, DeviceMailbox):
            table.mailbox = mailbox
        return mailbox, DeviceRows(table, self.handle, mailbox)

    def plan(self, request: Request, position: int) -> DevicePlan:
        return DevicePlan(self.weights, self._mailbox, request, position)

    def __getstate__(self) -> _State:
        """Its Parameters are copied as plain ones, once for all the layers that hold them."""
        base, attributes = super().__getstate__()
        return base, {**attributes, "_is_dense": self.weights.is_dense}

    def __setstate__(self, state: _State) -> None:
        is_dense = state[1].pop("_is_dense")
        super().__setstate__(state)
        if not isinstance(self.weights, Weights):
            self.handle.sparse_table = self
            DeviceWeights.make(self.weights, self, is_dense)


@dataclass(frozen=True)
class _HostArray:
    """Shows one of a table's arrays to checkpoints, once it is up to date."""

    table: HostTable
    name: str

    @property
    def bytes(self) -> int:
        return self.read().nbytes

    def read(self) -> np.ndarray:
        return self.table._saved_array(self.name).reshape(-1)

    def write(self, values: np.ndarray) -> None:
        np.copyto(self.read(), values)

    def on_device(self, shape: tuple[int, ...]) -> None:
        return None


class HostEmbedding(Lookups):
    """Lookups into a `HostTable`: only the rows that a step uses reach the device.

    The optimizer hands the gradient rows to `table.update`, so the rule and its settings are the
    table's own. Its group's `"lr"` takes the place of the table's rate, and other settings there
    are refused. Unless the Cell is in training mode, a lookup waits for pending updates. The
    network's checkpoints hold the weights, as `embedding_table`, and the table's state.

    Args:
        table: A `HostTable`, which may be shared between processes and updated asynchronously, or
            a `DividedTable`. Every rank must then make each lookup, and call `save_shards` to save.
        padding_idx: A row that is never updated.

    Examples:
        >>> weights = np.ones((3, 2), np.float32)
        >>> table = ms_optim.sparse.HostTable(weights, ms_optim.SGD, learning_rate=0.5)
        >>> layer = ms_optim.sparse.HostEmbedding(table)
        >>> print(layer(ms.Tensor([2])).asnumpy())
        [[1. 1.]]
    """

    has_own_rule = True

    def __init__(self, table: HostTable | DividedTable, *, padding_idx: int | None = None) -> None:
        super().__init__()
        if not isinstance(table, (HostTable, DividedTable)):
            raise TypeError(
                f"table must be a HostTable or a DividedTable, got {type(table).__name__}"
            )
        self.__dict__["table"] = table
        self._show_arrays()
        self._connect(table.shape, _checked_padding(padding_idx, table.shape[0]))
        self._adopt_weights()

    @property
    def _own_table(self) -> HostTable:
        return self.table.own if isinstance(self.table, DividedTable) else self.table

    @property
    def _is_divided(self) -> bool:  # type: ignore[override]
        return isinstance(self.table, DividedTable) and self.table._ranks.count > 1

    def _adopt_weights(self) -> None:
        kind = DividedWeights if isinstance(self.table, DividedTable) else HostWeights
        kind.make(self.weights, self, is_dense=False)

    def _show_arrays(self) -> None:
        table, rule = self._own_table, self._own_table._rule
        for name, slot in zip(
            (*rule.names, "step"), (*rule.slots, Slot("step", Level.TENSOR, "int64"))
        ):
            key = "embedding_table" if name == "weights" else f"table_{name}"
            shape, places = table._saved_array(name).shape, {slot: _HostArray(table, name)}
            entry = StateEntry("", key, name, shape, Plain(slot), places)
            own_parameters(self)[key] = view = StateView.onto(entry)
            if isinstance(self.table, DividedTable) and name != "step":
                view.__class__, view.row_share = ShareView, self.table._share(name)
                view.layerwise_parallel = self._is_divided  # MindSpore must not broadcast it.

    def __setattr__(self, name: str, value: object) -> None:
        if name == "embedding_table" and isinstance(value, ms.common.Parameter):
            raise TypeError(
                "the embedding_table of a HostEmbedding lies on the host, and cannot be replaced; "
                "write to it with set_data, or use sparse.Embedding for tied weights"
            )
        super().__setattr__(name, value)

    def _whole_table(self) -> ms.Tensor:
        return self._look_up(self.all_rows.ids)

    def _parts(self) -> tuple[Mailbox, EagerCell]:
        rows = DividedRows(self.table) if self._is_divided else HostRows(self._own_table)
        return Mailbox(self.table.shape, self.padding_idx), rows

    def plan(self, request: Request, position: int) -> HostPlan:
        return HostPlan(self._own_table, self._is_divided, self._mailbox, request, position)

    def __getstate__(self) -> _State:
        """The table holds what the views show, so only their names are copied."""
        base, attributes = super().__getstate__()
        listed = own_parameters(self)
        names = {key: each.name for key, each in listed.items() if isinstance(each, StateView)}
        kept = {key: None if key in names else each for key, each in listed.items()}
        return base, {**attributes, "_params": kept, "_names": names}

    def __setstate__(self, state: _State) -> None:
        names = state[1].pop("_names")
        super().__setstate__(state)
        self._show_arrays()
        for key, name in names.items():
            own_parameters(self)[key].name = name
        self.handle.sparse_table = self
        self._adopt_weights()
