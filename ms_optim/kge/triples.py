"""Reads a file of triples into ids."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ms_optim.kge.headers import is_triple_header, title_of
from ms_optim.kge.lines import Note, TextFile
from ms_optim.kge.numbering import Numbering
from ms_optim.kge.rows import Row, Rows

HEAD, RELATION, TAIL = range(3)

Syntax = Callable[[TextFile], Iterable[Row]]  # Gives each triple's head, relation and tail.


@dataclass(frozen=True)
class TripleFile:
    path: Path
    triples: np.ndarray  # (n, 3): head, relation, tail.
    first_line: int


def read_triples(
    path: Path, syntax: Syntax, entities: Numbering, relations: Numbering, note: Note
) -> TripleFile:
    ids, first_line = array("q"), 0
    with TextFile(path, note) as file:
        for number, (head, relation, tail) in syntax(file):
            first_line = first_line or number
            try:
                ids.extend((entities.id_of(head), relations.id_of(relation), entities.id_of(tail)))
            except ValueError as error:
                raise file.error(number, str(error)) from None
    return TripleFile(path, np.array(ids, np.int64).reshape(-1, 3), first_line)


def delimited(order: str, delimiter: str | None) -> Syntax:
    """`order`, such as "hrt", names the columns, unless the file has a header that does."""

    def rows(file: TextFile) -> Iterator[Row]:
        for number, row in Rows(file, 3, delimiter, order):
            if title_of(row[RELATION]) and is_triple_header(row):
                file.remark(number, "read as a triple, though it looks like another header")
            yield number, row

    return rows
