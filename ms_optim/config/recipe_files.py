"""Reads a recipe from a YAML or JSON file."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable

import yaml

from ms_optim.config import source

_DECIMAL = re.compile(r"[-+]?[\d_]+")
_QUOTE = "put a pattern in single quotes"
_ADVICE = {
    "alias": _QUOTE,
    "escape character": _QUOTE,
    r"'\t'": "use spaces in place of tabs",
    "mapping values": "check the indent, and that a space follows each colon",
    "expected ':'": "write 'key: value', with a space after the colon",
}


class _Loader(yaml.SafeLoader):
    """Where YAML would silently change a value, this keeps it as it was meant, or refuses it."""

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for place, key in enumerate(keys):
            if any(key.value == earlier.value for earlier in keys[:place]):
                problem = f"{key.value!r} is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_integer(self, node: yaml.ScalarNode) -> int | str:
        """YAML reads 0100 as 64, and 1:30 as 90."""
        return int(node.value.replace("_", "")) if _DECIMAL.fullmatch(node.value) else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_integer)


def read_recipe(path: str | os.PathLike[str]) -> dict[str, object]:
    """Read a YAML or JSON file of settings, for `create`. `docs/recipes.md` lists the keys.

    Args:
        path: The file. Its top level has the optimizer's `name`, and the other keys.

    Raises:
        ValueError: If the file is no YAML, or has a key twice. The message names the line.

    Examples:
        >>> import pathlib
        >>> size = pathlib.Path("recipe.yaml").write_text("{name: AdamW, lr: 5e-1, no_decay: true}")
        >>> recipe = ms_optim.config.read_recipe("recipe.yaml")
        >>> float(ms_optim.create(params=nn.Dense(2, 1), **recipe).get_lr())
        0.5
    """
    file = source.from_file(path)
    text = file.visible_text.replace("\xa0", " ")
    try:  # YAML takes any JSON but that with tabs.
        recipe = yaml.load(text.expandtabs() if text.startswith("{") else text, _Loader)
    except yaml.MarkedYAMLError as error:
        cause = ": ".join(filter(None, (error.context, error.problem)))
        advice = (hint for sign, hint in _ADVICE.items() if sign in cause)
        mark = error.context_mark if "simple key" in cause else error.problem_mark
        raise file.error(mark.line + 1 if mark else 1, "; ".join([cause, *advice])) from None
    except yaml.YAMLError as error:
        raise ValueError(f"{file.name} is not text: {str(error).splitlines()[0]}") from None
    if not isinstance(recipe, dict) or "name" not in recipe:
        got = f"the keys {list(recipe)}" if isinstance(recipe, dict) else f"{recipe!r:.80}"
        raise ValueError(
            f"{file.name} must name the optimizer at its top level, as in 'name: AdamW', got {got}"
        )
    return {str(key): value for key, value in recipe.items()}
