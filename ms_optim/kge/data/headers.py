"""Recognises the titles that people give to the columns of triples and of maps."""

from __future__ import annotations

import functools
import re

_WORDS = {
    "head": "h s head subject subj sub lhs e1 entity1 node1",
    "relation": "r p relation relations relationship rel predicate pred",
    "tail": "t o tail object obj rhs e2 entity2 node2",
}
# These also title the extra columns of a file: `head relation tail label source`.
_LOOSE_WORDS = {
    "head": "source src from start",
    "relation": "property edge label type",
    "tail": "target tgt destination dst dest to end",
}
_TITLES = {
    word + kind + aspect: (role, frozenset(doubt for doubt in (loose, kind + aspect) if doubt))
    for loose, table in (("", _WORDS), ("loose", _LOOSE_WORDS))
    for role, words in table.items()
    for word in words.split()
    for kind in ("", "entity", "node")
    for aspect in ("", "id", "name", "type", "label", "index")
}
_WEIGHT_TITLES = ("w", "weight", "weights", "edgeweight", "importance", "edgeimportance")
_PUNCTUATION = re.compile(r"[\W_]+")
_MAP_HEADER = re.compile(r"(\W*(id|index|name|label|entity|entities|relations?)_?)+\W*", re.I)


def is_map_header(line: str) -> bool:
    return _MAP_HEADER.fullmatch(line) is not None


def is_triple_header(fields: list[str]) -> bool:
    return len({title[0] for title in map(title_of, fields) if title}) == len(_WORDS)


def triple_columns(header: list[str]) -> list[int]:
    """Find the head, the relation and the tail. Of two titles for one, the plainer wins."""
    columns = []
    for role in _WORDS:
        doubts = {
            column: title[1]
            for column, title in enumerate(map(title_of, header))
            if title and title[0] == role
        }
        best, *others = sorted(doubts, key=lambda column: len(doubts[column]))
        for other in others:
            if not doubts[best] < doubts[other]:
                raise ValueError(
                    f"both {header[best]!r} and {header[other]!r} could be the {role}; "
                    f"title one of them {role!r}"
                )
        columns.append(best)
    return columns


def weight_column(header: list[str], taken: list[int]) -> int:
    """The only other column, or else the one whose title says so."""
    others = [column for column in range(len(header)) if column not in taken]
    if len(others) > 1:
        others = [x for x in others if _PUNCTUATION.sub("", header[x].lower()) in _WEIGHT_TITLES]
    if len(others) != 1:
        raise ValueError("--has_edge_importance needs one column that is titled 'weight'")
    return others[0]


@functools.lru_cache(maxsize=4096)
def title_of(field: str) -> tuple[str, frozenset[str]] | None:
    """The role that it names, and the reasons to doubt that."""
    return _TITLES.get(_PUNCTUATION.sub("", field.lower()))
