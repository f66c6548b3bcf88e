"""Adagrad, ProximalAdagrad, FTRL and Adadelta."""

from typing import Annotated

from mindspore import nn

from ms_optim.arguments import Fraction, NonNegative, Params, Positive, Range, Scheduled, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Described, Functions, Scope, Settings, State, X
from ms_optim.optimizers import drop_in
from ms_optim.rules.moments import average

_Start = Annotated[float, Range(0, fixed=True)]
_Power = Annotated[Scheduled, Range(high=0, includes_low=False, includes_high=True)]
_SUM = State("squares", init="accum", attribute="accum", prefix="accum.", compress="nonnegative")


class Adagrad(Optimizer, nn.Adagrad):
    """Adagrad; a drop-in for `mindspore.nn.Adagrad`.

        g = g + weight_decay * w
        accum = accum + g ** 2
        w = w - lr / (1 + (t - 1) * lr_decay) * g / sqrt(accum + eps)

    Duchi et al., "Adaptive subgradient methods for online learning and stochastic optimization"
    (2011). For torch's form, pass `accum=0, eps=1e-10, eps_in_root=False`.

    Args:
        params: A list of Parameters, or of groups.
        accum: Where `opt.accum` starts.
        learning_rate: The learning rate, `lr`.
        update_slots: False keeps `opt.accum` as it is.
        loss_scale: What the gradients are divided by.
        weight_decay: The L2 penalty. Without groups, names with `beta` or `gamma` are exempt.
        eps: The default is what the stock CPU kernel adds.
        eps_in_root: False divides by `sqrt(accum) + eps`.
        lr_decay: Lowers the rate with the number of updates.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.Adagrad([w], learning_rate=0.3)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.08 -0.76]
    """

    def __init__(
        self,
        params: Params,
        accum: _Start = 0.1,
        learning_rate: NonNegative = 1e-3,
        update_slots: bool = True,
        loss_scale: drop_in.LossScale = 1.0,
        weight_decay: NonNegative = 0.0,
        *,
        eps: NonNegative = 1e-8,
        eps_in_root: bool = True,
        lr_decay: NonNegative = 0.0,
        **options: Unpack[drop_in.Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.Imports({"sum.": "squares"})
    stock = drop_in.Stock(adds_decay=True)
    states = (_SUM,)

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = g + s.weight_decay * p
        if s.update_slots:
            s.squares = s.squares + g * g
        root = F.sqrt(s.squares + s.eps) if s.eps_in_root else F.sqrt(s.squares) + s.eps
        rate = s.lr / (1 + (s.t - 1) * s.lr_decay)
        step = rate * g / root
        return p - F.where(s.eps > 1e-30, step, F.where(root == 0, 0, step))


class ProximalAdagrad(Optimizer, nn.ProximalAdagrad):
    """Adagrad with L1 and L2 penalties; a drop-in for `mindspore.nn.ProximalAdagrad`.

        g = g + weight_decay * w
        accum = accum + g ** 2
        rate = lr / sqrt(accum)
        w = w - rate * g
        w = sign(w) * max(abs(w) - rate * l1, 0) / (1 + rate * l2)

    Duchi and Singer, "Efficient learning using forward-backward splitting" (2009).

    Args:
        params: A list of Parameters, or of groups.
        accum: Where `opt.accum` starts. An element stays as it is while its sum is 0.
        learning_rate: The learning rate, `lr`.
        l1: The L1 penalty, which sets small weights to exactly 0.
        l2: The L2 penalty of the proximal step.
        use_locking: Let one thread at a time call the optimizer.
        loss_scale: What the gradients are divided by.
        weight_decay: Joins the gradient. Without groups, `beta` and `gamma` names are exempt.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.ProximalAdagrad([w], learning_rate=0.5, l1=1.0)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [0. 0.]
    """

    def __init__(
        self,
        params: Params,
        accum: _Start = 0.1,
        learning_rate: NonNegative = 1e-3,
        l1: NonNegative = 0.0,
        l2: NonNegative = 0.0,
        use_locking: bool = False,
        loss_scale: drop_in.LossScale = 1.0,
        weight_decay: NonNegative = 0.0,
        **options: Unpack[drop_in.Options],
    ) -> None:
        super().configure(locals())

    stock = drop_in.Stock(adds_decay=True, is_lazy=True)
    states = (_SUM,)

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        # Both steps are multiplied through by the root, which leaves one division.
        g = g + s.weight_decay * p
        s.squares = s.squares + g * g
        root = F.sqrt(s.squares)
        unpenalized, threshold = p * root - s.lr * g, s.lr * s.l1
        pull = s.lr * (g + s.l2 * p) + F.clip(unpenalized, -threshold, threshold)
        moved = F.where(abs(unpenalized) < threshold, 0, p - pull / (root + s.lr * s.l2))
        return F.where(root == 0, p, moved)


class FTRL(Optimizer, nn.FTRL):
    """Follow the regularized leader; a drop-in for `mindspore.nn.FTRL`.

        moments = initial_accum  # at the start
        g = g + weight_decay * w
        new = moments + g ** 2
        linear = linear + g - (new ** -lr_power - moments ** -lr_power) / lr * w
        w = (clip(linear, -l1, l1) - linear) / (new ** -lr_power / lr + 2 * l2)
        moments = new

    McMahan et al., "Ad click prediction: a view from the trenches" (2013). The weights are solved
    for, not stepped: the first update all but forgets how they were initialised.

    Args:
        params: A list of Parameters, or of groups.
        initial_accum: Where `opt.moments` starts.
        learning_rate: The learning rate, `lr`. A change
            rescales the weights, as in TensorFlow; at 0 nothing moves.
        lr_power: At most 0. Any but -0.5 makes the step slower.
        l1: The L1 penalty, which sets small weights to exactly 0.
        l2: The L2 penalty.
        use_locking: Let one thread at a time call the optimizer.
        loss_scale: What the gradients are divided by.
        weight_decay: Joins the gradient of all parameters, including those of norm layers.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.FTRL([w], learning_rate=0.5, l1=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.   -0.23]
    """

    def __init__(
        self,
        params: Params,
        initial_accum: _Start = 0.1,
        learning_rate: NonNegative = 1e-3,
        lr_power: _Power = -0.5,
        l1: NonNegative = 0.0,
        l2: NonNegative = 0.0,
        use_locking: bool = False,
        loss_scale: drop_in.LossScale = 1.0,
        weight_decay: NonNegative = 0.0,
        **options: Unpack[drop_in.Options],
    ) -> None:
        super().configure(locals())

    stock = drop_in.Stock(exempts_norm_layers=False, adds_decay=True, is_lazy=True)
    # The weight is solved for from these two, so their rounding would be the weight's.
    states = (
        State(
            "squares", "initial_accum", attribute="moments", prefix="moments.", compress="unsafe"
        ),
        State("linear", compress="unsafe"),
    )

    @staticmethod
    def settings_for(settings: Settings, parameter: Described) -> Settings:
        return {"takes_roots": settings["lr_power"] == -0.5}  # Many times cheaper than `pow`.

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = g + s.weight_decay * p
        squares, power = s.squares + g * g, 0.5 if s.takes_roots else -s.lr_power
        before, after = s.squares**power, squares**power
        linear = s.linear + g - (after - before) * (1 / s.lr) * p
        curvature = after * (1 / s.lr) + 2 * s.l2
        solved = F.where(curvature == 0, 0, (F.clip(linear, -s.l1, s.l1) - linear) / curvature)
        moves = s.lr > 0  # It divides by the rate, so a rate of 0 is no step.
        s.squares, s.linear = F.where(moves, squares, s.squares), F.where(moves, linear, s.linear)
        return F.where(moves, solved, p)


class Adadelta(Optimizer, nn.Adadelta):
    """Adadelta; a drop-in for `mindspore.nn.Adadelta`, and the same as `torch.optim.Adadelta`.

        g = g + weight_decay * w
        accum = rho * accum + (1 - rho) * g ** 2
        u = sqrt((accum_update + epsilon) / (accum + epsilon)) * g
        accum_update = rho * accum_update + (1 - rho) * u ** 2
        w = w - lr * u

    Zeiler, "ADADELTA: an adaptive learning rate method" (2012).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        rho: The decay of `opt.accum` and `opt.accum_update`.
        epsilon: Above 0, since its root is the size of the first steps.
        loss_scale: What the gradients are divided by.
        weight_decay: The L2 penalty. Without groups, names with `beta` or `gamma` are exempt.
        **options: The keywords of `ms_optim.Optimizer`.

    Examples:
        >>> w = ms.Parameter([1.0, -2.0], "w")
        >>> opt = ms_optim.Adadelta([w], epsilon=1e-3)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().round(2))
        [ 0.27 -1.11]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1.0,
        rho: Fraction = 0.9,
        epsilon: Positive = 1e-6,
        loss_scale: drop_in.LossScale = 1.0,
        weight_decay: NonNegative = 0.0,
        **options: Unpack[drop_in.Options],
    ) -> None:
        super().configure(locals())

    _imports = drop_in.Imports({"square_avg.": "accum", "acc_delta.": "accum_update"})
    stock = drop_in.Stock(adds_decay=True)
    states = (State("accum", compress="nonnegative"), State("accum_update", compress="nonnegative"))

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = g + s.weight_decay * p
        s.accum = average(s.accum, g * g, s.rho)
        update = F.sqrt((s.accum_update + s.epsilon) / (s.accum + s.epsilon)) * g
        s.accum_update = average(s.accum_update, update * update, s.rho)
        return p - s.lr * update
