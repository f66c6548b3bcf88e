"""Settings that every optimizer takes, and that change its rule. A group can override them."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

import mindspore as ms

from ms_optim.engine.settings import checks
from ms_optim.engine.settings.checks import Check
from ms_optim.engine.settings.recipe import Settings
from ms_optim.language.rule import Rule
from ms_optim.rules import modifiers

SETTINGS: dict[str, tuple[Check, Any]] = {
    "maximize": (checks.flag, False),
    "grad_centralization": (checks.flag, False),
    "cautious": (checks.flag, False),
    "lookahead": (checks.optional(checks.integer(at_least=1)), None),
    "lookahead_alpha": (checks.Range(0, 1, includes_low=False, includes_high=True), 0.5),
    "swa_start": (checks.optional(checks.integer(at_least=0)), None),
    "swa_every": (checks.integer(at_least=1), 1),
    "ema": (checks.optional(checks.FRACTION), None),
    "ema_warmup": (checks.flag, False),
    "ema_start": (checks.one_of("weights", "zeros"), "weights"),
}
_NEEDS = {
    "lookahead_alpha": ("lookahead", "the number of updates between two meetings"),
    "swa_every": ("swa_start", "the number of updates before averaging starts"),
    "ema_warmup": ("ema", "the average's decay"),
    "ema_start": ("ema", "the average's decay"),
}


def validate(settings: Settings, given: Container[str]) -> None:
    """Only what was `given` must take effect: a group switches a modifier off by its main key."""
    for name, (main, meaning) in _NEEDS.items():
        if name in given and settings[main] is None and settings[name] != SETTINGS[name][1]:
            raise ValueError(f"{name}={settings[name]!r} needs {main}, {meaning}")
    if settings["ema"] is not None and settings["swa_start"] is not None:
        raise ValueError(
            f"averaged() gives one average, so pass either ema={settings['ema']!r} "
            f"or swa_start={settings['swa_start']!r}"
        )


def per_parameter(settings: Settings, parameter: ms.Parameter) -> Settings:
    # A unit with one weight would be left with no gradient at all.
    if settings["grad_centralization"] and math.prod(parameter.shape[1:]) < 2:
        return {"grad_centralization": False}
    return {}


def modified(rule: Rule, settings: Settings) -> Rule:
    """Innermost first. The last one that keeps an average supplies `averaged()`."""
    if settings["cautious"]:
        rule = modifiers.cautious(rule)
    if settings["grad_centralization"]:
        rule = modifiers.centralized(rule)
    if settings["maximize"]:
        rule = modifiers.maximizing(rule)
    if settings["lookahead"] is not None:
        rule = modifiers.with_lookahead(rule)
    if settings["swa_start"] is not None:
        rule = modifiers.with_equal_average(rule)
    if settings["ema"] is not None:
        rule = modifiers.with_moving_average(rule)
    return rule
