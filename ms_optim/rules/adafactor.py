"""Adafactor (Shazeer and Stern, 2018): a second moment of rank one."""

from __future__ import annotations

from mindspore import Tensor, ops

from ms_optim.rules import stacks
from ms_optim.rules.adam import average
from ms_optim.rules.typing import Functions, Update, X


def adafactor(
    F: Functions,
    p: X,
    g: X,
    rows: X,
    columns: X,
    v: X,
    t: X,
    lr: X,
    eps: tuple[float, float],
    clip_threshold: X,
    decay_rate: X,
    beta1: X,
    weight_decay: X,
    scale_parameter: bool,
    relative_step: bool,
    warmup_init: bool,
    factored: bool,
    m: X | None = None,
) -> Update:
    if relative_step:
        lr = F.minimum(1e-6 * t if warmup_init else 1e-2, 1 / F.sqrt(t))
    if scale_parameter:
        lr = lr * F.maximum(eps[1], _root_mean_square(F, p))
    beta2, square = 1 - t**-decay_rate, g * g + eps[0]
    if factored:
        inverse_root, rows, columns = F.matrix(
            _factored, square, rows, columns, beta2, 1 - beta2, like=(g, rows, columns)
        )
        update = F.where(g == 0, 0, g * inverse_root)  # Infinite in an unused row and column.
    else:
        v = average(v, square, beta2)
        update = g / F.sqrt(v)
    update = lr / F.maximum(1, _root_mean_square(F, update) / clip_threshold) * update
    first_moment = () if m is None else (average(m, update, beta1),)
    step = first_moment[0] if first_moment else update
    return p * (1 - lr * weight_decay) - step, rows, columns, v, *first_moment


def _root_mean_square(F: Functions, x: X) -> X:
    return F.norm(x) / F.sqrt(F.maximum(F.size, 1))


def _factored(
    square: Tensor, rows: Tensor, columns: Tensor, kept: Tensor, added: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Over the last two axes; any before them count separate matrices."""
    height, width = square.shape[-2:]
    matrices = square.reshape((-1, height, width))
    rows = _averaged(rows, stacks.mean_along(matrices, 2), kept, added)
    columns = _averaged(columns, stacks.mean_along(matrices, 1), kept, added)
    tall, wide = rows.reshape((-1, height, 1)), columns.reshape((-1, 1, width))
    # Roots come first: a row of zero gradients holds 1e-30, and a quotient of that underflows.
    tall = ops.sqrt(stacks.mean_along(tall, 1)) / ops.sqrt(tall)
    return stacks.product(tall, 1 / ops.sqrt(wide)).reshape(square.shape), rows, columns


def _averaged(old: Tensor, new: Tensor, kept: Tensor, added: Tensor) -> Tensor:
    return stacks.each_scaled(old, kept) + stacks.each_scaled(new.reshape(old.shape), added)
