"""The ops for a pass over one tensor in its own shape, or over a stack with a row for each."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence

from ms_optim import devices
from ms_optim.backends.generated import sequence
from ms_optim.backends.primitive import formats
from ms_optim.backends.primitive import operations as op
from ms_optim.backends.primitive.columns import Columns
from ms_optim.backends.primitive.step import Ops
from ms_optim.compiler.passes import Sum, Work
from ms_optim.compiler.program import GRADIENT, Store
from ms_optim.language.nodes import TRUE, Level, Node, Shape, Slot, constant, is_element, load

_SELECTING = ("where", "max", "min")
_FEW_ELEMENTS = 4096  # For fewer, tables of indices cost less than the ops that would avoid them.


class Elements(Ops):
    """A subclass says where the slots lie: in a bucket's buffers, or in rows of a table."""

    def __init__(
        self,
        columns: Columns,
        rows: Sequence[int],
        shape: Shape,
        start: int = 0,
        precision: str = "float32",
    ) -> None:
        super().__init__(columns.source, columns.step)
        self.step, self.columns, self.rows = columns.step, columns, rows
        self.shape, self.start, self.precision = shape, start, precision
        self.size = math.prod(shape)
        self.matrix = (len(rows), self.size // len(rows))
        self.is_alone = len(rows) == 1 and rows[0] in columns.alone

    @abstractmethod
    def read_slot(self, slot: Slot) -> str:
        """In our shape and precision."""

    @abstractmethod
    def write_slot(self, slot: Slot, value: str) -> None: ...

    def begin(self, time: int, work: Work) -> None:
        self.loaded: dict[Slot, str] = {}
        self.numbers: dict[Node, str] = {}
        self.earlier = self.latest = sequence(self.step.latest) if self.step.latest else "True"

    def end(self, time: int, work: Work) -> None:
        readers = self.readers
        latest = self.finish_writes()[-1:] or readers
        if self.size >= _FEW_ELEMENTS:  # A smaller piece has not waited, so none can wait on it.
            self.step.latest = latest

    def slot(self, slot: Slot) -> str:
        if slot not in self.loaded:
            self.latest = self.loaded[slot] = self.read_slot(slot)
        return self.loaded[slot]

    def in_turn(self, value: str) -> str:
        """Once the piece before is done, so that only one piece's temporaries exist at a time."""
        if self.size < _FEW_ELEMENTS:
            return value
        return self.source.call(op.depend, value, self.earlier)

    def reshaped(self, value: str, shape: Shape, target: Shape) -> str:
        return value if shape == target else self.source.call(op.reshape, value, target)

    def on_rows(self, function: Callable[..., object], *values: str) -> str:
        rows = (self.reshaped(value, self.shape, self.matrix) for value in values)
        return self.reshaped(self.source.call(function, *rows), self.matrix, self.shape)

    def value(self, found: Node) -> str:
        """Elements, or one number or a column that broadcasts to them."""
        if is_element(found):
            return self.values[found]
        if found.level <= Level.STEP:
            return self.step.number(found, self.precision)
        if self.is_alone:
            return self.columns.number(found, self.rows[0], self.precision)
        if found not in self.numbers:
            self.numbers[found] = self.columns.part(found, self.rows, self.precision)
        return self.numbers[found]

    def full(self, found: Node) -> str:
        """In our shape. A number is spread only now, so that few such tensors exist at a time."""
        if is_element(found):
            return self.value(found)
        number = self.source.call(op.depend, self.value(found), self.latest)
        if found.level is Level.TENSOR and not self.is_alone:
            return self.source.call(op.tile, number, (1, self.matrix[1]))
        rows = self.source.call(op.tile, self.source.call(op.reshape, number, (1, 1)), self.matrix)
        return self.reshaped(rows, self.matrix, self.shape)

    def operand(self, found: Node, selects: bool) -> str:
        """On CPU, only arithmetic with a single number broadcasts without tables of indices."""
        is_column = found.level is Level.TENSOR and len(self.rows) > 1
        is_costly = (selects or is_column) and self.size >= _FEW_ELEMENTS
        return self.full(found) if is_costly and devices.current().is_host else self.value(found)

    def chosen(self, when: Node, value: str, otherwise: str) -> str:
        return self.source.call(op.select, self.operand(when, True), value, otherwise)

    def load(self, found: Node) -> str:
        return self.slot(found.attr)

    def apply(self, found: Node) -> str:
        self.latest = self.element_value(found)
        return self.latest

    def element_value(self, found: Node) -> str:
        if found.op == "noise":
            seeds = self.columns.part(found.args[0], self.rows, "float64")
            seeds = self.source.call(op.depend, seeds, self.latest)
            rows = self.source.call(formats.noise, seeds, self.start, self.start + self.matrix[1])
            return self.reshaped(rows, self.matrix, self.shape)
        if found.op == "block_max":
            return self.on_rows(formats.block_maximum, self.full(found.args[0]))
        if found.op in formats.ELEMENTWISE:
            first, *others = found.args
            function = formats.ELEMENTWISE[found.op]
            return self.source.call(function, self.full(first), *map(self.value, others))
        args = [self.operand(arg, found.op in _SELECTING) for arg in found.args]
        if found.op == "pow":  # In float32, MindSpore's last bit depends on how threads share it.
            widened = [self.cast(arg, "float64") for arg in args]
            return self.cast(self.compute(found, widened, "float64"), self.precision)
        return self.compute(found, args, self.precision)

    def reduce(self, total: Sum) -> None:
        call = self.source.call
        left, right = (
            self.cast(self.reshaped(self.full(each), self.shape, self.matrix), "float64")
            for each in (total.left, total.right)
        )
        if total.right is constant(1.0):
            summed = call(op.sum_along, left, 1)
        elif devices.current().is_host:
            product = op.dot if len(self.rows) == 1 else op.row_products
            summed = call(product, left, left if total.right is total.left else right)
        elif total.right is total.left:
            summed = call(op.sum_along, call(op.square, left), 1)
        else:
            summed = call(op.sum_along, call(op.ELEMENTWISE["mul"], left, right), 1)
        self.columns.sums[total.result].append((self.rows, summed))
        self.readers.append(summed)

    def store(self, store: Store) -> None:
        value = self.full(store.value)
        if store.when is not TRUE:
            value = self.chosen(store.when, value, self.slot(store.slot))
        elif is_element(store.value) and not store.value.args and store.value is not load(GRADIENT):
            value = self.copy(value)
        self.readers.append(value)
        self.write_slot(store.slot, value)
