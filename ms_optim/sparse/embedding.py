"""Embedding layers whose lookups yield gradient rows, and never a gradient of the whole table."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.common.initializer import initializer

from ms_optim import devices
from ms_optim._mindspore import own_parameters
from ms_optim.backends import cuda, memory
from ms_optim.backends.fallback import fused_or_none
from ms_optim.backends.fused.launch import PythonLaunch
from ms_optim.backends.generated import EagerCell
from ms_optim.compiler.codecs import Plain
from ms_optim.language.nodes import Level, Slot
from ms_optim.protocols import table_of
from ms_optim.settings import checks
from ms_optim.settings.options import requested_backend
from ms_optim.settings.request import Request
from ms_optim.sparse.batches import id_array
from ms_optim.sparse.callbacks import python_op
from ms_optim.sparse.device_mailbox import DeviceMailbox
from ms_optim.sparse.host import HostTable
from ms_optim.sparse.mailbox import TICKETS, Mailbox
from ms_optim.sparse.pages import copy_of
from ms_optim.sparse.rows.updates import gather_rows
from ms_optim.sparse.table import weight_array
from ms_optim.sparse.table_step import DevicePlan, HostPlan
from ms_optim.state.entries import StateEntry
from ms_optim.state.views import StateView
from ms_optim.stock.frames import may_be_differentiated

_INTEGERS = (ms.int32, ms.int64)
_Marks = tuple[bool, list[tuple[str, bool]]]  # The mode, and each Parameter's name and flag.


def _call(maker: Callable[[], Lookups]) -> Lookups:
    return maker()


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
        [each for each in listed if table_of(each) is not None],
        [each for each in listed if table_of(each) is None],
    )


def _indices(ids: ms.Tensor) -> ms.Tensor:
    return ids if ids.dtype in _INTEGERS else ops.cast(ids, ms.int64)


class Post(EagerCell):
    """Leaves a lookup's gradient rows in the mailbox, and gives their ticket."""

    def __init__(self, mailbox: Mailbox) -> None:
        if isinstance(mailbox, DeviceMailbox):
            op = PythonLaunch(mailbox.queue_post, (), [((TICKETS,), "float32")], ordered=False)
        else:
            op = python_op(mailbox.post, (TICKETS,), ms.float32)
        super().__init__(op=op, _mailbox=mailbox)

    def construct(self, ids: ms.Tensor, gradients: ms.Tensor, handle: ms.Tensor) -> ms.Tensor:
        if not ops.isconstant(ids.shape):
            raise ValueError(
                "a sparse embedding cannot be trained in a graph of dynamic shapes; "
                "pad the ids to one shape"
            )
        if ids.size == 0:  # The op cannot take empty tensors.
            return ops.zeros_like(handle)
        wide = gradients if gradients.dtype == ms.float32 else ops.cast(gradients, ms.float32)
        return self.op(_indices(ids), wide, handle)

    def __call__(self, *tensors: ms.Tensor) -> ms.Tensor:
        if isinstance(self._mailbox, DeviceMailbox):
            return self.construct(*tensors)
        return ms.Tensor.from_numpy(self._mailbox.post(*map(memory.to_numpy, tensors)))


class _AllRows(EagerCell):
    """Posts the gradient of a table's dense uses as one more lookup, of every row."""

    def __init__(self, embedding: Lookups) -> None:
        ids = ms.Tensor(np.arange(embedding.vocab_size, dtype=np.int32))
        super().__init__(post=Post(embedding._mailbox), ids=ids, handle=embedding.handle)

    def construct(self, gradient: ms.Tensor) -> ms.Tensor:
        return self.post(self.ids, gradient, self.handle)


class _Tracked(nn.Cell):
    """Makes rows depend on the handle."""

    def __init__(self, mailbox: Mailbox) -> None:
        super().__init__(auto_prefix=False)
        self.__dict__["post"] = Post(mailbox)

    def construct(self, rows: ms.Tensor, ids: ms.Tensor, handle: ms.Tensor) -> ms.Tensor:
        return rows

    def bprop(
        self, rows: ms.Tensor, ids: ms.Tensor, handle: ms.Tensor, out: ms.Tensor, dout: ms.Tensor
    ) -> tuple[ms.Tensor, ...]:
        return dout, ids, self.post(ids, dout, handle)  # The first two lead nowhere.


