"""W3C N-Triples."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ms_optim.kge.data.lines import TextFile, excerpt
from ms_optim.kge.data.rows import Row

_ESCAPE = r"\\(?:u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8})"
_PLAIN = r'[^\0- <>"{}|^`\\]'
_IRI = f"<(?!>){_PLAIN}*(?:{_ESCAPE}{_PLAIN}*)*>"
_NODE = rf'{_IRI}|_:[^\s<>"#]*[^\s<>"#.]'
_LITERAL = rf'"[^"\\]*(?:\\.[^"\\]*)*"(?:\s*\^\^\s*{_IRI}|\s*@[A-Za-z]+(?:-[A-Za-z0-9]+)*)?'
_TRIPLE = re.compile(rf"\s*({_NODE})\s*({_IRI})\s*(?:({_NODE})|{_LITERAL})\s*\.\s*(?:#.*)?")


def read_statements(file: TextFile) -> Iterator[Row]:
    """The names are IRIs without their brackets, and blank nodes' labels such as `_:b0`."""
    for number, line in file.lines:
        if line.lstrip().startswith("#"):
            continue
        triple = _TRIPLE.fullmatch(line)
        if triple is None:
            raise file.error(
                number, f"expected N-Triples' `<subject> <predicate> <object> .`: {excerpt(line)}"
            )
        if triple[3] is None:
            file.remark(number, "left out, as the object is a literal")
            continue
        try:
            names = [_name(term) for term in triple.groups()]
        except (ValueError, OverflowError):
            raise file.error(
                number, f"an escape stands for no character of an IRI: {excerpt(line)}"
            ) from None
        yield number, names


def _name(term: str) -> str:
    if not term.startswith("<"):
        return term
    name = term[1:-1]
    if "\\" in name:
        name = re.sub(_ESCAPE, lambda found: chr(int(found[0][2:], 16)), name)
        name = name.encode("utf-16", "surrogatepass").decode("utf-16")  # Java escapes each half.
        if min(name) < " ":
            raise ValueError(name)
    return name
