"""SOAP.

Both moments are kept in the eigenbasis. The paper renews it at the end of a step; here that happens
at the start of the next, which gives the same weights with one call fewer.
"""

from mindspore import Tensor, ops

from ms_optim.arguments import Beta, Count, NonNegative, Options, Params, Positive, Unpack
from ms_optim.cell.optimizer import Optimizer
from ms_optim.language import Functions, Scope, X, with_settings
from ms_optim.optimizers.adam import AdamW
from ms_optim.rules import stacks
from ms_optim.rules.moments import average, moment_states
from ms_optim.rules.stacks import side_names, side_states, with_axes

_qr, _sort = ops.Qr(), ops.Sort(-1, descending=True)


class SOAP(Optimizer):
    """Adam in the eigenbases `L` and `R` of Shampoo's statistics, and AdamW for vectors.

        h = L.T @ g @ R
        m = beta1 * m + (1 - beta1) * h
        v = beta2 * v + (1 - beta2) * h ** 2
        u = sqrt(1 - beta2 ** k) / (1 - beta1 ** k) * L @ (m / (sqrt(v) + eps)) @ R.T
        w = (w - lr * u) * (1 - lr * weight_decay)
        left = shampoo_beta * left + (1 - shampoo_beta) * g @ g.T
        right = shampoo_beta * right + (1 - shampoo_beta) * g.T @ g

    A matrix's first gradient only gives the first bases and does not move it, so `k = t - 1`.
    A parameter of more than two dimensions is the matrix of its first by all the others. A side
    that is too long is not turned. With no side, as for a vector, the step is `AdamW`'s. To give
    that to embeddings and output layers too: `{"params": embeddings, "rule": ms_optim.AdamW}`.

    If a matrix's sides differ by more than 1, its first basis includes a null space, in which each
    eigensolver chooses differently. Such runs repeat exactly on one device, but do not match
    another implementation's weights.

    Vyas et al., "SOAP: improving and stabilizing Shampoo using Adam" (2024).

    Args:
        params: A list of Parameters, or of groups.
        learning_rate: The learning rate, `lr`.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of `v`.
        weight_decay: Applies to all parameters, including those of norm layers.
        shampoo_beta: The decay of `opt.left` and `opt.right`; `beta2` if None.
        precondition_frequency: After this many updates, `opt.left_basis` and `opt.right_basis`
            take a step of the power iteration.
        max_precondition_dim: The longest side that is turned, at 8 bytes times its square.
        **options: The keywords of `ms_optim.Optimizer`. `state_dtype` applies to `m` and `v` only.

    Examples:
        >>> w = ms.Parameter([[1.0, -2.0], [3.0, 1.0]], "w")
        >>> opt = ms_optim.SOAP([w], learning_rate=0.1)
        >>> for target in range(10):
        ...     updated = opt([2 * (w - target)])  # The gradient of (w - target) ** 2.
        >>> print(w.asnumpy().ravel().round(2))
        [ 1.63 -0.82  2.85  1.63]
    """

    def __init__(
        self,
        params: Params,
        learning_rate: NonNegative = 3e-3,
        beta1: Beta = 0.95,
        beta2: Beta = 0.95,
        eps: Positive = 1e-8,
        weight_decay: NonNegative = 0.01,
        shampoo_beta: Beta | None = None,
        precondition_frequency: Count = 10,
        max_precondition_dim: Count = 10000,
        **options: Unpack[Options],
    ) -> None:
        super().configure(locals())

    states = (*moment_states(), *side_states(1, "basis"), *side_states(2, "basis"))
    settings_for = staticmethod(with_axes)

    @staticmethod
    def rule(F: Functions, p: X, g: X, s: Scope) -> X:
        if not s.axes:
            return AdamW.rule(F, p, g, with_settings(s, amsgrad=False))
        # The first gradient only starts the statistics: the bases are still zeros, and so is `m`.
        g = stacks.squarable(F, g)
        t, names = s.t, side_names(s.axes, "basis")
        due, sides = (
            (t > 2) & ((t - 2) % s.precondition_frequency == 0),
            [getattr(s, name) for name in names],
        )
        kept = s.beta2 if s.shampoo_beta is None else s.shampoo_beta
        values = g, F.where(due, s.m, 0), F.where(due, s.v, 0), t == 2, due, kept, *sides
        g, m, v, *sides = F.matrix(
            _into_basis, *values, like=(g, s.m, s.v, *sides), settings=(s.axes,)
        )
        for name, side in zip(names, sides):
            setattr(s, name, side)
        s.m, s.v = F.where(due, m, s.m), F.where(due, v, s.v)
        s.m, s.v = average(s.m, g, s.beta1), average(s.v, g * g, s.beta2)
        direction = s.m / (F.sqrt(s.v) + s.eps)
        direction = F.matrix(_out_of_basis, direction, *sides[1::2], settings=(s.axes,))
        rate = s.lr * F.sqrt(1 - s.beta2 ** (t - 1)) / (1 - s.beta1 ** (t - 1))
        return F.where(t > 1, (p - rate * direction) * (1 - s.lr * s.weight_decay), p)


