"""The numbered lines of a text file, and what there is to say about them."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Generator
from pathlib import Path

Note = Callable[[str], None]
Line = tuple[int, str]

LONGEST_LINE = 2**20  # Characters.
_GZIP_MARK, _ZIP_MARK = b"\x1f\x8b", b"PK\x03\x04"
_UNDECODED = re.compile("[\udc80-\udcff]")
_END_OF_FILE_MARK = "\x1a"
_LONGEST_EXCERPT = 80
_LINES_NAMED = 20


class LineError(ValueError):
    def __init__(self, path: Path, line: int, cause: str) -> None:
        super().__init__(f"{path}, line {line}: {cause}")


class TextFile:
    """Streams a file once, so it may be a pipe. Leaving its `with` block notes the remarks."""

    def __init__(self, path: Path, note: Note) -> None:
        self.path, self._note = path, note
        self.lines = self._read()  # Without the blank ones.
        self.has_header = False  # Whoever reads the rows sets it.
        self._named: dict[str, list[int]] = defaultdict(list)
        self._counts: Counter[str] = Counter()

    def __enter__(self) -> TextFile:
        return self

    def __exit__(self, *_: object) -> None:
        self.lines.close()
        for text, numbers in self._named.items():
            more = self._counts[text] - len(numbers)
            where = ", ".join(f"line {number}" for number in numbers)
            self._note(f"{self.path}, {where}{f' and {more} more' if more else ''}: {text}")

    def remark(self, line: int, text: str) -> None:
        """Note something of a line. Lines with the same remark share one note."""
        self._counts[text] += 1
        if self._counts[text] <= _LINES_NAMED:
            self._named[text].append(line)

    def error(self, line: int, cause: str) -> LineError:
        return LineError(self.path, line, cause)

    def _read(self) -> Generator[Line, None, None]:
        number = 0
        try:
            with self.path.open("rb") as file:
                data = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP_MARK) else file
                if (start := data.peek(4)).startswith(_ZIP_MARK):
                    raise self.error(
                        1, "this file is a zip archive or a workbook, not text; unpack or export it"
                    )
                text = io.TextIOWrapper(data, json.detect_encoding(start), "surrogateescape")
                for number, raw in enumerate(iter(lambda: text.readline(LONGEST_LINE + 1), ""), 1):
                    if (line := self._checked(number, raw)).strip():
                        yield number, line
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{self.path} is a damaged gzip file: {error}") from None
        except UnicodeError as error:
            raise self.error(
                number + 1, f"from here on the text is not {error.args[0]}; save it as UTF-8"
            ) from None

    def _checked(self, number: int, raw: str) -> str:
        if len(raw) > LONGEST_LINE and not raw.endswith("\n"):
            raise self.error(
                number,
                f"expected one row on a line, found over {LONGEST_LINE:,} characters: "
                + excerpt(raw),
            )
        # Files that were joined have byte-order marks in the middle.
        line = raw.rstrip("\n" + _END_OF_FILE_MARK).lstrip("\ufeff")
        if "\0" in line:
            raise self.error(number, "a NUL character; save the file as UTF-8 text")
        if not line.isascii() and (undecoded := _UNDECODED.search(line)):
            byte = ord(undecoded.group()) & 0xFF
            raise self.error(number, f"byte {byte:#04x} is not UTF-8; save the file as UTF-8")
        return line


def excerpt(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_EXCERPT else text[:_LONGEST_EXCERPT] + "...")
