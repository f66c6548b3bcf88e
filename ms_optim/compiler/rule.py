"""Traces a rule between its codecs, for a dense tensor and for a table's row alike."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ms_optim.compiler.codecs import Codec, Split, Weight, codec_of
from ms_optim.compiler.program import Kernel, StateSpec, Store, store
from ms_optim.compiler.spec import Variant
from ms_optim.language import nodes
from ms_optim.language.axes import Outline
from ms_optim.language.functions import F, RuleFunctions, named_axes, terms_of_totals
from ms_optim.language.nodes import Level
from ms_optim.language.rule import Scope, State, traced
from ms_optim.language.symbols import Symbol, TraceError, Value, as_number
from ms_optim.rules.modifiers import modified

MASTER_STATE = State("master", attribute="master_weights")
QK_FACTOR = "qk factor"  # State that ops write before each step.


def trace_rule(
    variant: Variant,
    values: Mapping[str, Symbol],
    gradient: Symbol,
    applies: Symbol,
    active: Symbol,
    own: Iterable[StateSpec] = (),
    seed: Symbol | None = None,
    spared: Symbol | bool = False,
    outline: Outline = (),
) -> Kernel:
    """`values` are the numeric settings, `t` and `global_step`, and `own` is the caller's state.

    The step `applies` if it updates at all, and is `active` if it updates this tensor. Elements
    that are `spared` keep their weight and state.
    """
    settings = {**dict(variant.flags), **values}
    rule, weight = modified(variant.rule, settings), Weight(variant.dtype, variant.master_bits)
    specs = [
        StateSpec(
            state,
            codec_of(state, variant.state_dtype, weight.precision, outline),
            state in variant.rule.states,
        )
        for state in rule.states
    ]
    factor: Value = 1.0
    if variant.clipped_along is not None:
        state = State(QK_FACTOR, prefix="ms_optim.qk_factor.", axis=variant.clipped_along)
        own = [
            *own,
            StateSpec(state, codec_of(state, "float32", weight.precision, outline), is_saved=False),
        ]
        factor = own[-1].codec.decode()
    states: dict[str, Value] = {each.state.name: each.codec.decode() for each in specs}
    average = None
    if rule.average:
        average = as_number(traced(rule.average, F, weight.decode(), Scope(settings, dict(states))))
        if any(found.folded for found in nodes.walk([average])):
            raise TraceError(f"{variant.title}'s average cannot read state that has an axis")
    functions = RuleFunctions(variant.rule.update, active.node, variant.spread, outline)
    old_weight, old, s = weight.decode(), dict(states), Scope(settings, states)
    new_weight = F.where(
        spared, old_weight, traced(rule.update, functions, old_weight, gradient, s) * factor
    )
    for name in (state.name for state in rule.states if state.is_like_the_parameter):
        states[name] = F.where(spared, old[name], states[name])
    updated = dict(states)
    if rule.observe:
        rule.observe(functions, F.where(active, new_weight, old_weight), old_weight, s)

    stores = [store(slot, value, active) for slot, value in weight.encode(new_weight, seed)]
    for each in specs:
        name = each.state.name
        when = applies if each.state.per == "step" or states[name] is not updated[name] else active
        stores += _state_stores(each.codec, states[name], seed, when)
    terms = terms_of_totals(functions)
    recorded = nodes.walk([*(each.value for each in stores), *terms.values()])
    specs += [*own, *([StateSpec(MASTER_STATE, weight.master)] if weight.master else [])]
    uses_matrices = any(found.op == "matrix" for found in recorded)
    has_axes = named_axes(functions) or any(each.state.axis is not None for each in specs)
    reads_t = values["t"].node in recorded
    change = as_number(weight.as_stored(new_weight, seed) - old_weight)
    return Kernel(
        weight,
        tuple(specs),
        tuple(stores),
        terms,
        average,
        change,
        uses_matrices,
        has_axes,
        reads_t,
    )


def extended(kernel: Kernel, stores: Iterable[Store], states: Iterable[StateSpec] = ()) -> Kernel:
    return replace(kernel, stores=(*kernel.stores, *stores), states=(*kernel.states, *states))


def _state_stores(codec: Codec, value: Value, seed: Symbol | None, when: Symbol) -> list[Store]:
    """State that a per-tensor condition leaves alone is spared.

    It is neither written nor rounded again, and its pages may never take up memory.
    """
    old = codec.decode().node
    if isinstance(value, Symbol) and value.node is old:
        return []
    if isinstance(value, Symbol) and value.node.op == "where":
        condition, chosen, otherwise = map(Symbol, value.node.args)
        if condition.node.level <= Level.TENSOR and otherwise.node is old:
            value, when = chosen, when & condition
        elif condition.node.level <= Level.TENSOR and chosen.node is old:
            value, when = otherwise, when & ~condition
    assert not isinstance(codec, Split)
    return [store(slot, encoded, when) for slot, encoded in codec.encode(value, seed)]
