"""Tables of the values that depend only on powers such as `beta ** t`: the bias corrections.

A device then needs one launch for such a value, however many operations it has. The host works the
table out in float64, which Ascend lacks.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from ms_optim.language import host
from ms_optim.language.nodes import Level, Node, constant, walk

_LONGEST = 1 << 16
COUNTING = ("add", "sub", "max", "min", "where")


@dataclass(frozen=True, eq=False)
class Table:
    """A value for each `count` from 0. The last one holds for all greater counts."""

    count: Node
    values: np.ndarray


def is_whole(found: Node) -> bool:
    """Tell whether a value is an integer by the way that it is made."""
    if found.op == "const":
        return float(found.attr).is_integer()
    if found.op == "load":
        return found.attr.dtype == "int32"
    is_counting = found.op in COUNTING and all(arg.is_truth or is_whole(arg) for arg in found.args)
    return is_counting or found.op == "floor"


def _is_falling_power(found: Node) -> bool:
    if found.op != "pow" or found.args[0].level is not Level.CONSTANT:
        return False
    return 0 <= found.args[0].attr < 1 and is_whole(found.args[1])


@functools.lru_cache(64)
def table_of(root: Node) -> Table | None:
    """Return the table of a value that only such powers enter, and that settles soon enough."""
    found = walk([root], lambda each: not _is_falling_power(each))
    powers = list(filter(_is_falling_power, found))
    has_other_inputs = any(not each.args and each.op != "const" for each in found)
    is_arithmetic = all(each.op not in ("dot", "lookup", "element") for each in found)
    if root.is_truth or has_other_inputs or not is_arithmetic:
        return None
    if len({each.args[1] for each in powers}) != 1:
        return None
    count, first = powers[0].args[1], 0
    if count.op == "add" and count.args[1] is constant(1):
        count, first = count.args[0], 1
    largest = max(1e-3, *(each.args[0].attr for each in powers))
    length = math.ceil(math.log(2.0**-54, largest)) + 1
    if length > _LONGEST:
        return None
    exponents = np.append(np.arange(first, first + length), math.inf)
    values = host.evaluate(root, {each: each.args[0].attr ** exponents for each in powers})
    has_settled = np.isfinite(values).all() and values[-2] == values[-1]
    return Table(count, values[:-1]) if has_settled else None
