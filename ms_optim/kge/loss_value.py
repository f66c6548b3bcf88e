"""The loss that is shown, in NumPy. `objective.py` has its slopes."""

from __future__ import annotations

import numpy as np

from ms_optim.kge.objective import LossSpec
from ms_optim.kge.sampling import Batch


def loss_value(
    spec: LossSpec,
    batch: Batch,
    scores: list[np.ndarray],
    rows: list[np.ndarray],
    is_complex: bool,
) -> float:
    """`scores` are the positives' and the negatives'; `rows` the entities, negatives, relations."""
    positive, negative = scores
    entities, negatives, relations = rows
    with np.errstate(invalid="ignore", over="ignore"):
        costs = _costs(spec, batch, positive.reshape(len(negative), -1, 1), negative).ravel()
        loss = float((costs if batch.importance is None else costs * batch.importance).mean())
        if spec.penalty_factor:
            for each in (entities[: len(batch.entities)], negatives, relations):
                sizes = np.abs(each) ** np.float32(spec.regularization_norm)
                loss += spec.regularization_coef * float(sizes.sum())
        if spec.n3:
            for each in (entities[batch.anchors], entities[batch.answers], relations):
                sizes = np.hypot(*np.split(each, 2, axis=1)) if is_complex else np.abs(each)
                loss += spec.n3 * float((sizes**3).sum()) / len(each)
    return loss


def softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _costs(spec: LossSpec, batch: Batch, p: np.ndarray, n: np.ndarray) -> np.ndarray:
    """Of each triple."""
    if spec.is_cross_entropy:
        is_answer = batch.places(spec.by_degree)[:, None] == batch.answers.reshape(p.shape)
        gaps = np.where(is_answer, -np.inf, n - p + np.float32(spec.offset))
        top = gaps.max(axis=-1, initial=0)
        return top + np.log(np.exp(-top) + np.exp(gaps - top[..., None]).sum(axis=-1))

    def cost(x: np.ndarray) -> np.ndarray:
        return np.maximum(spec.margin + x, 0) if spec.is_hinge else softplus(x)

    if spec.pairwise:
        return cost(n - p).mean(axis=-1)
    sharpened = n * (spec.temperature or 0)
    weights = np.exp(sharpened - sharpened.max(axis=-1, keepdims=True))
    return (cost(-p[..., 0]) + (weights * cost(n)).sum(axis=-1) / weights.sum(axis=-1)) / 2
