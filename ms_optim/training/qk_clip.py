"""The layer that shows an optimizer the attention logits, for QK-clip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from ms_optim.protocols import ScaledRows
from ms_optim.settings import checks

Projection: TypeAlias = nn.Cell | ms.Parameter | Sequence[ms.Parameter]
_COUNT = checks.integer(at_least=1)


class QKClip(nn.Cell):
    """Notes each head's greatest attention logit, so that `qk_clip=` can hold it to a threshold.

    Call it on the logits before the softmax, shaped `(batch, heads, ...)`, or on a vector of each
    head's greatest. It returns them unchanged, and notes them only in training mode. After an
    update, with `S` the greatest over its calls and ranks, the optimizer multiplies the head's
    query rows by `gamma ** alpha` and its key rows by `gamma ** (1 - alpha)`, where `gamma` is
    `threshold / max(S, threshold)`. That has no effect on queries and keys that are normalized.

    Kimi Team, "Kimi K2: open agentic intelligence" (2025).

    Args:
        query: The layer that makes the queries, such as an `nn.Dense`, or its weight and any bias.
        key: The same for the keys. It may be the same layer.
        heads: The number of query heads.
        key_heads: That of key heads, if groups of query heads share one. A group's greatest logit
            then counts for all of it.
        threshold: The greatest logit that is left alone.
        alpha: The queries' share of the correction.
        query_rows: The numbers of the queries' rows, head after head, if they are not all rows.
        key_rows: The same for the keys.
        rotary_rows: In latent attention, the rows of `query` that meet the shared rotary key. They
            take all of `gamma`.
        transposed: The weights are stored as (inputs, outputs), so the rows above are columns.

    Examples:
        >>> query, key = (nn.Dense(1, 2, weight_init="ones", has_bias=False) for _ in range(2))
        >>> net = nn.CellList([query, key, ms_optim.QKClip(query, key, heads=2)]).set_train()
        >>> opt = ms_optim.SGD(net.trainable_params(), qk_clip=net)
        >>> logits = net[2](ms.Tensor([50.0, 400.0]))
        >>> updated = opt([0 * each for each in opt.parameters])
        >>> print(query.weight.asnumpy().ravel())
        [1.  0.5]
    """

    scaled_rows: Sequence[ScaledRows]
    threshold: float

    def __init__(
        self,
        query: Projection,
        key: Projection,
        heads: int,
        *,
        key_heads: int | None = None,
        threshold: float = 100.0,
        alpha: float = 0.5,
        query_rows: Sequence[int] | np.ndarray | None = None,
        key_rows: Sequence[int] | np.ndarray | None = None,
        rotary_rows: Sequence[int] | np.ndarray | None = None,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.heads = _COUNT("heads", heads)
        self.groups = self.heads if key_heads is None else _COUNT("key_heads", key_heads)
        if self.heads % self.groups:
            raise ValueError(f"key_heads={key_heads} must divide heads={heads}")
        self.threshold = checks.POSITIVE.number("threshold", threshold)
        alpha = checks.FRACTION.number("alpha", alpha)
        is_transposed = checks.flag("transposed", transposed)
        parts = [("query", query, query_rows, self.heads, alpha)]
        parts += [("key", key, key_rows, self.groups, 1 - alpha)]
        parts += [("rotary", query, rotary_rows, self.heads, 1.0)] * (rotary_rows is not None)
        scaled = []
        for name, projection, given, count, power in parts:
            for parameter in _parameters_of(name, projection):
                axis = parameter.ndim - 1 if is_transposed else 0
                rows = _rows(name, given, parameter, axis, count)
                groups = np.arange(len(rows)) * self.groups // len(rows)
                scaled.append(ScaledRows(parameter, axis, rows, groups, power))
        self.__dict__["scaled_rows"] = scaled  # They stay the projections' parameters.
        self.greatest = ms.common.Parameter(np.zeros(self.groups, np.float32), requires_grad=False)

    def construct(self, logits: ms.Tensor) -> ms.Tensor:
        if not self.training:
            return logits
        _require_heads(logits.shape, self.heads)
        batch = 1 if logits.ndim == 1 else logits.shape[0]
        rows = ops.stop_gradient(logits).reshape((batch, self.groups, -1))
        found = ops.cast(ops.amax(ops.amax(rows, 2), 0), ms.float32)
        return ops.depend(logits, ops.assign(self.greatest, ops.maximum(self.greatest, found)))


@ms.constexpr(check=False)
def _require_heads(shape: tuple[int, ...], heads: int) -> bool:
    if not shape or shape[len(shape) > 1] != heads:
        raise ValueError(f"QKClip takes logits of the shape (batch, {heads}, ...), got {shape}")
    return True


def _parameters_of(name: str, projection: object) -> Sequence[ms.Parameter]:
    if isinstance(projection, nn.Cell):
        listed: object = list(projection.get_parameters())
    else:
        listed = [projection] if isinstance(projection, ms.common.Parameter) else projection
    is_listed = isinstance(listed, Sequence) and all(
        isinstance(x, ms.common.Parameter) for x in listed
    )
    if not is_listed or sorted(each.ndim for each in listed) not in ([2], [1, 2]):  # type: ignore[attr-defined]
        raise TypeError(f"{name} must hold one matrix and at most one bias, got {projection!r}")
    return listed  # type: ignore[return-value]


def _rows(name: str, given: object, parameter: ms.Parameter, axis: int, heads: int) -> np.ndarray:
    side = parameter.shape[axis]
    rows = np.arange(side) if given is None else np.ravel(given)  # type: ignore[call-overload]
    if rows.dtype.kind not in "iu" or not rows.size or rows.min() < 0 or rows.max() >= side:
        raise ValueError(f"{name}_rows must be whole numbers from 0 to {side - 1}, got {given!r}")
    if len(rows) % heads:
        raise ValueError(f"{heads} heads cannot share the {len(rows)} rows of {name}")
    return rows
