"""Writes catalogue.md from the optimizers' classes. From the root: python -m docs.catalogue"""

import inspect
import re
import textwrap
from pathlib import Path

import ms_optim
from tests import support
from tests.table import ROWS

PAGE = Path(__file__).with_suffix(".md")
SIDE = 256
HEAD = f"""# Catalogue

`python -m docs.catalogue` writes this page from the classes. Every optimizer also takes the
[options](options.md).

Bytes of state are for each weight of a {SIDE} by {SIDE} float32 matrix, with momentum where that is
optional. Master weights, `ema` and `accumulate` add 4 bytes each, and `opt.explain()` gives the
total for a real network.
"""


def state_bytes(row, dtype):
    optimizer = row.build(
        support.parameters([(SIDE, SIDE)]), backend="primitive", state_dtype=dtype
    )
    return round(int(optimizer.explain().split()[-1].replace(",", "")) / SIDE**2, 2)


def section(row):
    optimizer = getattr(ms_optim, row.name)
    signature = inspect.signature(optimizer.__init__)
    arguments = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    dtypes = ("float32",) if "state_dtype" in row.refuses else ("float32", "bfloat16", "int8")
    sizes = ", ".join(f"{state_bytes(row, dtype):g} in {dtype}" for dtype in dtypes)
    call = f"{row.name}{inspect.Signature(arguments[1:])}"
    call = re.sub(r"<function \w+ at \w+>", "...", call)
    call = textwrap.fill(call, 100, subsequent_indent="    ", break_on_hyphens=False)
    text = f"```text\n{call}\n\n{inspect.cleandoc(optimizer.__doc__)}\n```"
    return f"\n## {row.name}\n\n{text}\n\nBytes of state: {sizes}.\n"


if __name__ == "__main__":
    PAGE.write_text(HEAD + "".join(map(section, sorted(ROWS, key=lambda row: row.name.lower()))))
