"""What MkDocs calls: adds the generated pages, and links public names to the reference."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

from docs.tools import api, reference

_ROOT = Path(__file__).parents[2]
_FROM_ROOT = {"index.md": "README.md", "contributing.md": "CONTRIBUTING.md"}
_ADDRESSES = {
    spelling: reference.address(entry)
    for entry in api.ENTRIES
    for spelling in (entry.path, entry.path.removeprefix("ms_optim."))
}
# Code blocks, headings and links are matched first, so that names within them stay as they are.
_NAME = re.compile(
    r"^```(?s:.*?)^```|^#.*|\[[^\]\n]*\]\(|`([\w.]+)(?:\(\))?`|`[^`]*`", re.MULTILINE
)


def on_config(config):
    own = [reference.address(entry) for entry in api.ENTRIES if entry.is_optimizer]
    modules = [
        {each.__name__.split(".")[-1]: f"reference/{each.__name__}.md"} for each in api.MODULES
    ]
    section = ["catalogue.md", "reference/Optimizer.md", {"Optimizers": own}, *modules]
    config.nav = [{"Reference": section} if "Reference" in each else each for each in config.nav]


def on_files(files, config):
    pages = reference.pages()
    for page, name in _FROM_ROOT.items():
        text = (_ROOT / name).read_text().replace("](docs/", "](")
        pages[page] = text.replace("](CONTRIBUTING.md", "](contributing.md")
    for path, content in pages.items():
        files.append(File.generated(config, path, content=content))


def on_page_markdown(markdown, page, **_):
    here = page.file.src_uri

    def linked(found):
        address = _ADDRESSES.get(found[1], here)
        if address == here:
            return found[0]
        return f"[{found[0]}]({posixpath.relpath(address, posixpath.dirname(here) or '.')})"

    markdown = _NAME.sub(linked, markdown.replace("](../CONTRIBUTING.md", "](contributing.md"))
    return markdown + reference.index() if here == "catalogue.md" else markdown
