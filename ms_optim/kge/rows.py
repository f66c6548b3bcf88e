"""Splits a delimited text file into rows, however an editor or a spreadsheet saved it."""

from __future__ import annotations

import functools
import itertools
import operator
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from ms_optim.config.encodings import marked_encoding

_DELIMITERS = ("\t", ",", ";", "|", " ")
_OTHER_KINDS = {b"PK\x03\x04": "a zip archive or a workbook", b"\x1f\x8b": "gzip-compressed"}
_UNDECODED = re.compile("[\udc80-\udcff]")
_COMMENT = re.compile(r"#+(\s|$)|sep=.$")
_INVISIBLE = re.compile(r"^[\s\ufeff\u200b]+|[\s\ufeff\u200b]+$")
_END_OF_FILE_MARK = "\x1a"
_LONGEST_QUOTE = 80


class LineError(ValueError):
    def __init__(self, path: Path, line: int, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is neither blank nor a comment, with its number."""
    number = 0
    with path.open(encoding=_encoding(path), errors="surrogateescape") as file:
        try:
            for number, raw in enumerate(file, 1):
                line = raw.rstrip("\n" + _END_OF_FILE_MARK)
                if "\0" in line:
                    raise LineError(path, number, "a NUL character; save the file as UTF-8 text")
                if not line.isascii():
                    line = _normalized(line, path, number)
                if line.strip() and not _COMMENT.match(line):
                    yield number, line
        except UnicodeError as error:
            raise LineError(
                path, number + 1, f"from here on the text is not {error.args[0]}; save it as UTF-8"
            ) from None


def read_rows(
    path: Path,
    width: int,
    delimiter: str | None,
    wanted_columns: Callable[[list[str]], list[int] | None] = lambda first_row: None,
) -> Iterator[tuple[int, list[str]]]:
    """Rows of `width` fields, with their line numbers.

    The first row shows the delimiter if none is given, and may be a header that has more columns.
    """
    first_row: list[str] = []
    columns = None
    for number, line in read_lines(path):
        if not line.strip(' \t,;|"'):
            continue  # A spreadsheet's empty row.
        delimiter = delimiter or _delimiter_of(line, width)
        fields = _split(line, delimiter)
        if not first_row:
            first_row, columns = fields, wanted_columns(fields)
        if columns and columns[-1] < len(fields) <= len(first_row):
            fields = [fields[column] for column in columns]
        elif columns:
            width = len(first_row)
        else:
            fields = list(itertools.dropwhile(operator.not_, fields))
        if len(fields) != width:
            raise LineError(
                path,
                number,
                f"expected {width} fields separated by {delimiter!r}, "
                f"found {len(fields)}: {_excerpt(line)}",
            )
        if not all(fields):
            raise LineError(
                path, number, f"field {fields.index('') + 1} is empty: {_excerpt(line)}"
            )
        yield number, fields


def joined(fields: list[str]) -> str:
    """A tab-separated line that `read_rows` reads back."""
    return "\t".join(
        '"' + field.replace('"', '""') + '"' if "\t" in field or field.startswith('"') else field
        for field in fields
    )


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    for mark, kind in _OTHER_KINDS.items():
        if start.startswith(mark):
            raise LineError(path, 1, f"this file is {kind}, not text; unpack or export it")
    return marked_encoding(start)


def _normalized(line: str, path: Path, number: int) -> str:
    undecoded = _UNDECODED.search(line)
    if undecoded:
        byte = ord(undecoded.group()) & 0xFF
        raise LineError(path, number, f"byte {byte:#04x} is not UTF-8; save the file as UTF-8")
    # Files that were joined have byte-order marks in the middle.
    return unicodedata.normalize("NFC", line.lstrip("\ufeff")).replace("\u00a0", " ")


def _delimiter_of(line: str, width: int) -> str:
    present = [each for each in _DELIMITERS if each in line.strip()] or ["\t"]
    if present == [" "] and "\t" in line:
        return "\t"
    # Only a line with no other delimiter is split at spaces, and one with a tab at nothing else.
    possible = present[:1] if present[0] in "\t " else [each for each in present if each != " "]
    return next((each for each in possible if len(_split(line, each)) == width), possible[0])


def _split(line: str, delimiter: str) -> list[str]:
    fields = _split_quoted(line, delimiter) if '"' in line else line.split(delimiter)
    if line.isascii():
        fields = [field.strip() for field in fields]
    else:
        fields = [_INVISIBLE.sub("", field) for field in fields]
    if delimiter == " ":
        return [field for field in fields if field]
    while fields and not fields[-1]:
        fields.pop()
    return fields


@functools.cache
def _field_pattern(delimiter: str) -> re.Pattern[str]:
    end = f"({re.escape(delimiter)}|$)"
    return re.compile(f' *"((?:[^"]|"")*)" *?{end}|(.*?){end}')


def _split_quoted(line: str, delimiter: str) -> list[str]:
    """Unlike `csv`, this keeps quotes that enclose only part of a name: `"Weird_Al"_Yankovic`."""
    fields = []
    for match in _field_pattern(delimiter).finditer(line):
        quoted, after_quoted, plain, after_plain = match.groups()
        fields.append(plain if quoted is None else quoted.replace('""', '"'))
        if not (after_quoted or after_plain):
            break
    return fields


def _excerpt(line: str) -> str:
    return repr(line if len(line) <= _LONGEST_QUOTE else line[:_LONGEST_QUOTE] + "...")
