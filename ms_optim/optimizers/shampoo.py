"""Shampoo."""

from dataclasses import replace
from typing import Literal

from mindspore import Tensor, ops

from ms_optim.arguments import Beta, Count, Fraction, NonNegative, Options, Params, Positive, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Functions, Scope, X
from ms_optim.rules import stacks
from ms_optim.rules.moments import average, moment_states
from ms_optim.rules.stacks import side_names, side_states, with_axes

_M, _V = moment_states(("momentum_buffer", "graft_sq"))


class Shampoo(Optimizer):
    """Shampoo, with each tensor's step as long as a diagonal method's (grafting).

        left = beta2 * left + (1 - beta2) * g @ g.T  # a plain sum if beta2 is 1
        right = beta2 * right + (1 - beta2) * g.T @ g
        v = beta2 * v + (1 - beta2) * g ** 2  # with the default graft
        d = g / (sqrt(v) + eps)
        u = matrix_power(left, -1 / 4) @ g @ matrix_power(right, -1 / 4)
        m = momentum * m + (1 - momentum) * norm(d) / norm(u) * u
        w = w * (1 - lr * weight_decay) - lr * m

    A parameter of more than two dimensions is the matrix of its first by all the others. A side
    that is too long is left out, and the other's power is then -1/2. With no side, as for a vector,
    `u` is `d`. Until the first roots are taken, they count as the identity.

    Gupta et al., "Shampoo: preconditioned stochastic tensor optimization" (2018); Anil et al.,
    "Scalable second order optimization for deep learning" (2020).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        momentum: The decay of `m`, which is `opt.momentum_buffer`.
        beta2: The decay of `opt.left`, `opt.right` and RMSProp's `v`.
        eps: Added to the root of `v`.
        weight_decay: Applies to all parameters, including those of norm layers.
        nesterov: Step along `momentum * m + (1 - momentum) * u`.
        graft: `"rmsprop"` or `"adagrad"` for that method's `v`, which is `opt.graft_sq`; `"sgd"`
            for `d = g`; None to leave `u` its own length.
        matrix_eps: This share of the greatest eigenvalue is added to each before the power.
        precondition_frequency: `opt.left_root` and `opt.right_root` are taken at each multiple of
            this many updates.
        max_precondition_dim: The longest side that is preconditioned, at 8 bytes times its square.
        **options: The keywords of `ms_optim.Optimizer`. `state_dtype` applies to `m` and `v` only.

    Examples:
        >>> w = ms.Parameter([[1.0, -2.0], [3.0, 1.0]], "w")
        >>> opt = ms_optim.Shampoo([w], learning_rate=0.1)
        >>> for _ in range(10):
        ...     updated = opt([2 * w])  # The gradient of w ** 2.
        >>> print(w.asnumpy().ravel().round(2))
        [-0.04  0.07 -0.11 -0.04]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 1e-3,
        momentum: Beta = 0.9,
        beta2: Fraction = 0.99,
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.0,
        nesterov: bool = False,
        graft: Literal["rmsprop", "adagrad", "sgd"] | None = "rmsprop",
        matrix_eps: Positive = 1e-6,
        precondition_frequency: Count = 10,
        max_precondition_dim: Count = 8192,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (
        _M,
        replace(_V, when=lambda settings: settings["graft"] in ("rmsprop", "adagrad")),
        *side_states(1, "root"),
        *side_states(2, "root"),
    )
    settings_for = staticmethod(with_axes)

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        g = stacks.squarable(F, g)
        added, direction = F.where(s.beta2 == 1, 1, 1 - s.beta2), g
        if s.graft in ("rmsprop", "adagrad"):
            s.v = s.v + g * g if s.graft == "adagrad" else s.beta2 * s.v + added * g * g
            direction = g / (F.sqrt(s.v) + s.eps)
        if names := side_names(s.axes, "root"):
            due, sides = s.t % s.precondition_frequency == 0, [getattr(s, name) for name in names]
            values = g, due, s.beta2, added, s.matrix_eps, *sides
            turned, *sides = F.matrix(
                _preconditioned, *values, like=(g, *sides), settings=(s.axes,)
            )
            for name, side in zip(names, sides):
                setattr(s, name, side)
            unset = F.norm(turned) == 0  # The roots start as zeros, which stand for the identity.
            length = F.where(unset, F.norm(g), F.norm(turned))
            scale = 1 if s.graft is None else F.where(length == 0, 0, F.norm(direction) / length)
            direction = scale * F.where(unset, g, turned)
        s.m = average(s.m, direction, s.momentum)
        step = average(s.m, direction, s.momentum) if s.nesterov else s.m
        return p * (1 - s.lr * s.weight_decay) - s.lr * step


def _preconditioned(
    g: Tensor, due: Tensor, kept: Tensor, added: Tensor, damping: Tensor, *rest: Tensor
) -> tuple[Tensor, ...]:
    axes = rest[-1]
    gradient = stacks.as_matrices(g)
    turned = gradient
    sides: tuple[Tensor, ...] = ()
    for side, axis in enumerate(axes):
        statistics = stacks.with_gram(rest[2 * side], gradient, axis, kept, added)
        root = _refreshed(rest[2 * side + 1], statistics, due, damping, len(axes))
        turned = stacks.times_along(turned, root, axis)
        sides = sides + (statistics, root)  # noqa: RUF005
    return (turned.reshape(g.shape),) + sides  # noqa: RUF005


def _refreshed(
    root: Tensor, statistics: Tensor, due: Tensor, damping: Tensor, sides: int
) -> Tensor:
    if due.sum() > 0:
        return stacks.chosen(due, _inverse_root(statistics, damping, sides), root)
    return root


def _inverse_root(statistics: Tensor, damping: Tensor, sides: int) -> Tensor:
    """The power -1/2 for one side, and -1/4 for two. Zero statistics give zeros."""
    values, vectors = stacks.eigen(statistics)
    values = ops.relu(values) + stacks.each_scaled(values[:, :, -1:], damping)
    # Not Pow, whose last bit on CPU varies from call to call, so that no run would resume exactly.
    roots = ops.sqrt(values if sides == 1 else ops.sqrt(values))
    powers = ops.select(values <= 0, ops.zeros_like(values), 1 / roots)
    return stacks.second_transposed(vectors * powers, vectors)
