"""A sharded optimizer's call: update this rank's share, then gather the other ranks' weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import mindspore as ms
from mindspore import ops

from ms_optim import devices
from ms_optim._mindspore import without_gradients
from ms_optim.backends import transfer
from ms_optim.backends.exchange import Fence, OrderedAllGather
from ms_optim.backends.generated import EagerCell, Source, sequence
from ms_optim.backends.primitive import operations as op
from ms_optim.compiler.program import Runs
from ms_optim.engine.ranks.job import Ranks
from ms_optim.engine.ranks.messages import HostGather, Piece, plan_messages
from ms_optim.engine.step import DenseStep, Exchanged

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine

_Key = TypeVar("_Key")
_slice, _concat, _zeros = ops.Slice(), ops.Concat(0), ops.Zeros()


@ms.no_inline
def _in_a_graph_of_its_own(function: Callable[[_Key], ms.Tensor], argument: _Key) -> ms.Tensor:
    return function(argument)


class Shares(Exchanged):
    """This rank's runs of the gradients, in the shapes that `Member.gradient_shape` gives."""


class ShardedStep(DenseStep):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.__dict__.update(
            _engine=engine,
            fence=Fence(),
            gather=_WeightGather(engine, often_idle="accumulated_calls" in engine.scalars),
            _in_place=[
                (weights, HostGather(runs, engine.ranks))
                for weights, runs in _grouped(engine, lambda weight: weight.itemsize).values()
            ],
        )

    def construct(self, gradients: Sequence[ms.Tensor | None]) -> ms.Tensor:
        # The order of a graph's AllReduces follows from all of its nodes. Inlined, the shares
        # would change it from rank to rank, and one gradient would be added to another.
        return _in_a_graph_of_its_own(self.update_and_gather, gradients)

    def update_and_gather(self, gradients: Sequence[ms.Tensor | None]) -> ms.Tensor:
        # Or a rank would drop the AllReduce of a gradient that it has no use for.
        self.fence(tuple([each for each in gradients if each is not None]))
        # A graph that reads a weight before and after a write copies it; bfloat16 has no such op.
        return _in_a_graph_of_its_own(self.gather, super().construct(gradients))

    def __call__(self, gradients: object) -> ms.Tensor:
        backend = self.backend
        if isinstance(gradients, Shares):
            backend = self._engine.backend_for_shares
            backend.settled_numbers()
        applied = self.run(backend, gradients)
        if not self._on_cpu:
            with without_gradients():
                self.gather.compile_and_run(applied)
        elif applied.asnumpy():  # In place, without a graph's copies of the largest weight.
            for weights, gather in self._in_place:
                gather([transfer.read(weight) for weight in weights])
        return applied


class _WeightGather(EagerCell):
    """A branch has its price, so the odd skipped step gathers weights that have not moved."""

    def __init__(self, engine: Engine, often_idle: bool) -> None:
        source = Source()
        for dtype, (weights, runs) in _grouped(engine, _sent_as).items():
            _GatherWriter(source, dtype, weights, runs, engine.ranks).write()
        super().__init__(send=source.build("True"), often_idle=often_idle)

    def construct(self, applied: ms.Tensor) -> ms.Tensor:
        if not self.often_idle or applied:
            self.send((), ())
        return applied


def _grouped(
    engine: Engine, key: Callable[[ms.Parameter], _Key]
) -> dict[_Key, tuple[list[ms.Parameter], list[Runs]]]:
    groups: dict[_Key, tuple[list[ms.Parameter], list[Runs]]] = {}
    for (_, parameter), each in zip(engine.request.parameters, engine.runs):
        weights, runs = groups.setdefault(key(parameter), ([], []))
        weights.append(parameter)
        runs.append(each)
    return groups


def _sent_as(weight: ms.Parameter) -> ms.dtype:
    device = devices.current()
    if weight.dtype != ms.bfloat16 or device.sends_bfloat16:
        return weight.dtype
    if not device.has_bfloat16_ops:
        raise TypeError(
            f"shard=True cannot gather {weight.name!r}: MindSpore has no bfloat16 kernels on GPU; "
            "use float16, or leave shard out"
        )
    return ms.float32  # The CPU's collectives lack bfloat16.


class _GatherWriter:
    """Writes the messages of the weights that travel in one dtype."""

    def __init__(
        self,
        source: Source,
        dtype: ms.dtype,
        weights: Sequence[ms.Parameter],
        runs: Sequence[Runs],
        ranks: Ranks,
    ) -> None:
        self.source, self.dtype, self.weights = source, source.ref(dtype), weights
        self.rank = ranks.own
        self.width, self.messages = plan_messages(runs, ranks.count)
        self.is_own = [each[self.rank] == (0, weight.size) for weight, each in zip(weights, runs)]
        self.flat: dict[int, str] = {}
        self.arrived: dict[int, dict[Piece, str]] = defaultdict(dict)

    def write(self) -> None:
        for pieces in self.messages:
            received = self.source.effect(OrderedAllGather(), self.packed(pieces))
            for piece in pieces:
                if not self.is_own[piece.tensor]:
                    self.unpack(received, piece)

    def packed(self, pieces: list[Piece]) -> str:
        own = [piece for piece in pieces if piece.rank == self.rank]
        parts = [self.part(piece) for piece in own]
        if padding := self.width - sum(piece.length for piece in own):
            parts.append(self.source.call(_zeros, (padding,), self.dtype))
        return self.joined(parts)

    def part(self, piece: Piece) -> str:
        source, weight = self.source, self.weights[piece.tensor]
        if piece.tensor not in self.flat:
            converted = source.call(op.cast, source.ref(weight), self.dtype)
            self.flat[piece.tensor] = source.call(op.reshape, converted, (weight.size,))
        if piece.length == weight.size:
            return self.flat[piece.tensor]
        return source.call(_slice, self.flat[piece.tensor], (piece.start,), (piece.length,))

    def unpack(self, received: str, piece: Piece) -> None:
        """A weight is written once all its pieces are here."""
        weight, arrived = self.weights[piece.tensor], self.arrived[piece.tensor]
        first = piece.rank * self.width + piece.offset
        arrived[piece] = self.source.call(_slice, received, (first,), (piece.length,))
        if sum(each.length for each in arrived) == weight.size:
            parts = [arrived[each] for each in sorted(arrived, key=lambda each: each.start)]
            self.source.effect(op.write, self.source.ref(weight), self.joined(parts))

    def joined(self, parts: list[str]) -> str:
        return parts[0] if len(parts) == 1 else self.source.call(_concat, sequence(parts))
