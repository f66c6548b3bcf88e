"""Checks the ids and the gradient rows that a caller gives."""

from __future__ import annotations

from collections.abc import Sequence

import mindspore as ms
import numpy as np

from ms_optim.backends.memory import to_numpy
from ms_optim.protocols import Tensor

Ids = np.ndarray | Tensor | Sequence[object] | int

MOST_IDS = 2**31 - 1  # The kernels number a batch's positions in 32 bits.
_UNSIGNED = {np.dtype(np.int32): np.uint32, np.dtype(np.int64): np.uint64}


class Waiting:
    """The batch that is about to be applied. It lies on the host, outside any graph."""

    ids: np.ndarray
    gradients: np.ndarray
    is_elsewhere = False  # Other ranks have rows of it, even if this one has none.


def out_of_range(ids: np.ndarray, rows: int) -> IndexError:
    wrong = ids[(ids < 0) | (ids >= rows)]
    return IndexError(
        f"ids must be from 0 to {rows - 1} for a table of {rows} rows, got {wrong[0]}"
    )


def id_array(ids: object, rows: int) -> np.ndarray:
    """Contiguous int32 or int64 ids, all of them rows of the table."""
    array = ids.asnumpy() if isinstance(ids, ms.Tensor) else np.asarray(ids)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers, got {array.dtype}")
    is_usual = array.dtype in _UNSIGNED and rows <= 2**31
    usable = np.asarray(array, None if is_usual else np.int64, order="C")
    # Seen as unsigned, a negative id is a huge one.
    if usable.size and usable.view(_UNSIGNED[usable.dtype]).max() >= rows:
        raise out_of_range(array, rows)
    return usable


def check_gradients(shape: tuple[int, ...], ids: np.ndarray, width: int) -> None:
    if shape != (*ids.shape, width):
        raise ValueError(
            f"ids of shape {ids.shape} need gradient rows of shape {(*ids.shape, width)}, "
            f"got {shape}"
        )
    if ids.size > MOST_IDS:
        raise ValueError(f"an update takes at most {MOST_IDS} ids, got {ids.size}; split it")


def gradient_array(gradients: object) -> np.ndarray:
    """Contiguous float32 rows."""
    array = gradients if type(gradients) is np.ndarray else to_numpy(gradients)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"gradient rows must hold real numbers, got {array.dtype}")
    return np.asarray(array, np.float32, order="C")


def summed_batch(ids: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, ...]:
    """The distinct ids and, in float64, each one's summed gradient and its gradients' squares."""
    order = np.argsort(ids, axis=None)
    rows, starts = np.unique(ids.reshape(-1)[order], return_index=True)
    ordered = gradients.reshape(-1, gradients.shape[-1])[order].astype(np.float64)
    with np.errstate(invalid="ignore"):
        squares = np.square(ordered).sum(1, keepdims=True)
        return rows, np.add.reduceat(ordered, starts), np.add.reduceat(squares, starts)
