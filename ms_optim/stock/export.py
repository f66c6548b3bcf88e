"""What `mindspore.export` needs of a step, and the steps that it cannot take."""

from __future__ import annotations

from dataclasses import replace

from mindspore import nn

from ms_optim._mindspore import own_parameters
from ms_optim.backends import memory
from ms_optim.engine.building import build_engine
from ms_optim.engine.engine import Engine
from ms_optim.stock import frames


def stand_in_for(engine: Engine) -> Engine | None:
    """Return a copy on the primitive backend, if a fused step is being compiled for export.

    A fused kernel exists only in the process that built it.
    """
    if not frames.is_exporting():
        return None
    if engine.tables:
        raise ValueError(
            "a sparse embedding's update calls back into Python, so it cannot be exported; "
            "use nn.Embedding in a step that is to run elsewhere"
        )
    if engine.backend.can_be_exported:
        return None
    if engine.ranks.count > 1:
        raise ValueError(
            "a sharded step cannot be copied for export by one rank; "
            'build the optimizer with backend="primitive", or without shard=True'
        )
    engine.copies.write_back()
    options = {**engine.request.options, "backend": "primitive", "offload": False}
    return build_engine(replace(engine.request, options=options), engine, lambda _: None)


def owner_of_buffers(engine: Engine) -> nn.Cell:
    """Return a Cell that lists the step's buffers. The exporter writes only listed Parameters."""
    owner = nn.Cell(auto_prefix=False)
    own_parameters(owner).update({**memory.BUFFERS, **engine.scalars})
    return owner
