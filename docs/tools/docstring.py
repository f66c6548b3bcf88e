"""Splits a Google-style docstring into its parts."""

import inspect
import re
import textwrap
from dataclasses import dataclass

_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n", re.MULTILINE)
# An indented block after a blank line, which starts with an assignment.
EQUATIONS = re.compile(r"(?<=\n\n)    \w+ = .*(?:\n    .*)*")


@dataclass(frozen=True)
class Docstring:
    text: str
    sections: dict

    @property
    def summary(self):
        return " ".join(self.text.split("\n\n")[0].split())

    @property
    def equations(self):
        """Lines of Python, each with the comment after it."""
        found = EQUATIONS.search(self.text)
        lines = found[0].splitlines() if found else []
        return [(code.strip(), note) for code, _, note in (x.partition("  # ") for x in lines)]

    def items(self, section):
        """The `name: meaning` entries of a section."""
        entries = re.split(r"\n(?=\S)", self.sections.get(section, ""))
        pairs = (" ".join(entry.split()).partition(": ") for entry in filter(None, entries))
        return {name.lstrip("*"): meaning for name, _, meaning in pairs}


def parse(value):
    text, *rest = _SECTION.split(inspect.cleandoc(value.__doc__ or ""))
    bodies = (textwrap.dedent(body).strip() for body in rest[1::2])
    return Docstring(text.strip(), dict(zip(rest[::2], bodies)))
