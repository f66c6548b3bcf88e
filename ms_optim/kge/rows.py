"""The rows of a delimited file, however an editor or a spreadsheet saved it."""

from __future__ import annotations

import itertools
import operator
import re
import unicodedata
from collections.abc import Iterator

from ms_optim.kge.fields import LONGEST_LINE, Splitter
from ms_optim.kge.headers import is_triple_header, triple_columns, weight_column
from ms_optim.kge.lines import Line, TextFile, excerpt

Row = tuple[int, list[str]]

_DELIMITERS = ("\t", ",", ";", "|", " ")
_SAMPLED_LINES = 200
_COMMENT = re.compile(r"#+(\s|$)|sep=.$")
_PILE_OF_MARKS = re.compile(r"(?<![^\w\0-\x7f])[^\w\0-\x7f]{1000}")
_CLOSING_DOT = re.compile(r"(?<=[\s>])\.$")


def is_comment(line: str) -> bool:
    return _COMMENT.match(line) is not None


def is_empty_row(line: str) -> bool:
    """As a spreadsheet saves one."""
    return not line.strip(' \t,;|"')


def tidy_lines(file: TextFile) -> Iterator[Line]:
    """With one spelling for names that look the same."""
    for number, line in file.lines:
        if len(line) > LONGEST_LINE:
            raise file.error(
                number,
                f"expected one row on a line, found {len(line):,} characters: {excerpt(line)}",
            )
        if not line.isascii():
            line = line.replace("\u00a0", " ")
            if not unicodedata.is_normalized("NFC", line):
                if _PILE_OF_MARKS.search(line):  # Sorting them would take quadratic time.
                    raise file.error(number, "a thousand accents or symbols in a row are no name")
                line = unicodedata.normalize("NFC", line)
        yield number, line


