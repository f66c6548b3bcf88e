"""Shampoo and SOAP, which keep statistics of each matrix's rows and columns."""

from __future__ import annotations

import functools
from typing import Any

import mindspore as ms

from ms_optim.engine.optimizer import Optimizer
from ms_optim.engine.settings import checks
from ms_optim.engine.settings.recipe import Recipe, Settings
from ms_optim.language.nodes import Shape
from ms_optim.language.rule import Rule, State
from ms_optim.optimizers.adam import ADAM_CHECKS, ADAMW_MOMENTS, moment_states
from ms_optim.rules import adam, shampoo, soap
from ms_optim.rules.stacks import is_matrix, matrix_shape

_SIDE_CHECKS = {
    "precondition_frequency": checks.integer(at_least=1),
    "max_precondition_dim": checks.integer(at_least=1),
}


def _axes(settings: Settings, parameter: ms.Parameter) -> tuple[int, ...]:
    """The sides to precondition, as axes of a stack: 1 for the rows, 2 for the columns."""
    if not is_matrix(parameter.shape):
        return ()
    lengths = enumerate(matrix_shape(parameter.shape), 1)
    return tuple(axis for axis, length in lengths if length <= settings["max_precondition_dim"])


def _with_axes(settings: Settings, parameter: ms.Parameter, grouped: bool) -> Settings:
    return {"axes": _axes(settings, parameter)}


def _square_of_rows(shape: Shape) -> Shape:
    return (matrix_shape(shape)[0],) * 2


def _square_of_columns(shape: Shape) -> Shape:
    return (matrix_shape(shape)[1],) * 2


def _side_states(axes: tuple[int, ...], derived: str) -> tuple[State, ...]:
    """For each side its statistics, and the matrix that is derived from them."""
    sides = {1: ("left", _square_of_rows), 2: ("right", _square_of_columns)}
    return tuple(
        State(name, shape=shape)
        for side, shape in map(sides.__getitem__, axes)
        for name in (side, f"{side}_{derived}")
    )


@functools.cache
def _shampoo_rule(axes: tuple[int, ...], has_diagonal: bool) -> Rule:
    m, v = moment_states(("momentum_buffer", "graft_sq"))
    return Rule(shampoo.shampoo, (m, *[v] * has_diagonal, *_side_states(axes, "root")))


@functools.cache
def _soap_rule(axes: tuple[int, ...]) -> Rule:
    return Rule(soap.soap if axes else adam.adamw, (*ADAMW_MOMENTS, *_side_states(axes, "basis")))


class Shampoo(Optimizer):
    """Shampoo, with each tensor's step as long as a diagonal method's (grafting).

        left = beta2 * left + (1 - beta2) * g g^T           (a plain sum if beta2 is 1)
        right = beta2 * right + (1 - beta2) * g^T g
        d = g / (sqrt(v) + eps)                             (v as `graft` says)
        u = left^(-1/4) g right^(-1/4);  u = u * |d| / |u|
        m = momentum * m + (1 - momentum) * u
        w = w * (1 - lr * weight_decay) - lr * m

    A parameter of more than two dimensions is the matrix of its first by all the others. A side
    that is too long is left out, and the other's power is then -1/2. With no side, as for a vector,
    `u` is `d`. Until the first roots are taken, they count as the identity.

    Gupta et al., "Shampoo: preconditioned stochastic tensor optimization" (2018); Anil et al.,
    "Scalable second order optimization for deep learning" (2020).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other real numbers may be.
        momentum: The decay of `m`, which is `opt.momentum_buffer`.
        beta2: The decay of `opt.left`, `opt.right` and RMSProp's `v`.
        eps: Added to the root of `v`.
        weight_decay: Applies to every parameter that a group does not exempt.
        nesterov: Step along `momentum * m + (1 - momentum) * u`.
        graft: `"rmsprop"` or `"adagrad"` for that method's `v`, which is `opt.graft_sq`; `"sgd"`
            for `d = g`; None to leave `u` its own length.
        matrix_eps: This share of the greatest eigenvalue is added to each before the power.
        precondition_frequency: `opt.left_root` and `opt.right_root` are taken at each multiple of
            this many updates.
        max_precondition_dim: The longest side that is preconditioned, at 8 bytes times its square.
        **options: See `ms_optim.Optimizer`. `state_dtype` applies to `m` and `v` only.
    """

    _recipe = Recipe(
        lambda settings, parameter: _shampoo_rule(
            _axes(settings, parameter), settings["graft"] in ("rmsprop", "adagrad")
        ),
        {
            "momentum": checks.BETA,
            "beta2": checks.FRACTION,
            "eps": checks.POSITIVE,
            "weight_decay": checks.NON_NEGATIVE,
            "nesterov": checks.flag,
            "graft": checks.one_of("rmsprop", "adagrad", "sgd", None),
            "matrix_eps": checks.POSITIVE,
            **_SIDE_CHECKS,
        },
        per_parameter=_with_axes,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 1e-3,
        momentum: Any = 0.9,
        beta2: Any = 0.99,
        eps: Any = 1e-8,
        weight_decay: Any = 0.0,
        nesterov: bool = False,
        graft: str | None = "rmsprop",
        matrix_eps: Any = 1e-6,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 8192,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            momentum=momentum,
            beta2=beta2,
            eps=eps,
            weight_decay=weight_decay,
            nesterov=nesterov,
            graft=graft,
            matrix_eps=matrix_eps,
            precondition_frequency=precondition_frequency,
            max_precondition_dim=max_precondition_dim,
        )


