"""Adam, AdamW, AdamWeightDecay and LazyAdam."""

from mindspore import nn

from ms_optim.arguments import Beta, NonNegative, Options, Params, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Functions, Scope, Settings, State, X
from ms_optim.optimizers import drop_in
from ms_optim.rules.decay import decayed
from ms_optim.rules.moments import average, moment_states


class Adam(Optimizer, nn.Adam):
    """Adam; a drop-in for `mindspore.nn.Adam`.

        g = g + weight_decay * w
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w = w - lr * sqrt(1 - beta2 ** t) / (1 - beta1 ** t) * m / (sqrt(v) + eps)

    Kingma and Ba, "Adam: a method for stochastic optimization" (2015).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.moment1`.
        beta2: The decay of `v`, which is `opt.moment2`.
        eps: Added to the root of the uncorrected `v`.
        use_locking: Let one thread at a time call the optimizer.
        use_nesterov: Step along `beta1 * m + (1 - beta1) * g`.
        weight_decay: The L2 penalty. Without groups, names with `beta` or `gamma` are exempt.
        loss_scale: What the gradients are divided by.
        use_amsgrad: Divide by the greatest `v` so far, `opt.vhat` (Reddi et al., 2018).
        use_lazy: Update only the rows of a sparse gradient, as `LazyAdam` does.
        use_offload: `offload=True` on a GPU. On CPU the state lies on the host anyway.
        eps_after_correction: Add `eps` to the root of the corrected `v`, as torch does.
        decoupled_weight_decay: Shrink the weights by `lr * weight_decay`, and leave `g` alone.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.Adam([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.08 -1.02]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        eps: NonNegative = 1e-8,
        use_locking: bool = False,
        use_nesterov: bool = False,
        weight_decay: NonNegative = 0.0,
        loss_scale: drop_in.LossScale = 1.0,
        use_amsgrad: bool = False,
        *,
        use_lazy: bool = False,
        use_offload: bool = False,
        eps_after_correction: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[drop_in.Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.adams_moments("adam", moment1="m", moment2="v", max_exp_avg_sq="vhat")
    stock = drop_in.Stock(
        counters=(drop_in.beta_power("beta1"), drop_in.beta_power("beta2")),
        adds_decay=True,
        is_lazy="use_lazy",
    )
    states = (
        *moment_states(("moment1", "moment2")),
        # A maximum would ratchet up on every upward rounding.
        State("vhat", compress="unsafe", when="use_amsgrad"),
    )

    @staticmethod
    def validate(settings: Settings) -> None:
        chosen = [name for name in ("use_amsgrad", "use_lazy", "use_offload") if settings[name]]
        if len(chosen) > 1:
            raise ValueError(
                f"{' and '.join(chosen)} cannot both be True, as in mindspore.nn.Adam; keep one"
            )

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        p, g = decayed(p, g, s)
        s.m = s.beta1 * s.m + (1 - s.beta1) * g
        s.v = v = s.beta2 * s.v + (1 - s.beta2) * (g * g)
        m = s.beta1 * s.m + (1 - s.beta1) * g if s.use_nesterov else s.m
        if s.use_amsgrad:
            s.vhat = v = F.maximum(s.vhat, v)
        root = F.sqrt(1 - s.beta2**s.t)
        eps = s.eps * root if s.eps_after_correction else s.eps
        return p - s.lr * (root / (1 - s.beta1**s.t) * m / (F.sqrt(v) + eps))


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w = w * (1 - lr * weight_decay)
        w = w - lr / (1 - beta1 ** t) * m / (sqrt(v / (1 - beta2 ** t)) + eps)

    Loshchilov and Hutter, "Decoupled weight decay regularization" (2019).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of the corrected `v`.
        weight_decay: Applies to all parameters, including those of norm layers.
        amsgrad: Divide by the greatest `v` so far, `opt.max_exp_avg_sq` (Reddi et al., 2018).
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.AdamW([w], learning_rate=0.1, weight_decay=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.03 -0.88]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        eps: NonNegative = 1e-8,
        weight_decay: NonNegative = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.adams_moments("adam", moment1="m", moment2="v", vhat="vhat")
    states = (
        *moment_states(),
        State(
            "vhat",
            attribute="max_exp_avg_sq",
            prefix="max_exp_avg_sq.",
            compress="unsafe",
            when="amsgrad",
        ),
    )

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        s.m = s.beta1 * s.m + (1 - s.beta1) * g
        s.v = v = s.beta2 * s.v + (1 - s.beta2) * (g * g)
        if s.amsgrad:
            s.vhat = v = F.maximum(s.vhat, v)
        root = F.sqrt(1 - s.beta2**s.t)  # Both corrections, with one division for each element.
        direction = root / (1 - s.beta1**s.t) * s.m / (F.sqrt(v) + s.eps * root)
        return p * (1 - s.lr * s.weight_decay) - s.lr * direction


class AdamWeightDecay(Optimizer, nn.AdamWeightDecay):
    """BERT's Adam, which has no bias correction; a drop-in for `mindspore.nn.AdamWeightDecay`.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g ** 2
        w = w - lr * (m / (sqrt(v) + eps) + weight_decay * w)

    Devlin et al., "BERT: pre-training of deep bidirectional transformers for language
    understanding" (2019).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.moments1`.
        beta2: The decay of `v`, which is `opt.moments2`.
        eps: Added to the root of `v`.
        weight_decay: Decoupled. Without groups, `beta` and `gamma` names are exempt.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.AdamWeightDecay([w], learning_rate=0.01, weight_decay=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.46 -1.44]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        beta1: Beta = 0.9,
        beta2: Beta = 0.999,
        eps: NonNegative = 1e-6,
        weight_decay: NonNegative = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.adams_moments()
    stock = drop_in.Stock()
    states = moment_states(("moments1", "moments2"), ("adam_m", "adam_v"))

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        s.m, s.v = average(s.m, g, s.beta1), average(s.v, g * g, s.beta2)
        return p - s.lr * (s.m / (F.sqrt(s.v) + s.eps) + s.weight_decay * p)


class LazyAdam(Adam, nn.LazyAdam):
    """Adam that updates only the rows that a `sparse.Embedding` looked up.

    Each such row follows the equations of `Adam`, with its repeats summed into `g` and with `t`
    counting the table's updates. Other rows keep their weights and moments, as under
    `torch.optim.SparseAdam`. Dense parameters are updated as by `Adam`, whose arguments it takes,
    so this is a drop-in for `mindspore.nn.LazyAdam`.

    Kingma and Ba, "Adam: a method for stochastic optimization" (2015).

    Examples:
        >>> layer = ms_optim.sparse.Embedding(4, 1, embedding_table="ones")
        >>> opt = ms_optim.LazyAdam(layer.trainable_params(), learning_rate=0.1)
        >>> updated = opt(ms.grad(layer, None, opt.parameters)(ms.Tensor([0, 2])))
        >>> print(layer.embedding_table.asnumpy().ravel().round(2))
        [0.9 1.  0.9 1. ]
    """

    rule = staticmethod(Adam.rule)  # Declared here, so that checkpoints say LazyAdam.
    stock = drop_in.Stock(
        counters=(drop_in.beta_power("beta1", (1,)), drop_in.beta_power("beta2", (1,))),
        adds_decay=True,
        is_lazy=True,
    )
