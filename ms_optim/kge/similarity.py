"""Similarities of two rows, as models whose query is the left row itself."""

from __future__ import annotations

from mindspore import Tensor

from ms_optim.kge.scores import TINY, Model, Rows, TransEL1, TransEL2, root, row_sums


class _Dot(Model):
    def query(self, anchors: Tensor, relation: Rows, corrupts_heads: bool) -> Tensor:
        return anchors

    def scaled(self, products: Tensor, left_squares: Tensor, right_squares: Tensor) -> Tensor:
        return products

    def paired(self, queries: Tensor, answers: Tensor, relation: Rows) -> Tensor:
        squares = row_sums(queries * queries), row_sums(answers * answers)
        return self.scaled(Model.paired(self, queries, answers, relation), *squares)

    def against(self, queries: Tensor, candidates: Tensor, relation: Rows) -> Tensor:
        return self.scaled(
            Model.against(self, queries, candidates, relation),
            row_sums(queries * queries).expand_dims(2),
            row_sums(candidates * candidates).expand_dims(1),
        )


class _Cosine(_Dot):
    def scaled(self, products: Tensor, left_squares: Tensor, right_squares: Tensor) -> Tensor:
        return products / root(left_squares) / root(right_squares)


class _Jaccard(_Dot):
    def scaled(self, products: Tensor, left_squares: Tensor, right_squares: Tensor) -> Tensor:
        return products / (left_squares + right_squares - products + TINY)


# A translation by a relation of zeros leaves the distance between the two rows.
SIMILARITIES: dict[str, type[Model]] = {
    "cosine": _Cosine,
    "l2": TransEL2,
    "l1": TransEL1,
    "dot": _Dot,
    "ext_jaccard": _Jaccard,
}
