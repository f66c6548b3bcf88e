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
_EITHER_END = re.compile(r"(entity|entities|ent|node|concept)(id|name|[ab12])?")
_WEIGHT_TITLES = ("w", "weight", "weights", "edgeweight", "importance", "edgeimportance")
_PUNCTUATION = re.compile(r"[\W_]+")
_MAP_HEADER = re.compile(r"(\W*(id|index|name|label|entity|entities|relations?)_?)+\W*", re.I)


def is_map_header(line: str) -> bool:
    return _MAP_HEADER.fullmatch(line) is not None


def is_triple_header(fields: list[str]) -> bool:
    return set(map(role_of, fields)) >= _WORDS.keys()


def is_vague_header(fields: list[str]) -> bool:
    """Tell whether all are titles, of which some fit either end: `entity relation entity`."""
    roles = list(filter(None, map(role_of, fields)))
    ends = [x for x in fields if not title_of(x) and _EITHER_END.fullmatch(_folded(x))]
    return roles.count("relation") == 1 and bool(ends) and len(roles) + len(ends) == len(fields)


def is_id_title(field: str) -> bool:
    return _folded(field).endswith(("id", "index"))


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
        others = [x for x in others if _folded(header[x]) in _WEIGHT_TITLES]
    if len(others) != 1:
        raise ValueError("--has_edge_importance needs one column that is titled 'weight'")
    return others[0]


def role_of(field: str) -> str | None:
    """Return "head", "relation" or "tail", if the field is a title of that column."""
    title = title_of(field)
    return title[0] if title else None


@functools.lru_cache(maxsize=4096)
def title_of(field: str) -> tuple[str, frozenset[str]] | None:
    """The role that it names, and the reasons to doubt that."""
    return _TITLES.get(_folded(field))


def _folded(field: str) -> str:
    return _PUNCTUATION.sub("", field.lower())
