"""Gives an optimizer another Engine when its idle parameters change, unnoticed by its user."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING

from ms_optim._mindspore import own_parameters

if TYPE_CHECKING:
    from ms_optim.cell.optimizer import Optimizer


def follow_freezing(optimizer: Optimizer) -> bool:
    """Build the Engine again if need be. Returns whether that may be needed later."""
    engine = optimizer._engine
    # Building evaluates schedules, which may run a graph and so come back here.
    if optimizer._is_building or engine.averaging.is_in:
        return True
    if engine.idle.may_change and engine.idle.is_outdated:
        state = optimizer._state
        optimizer._rebuild(engine.request)
        optimizer._engine.averaging.suspected = engine.averaging.suspected
        optimizer._state.keep_views_of(state)
        own_parameters(optimizer).update(optimizer._state.listed)
        engine.idle.is_replaced.set()
        del engine, state
        gc.collect()  # The old buffers are as large as the new, and only cycles hold them.
    return optimizer._engine.idle.may_change


def list_given_state(optimizer: Optimizer) -> None:
    """Have the Cell list what has been written to the state of idle parameters."""
    if "_engine" in optimizer.__dict__ and optimizer._engine.idle_positions:
        optimizer._engine.copies.write_back()
        own_parameters(optimizer).update(optimizer._state.listed)
