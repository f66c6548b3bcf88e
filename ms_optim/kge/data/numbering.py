"""The ids of entities and relations, and the maps that list them."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ms_optim.kge.data.headers import is_id_title, is_map_header
from ms_optim.kge.data.lines import Note, TextFile, excerpt
from ms_optim.kge.data.rows import (
    Row,
    is_comment,
    is_empty_row,
    one_spelling,
    read_rows,
    tidy_lines,
)

_WHOLE_NUMBER = re.compile(r"0*(\d{1,18})(?:\.0*)?", re.ASCII)


class Names:
    """Turns a name into an id. Unless `listed_in` fixes them, new names get the next ids."""

    def __init__(self, kind: str, listed_in: Path | None = None, names: Iterable[str] = ()) -> None:
        self.kind, self.listed_in = kind, listed_in
        self._ids = {name: index for index, name in enumerate(names)}

    def __len__(self) -> int:
        return len(self._ids)

    def names(self) -> list[str]:
        return list(self._ids)

    def id_of(self, field: str) -> int:
        if self.listed_in is None:
            return self._ids.setdefault(field, len(self._ids))
        found = self.find(field)
        if found is None:
            raise ValueError(f"{self.kind} {excerpt(field)} is not in {self.listed_in}")
        return found

    def find(self, name: str) -> int | None:
        """Return the id of that very name, or else of the only one that looks the same."""
        if name in self._ids:
            return self._ids[name]
        return self._by_look.get(one_spelling(name))

    @functools.cached_property
    def _by_look(self) -> dict[str, int | None]:
        ids: dict[str, int | None] = {}
        for look, index in zip(map(one_spelling, self._ids), self._ids.values()):
            ids[look] = None if look in ids else index
        return ids


class Ids:
    """Checks the ids of files that hold no names."""

    def __init__(
        self, kind: str, listed_in: Path, count: int, names: list[str] | None = None
    ) -> None:
        self.kind, self.listed_in, self._count, self._names = kind, listed_in, count, names

    def __len__(self) -> int:
        return self._count

    def names(self) -> list[str] | None:
        return self._names

    def id_of(self, field: str) -> int:
        number = whole_number(field)
        if number is None or number >= self._count:
            raise ValueError(
                f"{self.kind} id {excerpt(field)} is not an integer from 0 to {self._count - 1} "
                f"({self.listed_in} lists {self._count})"
            )
        return number


Numbering = Names | Ids


def whole_number(field: str) -> int | None:
    match = _WHOLE_NUMBER.fullmatch(field)
    return int(match.group(1)) if match else None


def read_dictionary(path: Path, kind: str, delimiter: str | None, note: Note) -> Names:
    """Read lines of an id and a name, in either order."""
    with TextFile(path, note) as file:
        rows = list(read_rows(file, 2, delimiter))
        titles: list[str] = []
        while rows and is_map_header(" ".join(rows[0][1])):
            number, titles = rows.pop(0)
            file.remark(number, f"read as a header: {', '.join(titles)}")
        if _has_ids_last(file, rows, titles):
            turned = ((number, fields[::-1]) for number, fields in rows)
            return Names(kind, path, names_by_id(file, turned, "a name and then an id"))
        return Names(kind, path, names_by_id(file, rows, "an id and then a name"))


def _has_ids_last(file: TextFile, rows: Sequence[Row], titles: list[str]) -> bool:
    """Tell which column has the ids. Names may be numbers too, as WordNet's are."""
    in_order = list(range(len(rows)))
    first, last = ([whole_number(fields[column]) for _, fields in rows] for column in (0, 1))
    in_first, in_last = (len(set(in_order).intersection(column)) for column in (first, last))
    if not in_first == in_last == len(rows):
        return in_last > in_first
    if len(set(map(is_id_title, titles))) == 2:
        return is_id_title(titles[1])
    if last == in_order != first:
        raise file.error(
            rows[0][0], "either column could be the ids; add a header such as name, id"
        )
    return False


def names_by_id(file: TextFile, rows: Iterable[Row], layout: str) -> list[str]:
    """List names by id, from `rows` of an id and a name. `layout` says how the file has them."""
    ids: dict[str, int] = {}
    lines: dict[int, int] = {}
    for number, (field, name) in rows:
        index = whole_number(field)
        if index is None:
            raise file.error(number, f"expected {layout}, found id {excerpt(field)}")
        if index in lines:
            raise file.error(number, f"id {index} is already on line {lines[index]}")
        if name in ids:
            raise file.error(number, f"{excerpt(name)} is already on line {lines[ids[name]]}")
        ids[name], lines[index] = index, number
    if lines and max(lines) >= len(lines):
        raise file.error(
            lines[max(lines)],
            f"id {max(lines)} is out of range: {len(lines)} names need ids 0 to {len(lines) - 1}",
        )
    return sorted(ids, key=ids.__getitem__)


def count_lines(path: Path, kind: str, note: Note) -> Ids:
    """A map of which only the length matters."""
    with TextFile(path, note) as file:
        lines = _uncommented(file)
        number, first = next(lines, (0, ""))
        others = bare_ids = with_digits = 0
        for _, line in lines:
            others += 1
            bare_ids += line.strip().isdecimal()
            with_digits += line.strip()[:1].isdecimal() or line.strip()[-1:].isdecimal()
        stated = whole_number(first.strip(" \t,;"))
        if is_map_header(first):
            file.remark(number, f"read as a header, and not counted: {excerpt(first)}")
        elif stated == others > bare_ids:
            file.remark(number, "read as the count of the lines that follow, and not as a name")
        else:
            is_odd_number = stated is not None and bare_ids == 0
            is_odd_text = with_digits == others and not any(map(str.isdecimal, first))
            if others and (is_odd_number or is_odd_text):
                file.remark(number, f"counted as a name, though unlike the rest: {excerpt(first)}")
            return Ids(kind, path, others + bool(first))
        return Ids(kind, path, others)


def read_stated_count(path: Path, kind: str, note: Note) -> Ids:
    """A map that gives its length on its first line, as Freebase's do."""
    with TextFile(path, note) as file:
        return Ids(kind, path, stated_count(file)[1])


def stated_count(file: TextFile) -> tuple[int, int]:
    """Takes the first line, and gives its number and the count on it."""
    number, line = next((each for each in file.lines if not is_comment(each[1])), (1, ""))
    count = whole_number(line.strip())
    if count is None:
        raise file.error(number, f"expected the number of lines that follow, found {excerpt(line)}")
    return number, count


def _uncommented(file: TextFile) -> Iterator[tuple[int, str]]:
    for number, line in tidy_lines(file):
        if is_comment(line):
            file.remark(number, "read as a comment, and not counted")
        elif line.strip():
            if is_empty_row(line):
                file.remark(number, "counted as a name, though it looks like an empty row")
            yield number, line