class _DeviceRows(EagerCell):
    """Uses MindSpore's Gather, or on a GPU our own: a wrong id would stop that one's device."""

    def __init__(self, table: ms.Parameter, mailbox: Mailbox) -> None:
        (rows, width), launch = table.shape, None
        if isinstance(mailbox, DeviceMailbox):
            launch = PythonLaunch(mailbox.queue_gather, [table], lambda ids: (*ids, width))
        is_cuda = devices.current().is_cuda
        super().__init__(table=table, rows=rows, width=width, launch=launch, clips=is_cuda)

    def construct(self, ids: ms.Tensor, training: bool) -> ms.Tensor:
        if ops.isconstant(ids.shape) and ids.size == 0:  # On GPU, Select cannot take none.
            return ops.zeros((*ids.shape, self.width), ms.float32)
        if self.launch is not None and ops.isconstant(ids.shape) and ids.dtype in _INTEGERS:
            return self.launch(ids)
        if self.clips:  # The backward pass reports a wrong id.
            return ops.gather(self.table, ops.clamp(ids, 0, self.rows - 1), 0)
        # Gather would count a negative id from the end; this far below, it fails.
        return ops.gather(self.table, ops.select(ids < 0, ids - self.rows, ids), 0)

    def __call__(self, ids: ms.Tensor, training: bool) -> ms.Tensor:
        is_usual = isinstance(ids, ms.Tensor) and ids.dtype in _INTEGERS and ids.size
        if self.launch is None or not is_usual:
            return gather_rows(self.table, id_array(ids, self.rows))
        if devices.is_on_host(ids):  # Here a wrong one can be reported at once.
            id_array(ids, self.rows)
        return self.launch(ids)


class _ReportingTable(ms.Parameter, ms.Tensor):
    """Reading it waits for the GPU, and so can raise what the last steps found."""

    _mailbox: DeviceMailbox

    def asnumpy(self) -> np.ndarray:
        weights = ms.Tensor.asnumpy(self)
        cuda.synchronize()
        self._mailbox.raise_fault()
        return weights


class _HostRows(EagerCell):
    def __init__(self, table: HostTable) -> None:
        def shape(ids: list[int]) -> list[int]:
            return [*ids, width]

        width = table.shape[1]
        super().__init__(
            _table=table,
            width=width,
            at_once=python_op(table.gather, shape, ms.float32, ordered=True),
            flushed=python_op(self._gather_flushed, shape, ms.float32, ordered=True),
        )

    def _gather_flushed(self, ids: np.ndarray) -> np.ndarray:
        self._table.flush()
        return self._table.gather(ids)

    def construct(self, ids: ms.Tensor, training: bool) -> ms.Tensor:
        if ids.size == 0:
            return ops.zeros((*ids.shape, self.width), ms.float32)
        return self.at_once(ids) if training else self.flushed(ids)

    def __call__(self, ids: ms.Tensor, training: bool) -> ms.Tensor:
        return ms.Tensor.from_numpy((self._table.gather if training else self._gather_flushed)(ids))


