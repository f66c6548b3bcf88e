"""A pass over one tensor as a call to the optimizer op of MindSpore's that it equals."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace

import mindspore as ms
from mindspore import ops

from ms_optim import devices
from ms_optim.backends import memory
from ms_optim.backends.layout import Bucket
from ms_optim.backends.primitive.bucket import BucketColumns, PieceElements
from ms_optim.backends.primitive.matching import Match, find_match
from ms_optim.backends.primitive.stock_ops import stock_ops_of
from ms_optim.compiler.passes import Tick, Timetable, Work, tick_of
from ms_optim.compiler.program import Program, Store, setting
from ms_optim.compiler.specialize import simplified
from ms_optim.language.functions import F
from ms_optim.language.nodes import TRUE, Level, Node, Shape, constant, is_element, walk
from ms_optim.language.symbols import Symbol, as_node

_descend = ops.ApplyGradientDescent()  # Scales in place, given the weight for a gradient.
_times = ops.MulNoNan()  # A factor of 0 gives 0, for inf and NaN too.


def _gradient_and_factor(match: Match) -> tuple[Node, Node | None]:
    """Return the op's gradient, with a factor that is 0 in a step that is skipped."""
    gradient, factor = match.gradient, constant(1.0)
    if match.when is TRUE:
        return gradient, None
    if gradient.op == "mul" and not is_element(gradient.args[1]):  # Such as the clip's.
        gradient, factor = gradient.args
    return gradient, F.where(Symbol(match.when), Symbol(factor), 0).node


class StockCall:
    """What the calls for some of a kernel's tensors share."""

    def __init__(self, match: Match, time: int) -> None:
        stock, self.match, self.time = match.op, match, time
        self.inputs = stock.inputs.split()
        derived = stock.derived(SimpleNamespace(**{k: Symbol(v) for k, v in match.numbers.items()}))
        self.numbers = {
            **match.numbers,
            **{name: simplified(as_node(value), {}) for name, value in derived.items()},
        }
        if stock.scales_first and self.numbers[stock.scales_first] is not constant(1.0):
            self.numbers["lost"] = (1 - Symbol(self.numbers[stock.scales_first])).node
        for name, idle in {"lost": 0, **(stock.idle or {})}.items():
            if name in self.numbers:
                chosen = F.where(Symbol(match.when), Symbol(self.numbers[name]), idle)
                self.numbers[name] = chosen.node
        self.gradient, self.factor = _gradient_and_factor(match)
        made_with = (name for name in stock.fixed if name not in self.inputs)
        self.primitive = stock.make(*(self.numbers[name].attr for name in made_with))
        self._zeros: dict[Shape, ms.Parameter] = {}

    def zeros(self, shape: Shape) -> ms.Parameter:
        """The op only reads them, so tensors of one shape share them."""
        if shape not in self._zeros:
            self._zeros[shape] = memory.buffer(memory.zeros(shape, "float32"))
        return self._zeros[shape]


def stock_calls(program: Program, timetable: Timetable) -> dict[int, StockCall]:
    """Return, by member, the calls for the tensors whose last pass is one of MindSpore's ops."""
    calls: dict[int, StockCall] = {}
    for number, (kernel, works) in enumerate(zip(program.kernels, timetable.kernels)):
        last = max((time for time in works if tick_of(time) is Tick.ELEMENT), default=None)
        if last is None or kernel.whole_tensors:
            continue
        candidates = stock_ops_of(devices.current())
        shared = find_match(works[last], {}, candidates)
        alike: dict[frozenset[tuple[Node, Node]], list[int]] = defaultdict(list)
        for index, member in enumerate(program.members):
            if member.kernel == number:
                # A group's own constants, such as a decay of 0, may spare it work on the gradient.
                row = {} if shared and not shared.gradient.args else program.settings[member.row]
                known = ((setting(k), v) for k, v in row.items() if v.level is Level.CONSTANT)
                alike[frozenset(known)].append(index)
        for constants, members in alike.items():
            if (
                match := find_match(works[last], dict(constants), candidates)
                if constants
                else shared
            ):
                calls.update(dict.fromkeys(members, StockCall(match, last)))
    return calls


class MatchedElements(PieceElements):
    """In the pass that the call stands for, it renders only the op's gradient."""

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
        has_temporaries = not self.is_matched or self.call.gradient.args or self.call.factor
        return super().in_turn(value) if has_temporaries else value

    def load(self, found: Node) -> str:
        return "" if self.is_matched else super().load(found)

    def apply(self, found: Node) -> str:
        return "" if self.is_matched else super().apply(found)

    def gradient(self) -> str:
        for found in filter(is_element, walk([self.call.gradient], is_element)):
            self.values[found] = super().apply(found) if found.args else super().load(found)
        value, factor = self.values[self.call.gradient], self.call.factor
        return value if factor is None else self.source.call(_times, value, self.value(factor))

    def store(self, store: Store) -> None:
        if not self.is_matched:
            super().store(store)

    def end(self, time: int, work: Work) -> None:
        if not self.is_matched:
            return super().end(time, work)
        source, call, stock = self.source, self.call, self.call.match.op
        given = {"p": source.ref(self.weights[0]), "g": self.gradient()}
        for name, slot in zip(stock.states, call.match.states):
            given[name] = source.ref(self.holders(slot)[0])
        given.update({name: source.ref(call.numbers[name].attr) for name in stock.fixed})
        if "zeros" in call.inputs:
            given["zeros"] = source.ref(call.zeros(self.shape))
        if "lost" in call.numbers:
            source.effect(_descend, given["p"], self.value(call.numbers["lost"]), given["p"])
        inputs = [given.get(name) or self.value(call.numbers[name]) for name in call.inputs]
        if devices.current().is_host:
            self.step.latest = [source.effect(call.primitive, *inputs)]
        else:  # The GPU's compiler joins such ops into one, so none's inputs may wait for another.
            self.step.last_calls.append((call.primitive, inputs))
