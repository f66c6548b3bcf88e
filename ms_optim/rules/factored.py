"""Second moments that are kept as one number for each row and one for each column.

A tensor's last two axes are a matrix, and any before them count separate matrices.
"""

from __future__ import annotations

from ms_optim.language import Functions, X
from ms_optim.rules.moments import average


def averaged_sides(F: Functions, rows: X, columns: X, square: X, beta: X) -> tuple[X, X]:
    """Move the averages of `square`'s row means and column means one step on."""
    return average(rows, F.mean(square, -1), beta), average(columns, F.mean(square, -2), beta)


def over_root(F: Functions, x: X, rows: X, columns: X) -> X:
    """Return `x / sqrt(rows * columns / mean(rows))`."""
    # Roots come first: a row of zero gradients holds 1e-30, and a quotient of that underflows.
    by_row, by_column = F.sqrt(F.mean(rows, -2)) / F.sqrt(rows), 1 / F.sqrt(columns)
    return F.where(x == 0, 0, x * by_row * by_column)  # Infinite in an unused row or column.


def clipping_factor(F: Functions, update: X, threshold: X) -> X:
    """Return what brings the root mean square of `update` down to `threshold`."""
    return 1 / F.maximum(1, root_mean_square(F, update) / threshold)


def root_mean_square(F: Functions, x: X) -> X:
    return F.norm(x) / F.sqrt(F.maximum(F.size, 1))