class Lookups(nn.Cell):
    """What both kinds of embedding do. `handle` stands for the table among trainable Parameters."""

    def _connect(self, shape: tuple[int, ...], padding_idx: int | None) -> None:
        self.vocab_size, self.embedding_size = shape
        self.padding_idx = padding_idx
        self.handle = ms.Parameter(ms.Tensor(np.zeros(TICKETS, np.float32)), name="handle")
        self.handle.sparse_table = self

    @property
    def weights(self) -> ms.Parameter:
        return own_parameters(self)["embedding_table"]

    def all_rows(self) -> EagerCell:
        return _AllRows(self)

    def __getattr__(self, name: str) -> Any:
        # Made at their first use, because the device may be chosen after the network is built.
        if name in ("_mailbox", "_rows", "_tracked"):
            mailbox, rows = self._parts()
            self.__dict__.update(_mailbox=mailbox, _rows=rows, _tracked=_Tracked(mailbox))
            return self.__dict__[name]
        return super().__getattr__(name)

    def _parts(self) -> tuple[Mailbox, EagerCell]:
        """Make the mailbox in which gradient rows wait, and the Cell that looks rows up."""
        raise NotImplementedError

    def construct(self, ids: ms.Tensor) -> ms.Tensor:
        return self._tracked(ops.stop_gradient(self._rows(ids, self.training)), ids, self.handle)

    def row_gradients(self, gradient: ms.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """Turn `handle`'s gradient into ids and a gradient row for each, for a step of your own.

        Repeats are not summed. This uses the gradient up, as an optimizer does.
        """
        return self._mailbox.joined(self._mailbox.collect(memory.to_numpy(gradient)))

    def _maker(self) -> Callable[[], Lookups]:
        """What builds it again."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: object) -> tuple[object, tuple[object, ...], _Marks]:
        marks = [(each.name, each.requires_grad) for each in self.get_parameters()]
        return _call, (self._maker(),), (self.training, marks)

    def __setstate__(self, state: _Marks) -> None:
        self.set_train(state[0])
        for parameter, (name, requires_grad) in zip(self.get_parameters(), state[1]):
            parameter.name, parameter.requires_grad = name, requires_grad

    def __deepcopy__(self, memo: dict[int, object]) -> Lookups:
        twin = copy.deepcopy(self._maker(), memo)()
        twin.__setstate__(self.__reduce_ex__(None)[2])
        memo.update({id(a): b for a, b in zip(self.get_parameters(), twin.get_parameters())})
        return twin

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
    Parameter `embedding_table`, as in `mindspore.nn.Embedding`. It takes no `use_one_hot`.

    One gradient holds up to 1,023 lookups into a table, each of any size. In a graph, that size
    cannot be dynamic.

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
        self.embedding_table = memory.parameter_over(weights, "embedding_table")
        self._connect(shape, padding_idx)

    def _parts(self) -> tuple[Mailbox, EagerCell]:
        table, device = self.weights, devices.current()
        mailbox = fused_or_none(
            requested_backend() if device.is_cuda else "primitive",
            lambda: DeviceMailbox(table.shape, self.padding_idx, device.stream()),
        ) or Mailbox(table.shape, self.padding_idx)
        if isinstance(mailbox, DeviceMailbox):
            table.__class__, table._mailbox = _ReportingTable, mailbox
        return mailbox, _DeviceRows(table, mailbox)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name == "embedding_table" and not found.requires_grad and may_be_differentiated():
            warnings.warn(
                f"{found.name} gets no gradient from a use outside its lookups, unless its "
                "requires_grad is set before trainable_params() is called",
                stacklevel=2,
            )
        return found

    def plan(self, request: Request, position: int) -> DevicePlan:
        return DevicePlan(self.weights, self._mailbox, request, position)

    def _maker(self) -> Callable[[], Embedding]:
        weights = self.weights.asnumpy()
        return partial(
            Embedding, *weights.shape, embedding_table=weights, padding_idx=self.padding_idx
        )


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
    table's own. Unless the Cell is in training mode, a lookup waits for pending updates. The
    network's checkpoints hold the weights, as `embedding_table`, and the table's state.

    Args:
        table: It may be shared between processes, and updated asynchronously.
        padding_idx: A row that is never updated.

    Examples:
        >>> weights = np.ones((3, 2), np.float32)
        >>> table = ms_optim.sparse.HostTable(weights, ms_optim.SGD, learning_rate=0.5)
        >>> layer = ms_optim.sparse.HostEmbedding(table)
        >>> print(layer(ms.Tensor([2])).asnumpy())
        [[1. 1.]]
    """

    has_own_rule = True

    def __init__(self, table: HostTable, *, padding_idx: int | None = None) -> None:
        super().__init__()
        if not isinstance(table, HostTable):
            raise TypeError(f"table must be a HostTable, got {type(table).__name__}")
        self.__dict__["table"] = table
        rule = table._rule
        for name, slot in zip(
            (*rule.names, "step"), (*rule.slots, Slot("step", Level.TENSOR, "int64"))
        ):
            key, place = (
                "embedding_table" if name == "weights" else f"table_{name}",
                _HostArray(table, name),
            )
            entry = StateEntry(
                "", key, name, table._saved_array(name).shape, Plain(slot), {slot: place}
            )
            self.insert_param_to_cell(key, StateView.onto(entry))
        self._connect(table.shape, _checked_padding(padding_idx, table.shape[0]))

    def _parts(self) -> tuple[Mailbox, EagerCell]:
        return Mailbox(self.table.shape, self.padding_idx), _HostRows(self.table)

    def plan(self, request: Request, position: int) -> HostPlan:
        return HostPlan(self.table, self._mailbox, request, position)

    def _maker(self) -> Callable[[], HostEmbedding]:
        return partial(HostEmbedding, self.table, padding_idx=self.padding_idx)
