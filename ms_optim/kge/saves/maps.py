"""A saved map: lines of an id and a name, which read back as exactly the names that were saved."""

from __future__ import annotations

from collections.abc import Iterable

from ms_optim.kge.data.rows import as_field


def map_of(names: Iterable[str]) -> bytes:
    return "".join(f"{index}\t{as_field(name)}\n" for index, name in enumerate(names)).encode()


def names_in(content: bytes) -> list[str] | None:
    """Return the names that `map_of` turns into this content, or None if it has another form."""
    fields = (line.partition("\t")[2] for line in content.decode(errors="replace").split("\n")[:-1])
    names = [x[1:-1].replace('""', '"') if x.startswith('"') else x for x in fields]
    return names if b"\r" not in content and map_of(names) == content else None
