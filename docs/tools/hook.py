"""What MkDocs calls: adds the reference's pages, which mkdocstrings fills, and links to them.

It also makes the tables of `ms-optim kge`'s flags and defaults from the code.
"""

import argparse
import inspect
import json
import re
from pathlib import Path

from mkdocs.structure.files import File

import ms_optim
from docs.tools import api
from ms_optim import kge
from ms_optim.cli.kge import ACTIONS
from ms_optim.kge.training import optimizers

_ROOT = Path(__file__).parents[2]
_FROM_ROOT = {
    "index.md": "README.md",
    "contributing.md": "CONTRIBUTING.md",
    "changelog.md": "CHANGELOG.md",
}
# Users meet these as a base class or as results.
_NEVER_CALLED = (ms_optim.Optimizer, kge.Embeddings, kge.Pair, kge.Triple)


def _page_of(entry):
    """Each optimizer has a page of its own; the rest share their module's."""
    is_alone = entry.is_optimizer or entry.value is ms_optim.Optimizer
    return f"reference/{entry.name if is_alone else entry.module}.md"


def _members(entry):
    """Name the documented methods and properties, but not those that a public base class shows."""
    # The torch-style classes all have the same methods, so one of each kind shows them.
    repeats = "torch_style" in entry.module and entry.name not in ("AdamW", "LRScheduler")
    if repeats or not inspect.isclass(entry.value):
        return []
    bases = (each.value for each in api.ENTRIES if each.value in entry.value.__mro__[1:])
    shown = {base for each in bases for base in each.__mro__}
    return sorted(
        {
            name
            for owner in entry.value.__mro__
            if owner.__module__.startswith("ms_optim") and owner not in shown
            for name, member in vars(owner).items()
            if (inspect.isfunction(member) or isinstance(member, property)) and member.__doc__
            if not name.startswith("_") and name != "cells_and_names"  # Only MindSpore calls it.
        }
    )


def _flag_tables():
    """Describe each flag under the first command that has it."""
    text, described = "", set()
    for command, action in ACTIONS.items():
        parser, repeats = argparse.ArgumentParser(add_help=False), []
        action.add_flags(parser)
        text += f"\n### {command}\n\n{action.summary.capitalize()}.\n"
        for group in parser._action_groups:
            rows = list(map(_flag_row, group._group_actions))
            repeats += [row.split()[1].rstrip(",") for row in rows if row in described]
            if new := [row for row in rows if row not in described]:
                text += f"\n| {group.title.capitalize()} | |\n|---|---|\n{''.join(new)}"
            described.update(rows)
        if repeats:
            text += f"\nAs above: {', '.join(repeats)}.\n"
    return text


def _flag_row(flag):
    names = ", ".join(f"`{name}`" for name in sorted(flag.option_strings, key=len, reverse=True))
    value = {0: "", "+": f" {flag.metavar} ...", "?": f" [{flag.metavar}]"}
    effect = re.sub(r"(?<!\w)--?[a-z]\w+|[\w*]*\*[\w*]*", r"`\g<0>`", flag.help)
    return f"| {names}{value.get(flag.nargs, f' {flag.metavar}')} | {effect} |\n"


def _optimizer_table():
    text = "| `--optimizer` | `--lr` | `--optimizer_args` |\n|---|---|---|\n"
    for name, defaults in optimizers.DEFAULTS.items():
        others = "".join(f"; {x} {optimizers.defaults_of(name, x)[0]:g}" for x in defaults.factors)
        words = (f"{key}={value}" for key, value in defaults.settings.items())
        settings = " ".join(f"`{re.sub('[() ]', '', word)}`" for word in words)
        text += f"| `{name}` | {defaults.rate:g}{others} | {settings} |\n"
    return text


_TABLES = {"kge flags": _flag_tables, "kge optimizers": _optimizer_table}


def on_config(config):
    own = [_page_of(entry) for entry in api.ENTRIES if entry.is_optimizer]
    modules = [
        {each.__name__.split(".")[-1]: f"reference/{each.__name__}.md"} for each in api.MODULES
    ]
    section = ["catalogue.md", "reference/Optimizer.md", {"Optimizers": own}, *modules]
    section.append("kge-reference.md")
    config.nav = [{"Reference": section} if "Reference" in each else each for each in config.nav]


def on_files(files, config):
    pages = {
        f"reference/{each.__name__}.md": f"# {each.__name__}\n\n{each.__doc__}\n"
        for each in api.MODULES
    }
    for entry in api.ENTRIES:
        page = _page_of(entry)
        options = {
            "heading_level": 2 if page in pages else 1,
            **dict.fromkeys(("members", "inherited_members"), _members(entry)),
            "merge_init_into_class": entry.value not in _NEVER_CALLED,
        }
        pages[page] = (
            f"{pages.get(page, '')}\n::: {entry.path}\n    options: {json.dumps(options)}\n"
        )
    for page, name in _FROM_ROOT.items():
        pages[page] = (_ROOT / name).read_text().replace("](docs/", "](")
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))


def on_page_markdown(markdown, **_):
    markdown = re.sub("<!-- table of (.+) -->", lambda found: _TABLES[found[1]](), markdown)
    for page, name in _FROM_ROOT.items():
        markdown = markdown.replace(f"](../{name}", f"]({page}").replace(f"]({name}", f"]({page}")
    return api.with_links(markdown)
