"""SGD, Momentum and ASGD."""

from mindspore import nn

from ms_optim.arguments import NonNegative, Options, Params, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Functions, Scope, Settings, State, X
from ms_optim.optimizers import drop_in

_IS_UNSTARTED = drop_in.StockState("stat", "stat.", lambda updates: updates == 0)


class SGD(Optimizer, nn.SGD):
    """Stochastic gradient descent; a drop-in for `mindspore.nn.SGD`.

        g = g + weight_decay * w
        accum = g if t == 1 else momentum * accum + (1 - dampening) * g
        u = g + momentum * accum if nesterov else accum
        w = w - lr * u

    Sutskever et al., "On the importance of initialization and momentum in deep learning" (2013).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        momentum: At 0, `accum` is neither read nor written.
        dampening: The share of the gradient that is kept out of `accum`.
        weight_decay: The L2 penalty. Without groups, names with `beta` or `gamma` are exempt.
        nesterov: Look ahead along the momentum.
        loss_scale: What the gradients are divided by.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.SGD([w], learning_rate=0.02, momentum=0.9)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [-0.15  0.31]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 0.1,
        momentum: NonNegative = 0.0,
        dampening: NonNegative = 0.0,
        weight_decay: NonNegative = 0.0,
        nesterov: bool = False,
        loss_scale: drop_in.LossScale = 1.0,
        **options: Unpack[drop_in.Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.Imports(dict.fromkeys(("momentum_buffer.", "momentum_buf."), "accum"))
    stock = drop_in.Stock(adds_decay=True, live=("momentum",), derived=(_IS_UNSTARTED,))
    states = (State("accum"),)

    @staticmethod
    def validate(settings: Settings) -> None:
        if settings["nesterov"] and (settings["momentum"] == 0 or settings["dampening"] != 0):
            raise ValueError(
                "nesterov needs momentum above 0 and dampening 0, got "
                f"momentum={settings['momentum']!r}, dampening={settings['dampening']!r}"
            )

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = g + s.weight_decay * p
        moved = s.momentum * s.accum + F.where(s.t == 1, 1, 1 - s.dampening) * g
        s.accum = F.where(s.momentum > 0, moved, s.accum)
        return p - s.lr * F.where(
            s.momentum > 0, g + s.momentum * moved if s.nesterov else moved, g
        )


class Momentum(Optimizer, nn.Momentum):
    """SGD with momentum; a drop-in for `mindspore.nn.Momentum`.

        g = g + weight_decay * w
        moments = momentum * moments + g
        u = g + momentum * moments if use_nesterov else moments
        w = w - lr * u

    Sutskever et al., "On the importance of initialization and momentum in deep learning" (2013).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        momentum: The decay of `moments`.
        weight_decay: The L2 penalty. Without groups, names with `beta` or `gamma` are exempt.
        loss_scale: What the gradients are divided by.
        use_nesterov: Look ahead along the momentum.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.Momentum([w], learning_rate=0.02, momentum=0.9)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [-0.15  0.31]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative,
        momentum: NonNegative,
        weight_decay: NonNegative = 0.0,
        loss_scale: drop_in.LossScale = 1.0,
        use_nesterov: bool = False,
        **options: Unpack[drop_in.Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.Imports(dict.fromkeys(("momentum_buffer.", "momentum_buf."), "moments"))
    stock = drop_in.Stock(adds_decay=True, live=("momentum",))
    states: tuple[State, ...] = (State("moments"),)

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = g + s.weight_decay * p
        s.moments = s.momentum * s.moments + g  # Unlike SGD's, even while `momentum` is 0.
        return p - s.lr * (g + s.momentum * s.moments if s.use_nesterov else s.moments)


class ASGD(Optimizer, nn.ASGD):
    """Averaged SGD; a drop-in for `mindspore.nn.ASGD`. `averaged()` evaluates with `ax`.

        eta = lr  # at the start
        mu = 1  # at the start
        w = w * (1 - lambd * eta) - eta * (g + weight_decay * w)
        ax = ax + (w - ax) * mu
        eta = lr / (1 + lambd * lr * t) ** alpha
        mu = 1 / max(1, t - t0)

    Polyak and Juditsky, "Acceleration of stochastic approximation by averaging" (1992).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`. A change reaches `eta` one step later.
        lambd: The decay of the weights and of `eta`.
        alpha: The power in `eta`.
        t0: The step after which averaging starts; until then `ax` is the weights.
        weight_decay: The L2 penalty. Without groups, names with `beta` or `gamma` are exempt.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.ASGD([w], learning_rate=0.1, t0=5)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> with opt.averaged():
        ...     print(w.asnumpy().round(2))
        [ 0.15 -0.31]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 0.1,
        lambd: NonNegative = 1e-4,
        alpha: NonNegative = 0.75,
        t0: NonNegative = 1e6,
        weight_decay: NonNegative = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.Imports({"ax.": "ax", "eta.": "eta", "mu.": "mu"}, recomputed=("eta", "mu"))
    stock = drop_in.Stock(adds_decay=True)
    states = (
        State("ax", prefix="ax_.", compress="never"),
        State("eta", per="tensor", prefix="eta_", dtype="float32"),
        State("mu", init=1.0, per="tensor", prefix="mu_", dtype="float32"),
    )

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        eta = F.where(s.t == 1, s.lr, s.eta)
        p = p * (1 - s.lambd * eta) - eta * (g + s.weight_decay * p)
        s.ax = F.where(s.mu == 1, p, s.ax + (p - s.ax) * s.mu)
        s.eta = s.lr / (1 + s.lambd * s.lr * s.t) ** s.alpha
        s.mu = 1 / F.maximum(1, s.t - s.t0)
        return p

    @staticmethod
    def average(F: Functions, p: X, s: Scope) -> X:
        return F.where(s.t > 1, s.ax, p)