def _into_basis(
    g: Tensor, m: Tensor, v: Tensor, first: Tensor, due: Tensor, kept: Tensor, *rest: Tensor
) -> tuple[Tensor, ...]:
    gradient = stacks.as_matrices(g)
    turned, m, v = gradient, stacks.as_matrices(m), stacks.as_matrices(v)
    sides: tuple[Tensor, ...] = ()
    for side, axis in enumerate(rest[-1]):
        statistics = rest[2 * side]
        basis = _started(rest[2 * side + 1], statistics, first)
        basis, m, v = _renewed(basis, m, v, statistics, due, axis)
        turned = stacks.times_along(turned, basis, axis)
        sides = sides + (stacks.with_gram(statistics, gradient, axis, kept, 1 - kept), basis)  # noqa: RUF005
    return (turned.reshape(g.shape), m.reshape(g.shape), v.reshape(g.shape)) + sides  # noqa: RUF005


def _started(basis: Tensor, statistics: Tensor, first: Tensor) -> Tensor:
    if first.sum() > 0:
        return stacks.chosen(first, ops.flip(stacks.eigen(statistics)[1], (2,)), basis)
    return basis


def _renewed(
    basis: Tensor, m: Tensor, v: Tensor, statistics: Tensor, due: Tensor, axis: int
) -> tuple[Tensor, Tensor, Tensor]:
    """One step of the power iteration. `v` follows the order of the eigenvalues, and `m` turns."""
    if due.sum() > 0:
        image = stacks.product(_tamed(statistics), basis)
        order = _sort(stacks.mean_along(basis * image, 1)[:, 0])[1]
        new = _qr(_reordered(image, order, 2))[0]
        m = stacks.times_along(stacks.times_transpose_along(m, basis, axis), new, axis)
        return stacks.chosen(due, new, basis), m, _reordered(v, order, axis)
    return basis, m, v


def _tamed(statistics: Tensor) -> Tensor:
    """QR squares them once more. Their scale does not matter, so large ones are made smaller."""
    is_large = ops.cast(statistics.max((1, 2)) > 2.0**50, statistics.dtype)
    return stacks.each_scaled(statistics, 1 - is_large + is_large * 2.0**-60)


def _reordered(x: Tensor, order: Tensor, axis: int) -> Tensor:
    index = ops.broadcast_to(order.expand_dims(3 - axis), x.shape)
    return ops.gather_elements(x, axis, index)


def _out_of_basis(direction: Tensor, *rest: Tensor) -> Tensor:
    turned = stacks.as_matrices(direction)
    for side, axis in enumerate(rest[-1]):
        turned = stacks.times_transpose_along(turned, rest[side], axis)
    return turned.reshape(direction.shape)
