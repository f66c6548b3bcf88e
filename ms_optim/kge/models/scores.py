"""The score functions. Higher is more plausible.

A model turns the entity that stays (the anchor) and its relation into a query, and compares that
with the true answer or with candidates. Both sides and both comparisons share the one query, so a
candidate's score is the plain score of its triple.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import mindspore as ms
from mindspore import Tensor, ops

Rows = tuple[Tensor, Tensor]  # Each triple's relation, and its projection in TransR or else None.
_Table = TypeVar("_Table")

TINY = 1e-30  # Keeps the slope of a square root finite at zero.
_SIMPLE_LIMIT = 20.0
_matmul = ops.MatMul()
_products = ops.BatchMatMul()
_products_transposed = ops.BatchMatMul(transpose_b=True)
_halves = ops.Split(axis=-1, output_num=2)
_join = ops.Concat(axis=-1)


@dataclass(frozen=True)
class ModelSpec:
    name: str
    hidden_dim: int
    gamma: float
    double_ent: bool = False
    double_rel: bool = False
    reciprocal: bool = False  # Heads are found as the tails of a second, inverse relation.
    gamma_fault: str | None = None  # Why `gamma` may not be the training's, for saved tables.

    def __post_init__(self) -> None:
        if self.name == "RotatE":
            if not self.double_ent or self.double_rel:
                raise ValueError("RotatE needs -de and no -dr: one angle for each complex number")
        elif self.name != "TransR" and self.double_ent != self.double_rel:
            raise ValueError(f"{self.name} needs rows of one width: give -de with -dr, or neither")
        if self.name in ("ComplEx", "SimplE") and self.entity_width % 2:
            raise ValueError(f"{self.name} needs an even --hidden_dim, got {self.hidden_dim}")

    def require_gamma(self, fact: str) -> None:
        if self.gamma_fault:
            raise ValueError(f"{fact}, {self.gamma_fault}")

    @property
    def entity_width(self) -> int:
        return self.hidden_dim * (2 if self.double_ent else 1)

    @property
    def relation_width(self) -> int:
        return self.hidden_dim * (2 if self.double_rel else 1)

    @property
    def query_width(self) -> int:
        return self.relation_width if self.name == "TransR" else self.entity_width

    @property
    def initial_range(self) -> float:
        return (self.gamma + 2) / self.hidden_dim

    def table_shapes(self, entities: int, relations: int) -> dict[str, tuple[int, int]]:
        """The entity table first, then those that a relation id indexes."""
        matrices = (relations, self.entity_width * self.relation_width)
        shapes = {"relation": (relations, self.relation_width)}
        if self.name == "RESCAL":
            shapes["relation"] = matrices
        if self.name == "TransR":
            shapes["projection"] = matrices
        if self.reciprocal:
            shapes |= {f"inverse_{name}": shape for name, shape in shapes.items()}
        return {"entity": (entities, self.entity_width), **shapes}

    def build(self, with_margin: bool = True) -> Model:
        """Build the model. Without the margin, a distance scores as minus itself."""
        model = MODELS[self.name](self)
        model.gamma *= with_margin
        return model


def row_sums(x: Tensor) -> Tensor:
    """Over the last axis. On CPU, a product with ones is ten times as fast as ReduceSum."""
    width = x.shape[-1]
    return _matmul(x.reshape(-1, width), ops.ones((width, 1), x.dtype)).reshape(x.shape[:-1])


def root(x: Tensor) -> Tensor:
    return ops.sqrt(ops.relu(x) + TINY)


def moduli(x: Tensor) -> Tensor:
    """Return the moduli of complex rows, at both the real and the imaginary part."""
    real, imaginary = _halves(x * x)
    sizes = ops.sqrt(real + imaginary)
    return _join((sizes, sizes))


def _complex_product(x: Tensor, real: Tensor, imaginary: Tensor, conjugate: bool) -> Tensor:
    a, b = _halves(x)
    if conjugate:
        return _join((a * real + b * imaginary, b * real - a * imaginary))
    return _join((a * real - b * imaginary, b * real + a * imaginary))


def _times_matrices(x: Tensor, flat_matrices: Tensor) -> Tensor:
    count, width = x.shape
    matrices = flat_matrices.reshape(count, width, -1)
    return _products(x.reshape(count, 1, width), matrices).reshape(count, -1)


@ms.jit_class
class Model:
    """Compares by inner product, unless a subclass does otherwise."""

    # Whether `against` makes a vector, and not just a number, for each query and candidate.
    expands_pairs = False
    # Whether `against` takes a small difference of large sums, which float32 blurs.
    subtracts_squares = False
    is_complex = False  # Both entities and relations are.

    def __init__(self, spec: ModelSpec) -> None:
        self.gamma, self.reciprocal = float(spec.gamma), spec.reciprocal

    def reverses(self, corrupts_heads: bool) -> bool:
        """What `query` is to be told for this side."""
        return corrupts_heads and not self.reciprocal

    def of_side(self, by_relation: Sequence[_Table], corrupts_heads: bool) -> Sequence[_Table]:
        """Pick what this side uses of the tables that a relation id indexes."""
        if not self.reciprocal:
            return by_relation
        half = len(by_relation) // 2
        return by_relation[half:] if corrupts_heads else by_relation[:half]

    def query(self, anchors: Tensor, relation: Rows, corrupts_heads: bool) -> Tensor:
        raise NotImplementedError

    def paired(self, queries: Tensor, answers: Tensor, relation: Rows) -> Tensor:
        """(n, width) twice -> (n,)"""
        return row_sums(queries * answers)

    def against(self, queries: Tensor, candidates: Tensor, relation: Rows) -> Tensor:
        """(chunks, n, width) and (chunks, k, width) -> (chunks, n, k)"""
        return _products_transposed(queries, candidates)


class DistMult(Model):
    """sum(h * r * t) (Yang et al., 2015)"""

    def query(self, anchors: Tensor, relation: Rows, corrupts_heads: bool) -> Tensor:
        return anchors * relation[0]


class ComplEx(Model):
    """Re sum(h * r * conj(t)) (Trouillon et al., 2016)"""

    is_complex = True

    def query(self, anchors: Tensor, relation: Rows, corrupts_heads: bool) -> Tensor:
        real, imaginary = _halves(relation[0])
        return _complex_product(anchors, real, imaginary, corrupts_heads)


class SimplE(Model):
    """sum(h1 * r1 * t2 + t1 * r2 * h2) / 2 over halves, clipped (Kazemi and Poole, 2018)"""

    def query(self, anchors: Tensor, relation: Rows, corrupts_heads: bool) -> Tensor:
        first, second = _halves(anchors * 0.5)
        forward, backward = _halves(relation[0])
        if corrupts_heads:
            return _join((second * forward, first * backward))
        return _join((second * backward, first * forward))

    def paired(self, queries: Tensor, answers: Tensor, relation: Rows) -> Tensor:
        return ops.clamp(row_sums(queries * answers), -_SIMPLE_LIMIT, _SIMPLE_LIMIT)

    def against(self, queries: Tensor, candidates: Tensor, relation: Rows) -> Tensor:
        return ops.clamp(_products_transposed(queries, candidates), -_SIMPLE_LIMIT, _SIMPLE_LIMIT)


class RESCAL(Model):
    """h^T R t (Nickel et al., 2011)"""

    def query(self, anchors: Tensor, relation: Rows, corrupts_heads: bool) -> Tensor:
        if not corrupts_heads:
            return _times_matrices(anchors, relation[0])
        count, width = anchors.shape
        matrices = relation[0].reshape(count, width, width)
        return _products_transposed(anchors.reshape(count, 1, width), matrices).reshape(count, -1)


class _Distance(Model):
    """gamma - length(query - answer); the length is L1, and the query a translation, by default."""

    expands_pairs = True

    def length(self, difference: Tensor) -> Tensor:
        return row_sums(ops.abs(difference))

    def query(self, anchors: Tensor, relation: Rows, corrupts_heads: bool) -> Tensor:
        return anchors - relation[0] if corrupts_heads else anchors + relation[0]

    def paired(self, queries: Tensor, answers: Tensor, relation: Rows) -> Tensor:
        return self.gamma - self.length(queries - answers)

    def against(self, queries: Tensor, candidates: Tensor, relation: Rows) -> Tensor:
        return self.gamma - self.length(queries.expand_dims(2) - candidates.expand_dims(1))


class TransEL1(_Distance):
    """gamma - L1(h + r - t) (Bordes et al., 2013)"""


class TransEL2(_Distance):
    """gamma - L2(h + r - t) (Bordes et al., 2013)"""

    expands_pairs = False
    subtracts_squares = True

    def length(self, difference: Tensor) -> Tensor:
        return root(row_sums(difference * difference))

    def against(self, queries: Tensor, candidates: Tensor, relation: Rows) -> Tensor:
        squares = (
            row_sums(queries * queries).expand_dims(2)
            + row_sums(candidates * candidates).expand_dims(1)
            - 2.0 * _products_transposed(queries, candidates)
        )
        return self.gamma - root(squares)


class RotatE(_Distance):
    """gamma - sum abs(h * exp(i * angle) - t) (Sun et al., 2019)"""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.radians = math.pi / spec.initial_range

    def length(self, difference: Tensor) -> Tensor:
        real, imaginary = _halves(difference * difference)
        return row_sums(ops.sqrt(real + imaginary + TINY))

    def query(self, anchors: Tensor, relation: Rows, corrupts_heads: bool) -> Tensor:
        angles = relation[0] * self.radians
        return _complex_product(anchors, ops.cos(angles), ops.sin(angles), corrupts_heads)


class TransR(_Distance):
    """gamma - L1(hM + r - tM) (Lin et al., 2015)"""

    def query(self, anchors: Tensor, relation: Rows, corrupts_heads: bool) -> Tensor:
        projected = _times_matrices(anchors, relation[1])
        return projected - relation[0] if corrupts_heads else projected + relation[0]

    def paired(self, queries: Tensor, answers: Tensor, relation: Rows) -> Tensor:
        return self.gamma - self.length(queries - _times_matrices(answers, relation[1]))

    def against(self, queries: Tensor, candidates: Tensor, relation: Rows) -> Tensor:
        chunks, count, width = queries.shape
        # With a chunk's matrices side by side, one product projects its candidates by them all.
        matrices = relation[1].reshape(chunks, count, -1, width).transpose(0, 2, 1, 3)
        projected = _products(candidates, matrices.reshape(chunks, -1, count * width))
        difference = projected.reshape(chunks, -1, count, width) - queries.expand_dims(1)
        return self.gamma - self.length(difference).transpose(0, 2, 1)


MODELS: dict[str, type[Model]] = {
    "TransE": TransEL2,
    "TransE_l1": TransEL1,
    "TransE_l2": TransEL2,
    "TransR": TransR,
    "RESCAL": RESCAL,
    "DistMult": DistMult,
    "ComplEx": ComplEx,
    "RotatE": RotatE,
    "SimplE": SimplE,
}
