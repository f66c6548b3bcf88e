"""Writes the reference's pages, as Markdown, from signatures and docstrings."""

import html
import inspect
import re
import textwrap

import mindspore as ms
import numpy as np

import ms_optim
from docs.tools import api, mathml
from docs.tools.docstring import EQUATIONS, parse
from docs.tools.signatures import EMPTY, arguments_of, signature_of, type_text
from ms_optim import kge

_SIDE = 256
# Users meet these as a base class or as results.
_NEVER_CALLED = (ms_optim.Optimizer, kge.Embeddings, kge.Pair, kge.Triple)
_MANUAL_PAGE = re.compile(r"`docs/([\w-]+\.md)`")


def address(entry):
    """Each optimizer has a page of its own; the rest share their module's."""
    if entry.is_optimizer or entry.value is ms_optim.Optimizer:
        return f"reference/{entry.name}.md"
    return f"reference/{entry.module}.md#{entry.path}"


def pages():
    """The text of each page, by its path."""
    found = {
        f"reference/{each.__name__}.md": f"# {each.__name__}\n\n{each.__doc__}\n"
        for each in api.MODULES
    }
    for entry in api.ENTRIES:
        page, _, anchor = address(entry).partition("#")
        found[page] = found.get(page, "") + _section(entry, level=2 if anchor else 1)
    return {page: _MANUAL_PAGE.sub(r"[The manual](../\1)", text) for page, text in found.items()}


def index():
    """A table of the optimizers, for the page beside the `reference` folder."""
    rows = [
        (f"[{entry.name}]({address(entry)})", parse(entry.value).summary, _state_bytes(entry.value))
        for entry in api.ENTRIES
        if entry.is_optimizer
    ]
    note = f"Bytes are for each weight of a {_SIDE} by {_SIDE} matrix, at the default settings."
    head = "Optimizer", "Summary", "State bytes: float32 / bfloat16 / int8"
    return f"\n## Optimizers\n\n{note}\n\n{_table(head, rows)}\n"


def _state_bytes(optimizer):
    if optimizer.__name__ not in ms_optim.names():
        return ""
    listed = signature_of(optimizer).parameters.values()
    required = {each.name for each in listed if each.default is EMPTY}
    settings = dict.fromkeys(required - {"params", "options"}, 0.1)

    def size(dtype):
        weight = ms.Parameter(np.zeros((_SIDE, _SIDE), np.float32), "w")
        try:
            built = optimizer([weight], backend="primitive", state_dtype=dtype, **settings)
        except ValueError as error:
            if "state_dtype" not in str(error):
                raise
            return "refused"
        return f"{round(int(built.explain().split()[-1].replace(',', '')) / _SIDE**2, 2):g}"

    return " / ".join(map(size, ("float32", "bfloat16", "int8")))


def _table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def _code(text):
    """In a table's cell, where a bar would end the cell."""
    return f"<code>{html.escape(text).replace('|', '&#124;')}</code>" if text else ""


class _Verbatim(str):
    __repr__ = str.__str__


def _default(value):
    return "..." if inspect.isfunction(value) else repr(value)


def _call(name, value, typed):
    signature = signature_of(value)

    def shown(annotation):
        return _Verbatim(type_text(annotation)) if typed and annotation is not EMPTY else EMPTY

    listed = [
        each.replace(
            annotation=shown(each.annotation),
            default=EMPTY if each.default is EMPTY else _Verbatim(_default(each.default)),
        )
        for each in signature.parameters.values()
    ]
    text = f"{name}{signature.replace(parameters=listed, return_annotation=EMPTY)}"
    if not inspect.isclass(value) and signature.return_annotation is not EMPTY:
        text += f" -> {type_text(signature.return_annotation)}"
    return f"```python\n{textwrap.fill(text, 80, subsequent_indent='    ')}\n```"


def _arguments(arguments):
    rows = [
        (
            "&#42;&#42;" * (each.parameter.kind is each.parameter.VAR_KEYWORD)
            + f"**{each.parameter.name}**",
            _code(each.kind),
            "" if each.parameter.default is EMPTY else _code(_default(each.parameter.default)),
            each.meaning,
        )
        for each in arguments
    ]
    return _table(("Argument", "Type", "Default", "Meaning"), rows)


def _example(source):
    if not source.startswith(">>>"):
        return f"**Example**\n\n```python\n{source}\n```"
    imports = [
        f">>> {line}" for name, line in api.IMPORTS.items() if re.search(rf"\b{name}\.", source)
    ]
    return "\n".join(["**Example**\n\n```pycon", *imports, source, "```"])


def _description(name, value):
    doc, arguments = parse(value), arguments_of(value)
    is_described = any(each.meaning for each in arguments)
    if value not in _NEVER_CALLED:
        yield _call(name, value, typed=not is_described)
    yield EQUATIONS.sub(lambda _: mathml.table(doc.equations), doc.text)
    if "Example" in doc.sections:
        yield _example(doc.sections["Example"])
    if is_described:
        yield _arguments(arguments)
    if attributes := doc.items("Attributes"):
        yield _table(("Attribute", "Meaning"), attributes.items())
    if "Returns" in doc.sections:
        yield f"**Returns:** {doc.sections['Returns']}"
    for error, cause in doc.items("Raises").items():
        yield f"**Raises `{error}`:** {cause}"


def _members(cls):
    """Documented methods and properties, but not those that a public base class shows."""
    shown = {
        base
        for entry in api.ENTRIES
        if entry.value in cls.__mro__[1:]
        for base in entry.value.__mro__
    }
    owners = [e for e in cls.__mro__ if e.__module__.startswith("ms_optim") and e not in shown]
    found = {}
    for owner in reversed(owners):
        for name, member in vars(owner).items():
            is_member = inspect.isfunction(member) or isinstance(member, property)
            if is_member and member.__doc__ and not name.startswith("_"):
                found[name] = member
    found.pop("cells_and_names", None)  # Only MindSpore calls it.
    return sorted(found.items())


def _section(entry, level):
    parts = [f"\n{'#' * level} {entry.name} {{#{entry.path}}}"]
    parts += _description(entry.path, entry.value)
    # The torch-style classes all have the same methods, so one of each kind shows them.
    repeats = "torch_style" in entry.module and entry.name not in ("AdamW", "LRScheduler")
    for name, member in (
        _members(entry.value) if inspect.isclass(entry.value) and not repeats else ()
    ):
        parts.append(f"{'#' * (level + 1)} {name} {{#{entry.path}.{name}}}")
        is_property = isinstance(member, property)
        parts += [parse(member).text] if is_property else _description(name, member)
    return "\n\n".join(parts) + "\n"
