"""A pass over one tensor as a call to the optimizer op of MindSpore's that it equals."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace

import mindspore as ms
from mindspore import ops

from ms_optim import devices
from ms_optim.backends import memory
from ms_optim.backends.layout import Bucket
from ms_optim.backends.primitive.bucket import BucketColumns, PieceElements
from ms_optim.backends.primitive.matching import Match
from ms_optim.compiler.passes import Work
from ms_optim.compiler.program import Store
from ms_optim.compiler.specialize import simplified
from ms_optim.language.nodes import Shape, constant
from ms_optim.language.symbols import Symbol, as_node

_descend = ops.ApplyGradientDescent()  # Scales in place, given the weight for a gradient.


class StockCall:
    """What the calls for all of a kernel's tensors share."""

    def __init__(self, match: Match, time: int) -> None:
        stock, self.match, self.time = match.op, match, time
        self.inputs = stock.inputs.split()
        derived = stock.derived(SimpleNamespace(**{k: Symbol(v) for k, v in match.numbers.items()}))
        self.numbers = {
            **match.numbers,
            **{name: simplified(as_node(value), {}) for name, value in derived.items()},
        }
        made_with = (name for name in stock.fixed if name not in self.inputs)
        self.primitive = stock.make(*(self.numbers[name].attr for name in made_with))
        self._zeros: dict[Shape, ms.Parameter] = {}

    def zeros(self, shape: Shape) -> ms.Parameter:
        """The op only reads them, so tensors of one shape share them."""
        if shape not in self._zeros:
            self._zeros[shape] = memory.buffer(memory.zeros(shape, "float32"))
        return self._zeros[shape]


class MatchedElements(PieceElements):
    """The single ops that the call makes needless are rendered too, and dropped as unused."""

    def __init__(
        self,
        columns: BucketColumns,
        piece: Bucket,
        weights: Sequence[ms.Parameter],
        call: StockCall,
    ) -> None:
        super().__init__(columns, [piece], weights, all_present=True)
        self.call = call

    def begin(self, time: int, work: Work) -> None:
        super().begin(time, work)
        self.is_matched = time == self.call.time

    def in_turn(self, value: str) -> str:
        has_temporaries = not self.is_matched or self.call.match.gradient.args
        return super().in_turn(value) if has_temporaries else value

    def store(self, store: Store) -> None:
        if not self.is_matched:
            super().store(store)

    def end(self, time: int, work: Work) -> None:
        if not self.is_matched:
            return super().end(time, work)
        source, call, stock = self.source, self.call, self.call.match.op
        given = {"p": source.ref(self.weights[0]), "g": self.value(call.match.gradient)}
        for name, slot in zip(stock.states, call.match.states):
            given[name] = source.ref(self.holders(slot)[0])
        given.update({name: source.ref(call.numbers[name].attr) for name in stock.fixed})
        if "zeros" in call.inputs:
            given["zeros"] = source.ref(call.zeros(self.shape))
        if stock.scales_first and call.numbers[stock.scales_first] is not constant(1.0):
            lost = self.value((1 - Symbol(call.numbers[stock.scales_first])).node)
            source.effect(_descend, given["p"], lost, given["p"])
        inputs = [given.get(name) or self.value(call.numbers[name]) for name in call.inputs]
        if devices.current().is_host:
            self.step.latest = [source.effect(call.primitive, *inputs)]
        else:  # The GPU's compiler joins such ops into one, so none's inputs may wait for another.
            self.step.last_calls.append((call.primitive, inputs))
