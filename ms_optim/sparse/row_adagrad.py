"""DGL-KE's optimizer."""

from ms_optim.arguments import NonNegative, Options, Params, Positive, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Described, Functions, Scope, Settings, State, X
from ms_optim.settings.request import TableForm


class RowAdagrad(Optimizer):
    """Adagrad with one accumulator for each row of a table, as in DGL-KE.

    With `g_k` the gradients that one update has for a row:

        accum = accum + sum(mean(g_k ** 2))  # the sums run over k
        w = w - lr * sum(g_k) / (sqrt(accum) + eps)

    So each repeat of an id adds its own square; every other rule sums the repeats first.

    Zheng et al., "DGL-KE: training knowledge graph embeddings at scale" (2020).

    Args:
        params: Sparse embeddings' trainable Parameters, or groups of them.
        learning_rate: The learning rate, `lr`.
        eps: Added to the root of `opt.accum`.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> layer = ms_optim.sparse.Embedding(4, 1, embedding_table="ones")
        >>> opt = ms_optim.sparse.RowAdagrad(layer.trainable_params(), learning_rate=0.1)
        >>> updated = opt(ms.grad(layer, None, opt.parameters)(ms.Tensor([0, 2])))
        >>> print(layer.embedding_table.asnumpy().ravel().round(2))
        [0.9 1.  0.9 1. ]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 0.01,
        eps: Positive = 1e-10,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (State("accum", per="tensor", dtype="float32"),)

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        if not isinstance(parameter, TableForm):
            raise ValueError(
                f"RowAdagrad updates sparse embeddings only, got the parameter {parameter.name!r}; "
                'put that in a group with another "rule"'
            )
        return {}

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        s.accum = s.accum + s.mean_squares  # Of each repeat of the row, before `g` sums them.
        return p - s.lr / (F.sqrt(s.accum) + s.eps) * g
