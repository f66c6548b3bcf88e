"""DGL-KE's optimizer."""

from __future__ import annotations

from typing import Any

from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, Settings
from ms_optim.language.rule import Rule, State
from ms_optim.rules.row_adagrad import row_adagrad
from ms_optim.sparse.optimizer import RowUpdates
from ms_optim.sparse.trace import StandIn

_RULE = Rule(row_adagrad, (State("accum", per="tensor", dtype="float32"),))


def _for_tables_only(settings: Settings, parameter: Any) -> Rule:
    if not isinstance(parameter, StandIn):
        raise ValueError(
            f"RowAdagrad updates sparse embeddings only, got the parameter {parameter.name!r}; "
            'put that in a group with another "rule"'
        )
    return _RULE


class RowAdagrad(RowUpdates):
    """Adagrad with one accumulator for each row of a table, as in DGL-KE.

    With `g_k` the gradients that one update has for a row:

        accum = accum + sum over k of mean(g_k ** 2)
        w = w - lr * (sum over k of g_k) / (sqrt(accum) + eps)

    So each repeat of an id adds its own square; every other rule sums the repeats first.

    Zheng et al., "DGL-KE: training knowledge graph embeddings at scale" (2020).

    Args:
        params: Sparse embeddings' trainable Parameters, or groups of them.
        learning_rate: A number, a list or a schedule.
        eps: Added to the root of `opt.accum`.
        **options: See `ms_optim.Optimizer`.
    """

    _recipe = Recipe(_for_tables_only, {"eps": checks.POSITIVE})

    def __init__(
        self, params: Any, learning_rate: Any = 0.01, eps: Any = 1e-10, **options: Any
    ) -> None:
        super().__init__(params, options, learning_rate=learning_rate, eps=eps)
