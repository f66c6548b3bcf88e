"""Applies a config's patterns, which were written for TensorFlow's variables, to parameters."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Mapping

import mindspore as ms

from ms_optim.config.pipeline import Pattern, Training
from ms_optim.protocols import names_of

_BIAS = re.compile(r".*/biases|(.*/)?bias$")
_LISTS_OF_A_GROUP = ("params", "order_params")


class Variables:
    """The `params` of an optimizer. What is malformed passes through, for the engine to refuse."""

    def __init__(self, params: object, rename: Callable[[str], str] | None) -> None:
        self._spellings: dict[str, set[str]] = {}

        def note(parameter: ms.Parameter) -> bool:
            spellings = self._spellings.setdefault(parameter.name, set())
            for own in names_of(parameter):
                name = rename(own) if rename else own
                if not isinstance(name, str):
                    raise TypeError(f"rename must return a str, got {name!r} for {own!r}")
                spellings |= {name, name.replace(".", "/")}
            return True

        self._params = _filtered(params, note)

    def _named(self, matches: Callable[[str], object]) -> set[str]:
        return {name for name, spelled in self._spellings.items() if any(map(matches, spelled))}

    def biases(self) -> tuple[str, ...]:
        found = self._named(_BIAS.match)
        if not found:
            warnings.warn(
                "bias_grad_multiplier has no effect: no parameter is a bias; "
                "if yours have other names, pass rename=",
                stacklevel=3,
            )
        return tuple(sorted(found))

    def to_train(self, training: Training) -> object:
        """`params` without those that the config freezes."""
        chosen = self._matching(training.trained) if training.trained else set(self._spellings)
        names = chosen - self._matching(training.frozen)
        if self._spellings and not names:
            entry = (training.frozen if chosen else training.trained)[0].entry
            raise entry.error(f"{entry.name} leaves no parameter to train; {self._hint()}")
        return _filtered(self._params, lambda parameter: parameter.name in names)

    def _matching(self, patterns: list[Pattern]) -> set[str]:
        names: set[str] = set()
        for pattern in patterns:
            found, entry = self._named(pattern.matches), pattern.entry
            if not found and self._spellings:
                remark = f"{entry.name} {entry.message!r} matches no parameter; {self._hint()}"
                warnings.warn(entry.source.located(entry.line, remark), stacklevel=4)
            names |= found
        return names

    def _hint(self) -> str:
        return f"they have names like {next(iter(self._spellings))!r}, which rename= can translate"


def _filtered(params: object, keep: Callable[[ms.Parameter], bool]) -> object:
    if isinstance(params, (ms.Tensor, Mapping, str)) or not isinstance(params, Iterable):
        return params
    return [
        {
            key: _filtered(value, keep) if key in _LISTS_OF_A_GROUP else value
            for key, value in each.items()
        }
        if isinstance(each, Mapping)
        else each
        for each in params
        if not isinstance(each, ms.common.Parameter) or keep(each)
    ]
