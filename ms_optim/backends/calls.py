"""The calls to MindSpore's ops that fall between passes; both backends make them alike."""

from __future__ import annotations

from collections.abc import Mapping

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim._mindspore import forget_jitted
from ms_optim.backends import memory
from ms_optim.backends.exchange import OrderedAllGather
from ms_optim.backends.generated import EagerCell, Source, sequence
from ms_optim.backends.layout import Bucket, Layout
from ms_optim.compiler.passes import Call, Work
from ms_optim.compiler.program import Program
from ms_optim.language.nodes import Level, Shape, Slot
from ms_optim.rules.stacks import chosen

Temporaries = dict[tuple[int, Slot], str]  # The variable of each bucket's temporary.

_reshape, _cast, _assign, _select = ops.Reshape(), ops.Cast(), ops.Assign(), ops.Select()
_concat, _gather, _depend = ops.Concat(0), ops.Gather(), ops.Depend()


def emit_calls(
    source: Source,
    layout: Layout,
    works: Mapping[int, Work],
    temporaries: Temporaries,
    program: Program,
) -> None:
    exchanges: list[tuple[Bucket, int, Call]] = []
    stage = _Stage(temporaries, program)
    for bucket in layout.buckets:
        work = works.get(bucket.kernel)
        if work is None:
            continue
        for order, call in enumerate(work.calls):
            if call.source.op == "across_ranks":
                exchanges.append((bucket, order, call))
            elif bucket.elements:
                stage.add_call(bucket, call)
        if bucket.elements and work.copies:
            stage.add_copies(bucket, work.copies)
    stage.emit(source)
    if exchanges:
        _emit_exchange(source, exchanges, temporaries, program.ranks)


class _Compiled(EagerCell):
    """Runs `body` as a graph in PyNative too.

    Not as an `OwnGraph`, which loses buffers in branches; `jit` is safe, since buffers never move.
    """

    def __init__(self, body: EagerCell) -> None:
        super().__init__(body=body)
        self.enable_tuple_broaden = True

    @ms.jit
    def construct(self, inputs: tuple[ms.Tensor, ...]) -> tuple[ms.Tensor, ...]:
        return self.body(inputs, ())

    def __del__(self) -> None:
        forget_jitted(self)  # Or its graphs would hold the state for ever.
        super().__del__()


class _Stage:
    """All buckets' matrix calls at one time, as one function of the temporaries that they read."""

    def __init__(self, temporaries: Temporaries, program: Program) -> None:
        self.source, self.outer, self.program = Source(), temporaries, program
        self.taken: dict[tuple[int, Slot], str] = {}
        self.made: Temporaries = {}
        self.writes: list[str] = []

    def emit(self, source: Source) -> None:
        if not self.made and not self.writes:
            return
        body = self.source.build(sequence(list(self.made.values()) or self.writes))
        results = source.effect(_Compiled(body), sequence([self.outer[key] for key in self.taken]))
        self.outer.update({key: f"{results}[{index}]" for index, key in enumerate(self.made)})

    def temporary(self, key: tuple[int, Slot]) -> str:
        if key in self.made:
            return self.made[key]
        return self.taken.setdefault(key, f"gradients[{len(self.taken)}]")

    def in_precision(self, bucket: Bucket, value: str) -> str:
        dtype = memory.DTYPES[self.program.kernels[bucket.kernel].weight.precision]
        return self.source.call(_cast, value, self.source.ref(dtype))

    def stack_of(self, bucket: Bucket, slot: Slot) -> str:
        source, count = self.source, len(bucket.members)
        if not slot.temporary:
            shape = (count, *bucket.matrix_shape(slot))
            return source.call(_reshape, source.ref(bucket.buffers[slot]), shape)
        value = self.temporary((bucket.index, slot))
        if slot.level is Level.MATRIX:
            return value
        if slot.level is Level.TENSOR:
            return source.call(_reshape, self.in_precision(bucket, value), (count,))
        return source.call(_reshape, value, (count, *bucket.first.shape))

    def add_call(self, bucket: Bucket, call: Call) -> None:
        source, recorded, count = self.source, call.source.attr, len(bucket.members)
        stacks = [self.stack_of(bucket, slot) for slot in call.inputs]
        results = source.call(recorded.function, *stacks, *map(source.ref, recorded.settings))
        if recorded.single:
            results = sequence([results])
        shapes = tuple(
            (count, *(bucket.matrix_shape(like) if like else bucket.first.shape))
            for like in recorded.like
        )
        name = getattr(recorded.function, "__name__", repr(recorded.function))
        results = source.call(_checked, results, shapes, source.ref(name))
        for index, slot in enumerate(call.outputs):
            value = self.in_precision(bucket, f"{results}[{index}]")
            if slot.level is Level.ELEMENT:
                value = source.call(_reshape, value, (count, bucket.first.length))
            self.made[bucket.index, slot] = value

    def add_copies(self, bucket: Bucket, copies: list[tuple[Slot, Slot, Slot]]) -> None:
        source = self.source
        values = {
            target: source.call(
                _new_where,
                *(self.stack_of(bucket, slot) for slot in (condition, origin, target)),
            )
            for target, origin, condition in copies
        }
        # Results may still be waiting to read the old values.
        readers = [key for key in (*self.outer, *self.made) if key[0] == bucket.index]
        everything = sequence([*values.values(), *map(self.temporary, readers)])
        for target, value in values.items():
            ready = source.call(_depend, value, everything)
            self.writes.append(source.effect(_assign, source.ref(bucket.buffers[target]), ready))


