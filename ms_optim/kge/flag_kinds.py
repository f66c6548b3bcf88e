"""The checks of flags' values, and how flags are declared and given as keywords."""

from __future__ import annotations

import argparse
import ast
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn, TypeVar

import numpy as np

from ms_optim.kge.training.optimizers import known_name
from ms_optim.settings.checks import nearest

Check = Callable[[str], object]
_Word = str | float | os.PathLike[str]
FlagValue = _Word | Sequence[_Word] | Mapping[str, float] | None  # None leaves the default.
_Value = TypeVar("_Value")

_LARGEST = float(np.finfo(np.float32).max)


def checked(
    kind: Callable[[str], _Value | None], wanted: str, holds: Callable[[_Value], bool]
) -> Callable[[str], _Value]:
    def parse(text: str) -> _Value:
        try:
            value = kind(text)
        except ValueError:
            value = None
        if value is None or not holds(value):
            raise argparse.ArgumentTypeError(f"must be {wanted}, got {text!r}")
        if isinstance(value, float) and value > _LARGEST:
            raise argparse.ArgumentTypeError(f"must be {wanted} that fits float32, got {text!r}")
        return value

    return parse


def one_of(*choices: str) -> Check:
    return checked(str, f"one of {', '.join(choices)}", choices.__contains__)


COUNT = checked(int, "a positive integer", lambda n: n > 0)
NATURAL = checked(int, "an integer from 0", lambda n: n >= 0)
COUNT_OR_OFF = checked(int, "a positive integer or -1", lambda n: n > 0 or n == -1)
DEVICE = checked(int, "a GPU's number or -1", lambda n: n >= -1)
POSITIVE = checked(float, "a positive number", lambda x: x > 0)
NON_NEGATIVE = checked(float, "a number from 0", lambda x: x >= 0)
FRACTION = checked(float, "a fraction above 0 and at most 1", lambda x: 0 < x <= 1)
RATE = checked(float, "a fraction from 0 and below 1", lambda x: 0 <= x < 1)
TEXT = checked(str, "some text", bool)
SWITCH = checked({"True": True, "False": False}.get, "true or false", lambda _: True)
DIGEST = checked(str.lower, "64 hexadecimal digits", lambda text: len(bytes.fromhex(text)) == 32)


def optimizer_name(text: str) -> str:
    try:
        return known_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def setting_of(text: str) -> tuple[str, object]:
    name, _, value = map(str.strip, text.partition("="))
    if value.isidentifier() and value.lower() not in ("true", "false", "none"):
        return name, value
    try:
        return name, ast.literal_eval(value.capitalize())
    except (ValueError, SyntaxError, RecursionError, MemoryError):
        raise argparse.ArgumentTypeError(
            f"must be NAME=VALUE with a number, a word, true or false, got {text!r}"
        ) from None


def setting(text: str) -> str:
    """Read a setting into one spelling, so that two runs' flags can be compared."""
    return spelled(*setting_of(text))


def spelled(name: str, value: object) -> str:
    return f"{name}={value!r}"


def unless_off(value: int) -> int | None:
    return None if value == -1 else value


class _Store(argparse.Action):
    """Also adds the flag to `given`, which tells it from one that is left at its default."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        setattr(namespace, self.dest, True if self.nargs == 0 else values)
        namespace.given = {*namespace.given, self.dest}


class Flags:
    """A titled group, whose help shows the defaults."""

    def __init__(self, parser: argparse.ArgumentParser, title: str) -> None:
        self.group = parser.add_argument_group(title)
        parser.set_defaults(given=frozenset())

    def value(
        self,
        names: str,
        kind: Check,
        default: object,
        text: str,
        metavar: str | None = None,
        nargs: str | None = None,
        const: object = None,
    ) -> None:
        long_name = next(name for name in names.split() if name[1] == "-")
        self.group.add_argument(
            *names.split(),
            action=_Store,
            type=kind,
            default=default,
            help=text if default is None else f"{text} (default: {default})",
            metavar=metavar or long_name.split("_")[-1].lstrip("-").upper(),
            nargs=nargs,
            const=const,
        )

    def choice(self, names: str, choices: Sequence[str], text: str) -> None:
        """The first is the default."""
        self.value(names, one_of(*choices), choices[0], f"{text}: {', '.join(choices)}")

    def switch(self, names: str, text: str) -> None:
        self.group.add_argument(*names.split(), action=_Store, nargs=0, default=False, help=text)


class _KeywordParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def from_keywords(
    add_flags: Callable[[argparse.ArgumentParser], object], keywords: Mapping[str, object]
) -> argparse.Namespace:
    """Parses `hidden_dim=8, test=True` as it would `--hidden_dim 8 --test`."""
    parser = _KeywordParser(allow_abbrev=False, add_help=False)
    add_flags(parser)
    known = {x[2:] for each in parser._actions for x in each.option_strings if x.startswith("--")}
    words = []
    for name, value in keywords.items():
        if name not in known:
            raise TypeError(f"there is no argument {name!r}; {nearest(name, known)}")
        if isinstance(value, Mapping):
            value = [f"{key}={each}" for key, each in value.items()]
        if isinstance(value, (list, tuple)):
            words += [f"--{name}", *map(str, value)] if value else []
        elif value is not None and value is not False:
            words.append(f"--{name}" if value is True else f"--{name}={value}")
    return parser.parse_args(words)
