"""Annotations for an optimizer's `__init__`. Each carries the check of its argument.

| Annotation | Takes |
|---|---|
| `NonNegative`, `Positive`, `float` | A number, a list or a schedule |
| `Beta`, `Fraction` | The same, in `[0, 1)` or in `[0, 1]` |
| `Annotated[Scheduled, Range(low, high)]` | The same, in `[low, high)` |
| `bool`, `str`, `Literal[...]` | That value, which the rule sees as plain Python |
| `int`, `Count` | A whole number from 0, or from 1 |
| `Params` | A list of Parameters, or of groups |
| `Unpack[Options]` | The keywords of `ms_optim.Optimizer` |

A union of one of the first five rows with `None` also takes `None`.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated

from typing_extensions import Unpack

from ms_optim.protocols import Parameter
from ms_optim.settings import checks
from ms_optim.settings.checks import Range, Scheduled
from ms_optim.settings.options import Options

Params = Iterable[Parameter] | Iterable[Mapping[str, object]]
NonNegative = Annotated[Scheduled, checks.NON_NEGATIVE]
Positive = Annotated[Scheduled, checks.POSITIVE]
Beta = Annotated[Scheduled, checks.BETA]  # From 0 up to, but not, 1.
Fraction = Annotated[Scheduled, checks.FRACTION]  # From 0 to 1.
Count = Annotated[int, checks.integer(at_least=1)]

__all__ = [
    "Beta",
    "Count",
    "Fraction",
    "NonNegative",
    "Options",
    "Params",
    "Positive",
    "Range",
    "Scheduled",
    "Unpack",
]
