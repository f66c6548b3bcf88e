"""The loss of a batch, and its gradient for each gathered row. The manual has the formulas.

A step needs only the slopes of the loss, which are a few element-wise ops. The sums and logarithms
of the loss itself would take longer than the rest of the step, so it is computed only when shown.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops

from ms_optim.kge.data.sampling import Batch
from ms_optim.kge.models.scores import Model, moduli, row_sums

GENRES = ("Logsigmoid", "Logistic", "BCE", "Hinge", "CrossEntropy")  # The first three are one loss.

_gather = ops.Gather()
_softmax = ops.Softmax(axis=-1)


@dataclass(frozen=True)
class LossSpec:
    temperature: float | None  # None weighs all negatives the same.
    regularization_coef: float
    regularization_norm: int
    genre: str = "Logsigmoid"
    margin: float = 1.0
    pairwise: bool = False
    by_degree: bool = False  # A chunk's own answers are its first negatives.
    n3: float = 0.0
    entities_per_negative: float = 1.0  # How many each stands for in the cross-entropy.

    def __post_init__(self) -> None:
        if self.pairwise and self.genre not in ("Hinge", "Logistic"):
            raise ValueError(f"--pairwise needs --loss_genre Hinge or Logistic, got {self.genre}")
        if self.temperature is not None and (self.pairwise or self.is_cross_entropy):
            other = "--pairwise" if self.pairwise else "--loss_genre CrossEntropy"
            raise ValueError(f"-adv cannot weigh the negatives of {other}; drop one of the two")

    @property
    def is_cross_entropy(self) -> bool:
        return self.genre == "CrossEntropy"

    @property
    def is_hinge(self) -> bool:
        return self.genre == "Hinge"

    @property
    def offset(self) -> float:
        """The offset of a negative's score in the cross-entropy."""
        return math.log(self.entities_per_negative)

    @property
    def penalty_factor(self) -> float:
        """The constant in the penalty's slope."""
        return float(self.regularization_coef * self.regularization_norm)


@ms.constexpr
def _off_diagonal(rows: int, columns: int) -> Tensor:
    """Mask the diagonal without `ops.eye`, which in a graph on GPU can give other numbers."""
    return Tensor(1 - np.eye(rows, columns, dtype=np.float32))


