"""The rows of a delimited file. `csv` splits them, and the first row says how."""

from __future__ import annotations

import csv
import itertools
import re
import unicodedata
from collections.abc import Iterator

from ms_optim.kge.data.headers import (
    is_triple_header,
    is_vague_header,
    role_of,
    triple_columns,
    weight_column,
)
from ms_optim.kge.data.lines import LONGEST_LINE, Line, TextFile, excerpt

Row = tuple[int, list[str]]

_MARKS = (",", ";", "|")
_PADDED_MARK = re.compile(r"[,;|] | [,;|]")
_COMMENT = re.compile(r"#+(\s|$)|sep=.$")
_PILE_OF_MARKS = re.compile(r"(?<![^\w\0-\x7f])[^\w\0-\x7f]{1000}")
_CLOSING_DOT = re.compile(r"(?<=[\s>])\.$")
# Decoded text holds no lone surrogate, so these two collide with nothing.
_ESCAPE, _STAND_IN = "\ud800", "\ud801"
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff\u200b"


class Splitter:
    """Splits lines with `csv`. Quotes count only around a whole field: `"Weird_Al"_Yankovic` keeps
    its own.
    """

    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter
        # `csv` takes one character, and none that means something else to it.
        self._mark = delimiter if len(delimiter) == 1 and delimiter not in '"\r\n' else _STAND_IN
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        self._waiting: list[str] = []
        self._reader = csv.reader(
            iter(self._waiting.pop, None),
            delimiter=self._mark,
            escapechar=_ESCAPE,
            skipinitialspace=delimiter == " ",
        )
        other, padding = f"[^{re.escape(self._mark)}]", "" if delimiter == " " else " *"
        self._quotes = re.compile(
            f'(?<!{other}){padding}("[^"]*(?:""[^"]*)*"){padding}(?!{other})|"'
        )

    def split(self, line: str) -> list[str]:
        """Return the fields, trimmed. Spaces in a row are one delimiter."""
        line = (line.strip() if self.delimiter == " " else line).replace(self.delimiter, self._mark)
        if '"' in line:
            line = self._quotes.sub(lambda found: found[1] or _ESCAPE + '"', line)
        self._waiting.append(line)
        fields = [each.strip(_BLANKS) for each in next(self._reader)]
        if self._mark == _STAND_IN:
            return [each.replace(_STAND_IN, self.delimiter) for each in fields]
        return fields


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def as_field(name: str) -> str:
    """Spell a name for a tab-separated line that `Splitter` reads. `csv` would quote `12"` too."""
    return quoted(name) if "\t" in name or name.startswith('"') else name


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def is_empty_row(line: str) -> bool:
    """Tell whether a line is an empty row, as a spreadsheet saves one."""
    return not line.strip(' \t,;|"')


def one_spelling(text: str) -> str:
    """Spell alike the names that look the same."""
    text = text.replace("\u00a0", " ")
    if unicodedata.is_normalized("NFC", text):
        return text
    if _PILE_OF_MARKS.search(text):  # Sorting them would take quadratic time.
        raise ValueError("a thousand accents or symbols in a row are no name")
    return unicodedata.normalize("NFC", text)


def tidy_lines(file: TextFile) -> Iterator[Line]:
    """Yield the lines, with one spelling for names that look the same."""
    for number, line in file.lines:
        try:
            tidy = line if line.isascii() else one_spelling(line)
        except ValueError as error:
            raise file.error(number, str(error)) from None
        yield number, tidy


def read_rows(
    file: TextFile, width: int, delimiter: str | None, order: str | None = None
) -> Iterator[Row]:
    """Yield rows of `width` fields, with their line numbers.

    With an `order`, such as "htr", they are triples, and come as head, relation and tail, and
    then the weight if `width` is 4. A header may give another order, and more columns.
    """
    lines = _without_comments(file, width)
    if (first := next(lines, None)) is None:
        return
    layout = _Layout(file, first, width, delimiter, order)
    file.has_header = layout.titles is not None
    for number, line in itertools.chain([first], lines):
        row = layout.row(number, line)
        if row == layout.titles:
            file.remark(number, f"read as a header: {', '.join(row)}")
            continue
        is_suspect = number == first[0] or role_of(row[1])
        if order and is_suspect and '"' not in line:
            _refuse_header(file, number, row[:3])
        yield number, row


def _refuse_header(file: TextFile, number: int, row: list[str]) -> None:
    if not any(len(field) > 1 and role_of(field) == "relation" for field in row):
        return  # `e1 r e2` is a likelier triple than a header.
    if is_triple_header(row):
        raise file.error(
            number, "this looks like another header; if it is a triple, put a name in quotes"
        )
    if is_vague_header(row):
        raise file.error(
            number,
            "this looks like a header, but does not say which column is the head. Title them "
            "head, relation and tail; if it is a triple, put a name in quotes",
        )


def _without_comments(file: TextFile, width: int) -> Iterator[Line]:
    for number, line in tidy_lines(file):
        if not (is_comment(line) or is_empty_row(line)):
            yield number, line
        elif any(sum(map(bool, line.split(each))) == width for each in ("\t", *_MARKS, " ")):
            file.remark(
                number,
                "skipped as a comment or an empty row, though it has the fields of a row; "
                "if it is one, put its names in double quotes",
            )


