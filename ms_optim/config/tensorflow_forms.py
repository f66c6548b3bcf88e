"""RMSProp, Momentum and Adam, with the further settings that Object Detection's loops need."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

import mindspore as ms

from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, Settings, stock_decay_filter
from ms_optim.language.rule import Rule
from ms_optim.optimizers import adam, rmsprop, sgd
from ms_optim.rules import tensorflow

LEGACY_DEFAULTS: dict[str, Any] = {"clip_each": None, "bias_multiplier": None, "biases": ()}

# Parameters share a kernel only if their rules are equal, so each rule is wrapped once.
_with_legacy_gradients = functools.cache(tensorflow.with_legacy_gradients)


def _for_parameter(settings: Settings, parameter: ms.Parameter, grouped: bool) -> Settings:
    own = stock_decay_filter(settings, parameter, grouped)
    if settings["bias_multiplier"] is None or parameter.name in settings["biases"]:
        return own
    return {**own, "bias_multiplier": 1.0}


def _with_legacy_settings(recipe: Recipe) -> Recipe:
    return replace(
        recipe,
        rule=lambda *arguments: _with_legacy_gradients(recipe.rule_for(*arguments)),
        checks={
            **recipe.checks,
            "clip_each": checks.optional(checks.POSITIVE),
            "bias_multiplier": checks.optional(checks.NON_NEGATIVE),
            "biases": lambda _, names: tuple(names),
        },
        per_parameter=_for_parameter,
    )


@functools.cache
def _keras_momentum(rule: Rule) -> Rule:
    # Its buffer is in other units, so under another name no checkpoint of the other form loads.
    states = tuple(replace(state, prefix="velocity.") for state in rule.states)
    return replace(tensorflow.with_rate_in_buffer(rule), states=states)


def _momentum_rule(settings: Settings, parameter: ms.Parameter) -> Rule:
    rule = sgd.Momentum._recipe.rule_for(settings, parameter)
    return _keras_momentum(rule) if settings["convention"] == "tf2" else rule


class RMSProp(rmsprop.RMSProp):
    """`ms_optim.RMSProp`, as a pipeline file describes it."""

    _recipe = _with_legacy_settings(rmsprop.RMSProp._recipe)


class Momentum(sgd.Momentum):
    """`ms_optim.Momentum`, as a pipeline file describes it. With `convention="tf2"`:

    moments = momentum * moments + lr * g
    w = w - moments
    """

    _recipe = _with_legacy_settings(
        replace(
            sgd.Momentum._recipe,
            rule=_momentum_rule,
            checks={**sgd.Momentum._recipe.checks, "convention": checks.one_of("tf1", "tf2")},
        )
    )


class Adam(adam.Adam):
    """`ms_optim.Adam`, whose rule is TensorFlow's, as a pipeline file describes it."""

    _recipe = _with_legacy_settings(adam.Adam._recipe)


CLASSES = {each.__name__: each for each in (RMSProp, Momentum, Adam)}
