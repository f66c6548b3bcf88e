"""LazyAdam."""

from mindspore import nn

from ms_optim.optimizers import drop_in
from ms_optim.optimizers.adam import Adam
from ms_optim.sparse.optimizer import RowUpdates


class LazyAdam(RowUpdates, Adam, nn.LazyAdam):
    """Adam that updates only the rows that a `sparse.Embedding` looked up.

    Each such row follows the equations of `Adam`, with its repeats summed into `g` and with `t`
    counting the table's updates. Other rows keep their weights and moments, as under
    `torch.optim.SparseAdam`. Dense parameters are updated as by `Adam`, whose arguments it takes,
    so this is a drop-in for `mindspore.nn.LazyAdam`.

    Kingma and Ba, "Adam: a method for stochastic optimization" (2015).

    Example:
        >>> layer = ms_optim.sparse.Embedding(4, 1, embedding_table="ones")
        >>> opt = ms_optim.LazyAdam(layer.trainable_params(), learning_rate=0.1)
        >>> updated = opt(ms.grad(layer, None, opt.parameters)(ms.Tensor([0, 2])))
        >>> print(layer.embedding_table.asnumpy().ravel().round(2))
        [0.9 1.  0.9 1. ]
    """

    rule = staticmethod(Adam.rule)  # Declared here, so that checkpoints say LazyAdam.
    _rows_share_t = True
    stock = drop_in.Stock(
        derived=(drop_in.beta_power("beta1", (1,)), drop_in.beta_power("beta2", (1,))),
        adds_decay=True,
        is_lazy=True,
    )
