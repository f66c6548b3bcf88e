"""The ops for a stack of tensors of one length: per-tensor values are columns, elements rows."""

from __future__ import annotations

from abc import abstractmethod

from ms_optim.backends import memory
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.step import Ops, StepOps
from ms_optim.compiler.passes import Sum, Work
from ms_optim.compiler.program import Store
from ms_optim.language.nodes import TRUE, Level, Node, Slot, is_element

_SELECTING = ("where", "max", "min")
_FEW_ELEMENTS = 4096  # For fewer, the tables cost less than the ops that would avoid them.


class Stack(Ops):
    """A subclass says where the slots lie: in a bucket's buffers, or in rows of a table."""

    def __init__(self, step: StepOps, shape: tuple[int, int], start: int = 0) -> None:
        super().__init__(step.source, step)
        self.step, self.shape, self.start = step, shape, start
        self.sums: dict[Node, str] = {}

    @abstractmethod
    def read_slot(self, slot: Slot) -> str:
        """As a column of float64, or as rows of float32."""

    @abstractmethod
    def write_slot(self, slot: Slot, value: str) -> None: ...

    @abstractmethod
    def fact(self, found: Node) -> str:
        """A per-tensor value that no slot holds, such as the size."""

    def begin(self, time: int, work: Work) -> None:
        self.loaded: dict[Slot, str] = {}
        self.narrowed: dict[Node, str] = {}
        self.latest = "True"

    def slot(self, slot: Slot) -> str:
        if slot not in self.loaded:
            self.latest = self.loaded[slot] = self.read_slot(slot)
        return self.loaded[slot]

    def column(self, found: Node) -> str:
        return self.source.call(op.spread, self.value(found), (self.shape[0], 1))

    def full(self, value: str) -> str:
        return self.source.call(op.spread, value, self.shape)

    def element(self, found: Node) -> str:
        if is_element(found) or found.is_truth:
            return self.value(found)
        if found not in self.narrowed:
            self.narrowed[found] = self.cast(self.value(found), "float32")
        return self.narrowed[found]

    def operand(self, found: Node, selects: bool) -> str:
        is_column = found.level is Level.TENSOR and self.shape[0] > 1
        if is_element(found) or not (selects or is_column):
            return self.element(found)
        return self.unbroadcast(self.element(found), self.latest)

    def unbroadcast(self, scalar: str, after: str) -> str:
        """`scalar` in the stack's shape, made only once `after` is, so that few exist at a time.

        `stacks.for_each_row` says why. Only arithmetic with a single number broadcasts for free.
        """
        if self.shape[0] * self.shape[1] < _FEW_ELEMENTS:
            return scalar
        return self.full(self.source.call(op.depend, scalar, after))

    def load(self, found: Node) -> str:
        if found.op == "dot":
            return self.sums.get(found) or self.constant(0.0)
        if found.op not in ("load", "reload"):
            return self.fact(found)
        is_shared = not (is_element(found) or found.attr.temporary)
        return self.copy(self.slot(found.attr)) if is_shared else self.slot(found.attr)

    def apply(self, found: Node) -> str:
        if not is_element(found):
            return super().apply(found)
        self.latest = self.element_value(found)
        return self.latest

    def element_value(self, found: Node) -> str:
        call = self.source.call
        if found.op == "noise":
            return call(op.noise, self.value(found.args[0]), self.start, self.start + self.shape[1])
        args = [self.operand(arg, found.op in _SELECTING) for arg in found.args]
        if found.op == "pow":  # In float32, MindSpore's last bit depends on how threads share it.
            widened = [self.cast(arg, "float64") for arg in args]
            return self.cast(self.compute(found, widened, "float64"), "float32")
        if found.op == "block_max":
            return call(op.block_maximum, self.full(args[0]))
        if found.op == "stochastic_bfloat16":
            wide = self.source.ref(memory.DTYPES[memory.held_as("float64")])
            return call(op.stochastic_bfloat16, self.full(args[0]), args[1], wide)
        return self.compute(found, args, "float32")

    def reduce(self, total: Sum) -> None:
        call = self.source.call
        left, right = (
            self.cast(self.element(each), "float64") for each in (total.left, total.right)
        )
        summed = call(op.sum_along, self.full(call(op.ELEMENTWISE["mul"], left, right)), 1)
        self.sums[total.result] = call(
            op.select, self.value(total.when), summed, self.constant(0.0)
        )
        self.readers.append(self.sums[total.result])

    def contribute(self, total: Node, term: Node) -> None:
        self.step.terms[total].append(self.column(term))

    def store(self, store: Store) -> None:
        def old() -> str:
            return self.slot(store.slot)

        if store.slot.level is Level.TENSOR:
            value = self.guarded(store, self.column(store.value), self.value(store.when), old)
        else:
            new = self.operand(store.value, store.when is not TRUE)
            value = self.guarded(store, new, self.operand(store.when, True), old)
            if store.when is TRUE and is_element(store.value) and not store.value.args:
                value = self.copy(value)
            value = self.full(value)
        self.readers.append(value)
        self.write_slot(store.slot, value)
