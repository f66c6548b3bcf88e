"""QK-clip around a step: the heads' greatest logits become a factor for each row, and are reset."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import mindspore as ms
import numpy as np
from mindspore import ops

from ms_optim.backends.exchange import OrderedAllGather
from ms_optim.backends.generated import EagerCell
from ms_optim.compiler.rule import QK_FACTOR

if TYPE_CHECKING:
    from ms_optim.engine.engine import Engine


def _constant(values: Sequence[np.ndarray], dtype: object) -> ms.Tensor:
    return ms.Tensor(np.concatenate(values), dtype)


class ClippingStep(EagerCell):
    """The step multiplies each new weight by its row's factor, so that masters get it too."""

    inner: EagerCell
    ranks: int  # Whose logits count.
    _engine: Engine

    def __init__(self, engine: Engine, inner: EagerCell) -> None:
        request, clips = engine.request, engine.request.options["qk_clip"]
        buffers, heads, powers = [], [], []
        for bucket in engine.backend.layout.buckets:
            for each in engine.program.kernels[bucket.kernel].states:
                if each.state.name == QK_FACTOR and bucket.elements:
                    scalings = [request.scalings[request.dense[at]] for at in bucket.members]
                    buffers.append(bucket.buffers[each.codec.slots[0]])
                    heads.append(_constant([x.heads.clip(0) for x in scalings], ms.int32))
                    powers.append(_constant([x.powers for x in scalings], buffers[-1].dtype))
        thresholds = [np.full(each.greatest.size, each.threshold) for each in clips]
        super().__init__(
            inner=inner,
            greatest=tuple(each.greatest for each in clips),
            zeros=tuple(_constant([0 * each], ms.float32) for each in thresholds),
            thresholds=_constant(thresholds, ms.float32),
            buffers=tuple(buffers),
            heads=tuple(heads),
            powers=tuple(powers),
            calls=engine.scalars.get("accumulated_calls"),
            gather=OrderedAllGather(),
            ranks=0,
            _engine=engine,
        )

    def before_a_step(self) -> None:
        engine = self._engine
        if not self.ranks and not all(each.training for each in engine.request.options["qk_clip"]):
            raise RuntimeError(
                "a QKClip layer notes no logits outside training mode; call network.set_train()"
            )
        self.__dict__["ranks"] = engine.agreement.ranks.count

    def construct(self, gradients: Sequence[ms.Tensor | None]) -> ms.Tensor:
        found = ops.concat(self.greatest)
        found = ops.select(ops.isfinite(found), found, self.thresholds)  # Or a weight would be 0.
        if self.ranks > 1:
            found = ops.amax(self.gather(found).reshape((self.ranks, -1)), 0)
        gamma = self.thresholds / ops.maximum(found, self.thresholds)
        for index in range(len(self.buffers)):
            of_rows = ops.cast(ops.gather(gamma, self.heads[index], 0), self.powers[index].dtype)
            ops.assign(self.buffers[index], ops.pow(of_rows, self.powers[index]))
        done = self.inner(gradients)
        for index in range(len(self.greatest)):
            kept = self.zeros[index]
            if self.calls is not None:
                kept = ops.select(ops.depend(self.calls, done) > 0, self.greatest[index], kept)
            ops.assign(self.greatest[index], ops.depend(kept, gamma))
        return done
