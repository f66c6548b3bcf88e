"""What the settings that every optimizer takes do to its rule."""

from __future__ import annotations

from dataclasses import replace

from ms_optim.language import Functions, X
from ms_optim.language.functions import without_effects
from ms_optim.language.rule import Rule, Scope, Settings, State, for_a_trial, with_settings
from ms_optim.language.symbols import as_number
from ms_optim.rules.decay import (
    effective_gradient,
    is_multiple_of,
    require_decoupled,
    undecayed,
    without_decoupled_decay,
)


def modified(rule: Rule, settings: Settings) -> Rule:
    """Innermost first. The last one that keeps an average supplies `averaged()`."""
    if settings["corrected_decay"] is not None:
        rule = _corrected_decay(rule)
    if settings["cautious"]:
        rule = _cautious(rule)
    if settings["cautious_decay"]:
        rule = _cautious_decay(rule)
    if settings["grad_centralization"]:
        rule = _centralized(rule)
    if settings["maximize"]:
        rule = _maximizing(rule)
    if settings["lookahead"] is not None:  # A rule with no average gets the slow weights.
        inner, own_average = rule.update, rule.average
        rule = _with_copy(rule, "slow_weights", "slow_weights.", "lookahead_updates")
        rule = replace(
            rule,
            update=lambda F, p, g, s: _lookahead(F, inner(F, p, g, s), p, s),
            average=own_average or rule.average,
        )
    if settings["swa_start"] is not None:
        rule = replace(_with_copy(rule, "swa_weights", "swa.", "swa_count"), observe=_equal_average)
    if settings["ema"] is not None:
        rule = _with_copy(rule, "ema_weights", "ema.", "ema_updates")
        rule = replace(rule, observe=_moving_average)
    return rule


def _maximizing(rule: Rule) -> Rule:
    return replace(rule, update=lambda F, p, g, s: rule.update(F, p, -g, s))


def _centralized(rule: Rule) -> Rule:
    """Gradient centralization (Yong et al., 2020): each output unit's gradient gets zero mean.

    As in `mindspore.nn`, decay that the rule adds to the gradient is centralized with it.
    """

    def update(F: Functions, p: X, g: X, s: Scope) -> X:
        trial = for_a_trial(s)
        weight = rule.update(without_effects(F), p, g, trial)
        whole = effective_gradient(weight, p, g, trial)
        centered = whole - F.mean(whole, slice(1, None))
        return rule.update(F, p, centered if whole is g else centered - s.weight_decay * p, s)

    return replace(rule, update=update)


def _start_and_step(weight: X, p: X) -> tuple[X, X]:
    """Two values whose difference is `weight`: the rule's own, if it has them.

    `p - weight` would lose a step that is too small to change the weight, and with it its sign.
    """
    result = as_number(weight)
    if result.op == "sub" and (result.args[0] is p.node or is_multiple_of(result.args[0], p)):
        return X(result.args[0]), X(result.args[1])
    return p, p - weight


def _cautious(rule: Rule) -> Rule:
    """Cautious updates (Liang et al., 2024): only steps that descend the gradient, scaled up."""

    def update(F: Functions, p: X, g: X, s: Scope) -> X:
        weight = rule.update(F, p, g, s)
        gradient = effective_gradient(weight, p, g, s)
        start, whole_step = _start_and_step(weight, p)
        step = without_decoupled_decay(whole_step, gradient, p, s)
        if step.node is not whole_step.node:
            start = start - (whole_step - step)
        agrees = step * gradient > 0
        return start - 1 / F.maximum(F.mean(agrees), 1e-3) * agrees * step

    return replace(rule, update=update)


def _cautious_decay(rule: Rule) -> Rule:
    """Cautious weight decay (Chen et al., 2025): none where the step moves a weight away from 0."""

    def update(F: Functions, p: X, g: X, s: Scope) -> X:
        weight = rule.update(F, p, g, s)
        require_decoupled("cautious_decay", weight, p, g, s)
        for state in rule.states:
            new = getattr(s, state.name)
            if state.is_like_the_parameter and undecayed(new, s).node is not as_number(new):
                raise ValueError(
                    f"cautious_decay cannot mask a decay that the state {state.name!r} takes in"
                )
        plain = undecayed(weight, s)
        step = _start_and_step(plain, p)[1]
        # By signs, since the product of two small numbers can be 0.
        return F.where((step < 0) & (p > 0) | (step > 0) & (p < 0), plain, weight)

    return replace(rule, update=update)


def _corrected_decay(rule: Rule) -> Rule:
    """Corrected weight decay (Defazio, 2025): it follows the square of the rate."""

    def update(F: Functions, p: X, g: X, s: Scope) -> X:
        trial = for_a_trial(s)
        require_decoupled(
            "corrected_decay", rule.update(without_effects(F), p, g, trial), p, g, trial
        )
        decay = s.weight_decay * (s.lr / s.corrected_decay)
        return rule.update(F, p, g, with_settings(s, weight_decay=decay))

    return replace(rule, update=update)


def _with_copy(rule: Rule, copy: str, prefix: str, count: str) -> Rule:
    """With a copy of the weights, which is the average once its count is above 0."""
    if shared := {state.name for state in rule.states} & {copy, count}:
        raise ValueError(
            f"the rule's state {min(shared)!r} has the name of a modifier's; rename it"
        )
    states = State(copy, prefix=prefix, compress="never"), State(count, per="tensor", dtype="int32")
    return replace(
        rule,
        states=rule.states + states,
        average=lambda F, p, s: F.where(getattr(s, count) > 0, getattr(s, copy), p),
    )


def _lookahead(F: Functions, p: X, previous: X, s: Scope) -> X:
    """Lookahead (Zhang et al., 2019)."""
    s.lookahead_updates = count = s.lookahead_updates + 1
    is_first, meets = count == 1, count % s.lookahead == 0
    slow = F.where(is_first, previous, s.slow_weights)
    met = slow + s.lookahead_alpha * (p - slow)
    # The outer choice spares the steps in between from touching the slow weights.
    s.slow_weights = F.where(is_first | meets, F.where(meets, met, previous), s.slow_weights)
    return F.where(meets, met, p)


def _equal_average(F: Functions, p: X, previous: X, s: Scope) -> None:
    """Stochastic weight averaging (Izmailov et al., 2018)."""
    old, count, since = s.swa_weights, s.swa_count, s.global_step + 1 - s.swa_start
    counts = (since > 0) & (since % s.swa_every == 0)
    mean = F.where(count == 0, p, old + 1 / (count + 1) * (p - old))
    s.swa_weights, s.swa_count = F.where(counts, mean, old), F.where(counts, count + 1, count)


def _moving_average(F: Functions, p: X, previous: X, s: Scope) -> None:
    s.ema_updates = count = s.ema_updates + 1
    decay = F.minimum(s.ema, (1 + count) / (10 + count)) if s.ema_warmup else s.ema
    # Starting at the first update, not at construction, picks up weights loaded in between.
    old = F.where(count == 1, previous if s.ema_start == "weights" else 0, s.ema_weights)
    s.ema_weights = old + (1 - decay) * (p - old)