class _Layout:
    """What the first row says of all: the delimiter, the columns, an indent and a closing dot."""

    def __init__(
        self, file: TextFile, first: Line, width: int, delimiter: str | None, order: str | None
    ) -> None:
        self._file, self._width, self._are_triples = file, width, order is not None
        self._first, line = first
        self._splitter = Splitter(delimiter or self._delimiter_of(line))
        self._is_delimiter_given = delimiter is not None
        fields = self._splitter.split(line)
        self._written = len(fields)
        self._count = len(_without_empty_end(fields))
        self._is_dotted: bool | None = None  # The first row below any header says.
        self.titles: list[str] | None = None
        if order and is_triple_header(fields):
            self._indent, self._columns = 0, self._titled_columns(fields[: self._count])
            self.titles = [fields[column] for column in self._columns]
        else:
            self._indent = _indent_of(fields)
            columns = [*map(order.index, "hrt"), *range(3, width)] if order else range(width)
            self._columns = [self._indent + column for column in columns]
            self._count = self._indent + width

    def _delimiter_of(self, line: str) -> str:
        if "\t" in line.strip():  # A tab is too rare in a name to be doubted.
            return "\t"
        fitting = [each for each in _MARKS if self._fits(Splitter(each).split(line))]
        if len(fitting) > 1:
            raise self._file.error(
                self._first,
                f"both {fitting[0]!r} and {fitting[1]!r} could separate the fields; "
                f"give --delimiter: {excerpt(line)}",
            )
        if fitting or (not _PADDED_MARK.search(line) and self._fits(Splitter(" ").split(line))):
            return fitting[0] if fitting else " "
        return next((each for each in (*_MARKS, " ") if each in line.strip()), "\t")

    def _fits(self, fields: list[str]) -> bool:
        is_header = self._are_triples and is_triple_header(fields)
        return is_header or len(_without_empty_end(fields)) - _indent_of(fields) == self._width

    def _titled_columns(self, header: list[str]) -> list[int]:
        try:
            columns = triple_columns(header)
            return [*columns, weight_column(header, columns)] if self._width > 3 else columns
        except ValueError as error:
            raise self._file.error(self._first, str(error)) from None

    def row(self, number: int, line: str) -> list[str]:
        fields = self._splitter.split(line)
        if len(fields) != self._count or self._indent:
            self._check_count(number, line, fields)
        row = [fields[column] for column in self._columns]
        if not all(row):
            empty = self._columns[row.index("")] + 1
            raise self._file.error(number, f"field {empty} is empty: {excerpt(line)}")
        if '"' in line or "\t" in line:
            self._check_names(number, line, row)
        if self._are_triples and row != self.titles:
            self._drop_closing_dot(number, row)
        return row

    def _check_count(self, number: int, line: str, fields: list[str]) -> None:
        # Under further columns, even an empty field too many may come from a delimiter in a name.
        has_further = self._count > self._width and not self._indent
        found = len(_without_empty_end(fields))
        if has_further and not self._count <= len(fields) <= self._written:
            found = len(fields)
        elif (has_further and found <= self._count) or (
            found == self._count and not any(fields[: self._indent])
        ):
            return
        elif not any(fields[: self._indent]):
            found -= self._indent
        elif found == self._width:
            raise self._file.error(number, f"it is not indented as line {self._first} is")
        source = (
            ""
            if self._is_delimiter_given or number == self._first
            else f", as line {self._first} has"
        )
        raise self._file.error(
            number,
            f"expected {self._count - self._indent} fields separated by "
            f"{self._splitter.delimiter!r}{source}, found {found}: {excerpt(line)}"
            f"{self._advice(line, found)}",
        )

    def _advice(self, line: str, found: int) -> str:
        if line.strip().isdecimal():
            return ". For files that start with their count, use --format openke"
        if self._are_triples and _CLOSING_DOT.search(line.rstrip()):
            return ". For N-Triples, use --format ntriples"
        if self._are_triples and (self._width, found) == (4, 3):
            return ". With --has_edge_importance every triple of every file needs a weight"
        if self._are_triples and not self.titles and found > self._width:
            weights = ". Weights need --has_edge_importance" if found == 4 else ""
            return f"{weights}. More columns need a header that has head, relation and tail"
        if "\t" in line.strip() and self._splitter.delimiter != "\t":
            return f". If line {self._first} is a title, delete it or start it with '# '"
        return ""

    def _check_names(self, number: int, line: str, row: list[str]) -> None:
        if '"' not in line:
            if self._splitter.delimiter != "\t" and any("\t" in name for name in row):
                raise self._file.error(
                    number,
                    f"a name holds a tab, in a file separated by {self._splitter.delimiter!r}; "
                    "use one delimiter, or put that name in quotes",
                )
        elif line.count('"') % 2 and any(x.startswith('"') and x.count('"') % 2 for x in row):
            raise self._file.error(
                number,
                "a quote is never closed; a row must be one line, and a quote that starts a name "
                'is written as in """Name"',
            )

    def _drop_closing_dot(self, number: int, row: list[str]) -> None:
        last = self._columns.index(max(self._columns))
        is_dotted = row[last].endswith(".") and _CLOSING_DOT.search(row[last]) is not None
        if self._is_dotted is None:
            self._is_dotted = is_dotted
        if is_dotted != self._is_dotted:
            raise self._file.error(
                number,
                "some rows end in ' .', as in N-Triples, and others do not; "
                "end all or none that way",
            )
        if is_dotted:
            row[last] = row[last][:-1].rstrip()
            self._file.remark(number, "the closing dot is left out, as in N-Triples")


def _indent_of(fields: list[str]) -> int:
    return next((index for index, field in enumerate(fields) if field), 0)


def _without_empty_end(fields: list[str]) -> list[str]:
    return fields[: len(fields) - _indent_of(fields[::-1])]
