"""Splits one line into fields, and joins fields into a line."""

from __future__ import annotations

import csv
import re

LONGEST_LINE = 2**20

# Decoded text holds no lone surrogate, so these two collide with nothing.
_ESCAPE, _STAND_IN = "\ud800", "\ud801"
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\ufeff\u200b"


class Splitter:
    """Quotes count only around a whole field, so `"Weird_Al"_Yankovic` keeps its own."""

    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter
        # `csv` takes one character, and none that means something else to it.
        self._mark = delimiter if len(delimiter) == 1 and delimiter not in '"\r\n' else _STAND_IN
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
        self._dialect = csv.reader((), delimiter=self._mark, escapechar=_ESCAPE).dialect
        other, padding = f"[^{re.escape(self._mark)}]", "" if delimiter == " " else " *"
        self._quotes = re.compile(
            f'(?<!{other}){padding}("[^"]*(?:""[^"]*)*"){padding}(?!{other})|"'
        )

    def split(self, line: str) -> list[str]:
        """The fields, trimmed. Spaces in a row are one delimiter."""
        line = line.replace(self.delimiter, self._mark)
        if '"' in line:
            line = self._quotes.sub(lambda found: found[1] or _ESCAPE + '"', line)
        fields = next(csv.reader((line,), self._dialect))
        if self._mark == _STAND_IN:
            fields = [field.replace(_STAND_IN, self.delimiter) for field in fields]
        if line.isascii():
            fields = [field.strip() for field in fields]
        else:
            fields = [field.strip(_BLANKS) for field in fields]
        return [field for field in fields if field] if self.delimiter == " " else fields


def joined(fields: list[str]) -> str:
    """A tab-separated line that `Splitter` reads back. `csv` would quote a name like `12"` too."""
    return "\t".join(
        '"' + field.replace('"', '""') + '"' if "\t" in field or field.startswith('"') else field
        for field in fields
    )
