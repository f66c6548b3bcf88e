"""Prepares the public objects for mkdocstrings: typeset equations, ranges, whole examples."""

import inspect
import re

import griffe

from docs.tools import api, mathml
from docs.tools.signatures import EMPTY, signature_of, type_text

_MANUAL_PAGE = re.compile(r"`docs/([\w-]+\.md)`")
_EXAMPLES = "Examples:\n"


class Reference(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for entry in api.ENTRIES:
            found = pkg[entry.path.removeprefix("ms_optim.")]
            found = found.final_target if found.is_alias else found
            if found.is_class:
                found.set_member("__init__", griffe.Function("__init__"))
            function = found["__init__"] if found.is_class else found
            function.parameters = _parameters(entry.value)
            found.docstring.value = _text(found.docstring.value)


def _parameters(value):
    """The annotations are aliases in the source, and say more once they are evaluated."""
    listed = [griffe.Parameter("self")] if inspect.isclass(value) else []
    for each in signature_of(value).parameters.values():
        default = "..." if inspect.isfunction(each.default) else repr(each.default)
        listed.append(
            griffe.Parameter(
                each.name,
                annotation=None if each.annotation is EMPTY else type_text(each.annotation),
                kind=griffe.ParameterKind(each.kind.description),
                default=None if each.default is EMPTY else default,
            )
        )
    return griffe.Parameters(*listed)


def _text(docstring):
    text, heading, example = docstring.partition(_EXAMPLES)
    text = _MANUAL_PAGE.sub(r"[The manual](../\1)", api.with_links(text))
    text = mathml.EQUATIONS.sub(lambda _: mathml.table(mathml.equations_in(docstring)), text)
    used = (line for name, line in api.IMPORTS.items() if re.search(rf"\b{name}\.", example))
    return text + heading + "".join(f"    >>> {line}\n" for line in used) + example
