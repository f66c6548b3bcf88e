"""Functions from a rule to a rule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ms_optim.language import nodes
from ms_optim.language.rule import Rule, State, call_by_name
from ms_optim.language.symbols import Value, as_number
from ms_optim.rules.decay import effective_gradient, is_multiple_of, without_decoupled_decay
from ms_optim.rules.stacks import for_each_row
from ms_optim.rules.typing import Functions, Update, X


def with_arguments(rule: Rule, change: Callable[..., dict[str, Any]]) -> Rule:
    """`rule`, after `change` (which takes its arguments as a rule does) has replaced some."""

    def function(F: Functions, **values: Any) -> Any:
        weight, states = rule.update(F, {**values, **call_by_name(change, F, values)})
        return weight, *states.values()

    return replace(rule, function=function)


def followed_by(rule: Rule, after: Rule) -> Rule:
    """`rule`, and then `after`, which sees the new weight as `p` and the old one as `previous`."""
    if shared := {state.name for state in rule.states} & {state.name for state in after.states}:
        raise ValueError(f"the rule's state {min(shared)!r} has the name of a modifier's")

    def function(F: Functions, **values: Any) -> Any:
        weight, states = rule.update(F, values)
        weight, more = after.update(F, {**values, "p": weight, "previous": values["p"]})
        return weight, *states.values(), *more.values()

    return Rule(function, rule.states + after.states, after.average or rule.average)


def maximizing(rule: Rule) -> Rule:
    return with_arguments(rule, lambda F, g: {"g": -g})


def _without_row_means(stack: Any) -> Any:
    return stack - for_each_row(stack, stack.mean(tuple(range(2, stack.ndim))))


def centralized(rule: Rule) -> Rule:
    """Gradient centralization (Yong et al., 2020): each output unit's gradient gets zero mean.

    As in `mindspore.nn`, decay that the rule adds to the gradient is centralized with it.
    """

    def arguments(F: Functions, **values: Any) -> dict[str, Any]:
        # A trial with functions of its own, so that the step does not count its totals.
        weight, states = rule.update(Functions(None, nodes.TRUE, False), values)
        whole, g = effective_gradient([weight, *states.values()], values), values["g"]
        centered = F.matrix(_without_row_means, whole)
        if whole.node is g.node:
            return {"g": centered}
        return {"g": centered - values["weight_decay"] * values["p"]}

    return with_arguments(rule, arguments)


def _start_and_step(weight: Value, p: X) -> tuple[X, X]:
    """Two values whose difference is `weight`: the rule's own, if it has them.

    `p - weight` would lose a step that is too small to change the weight, and with it its sign.
    """
    result = as_number(weight)
    if result.op == "sub" and (result.args[0] is p.node or is_multiple_of(result.args[0], p)):
        return X(result.args[0]), X(result.args[1])
    return p, p - weight


def cautious(rule: Rule) -> Rule:
    """Cautious updates (Liang et al., 2024): only steps that descend the gradient, scaled up."""

    def function(F: Functions, **values: Any) -> Any:
        weight, states = rule.update(F, values)
        gradient = effective_gradient([weight, *states.values()], values)
        start, whole_step = _start_and_step(weight, values["p"])
        step = without_decoupled_decay(whole_step, gradient, values)
        if step.node is not whole_step.node:
            start = start - (whole_step - step)
        agrees = step * gradient > 0
        return start - 1 / F.maximum(F.mean(agrees), 1e-3) * agrees * step, *states.values()

    return replace(rule, function=function)


def _lookahead(
    F: Functions,
    p: X,
    previous: X,
    slow_weights: X,
    lookahead_updates: X,
    lookahead: int,
    lookahead_alpha: X,
) -> Update:
    count = lookahead_updates + 1
    is_first, meets = count == 1, count % lookahead == 0
    slow = F.where(is_first, previous, slow_weights)
    met = slow + lookahead_alpha * (p - slow)
    # The outer choice spares the steps in between from touching the slow weights.
    new_slow = F.where(is_first | meets, F.where(meets, met, previous), slow_weights)
    return F.where(meets, met, p), new_slow, count


def _slow_weights(F: Functions, p: X, slow_weights: X, lookahead_updates: X) -> X:
    return F.where(lookahead_updates > 0, slow_weights, p)


def with_lookahead(rule: Rule) -> Rule:
    """Lookahead (Zhang et al., 2019). A rule with no average of its own gets the slow weights."""
    states = (
        State("slow_weights", compress="never"),
        State("lookahead_updates", per="tensor", dtype="int32"),
    )
    return followed_by(rule, Rule(_lookahead, states, rule.average or _slow_weights))


def _equal_average(
    F: Functions, p: X, t: X, swa_weights: X, swa_count: X, swa_start: int, swa_every: int
) -> Update:
    counts = (t > swa_start) & ((t - swa_start) % swa_every == 0)
    mean = F.where(swa_count == 0, p, swa_weights + 1 / (swa_count + 1) * (p - swa_weights))
    return p, F.where(counts, mean, swa_weights), F.where(counts, swa_count + 1, swa_count)


_EQUAL_AVERAGE = Rule(
    _equal_average,
    (
        State("swa_weights", prefix="swa.", compress="never"),
        State("swa_count", per="tensor", dtype="int32"),
    ),
    average=lambda F, p, swa_weights, swa_count: F.where(swa_count > 0, swa_weights, p),
)


def with_equal_average(rule: Rule) -> Rule:
    """Stochastic weight averaging (Izmailov et al., 2018)."""
    return followed_by(rule, _EQUAL_AVERAGE)


def _moving_average(
    F: Functions,
    p: X,
    previous: X,
    ema_weights: X,
    ema_updates: X,
    ema: X,
    ema_warmup: bool,
    ema_start: str,
) -> Update:
    count = ema_updates + 1
    decay = F.minimum(ema, (1 + count) / (10 + count)) if ema_warmup else ema
    # Starting at the first update, not at construction, picks up weights loaded in between.
    start = previous if ema_start == "weights" else 0
    old = F.where(count == 1, start, ema_weights)
    return p, old + (1 - decay) * (p - old), count


_MOVING_AVERAGE = Rule(
    _moving_average,
    (
        State("ema_weights", prefix="ema.", compress="never"),
        State("ema_updates", per="tensor", dtype="int32"),
    ),
    average=lambda F, p, ema_weights, ema_updates: F.where(ema_updates > 0, ema_weights, p),
)


def with_moving_average(rule: Rule) -> Rule:
    return followed_by(rule, _MOVING_AVERAGE)
