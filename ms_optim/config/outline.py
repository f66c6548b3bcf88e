"""What `text_format` does not tell: the line of each value, and which brace is left open.

Its parser can also only ignore unknown fields everywhere or nowhere, and it unescapes the strings
that it ignores. One look at the tokens' nesting makes up for all that; the grammar stays its job.
"""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ms_optim.config import schema
from ms_optim.config.source import QUOTES, Source, Token, is_unclosed
from ms_optim.settings.checks import nearest

MAX_DEPTH = 100  # Real files reach about 8.

_CLOSERS = {"{": "}", "<": ">"}
_BEFORE_VALUE = (":", "[", ",")
_NONE = Token("", 0)
# No other message of upstream's has these, so anywhere else they are there by mistake.
_ONLY_IN_TRAIN_CONFIG = set(schema.fields_of("TrainConfig")) - {"optimizer"}
_LIKENESS_OF_A_MISSPELLING = 0.8


@dataclass
class Position:
    """Where a value begins and, for a message, where the values of its fields do."""

    token: Token
    fields: dict[str, list[Position]] = field(default_factory=dict)


@dataclass
class _Open:
    """A message whose closing brace is still to come."""

    name: str
    place: Position
    descriptor: Any  # None for a message that we ignore.
    current: str = ""  # The field that is being given.

    @property
    def known(self) -> Any:
        return self.descriptor and self.descriptor.fields_by_name.get(self.current)

    def add(self, token: Token) -> Position:
        self.place.fields.setdefault(self.current, []).append(place := Position(token))
        return place


def outline(source: Source, name: str, descriptor: Any) -> tuple[Position, list[Token]]:
    """The places of all values, and the tokens in a form that `text_format` can skip."""
    stack = [_Open(name, Position(Token("", 1)), descriptor)]
    tokens: list[Token] = []
    unknown: ValueError | None = None
    for previous, token, following in _with_neighbours(source.tokens()):
        inner, text = stack[-1], token.text
        if text in _CLOSERS:
            if len(stack) > MAX_DEPTH:
                raise source.error(token.line, f"blocks nest beyond the limit of {MAX_DEPTH}")
            known = inner.known
            stack.append(_Open(inner.current, inner.add(token), known and known.message_type))
        elif text in _CLOSERS.values():
            _check_closer(source, stack, token)
            stack.pop()
        elif cause := _fault_in(text, following.text):
            raise source.error(token.line, cause)
        elif text == "[":
            if previous.text != ":" and following.text in (*_CLOSERS, "]"):
                tokens.append(Token(":", token.line))  # Optional, unless the list is skipped.
        elif _is_name(previous, token, following):
            inner.current = text
            unknown = unknown or _unknown_field(source, inner, token)
        elif previous.text in _BEFORE_VALUE:
            inner.add(token)
        is_ignored_string = text.startswith(QUOTES) and not inner.known
        tokens.append(Token('""', token.line) if is_ignored_string else token)
    if len(stack) > 1:
        opener = stack[-1].place.token
        cause = f"unbalanced braces: the {opener.text!r} of {stack[-1].name} is never closed"
        raise source.error(opener.line, cause)
    if unknown:  # Only now, because a lost brace puts good fields in the wrong block.
        raise unknown
    return stack[0].place, tokens


def _with_neighbours(tokens: Iterator[Token]) -> Iterator[tuple[Token, Token, Token]]:
    previous, current = _NONE, next(tokens, _NONE)
    for following in chain(tokens, [_NONE]):
        if current is not _NONE:
            yield previous, current, following
        previous, current = current, following


def _check_closer(source: Source, stack: list[_Open], closer: Token) -> None:
    opener = stack[-1].place.token
    if len(stack) == 1:
        raise source.error(closer.line, f"unbalanced braces: this {closer.text!r} closes nothing")
    if closer.text != _CLOSERS[opener.text]:
        raise source.error(
            closer.line,
            f"unbalanced braces: {closer.text!r} cannot close the {opener.text!r} "
            f"of {stack[-1].name} on line {opener.line}",
        )


def _fault_in(text: str, following: str) -> str | None:
    """Common slips that `text_format` would refuse too, but less clearly."""
    if is_unclosed(text):
        return f"the string {text[:60]} has no closing quote"
    if text == "/" and following in ("/", "*"):
        return f"comments begin with #, not /{following}"
    if len(text) == 1 and not "!" <= text <= "~":
        kind = unicodedata.name(text, "control character").lower()
        return f"a config is plain text, and {text!a} ({kind}) fits only a comment or a string"
    return None


def _is_name(previous: Token, token: Token, following: Token) -> bool:
    is_followed = following.text in (":", "[", *_CLOSERS)
    return is_followed and previous.text != ":" and token.text not in _BEFORE_VALUE


def _unknown_field(source: Source, inner: _Open, name: Token) -> ValueError | None:
    cause = None if inner.known else _fault_of_unread(inner, name.text[:60])
    return source.error(name.line, cause) if cause else None


def _fault_of_unread(inner: _Open, name: str) -> str | None:
    """Say why a field that is not read cannot be skipped, if it may be meant for the update."""
    kind = inner.descriptor and inner.descriptor.name
    if name == "]" and kind in ("Pipeline", "TrainConfig"):  # An extension's name ends so.
        return None
    if name in _ONLY_IN_TRAIN_CONFIG or (kind == "Pipeline" and name == "optimizer"):
        return f"{name} belongs directly in train_config, not in {inner.name}; check the braces"
    if kind in ("Pipeline", "TrainConfig") and name in schema.fields_of("Optimizer"):
        return f"{name} belongs in optimizer, not in {inner.name}; check the braces"
    if not kind or (kind == "TrainConfig" and name in schema.UNREAD_TRAIN_FIELDS):
        return None
    known = schema.fields_of(kind)
    if kind == "Pipeline":
        is_close = difflib.get_close_matches(name.lower(), known, cutoff=_LIKENESS_OF_A_MISSPELLING)
        return f"{inner.name} has no field {name!r}; {nearest(name, known)}" if is_close else None
    if kind == "TrainConfig":
        hint = nearest(name, [*known, *schema.UNREAD_TRAIN_FIELDS])
        return f"train_config has no field {name!r} (delete it if a fork added it); {hint}"
    return f"{inner.name} has no field {name!r}; {nearest(name, known)}"
