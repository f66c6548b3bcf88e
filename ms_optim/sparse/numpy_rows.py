"""A row update in NumPy: the primitive backend of a table that MindSpore does not hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ms_optim.backends.program import GRADIENT
from ms_optim.language import host
from ms_optim.language.nodes import Level, Node, load, node
from ms_optim.sparse.batches import summed_batch
from ms_optim.sparse.trace import SQUARES, RowStep


def update_with_numpy(
    step: RowStep,
    arrays: Sequence[np.ndarray],
    inputs: np.ndarray,
    ids: np.ndarray,
    gradients: np.ndarray,
) -> None:
    rows, summed, squares = summed_batch(ids, gradients)
    shape = summed.shape
    columns = {slot: array.reshape(len(array), -1) for slot, array in zip(step.arrays, arrays)}
    values: dict[Node, Any] = {
        **{load(slot): array[rows].astype(np.float64) for slot, array in columns.items()},
        **dict(zip(map(load, step.inputs), inputs)),
        load(GRADIENT): summed,
        load(SQUARES): squares,
        node("size", level=Level.TENSOR): shape[1],
    }
    for found in step.nodes:
        if found.op == "dot":
            products = values[found.args[0]] * values[found.args[1]]
            values[found] = np.broadcast_to(products, shape).sum(1, keepdims=True)
        elif found not in values:
            values[found] = host.evaluate(found, values)
    for store in step.stores:
        old = values[load(store.slot)]
        columns[store.slot][rows] = np.where(values[store.when], values[store.value], old)