class BatchScores(nn.Cell):
    """Gives (positives,) and (chunks, positives per chunk, negatives per chunk)."""

    def __init__(self, model: Model, corrupts_heads: bool, by_degree: bool = False) -> None:
        super().__init__()
        self.model, self.reversed = model, model.reverses(corrupts_heads)
        self.by_degree = by_degree

    def construct(
        self,
        anchors: Tensor,
        answers: Tensor,
        entities: Tensor,
        negatives: Tensor,
        relations: Tensor,
        projections: Tensor | None = None,
        kept: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows = (relations, projections)
        queries = self.model.query(_gather(entities, anchors, 0), rows, self.reversed)
        if kept is not None:
            queries = queries * kept
        chunked = queries.reshape(negatives.shape[0], -1, queries.shape[1])
        true = _gather(entities, answers, 0)
        positive = self.model.paired(queries, true, rows)
        if not self.by_degree:
            return positive, self.model.against(chunked, negatives, rows)
        candidates = ops.concat((true.reshape(negatives.shape[0], -1, true.shape[1]), negatives), 1)
        others = _off_diagonal(chunked.shape[1], candidates.shape[1])
        return positive, self.model.against(chunked, candidates, rows) * others


class RowGradients(nn.Cell):
    """Takes what `BatchScores` takes and then the loss's parts of a `Batch`, and gives a gradient
    for each tensor of rows."""

    def __init__(self, scores: BatchScores, loss: LossSpec) -> None:
        super().__init__()
        self.scores, self.temperature = scores, loss.temperature
        self.is_cross_entropy, self.offset = loss.is_cross_entropy, loss.offset
        self.is_hinge, self.margin, self.pairwise = loss.is_hinge, loss.margin, loss.pairwise
        self.norm, self.decay = loss.regularization_norm, loss.penalty_factor
        self.n3, self.is_complex = loss.n3, scores.model.is_complex

    def construct(
        self,
        anchors: Tensor,
        answers: Tensor,
        entities: Tensor,
        negatives: Tensor,
        relations: Tensor,
        projections: Tensor | None = None,
        kept: Tensor | None = None,
        importance: Tensor | None = None,
        places: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        positions = (2, 3, 4) if projections is None else (2, 3, 4, 5)
        gradients = ms.grad(self._values_times_slopes, positions)(
            anchors, answers, entities, negatives, relations, projections, kept, importance, places
        )
        if self.decay == 0:
            return gradients
        return (
            gradients[0] + self._penalty_slope(entities),
            gradients[1] + self._penalty_slope(negatives),
            gradients[2] + self._penalty_slope(relations),
            *gradients[3:],
        )

    def _values_times_slopes(
        self,
        anchors: Tensor,
        answers: Tensor,
        entities: Tensor,
        negatives: Tensor,
        relations: Tensor,
        projections: Tensor | None,
        kept: Tensor | None,
        importance: Tensor | None,
        places: Tensor | None,
    ) -> tuple[Tensor, ...]:
        """The sum of these has the gradient of the loss."""
        positive, negative = self.scores(
            anchors, answers, entities, negatives, relations, projections, kept
        )
        count, column = positive.shape[0], (negative.shape[0], -1, 1)
        p, n = ops.stop_gradient(positive).reshape(column), ops.stop_gradient(negative)
        share = 1 / count if importance is None else importance.reshape(column) / count
        if self.is_cross_entropy or self.pairwise:
            if places is None:
                of_negatives = self._cost_slope(n - p) * (share / n.shape[2])
            else:
                is_answer = ops.equal(places.expand_dims(1), answers.reshape(column))
                rivals = ops.masked_fill(n, is_answer, -math.inf)
                of_negatives = _softmax(ops.concat((p - self.offset, rivals), 2))[:, :, 1:] * share
            of_positives = -row_sums(of_negatives)
        else:
            of_negatives = self._cost_slope(n) * self._weights(n, share / 2)
            of_positives = self._cost_slope(-p) * (share / -2)
        terms = positive * of_positives.reshape(-1), negative * of_negatives
        if self.n3 == 0:
            return terms
        return (
            *terms,
            self._cubes_times_slopes(_gather(entities, anchors, 0)),
            self._cubes_times_slopes(_gather(entities, answers, 0)),
            self._cubes_times_slopes(relations),
        )

    def _weights(self, n: Tensor, share: Tensor | float) -> Tensor | float:
        if self.temperature is None:
            return share / n.shape[2]
        return _softmax(n if self.temperature == 1 else n * self.temperature) * share

    def _cost_slope(self, x: Tensor) -> Tensor:
        return (x > -self.margin).astype(ms.float32) if self.is_hinge else ops.sigmoid(x)

    def _cubes_times_slopes(self, rows: Tensor) -> Tensor:
        x = ops.stop_gradient(rows)
        sizes = moduli(x) if self.is_complex else ops.abs(x)
        return rows * (x * sizes * (3 * self.n3 / x.shape[0]))

    def _penalty_slope(self, x: Tensor) -> Tensor:
        slope = ops.sign(x) if self.norm == 1 else x
        if self.norm > 2:
            size = ops.abs(x)
            for _ in range(self.norm - 2):
                slope = slope * size
        return slope * self.decay


def loss_value(
    spec: LossSpec,
    batch: Batch,
    scores: list[np.ndarray],
    rows: list[np.ndarray],
    is_complex: bool,
) -> float:
    """Compute a batch's loss in NumPy, for the log.

    `scores` are the positives' and the negatives'; `rows` the entities, negatives, relations.
    """
    positive, negative = scores
    entities, negatives, relations = rows
    with np.errstate(invalid="ignore", over="ignore"):
        costs = _costs(spec, batch, positive.reshape(len(negative), -1, 1), negative).ravel()
        loss = float((costs if batch.importance is None else costs * batch.importance).mean())
        if spec.penalty_factor:
            for each in (entities[: len(batch.entities)], negatives, relations):
                loss += penalty_of(spec, each)
        if spec.n3:
            for each in (entities[batch.anchors], entities[batch.answers], relations):
                sizes = np.hypot(*np.split(each, 2, axis=1)) if is_complex else np.abs(each)
                loss += spec.n3 * float((sizes**3).sum()) / len(each)
    return loss


def penalty_of(spec: LossSpec, rows: np.ndarray) -> float:
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.abs(rows) ** np.float32(spec.regularization_norm)
        return spec.regularization_coef * float(sizes.sum())


def penalty_slope(spec: LossSpec, rows: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.sign(rows) * np.abs(rows) ** (spec.regularization_norm - 1) * spec.penalty_factor


def softplus(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _costs(spec: LossSpec, batch: Batch, p: np.ndarray, n: np.ndarray) -> np.ndarray:
    """Return each triple's cost."""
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
