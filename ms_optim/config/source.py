"""From a file as an editor saved it to its text, and to protobuf's tokens with their lines."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from google.protobuf import text_format

MAX_BYTES = 2**20  # Real files hold about 5,000.
QUOTES = ("'", '"')

_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))  # Marks, zero-width space, DOS's end.
_LINE_END = re.compile(r"\r{0,2}\n|\r")  # `splitlines` would also end a comment at U+2028.
_BACKSLASHES_AND_QUOTE = re.compile(r"""(?<!\\)\\+(["'])""")


class Token(NamedTuple):
    text: str
    line: int


@dataclass(frozen=True)
class Source:
    name: str
    text: str

    def error(self, line: int, cause: str) -> ValueError:
        return ValueError(self.located(line, cause))

    def located(self, line: int, remark: str) -> str:
        return f"{self.name}, line {line}: {remark}"

    @property
    def visible_text(self) -> str:
        """The text without invisible marks, and with one kind of line end."""
        return _LINE_END.sub("\n", self.text.translate(_INVISIBLE))

    def tokens(self) -> Iterator[Token]:
        for number, line in enumerate(self.visible_text.split("\n"), 1):
            words = _words(line)
            if any(word == "\\" or is_unclosed(word) for word in words):
                # A Windows folder such as "C:\data\" has escaped its own closing quote.
                words = _words(_BACKSLASHES_AND_QUOTE.sub(r"\\\\\1", line))
            yield from (Token(word, number) for word in words)


def _words(line: str) -> list[str]:
    tokenizer, words = text_format.Tokenizer([line]), []
    while not tokenizer.AtEnd():
        words.append(tokenizer.token)
        tokenizer.NextToken()
    return words


def is_unclosed(word: str) -> bool:
    """Whether a token is a string that runs to the end of its line."""
    return word.startswith(QUOTES) and not re.sub(r"\\.", "", word[1:]).endswith(word[0])


def from_text(text: str | bytes, name: str = "<text>") -> Source:
    if not isinstance(text, (str, bytes)):
        raise TypeError(f"text must be a str or bytes, got {text!r}")
    if len(text) > MAX_BYTES:
        raise ValueError(
            f"{name} is larger than the limit of {MAX_BYTES:,} bytes for a config; "
            "check that it is the right file"
        )
    return Source(name, text if isinstance(text, str) else _decoded(text))


def from_file(path: str | os.PathLike[str]) -> Source:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a file's name, got {path!r}")
    with open(path, "rb") as file:
        return from_text(file.read(MAX_BYTES + 1), os.fspath(path))


def _decoded(data: bytes) -> str:
    """The syntax is ASCII, so what a legacy encoding garbles is only comments and strings."""
    return data.decode(json.detect_encoding(data), errors="replace")