class SOAP(Optimizer):
    """Adam in the eigenbases `L` and `R` of Shampoo's statistics, and AdamW for vectors.

        h = L^T g R
        m = beta1 * m + (1 - beta1) * h
        v = beta2 * v + (1 - beta2) * h ** 2
        u = L (m / (sqrt(v) + eps)) R^T * sqrt(1 - beta2 ** k) / (1 - beta1 ** k)
        w = (w - lr * u) * (1 - lr * weight_decay)
        left = shampoo_beta * left + (1 - shampoo_beta) * g g^T        (right likewise, of g^T g)

    A matrix's first gradient only gives the first bases and does not move it, so `k = t - 1`.
    A parameter of more than two dimensions is the matrix of its first by all the others. A side
    that is too long is not turned. With no side, as for a vector, the step is `AdamW`'s. To give
    that to embeddings and output layers too: `{"params": embeddings, "rule": ms_optim.AdamW}`.

    Vyas et al., "SOAP: improving and stabilizing Shampoo using Adam" (2024).

    Args:
        params: Parameters, or groups of them.
        learning_rate: A number, a list or a schedule, as the other real numbers may be.
        beta1: The decay of `m`, which is `opt.exp_avg`.
        beta2: The decay of `v`, which is `opt.exp_avg_sq`.
        eps: Added to the root of `v`.
        weight_decay: Applies to every parameter that a group does not exempt.
        shampoo_beta: The decay of `opt.left` and `opt.right`; `beta2` if None.
        precondition_frequency: After this many updates, `opt.left_basis` and `opt.right_basis`
            take a step of the power iteration.
        max_precondition_dim: The longest side that is turned, at 8 bytes times its square.
        **options: See `ms_optim.Optimizer`. `state_dtype` applies to `m` and `v` only.
    """

    _recipe = Recipe(
        lambda settings, parameter: _soap_rule(_axes(settings, parameter)),
        {
            **ADAM_CHECKS,
            "eps": checks.POSITIVE,
            "shampoo_beta": checks.optional(checks.BETA),
            **_SIDE_CHECKS,
        },
        per_parameter=_with_axes,
    )

    def __init__(
        self,
        params: Any,
        learning_rate: Any = 3e-3,
        beta1: Any = 0.95,
        beta2: Any = 0.95,
        eps: Any = 1e-8,
        weight_decay: Any = 0.01,
        shampoo_beta: Any = None,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        **options: Any,
    ) -> None:
        super().__init__(
            params,
            options,
            learning_rate=learning_rate,
            beta1=beta1,
            beta2=beta2,
            eps=eps,
            weight_decay=weight_decay,
            shampoo_beta=shampoo_beta,
            precondition_frequency=precondition_frequency,
            max_precondition_dim=max_precondition_dim,
        )
