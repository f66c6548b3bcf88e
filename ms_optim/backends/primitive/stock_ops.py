"""What MindSpore's optimizer ops compute, on the devices where they do so without a fault.

These describe the ops, not our optimizers. `matching.py` compares a traced rule with them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

from mindspore import ops

from ms_optim.backends.primitive.powers import table_of
from ms_optim.devices import ASCEND, CPU, GPU, Device
from ms_optim.language.functions import F
from ms_optim.language.nodes import Node, constant
from ms_optim.language.symbols import Symbol, Value
from ms_optim.rules.moments import average

Scope = SimpleNamespace
_NEGLIGIBLE = 1e-30


@dataclass(frozen=True)
class StockOp:
    formula: Callable[[Symbol, Symbol, Scope], Symbol]  # As a rule, of the weight and the gradient.
    states: tuple[str, ...]
    numbers: tuple[str, ...]
    make: Callable[..., ops.Primitive]  # Given the `fixed` numbers that are no inputs.
    inputs: str  # The op's, in order: p, g, states, numbers, derived numbers, and `zeros` as p.
    devices: tuple[Device, ...] = (CPU, GPU, ASCEND)
    derived: Callable[[Scope], Mapping[str, Value]] = lambda s: {}
    fixed: tuple[str, ...] = ()  # The op takes these as Python floats.
    complemented: tuple[str, ...] = ()  # The op subtracts these from 1.
    may_be_zero: tuple[str, ...] = ()
    scales_first: str | None = None  # The number that we multiply the weight by, before the op.
    idle: Mapping[str, float] | None = None  # Inputs that make it a no-op for a gradient of 0.


def _adam(p: Symbol, g: Symbol, s: Scope, amsgrad: bool = False) -> Symbol:
    s.m, s.v = average(s.m, g, s.beta1), average(s.v, g * g, s.beta2)
    if amsgrad:
        s.vhat = F.maximum(s.vhat, s.v)
    return s.kept * p - s.lr * s.m / (F.sqrt(s.vhat if amsgrad else s.v) + s.eps)


def _factors(product: Node) -> list[Node]:
    return [f for arg in product.args for f in _factors(arg)] if product.op == "mul" else [product]


def _exact_quotient(kept: Node, rate: Node) -> Value | None:
    """Return `(1 - kept) / rate`, if what could be 0 in the rate cancels."""
    if kept.op not in ("add", "sub") or kept.args[0] is not constant(1):
        return None
    lost = kept.args[1]
    if kept.op == "add":
        if lost.op != "neg":
            return None
        lost = lost.args[0]
    above, below = _factors(lost), []
    for factor in _factors(rate):
        if factor in above:
            above.remove(factor)
        elif (table := table_of(factor)) and table.values.all():
            below.append(factor)
        else:
            return None
    return math.prod(map(Symbol, above)) / math.prod(map(Symbol, below))


def _rate_and_decay(s: Scope) -> dict[str, Value]:
    """The op multiplies its decay by its rate, which therefore may be 0 only without decay."""
    if (decay := _exact_quotient(s.kept.node, s.lr.node)) is not None:
        return {"rate": s.lr, "decay": decay}
    rate = F.where((s.lr == 0) & (s.kept != 1), _NEGLIGIBLE, s.lr)
    return {"rate": rate, "decay": F.where(s.kept == 1, 0, (1 - s.kept) / rate)}


def _adamax(p: Symbol, g: Symbol, s: Scope) -> Symbol:
    s.m, s.v = average(s.m, g, s.beta1), F.maximum(s.beta2 * s.v, abs(g))
    return p - s.lr * s.m / (s.v + s.eps)


def _momentum(p: Symbol, g: Symbol, s: Scope, nesterov: bool) -> Symbol:
    s.m = s.momentum * s.m + g
    return p - s.lr * (g + s.momentum * s.m if nesterov else s.m)


def _sgd(p: Symbol, g: Symbol, s: Scope, nesterov: bool) -> Symbol:
    g = g + s.decay * p
    moved, moves = s.momentum * s.m + g, s.momentum > 0
    s.m = F.where(moves, moved, s.m)
    return p - s.lr * F.where(moves, g + s.momentum * moved if nesterov else moved, g)


def _adagrad(p: Symbol, g: Symbol, s: Scope) -> Symbol:
    s.v = s.v + g * g
    return p - s.lr * g / F.sqrt(s.v + 1e-8)


def _plain_adam(p: Symbol, g: Symbol, s: Scope) -> Symbol:
    s.kept = 1
    return _adam(p, g, s)


def _adadelta(p: Symbol, g: Symbol, s: Scope) -> Symbol:
    s.v = average(s.v, g * g, s.rho)
    update = F.sqrt((s.u + s.eps) / (s.v + s.eps)) * g
    s.u = average(s.u, update * update, s.rho)
    return p - s.lr * update


def _rmsprop(p: Symbol, g: Symbol, s: Scope) -> Symbol:
    s.v = average(s.v, g * g, s.rho)
    s.m = s.momentum * s.m + s.lr * g / F.sqrt(s.v + s.eps)
    return p - s.m


_ADAMS = ("lr", "beta1", "beta2", "eps")
_IDLE_ADAM = {"lr": 0, "rate": 0, "beta1": 1, "beta2": 1, "eps": 1}
_IDLE_MOMENTUM = {"lr": 0, "momentum": 1, "above_zero": 1}
# Its powers are 0, since the rule has worked out the bias correction.
_ADAM = StockOp(
    _adam,
    ("m", "v"),
    (*_ADAMS, "kept"),
    ops.Adam,
    "p m v power power lr beta1 beta2 eps g",
    derived=lambda s: {"power": 0},
    complemented=("beta1", "beta2"),
    scales_first="kept",
    idle=_IDLE_ADAM,
)
_STOCK_OPS = (
    replace(_ADAM, devices=(CPU,)),  # There it beats AdamWeightDecay, even with an op before it.
    # Without decay, it spares Ascend the two launches that go with AdamWeightDecay.
    replace(_ADAM, formula=_plain_adam, numbers=_ADAMS, scales_first=None, devices=(ASCEND,)),
    replace(
        _ADAM,
        formula=partial(_adam, amsgrad=True),
        states=("m", "v", "vhat"),
        make=ops.ApplyAdamWithAmsgradV2,
        inputs="p m v vhat power power lr beta1 beta2 eps g",
    ),
    StockOp(
        _adam,
        ("m", "v"),
        (*_ADAMS, "kept"),
        ops.AdamWeightDecay,
        "p m v rate beta1 beta2 eps decay g",
        devices=(GPU, ASCEND),
        derived=_rate_and_decay,
        complemented=("beta1", "beta2"),
        idle=_IDLE_ADAM,
    ),
    StockOp(
        _adamax,
        ("m", "v"),
        _ADAMS,
        ops.ApplyAdaMax,
        "p m v power lr beta1 beta2 eps g",
        derived=lambda s: {"power": 0},
        complemented=("beta1",),
        idle=_IDLE_ADAM,
    ),
    StockOp(
        partial(_momentum, nesterov=False),
        ("m",),
        ("lr", "momentum"),
        ops.ApplyMomentum,
        "p m lr g momentum",
        devices=(CPU, ASCEND),  # A graph on GPU joins those of two optimizers, in a cycle.
        idle=_IDLE_MOMENTUM,
    ),
    # ApplyMomentum also ignores `use_nesterov`.
    *(
        StockOp(
            partial(_momentum, nesterov=nesterov),
            ("m",),
            ("lr", "momentum"),
            partial(ops.SGD, nesterov=nesterov),
            "p g lr m above_zero zeros",
            derived=lambda s: {"above_zero": F.maximum(s.momentum, _NEGLIGIBLE)},
            idle=_IDLE_MOMENTUM,
        )
        for nesterov in (False, True)
    ),
    *(
        StockOp(
            partial(_sgd, nesterov=nesterov),
            ("m",),
            ("lr", "momentum", "decay"),
            partial(ops.SGD, 0.0, nesterov=nesterov),
            "p g lr m momentum zeros",
            fixed=("decay",),
            may_be_zero=("decay",),
            idle=_IDLE_MOMENTUM,
        )
        for nesterov in (False, True)
    ),
    # Only the CPU's kernel has anything under the root but the sum.
    StockOp(_adagrad, ("v",), ("lr",), ops.ApplyAdagrad, "p v lr g", (CPU,), idle={"lr": 0}),
    StockOp(
        _adadelta,
        ("v", "u"),
        ("lr", "rho", "eps"),
        ops.ApplyAdadelta,
        "p v u lr rho eps g",
        complemented=("rho",),
        idle={"lr": 0, "rho": 1},
    ),
    StockOp(
        _rmsprop,
        ("v", "m"),
        ("lr", "rho", "momentum", "eps"),
        ops.ApplyRMSProp,
        "p v m lr g rho momentum eps",
        devices=(GPU, ASCEND),  # The CPU's kernel adds epsilon after the root.
        fixed=("rho", "momentum", "eps"),
        complemented=("rho",),
        may_be_zero=("momentum",),
    ),
)


def stock_ops_of(device: Device) -> list[StockOp]:
    return [op for op in _STOCK_OPS if device in op.devices]