class Rows:
    """Rows of `width` fields, with their line numbers.

    With an `order`, such as "htr", they are triples, and come as head, relation and tail, and
    then the weight if `width` is 4. A header may give another order, and more columns.
    """

    def __init__(
        self, file: TextFile, width: int, delimiter: str | None, order: str | None = None
    ) -> None:
        self._file, self._width, self._are_triples = file, width, order is not None
        self._columns = [*map(order.index, "hrt"), *range(3, width)] if order else [*range(width)]
        lines, ahead = itertools.tee(tidy_lines(file))
        self._lines = lines
        rows = (each for each in ahead if not _is_skipped(each[1]))
        sample = list(itertools.islice(rows, _SAMPLED_LINES))
        self._splitter = Splitter(delimiter) if delimiter else self._best_splitter(sample)
        self._header = self._header_of(sample, self._splitter)
        if self._header:
            self._follow_header(sample.pop(0)[0])
        self._dotted = self._are_triples and all(_CLOSING_DOT.search(x.rstrip()) for _, x in sample)

    def __iter__(self) -> Iterator[Row]:
        file, split, header, columns = self._file, self._splitter.split, self._header, self._columns
        titles = [header[column] for column in columns] if header else None
        for number, line in self._lines:
            fields = split(line)
            if _is_skipped(line):
                self._report_skipped(number, fields)
                continue
            row = self._row(number, line, fields)
            if row == titles:
                file.remark(number, f"read as a header: {', '.join(titles)}")
                continue
            if '"' in line or self._splitter.delimiter != "\t":
                self._report_odd_names(number, line, row)
            if self._are_triples and line.rstrip().endswith("."):
                self._handle_closing_dot(number, row)
            yield number, row

    def _header_of(self, sample: list[Line], splitter: Splitter) -> list[str]:
        first = splitter.split(sample[0][1]) if sample and self._are_triples else []
        return _without_empty_end(first) if is_triple_header(first) else []

    def _follow_header(self, number: int) -> None:
        try:
            self._columns = triple_columns(self._header)
            if self._width > len(self._columns):
                self._columns.append(weight_column(self._header, self._columns))
        except ValueError as error:
            raise self._file.error(number, str(error)) from None

    def _best_splitter(self, sample: list[Line]) -> Splitter:
        """The one that makes rows of the most lines. A tab is too rare in a name to be doubted."""
        if not sample or "\t" in sample[0][1].strip():
            return Splitter("\t")
        number, first = sample[0]
        present = [each for each in _DELIMITERS if any(each in line for _, line in sample)]
        if " " in present and _has_cells(sample):
            present.remove(" ")
        fits = {each: self._fits(sample, Splitter(each)) for each in present or ["\t"]}
        best = max(fits, key=lambda each: (sum(fits[each]), fits[each][0], each in first))
        # In `a, b, c` the spaces are padding, and offer no other reading.
        everywhere = [
            x for x in fits if all(x in line.replace(f"{best} ", "") for _, line in sample)
        ]
        for rival in everywhere:
            if rival != best and all(fits[best]) and (all(fits[rival]) or best == " "):
                self._file.remark(
                    number,
                    f"split at {best!r}, though the rows also hold {rival!r}; --delimiter decides",
                )
        return Splitter(best)

    def _fits(self, sample: list[Line], splitter: Splitter) -> list[bool]:
        header = self._header_of(sample, splitter)
        rows = (_without_empty_end(splitter.split(line)) for _, line in sample)
        if header:
            return [self._width <= len(row) <= len(header) for row in rows]
        return [len(_without_indent(row)) == self._width for row in rows]

    def _row(self, number: int, line: str, fields: list[str]) -> list[str]:
        file, header, columns = self._file, self._header, self._columns
        written, fields = len(fields), _without_empty_end(fields)
        if header:
            fits = max(columns) < len(fields) <= len(header)
            if fits and written < len(header):
                file.remark(number, "fewer fields than the header; taken to lack the last ones")
        else:
            if fields[:1] == [""]:
                fields = _without_indent(fields)
                file.remark(number, "the first field is empty; taken for an indent, and skipped")
            fits = len(fields) == self._width
        if not fits:
            raise file.error(
                number,
                f"expected {len(header) or self._width} fields separated by "
                f"{self._splitter.delimiter!r}, found {len(fields)}: {excerpt(line)}"
                f"{self._advice(line, fields)}",
            )
        row = [fields[column] for column in columns]
        if not all(row):
            raise file.error(
                number, f"field {columns[row.index('')] + 1} is empty: {excerpt(line)}"
            )
        return row

    def _advice(self, line: str, fields: list[str]) -> str:
        if line.strip().isdecimal():
            return ". For files that start with their count, use --format openke"
        if self._are_triples and _CLOSING_DOT.search(line.rstrip()):
            return ". For N-Triples, use --format ntriples"
        if self._are_triples and not self._header and (len(fields), self._width) == (4, 3):
            return (
                ". Weights need --has_edge_importance. "
                "More columns need a header that has head, relation and tail"
            )
        if self._are_triples and self._width == 4 and len(fields) == 3:
            return ". With --has_edge_importance every triple of every file needs a weight"
        if self._are_triples and not self._header and len(fields) > self._width:
            return ". More columns need a header that has head, relation and tail"
        return ""

    def _report_skipped(self, number: int, fields: list[str]) -> None:
        filled = len(fields) - fields.count("")
        if self._width <= filled <= max(self._width, len(self._header)):
            self._file.remark(
                number,
                "skipped as a comment or an empty row, though it has the fields of a row; "
                "if it is one, put its names in double quotes",
            )

    def _report_odd_names(self, number: int, line: str, row: list[str]) -> None:
        if '"' not in line:
            if "\t" in line and any("\t" in name for name in row):
                self._file.remark(number, "a tab is read as part of a name, not as a delimiter")
        elif line.count('"') % 2 and any(x.startswith('"') and x.count('"') % 2 for x in row):
            self._file.remark(number, "a quote is never closed, and is read as part of the name")
        elif self._splitter.delimiter == " " and '""' in line.split():
            self._file.remark(number, "an empty field is skipped")

    def _handle_closing_dot(self, number: int, row: list[str]) -> None:
        last = self._columns.index(max(self._columns))
        if not _CLOSING_DOT.search(row[last]):
            return
        if self._dotted:
            row[last] = row[last][:-1].rstrip()
            self._file.remark(number, "the closing dot is left out, as in N-Triples")
        else:
            self._file.remark(number, "the closing dot is read as part of the name")


def _is_skipped(line: str) -> bool:
    return is_comment(line) or is_empty_row(line)


def _has_cells(sample: list[Line]) -> bool:
    """Whether the spaces stand beside another delimiter, as in the short row `New York, USA`."""
    first = sample[0][1]
    if "\t" in first and not any(mark in first for mark in ",;|"):
        return True
    return any(all(f"{x} " in line or f" {x}" in line for _, line in sample) for x in ",;|")


def _without_indent(fields: list[str]) -> list[str]:
    return list(itertools.dropwhile(operator.not_, fields))


def _without_empty_end(fields: list[str]) -> list[str]:
    while fields and not fields[-1]:
        fields.pop()
    return fields
