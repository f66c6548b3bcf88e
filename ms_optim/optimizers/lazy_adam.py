"""LazyAdam."""

from mindspore import nn

from ms_optim.optimizers import drop_in
from ms_optim.optimizers.adam import Adam
from ms_optim.sparse.optimizer import RowUpdates


class LazyAdam(RowUpdates, Adam, nn.LazyAdam):
    """Adam that updates only the rows that a `sparse.Embedding` looked up.

    For each such row, with its repeats summed into `g` and `t` counting the table's updates:

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w = w - lr * sqrt(1 - beta2 ** t) / (1 - beta1 ** t) * m / (sqrt(v) + eps)

    Other rows keep their weights and moments, as under `torch.optim.SparseAdam`. Dense
    parameters are updated as by `Adam`, so this is a drop-in for `mindspore.nn.LazyAdam`.

    Kingma and Ba, "Adam: a method for stochastic optimization" (2015).

    Args:
        params: Parameters, or groups of them.
        learning_rate, beta1, beta2, eps, use_locking, use_nesterov, weight_decay, loss_scale,
            use_amsgrad, use_lazy, use_offload, eps_after_correction, decoupled_weight_decay:
            As in `Adam`.
        **options: See `ms_optim.Optimizer`.
    """

    rule = staticmethod(Adam.rule)  # Declared here, so that checkpoints say LazyAdam.
    _rows_share_t = True
    stock = drop_in.Stock(
        derived=(drop_in.beta_power("beta1", (1,)), drop_in.beta_power("beta2", (1,))),
        adds_decay=True,
        is_lazy=True,
    )
