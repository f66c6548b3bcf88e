"""Rewrites the table of `docs/catalogue.md`: `python -m docs.tools.catalogue`."""

import inspect
from pathlib import Path

import mindspore as ms
import numpy as np

import ms_optim
from docs.tools import api
from docs.tools.signatures import EMPTY, signature_of

PAGE = Path(__file__).parents[1] / "catalogue.md"
_SIDE = 256
_HEAD = "| Optimizer | Summary | State bytes: float32 / bfloat16 / int8 |\n|---|---|---|\n"


def page():
    """Return the page with its table as the classes are now."""
    rows = (
        f"| `{entry.path.removeprefix('ms_optim.')}` "
        f"| {inspect.getdoc(entry.value).splitlines()[0]} | {_state_bytes(entry.value)} |\n"
        for entry in api.ENTRIES
        if entry.is_optimizer
    )
    return PAGE.read_text().partition(_HEAD)[0] + _HEAD + "".join(rows)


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


if __name__ == "__main__":
    PAGE.write_text(page())
