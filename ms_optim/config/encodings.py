"""What the first bytes of a text file say about its encoding."""

from __future__ import annotations

import codecs

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's.
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def marked_encoding(start: bytes) -> str:
    """The one that a byte-order mark names, and otherwise UTF-8."""
    return next((name for marks, name in _MARKS if start.startswith(marks)), "utf-8")
