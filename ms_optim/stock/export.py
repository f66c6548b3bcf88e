"""What `mindspore.export` needs of a step, and the steps that it cannot take."""

from __future__ import annotations

from mindspore import nn

from ms_optim._mindspore import own_parameters
from ms_optim.backends import memory
from ms_optim.engine.engine import Engine
from ms_optim.stock import frames


def refuse_unexportable(engine: Engine) -> None:
    """Raise if the graph that is being compiled is for export, and would not run elsewhere."""
    if not frames.is_exporting():
        return
    if not engine.backend.can_be_exported:
        raise ValueError(
            "a fused kernel exists only in the process that built it, so it cannot be exported; "
            'build the optimizer with backend="primitive", and load this one\'s state_dict()'
        )
    if engine.tables:
        raise ValueError(
            "a sparse embedding's update calls back into Python, so it cannot be exported; "
            "use nn.Embedding in a step that is to run elsewhere"
        )


def owner_of_buffers(engine: Engine) -> nn.Cell:
    """Return a Cell that lists the step's buffers. The exporter writes only listed Parameters."""
    owner = nn.Cell(auto_prefix=False)
    own_parameters(owner).update({**memory.BUFFERS, **engine.scalars})
    return owner
