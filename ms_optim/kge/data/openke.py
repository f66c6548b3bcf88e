"""OpenKE's files, each of which starts with the count of its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ms_optim.kge.data.lines import Note, TextFile, excerpt
from ms_optim.kge.data.numbering import Ids, names_by_id, stated_count
from ms_optim.kge.data.rows import Row, read_rows

_MAP_LAYOUT = "a name and then an id"


def read_map(path: Path, kind: str, note: Note) -> Ids:
    with TextFile(path, note) as file:
        names = names_by_id(file, _counted(file, _ids_and_names), _MAP_LAYOUT)
    return Ids(kind, path, len(names), names)


def read_statements(file: TextFile) -> Iterator[Row]:
    return _counted(file, lambda rest: read_rows(rest, 3, None, "htr"))


def _ids_and_names(file: TextFile) -> Iterator[Row]:
    """The format has no quoting and no comments: all that comes before the id is the name."""
    for number, line in file.lines:
        fields = line.strip().rsplit(maxsplit=1)
        if len(fields) != 2:
            raise file.error(number, f"expected {_MAP_LAYOUT}, found {excerpt(line)}")
        yield number, fields[::-1]


def _counted(file: TextFile, read: Callable[[TextFile], Iterable[Row]]) -> Iterator[Row]:
    number, stated = stated_count(file)
    found = 0
    for row in read(file):
        found += 1
        yield row
    if found != stated:
        raise file.error(number, f"the count is {stated}, but {found} rows follow")