def _new_where(flags: ms.Tensor, new: ms.Tensor, old: ms.Tensor) -> ms.Tensor:
    rows = (flags.shape[0], -1)
    return _reshape(chosen(flags, _reshape(new, rows), _reshape(old, rows)), (-1,))


@ms.constexpr(check=False)
def _require_shapes(found: tuple[Shape, ...], wanted: tuple[Shape, ...], name: str) -> bool:
    if found != wanted:
        raise ValueError(
            f"F.matrix: {name} must return tensors of the shapes {wanted}, got {found}"
        )
    return True


def _checked(
    results: tuple[ms.Tensor, ...], shapes: tuple[Shape, ...], name: str
) -> tuple[ms.Tensor, ...]:
    """A transposed result has the right size, and would otherwise be used as it lies."""
    found: tuple[Shape, ...] = ()
    for result in results:
        found += (result.shape,)
    _require_shapes(found, shapes, name)
    return results


def _signed_root(x: ms.Tensor) -> ms.Tensor:
    # Collectives lack float64, and a sum of squares can exceed float32 where its root does not.
    return _cast(_select(x < 0, -ops.sqrt(-x), ops.sqrt(x)), ms.float32)


def _sum_of_signed_squares(roots: ms.Tensor, ranks: int, wide: ms.dtype) -> ms.Tensor:
    rows = _reshape(_cast(roots, wide), (ranks, -1))
    return ops.sum(rows * ops.abs(rows), 0)


def _emit_exchange(
    source: Source, exchanges: list[tuple[Bucket, int, Call]], temporaries: Temporaries, ranks: int
) -> None:
    """Add up the ranks' partial sums in one message, in an order that all ranks share."""
    entries = [(member, order) for bucket, order, _ in exchanges for member in bucket.members]
    shared_order = np.array(sorted(range(len(entries)), key=entries.__getitem__), np.int32)
    parts = [
        source.call(_reshape, temporaries[bucket.index, call.inputs[0]], (-1,))
        for bucket, _, call in exchanges
    ]
    message = source.call(
        _gather, source.call(_concat, sequence(parts)), source.ref(ms.Tensor(shared_order)), 0
    )
    received = source.effect(OrderedAllGather(), source.call(_signed_root, message))
    sums = source.call(
        _sum_of_signed_squares,
        received,
        ranks,
        source.ref(memory.DTYPES[memory.held_as("float64")]),
    )
    positions, done = np.argsort(shared_order).astype(np.int32), 0
    for bucket, _, call in exchanges:
        own = positions[done : done + len(bucket.members)]
        done += len(own)
        temporaries[bucket.index, call.outputs[0]] = source.call(
            _gather, sums, source.ref(ms.Tensor(own)), 0
        )
