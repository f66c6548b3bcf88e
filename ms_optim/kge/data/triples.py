"""Reads a file of triples into ids."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ms_optim.kge.data.lines import Note, TextFile, excerpt
from ms_optim.kge.data.numbering import Numbering
from ms_optim.kge.data.rows import Row, read_rows

HEAD, RELATION, TAIL = range(3)

Syntax = Callable[[TextFile], Iterable[Row]]  # Gives each head, relation, tail and any weight.

_NUMBER = re.compile(r"\+?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_LIGHTEST, _HEAVIEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class TripleFile:
    path: Path
    triples: np.ndarray  # (n, 3): head, relation, tail.
    first_line: int
    importance: np.ndarray | None
    has_header: bool


def read_triples(
    path: Path, syntax: Syntax, entities: Numbering, relations: Numbering, note: Note
) -> TripleFile:
    ids, weights, first_line = array("q"), array("f"), 0
    with TextFile(path, note) as file:
        for number, (head, relation, tail, *weight) in syntax(file):
            first_line = first_line or number
            try:
                ids.extend((entities.id_of(head), relations.id_of(relation), entities.id_of(tail)))
                if weight:
                    weights.append(_weight(*weight))
            except ValueError as error:
                raise file.error(number, str(error)) from None
    importance = np.array(weights, np.float32) if weights else None
    triples = np.array(ids, np.int64).reshape(-1, 3)
    return TripleFile(path, triples, first_line, importance, file.has_header)


def _weight(field: str) -> float:
    if _NUMBER.fullmatch(field) and _LIGHTEST <= float(field) <= _HEAVIEST:
        return float(field)
    advice = "; write it with a decimal point, and no comma" if "," in field else ""
    raise ValueError(f"a weight must be a float32 above 0, found {excerpt(field)}{advice}")


def delimited(order: str, delimiter: str | None, weighted: bool = False) -> Syntax:
    """Return the syntax whose columns `order` names, as in "hrt", unless a header does."""
    return lambda file: read_rows(file, 3 + weighted, delimiter, order)
