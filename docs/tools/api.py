"""The public classes and functions, as the reference and its tests list them."""

import inspect
import re
from dataclasses import dataclass

from mindspore import nn

import ms_optim
import ms_optim.kge

MODULES = (
    ms_optim,
    ms_optim.schedules,
    ms_optim.sparse,
    ms_optim.kge,
    ms_optim.config,
    ms_optim.torch_style,
    ms_optim.torch_style.lr_scheduler,
    ms_optim.language,
    ms_optim.arguments,
)
# What an example may use without importing it.
IMPORTS = {
    "ms": "import mindspore as ms",
    "np": "import numpy as np",
    "nn": "from mindspore import nn",
    "ms_optim": "import ms_optim",
}


@dataclass(frozen=True)
class Entry:
    module: str
    name: str
    value: object

    @property
    def path(self):
        return f"{self.module}.{self.name}"

    @property
    def is_optimizer(self):
        """Whether it has an update rule of its own, as opposed to another's in torch's style."""
        return (
            inspect.isclass(self.value)
            and issubclass(self.value, nn.Optimizer)
            and self.value is not ms_optim.Optimizer
            and "torch_style" not in self.module
        )


def _entries():
    found = {}
    for module in MODULES:
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            is_defined = inspect.isclass(value) or inspect.isfunction(value)
            if is_defined and value.__module__.startswith("ms_optim"):
                found.setdefault(value, Entry(module.__name__, name, value))
    del found[ms_optim.arguments.Options]  # Its keys are listed as the arguments of Optimizer.
    return list(found.values())


ENTRIES = _entries()
_PATHS = {
    spelling: entry.path
    for entry in ENTRIES
    for spelling in (entry.path, entry.path.removeprefix("ms_optim."))
}
# Code blocks, headings and links are matched first, so that names within them stay as they are.
_NAME = re.compile(
    r"^```(?s:.*?)^```|^#.*|\[[^\]\n]*\]\(|`([\w.]+)(?:\(\))?`|`[^`]*`", re.MULTILINE
)


def with_links(markdown):
    """Link each public name in backticks to the reference."""
    return _NAME.sub(lambda m: f"[{m[0]}][{_PATHS[m[1]]}]" if m[1] in _PATHS else m[0], markdown)
