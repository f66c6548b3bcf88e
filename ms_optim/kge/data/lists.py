"""The lists of a query: files with one id or one name on a line."""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np

from ms_optim.kge.data.headers import is_map_header, title_of
from ms_optim.kge.data.lines import Note, TextFile, excerpt
from ms_optim.kge.data.numbering import Ids, Numbering, whole_number
from ms_optim.kge.data.rows import Splitter, is_comment, is_empty_row


def read_list(path: Path, numbering: Numbering, note: Note) -> np.ndarray:
    """A line that spells a known name is that name, whatever else it looks like."""
    ids: list[int] = []
    split = Splitter("\t").split
    with TextFile(path, note) as file:
        for number, line in file.lines:
            fields = [field for field in split(line) if field]
            try:
                ids.append(_id_on(line, fields, numbering))
            except ValueError as error:
                if is_comment(line) or is_empty_row(line):
                    file.remark(number, "skipped as a comment or an empty row")
                elif not ids and len(fields) == 1 and _is_title(fields[0]):
                    file.remark(number, f"read as a header: {excerpt(line)}")
                else:
                    has_name = isinstance(numbering, Ids) and whole_number(line.strip()) is None
                    advice = ". For names, add --raw_data" if has_name and len(fields) == 1 else ""
                    raise file.error(number, f"{error}{advice}") from None
    if not ids:
        raise ValueError(f"{path} lists no {numbering.kind}")
    return np.array(ids, np.int64)


def _id_on(line: str, fields: list[str], numbering: Numbering) -> int:
    if len(fields) == 1:
        for spelling in (line, line.strip()):
            with contextlib.suppress(ValueError):
                return numbering.id_of(spelling)
        return numbering.id_of(fields[0])
    raise ValueError(f"expected one {numbering.kind} on a line, found {excerpt(line)}")


def _is_title(field: str) -> bool:
    """Tell whether a field is a column's title. One letter is as likely a mistyped name."""
    return is_map_header(field) or (len(field) > 1 and title_of(field) is not None)
