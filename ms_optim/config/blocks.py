"""Parsed messages that know where their values were written, so that errors can say."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from google.protobuf import text_format

from ms_optim.config import schema
from ms_optim.config.outline import Position, outline
from ms_optim.config.source import Source, Token
from ms_optim.settings import checks

_LARGEST = float(np.finfo(np.float32).max)
_PROTOBUF_PREFIX = re.compile(r"^\d+:\d+ : ('.*?': )?")


@dataclass(frozen=True)
class Block:
    """A message. One that was written twice is merged, and has two places."""

    name: str
    message: Any
    source: Source
    places: list[Position]
    line: int

    def places_of(self, name: str) -> list[Position]:
        return [each for place in self.places for each in place.fields.get(name, ())]

    def line_of(self, *names: str) -> int:
        """Of the first of these fields that was written; else the block's own."""
        written = next(filter(None, map(self.places_of, names)), None)
        return written[-1].token.line if written else self.line

    def error(self, cause: str, *names: str) -> ValueError:
        return self.source.error(self.line_of(*names), cause)

    def quoted(self, name: str) -> str:
        """A field and its value, for a message."""
        default = "" if self.message.HasField(name) else " (the default)"
        return f"{name} {getattr(self.message, name)!r}{default}"

    def child(self, name: str) -> Block:
        message = getattr(self.message, name)
        return Block(name, message, self.source, self.places_of(name), self.line_of(name))

    def repeated(self, name: str) -> list[Block]:
        """Each entry; for a field of strings, `message` is the string."""
        entries = list(getattr(self.message, name))
        # Entries of a block that a later one replaced are gone, so count from the end.
        places = self.places_of(name)[::-1][: len(entries)][::-1]
        return [
            replace(self, name=name, message=entry, places=[place], line=place.token.line)
            for entry, place in zip(entries, places)
        ]

    def chosen(self) -> Block:
        """Whichever of the block's alternatives was given last."""
        name = self.message.WhichOneof(schema.ONE_OF)
        if name is None:
            known = self.message.DESCRIPTOR.oneofs_by_name[schema.ONE_OF].fields
            raise self.error(f"{self.name} needs one of {', '.join(each.name for each in known)}")
        return self.child(name)

    def number(self, name: str, allowed: checks.Range = checks.NON_NEGATIVE) -> float:
        try:
            value = allowed.number(name, getattr(self.message, name))
        except ValueError as error:
            raise self.error(str(error), name) from None
        if abs(value) > _LARGEST:
            raise self.error(f"{name} must fit in float32, got {value!r}", name)
        return value


def parse(source: Source, name: str, type_name: str) -> Block:
    """The text, as the body of a message that errors call `name`."""
    message = schema.empty_message(type_name)
    place, tokens = outline(source, name, message.DESCRIPTOR)
    read: list[Token] = []

    def one_token_a_line() -> Iterator[str]:
        # The parser copies its current line for each guess at a value, and a line can be long.
        for token in tokens:
            read.append(token)
            # Unescaping is quadratic in a run of backslashes, and not in their octal spelling.
            yield token.text.replace(r"\\" * 16, r"\134" * 16)
        read.append(Token("", 0))  # The end.

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # For the "\." of a pattern.
            text_format.MergeLines(
                one_token_a_line(),
                message,
                allow_unknown_extension=True,
                allow_unknown_field=True,
                descriptor_pool=schema.POOL,
            )
    except text_format.ParseError as error:
        raise _syntax_error(source, read, error) from None
    return Block(name, message, source, [place], 1)


def _syntax_error(source: Source, read: list[Token], error: Any) -> ValueError:
    """`read` ends with the token that the parser was looking at."""
    cause = _PROTOBUF_PREFIX.sub("", str(error)).rstrip(".")[:200]
    culprit = next(token for token in reversed(read[: error.GetLine()]) if token.text)
    if cause == 'Expected "{"' and read[-2].text != ":":
        # It took the word before for the name of a field, and the field for a message.
        culprit = read[-2]
        cause = f'Expected ":" or "{{" after {culprit.text[:40]}'
        if culprit.text[0].isdigit():
            cause = "a number cannot hold a comma or a space"
    nearby = [token.text[:40] for token in read[-6:] if token.line == culprit.line]
    context = re.sub(" ([:,])", r"\1", " ".join(nearby))
    return source.error(culprit.line, f"at `{context}`: {cause}")
