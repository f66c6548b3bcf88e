"""Gives a build what the Cell needs: something to call, and every entry of its checkpoints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ms_optim.backends.generated import EagerCell
from ms_optim.engine import readout
from ms_optim.engine.built import Built
from ms_optim.engine.runner import Runner
from ms_optim.engine.sharding.runner import ShardedRunner
from ms_optim.state import checkpoint
from ms_optim.state.entries import Derived, Stored


@dataclass(frozen=True, eq=False)
class Assembled:
    built: Built
    runner: Runner
    step: EagerCell  # The runner, or that with the updates of sparse tables around it.
    entries: Sequence[Stored | Derived]


def assemble(built: Built) -> Assembled:
    runner = (ShardedRunner if built.runs else Runner)(built)
    identity = checkpoint.identity(built.request.declaration.name)
    return Assembled(built, runner, runner, [*built.stored, *readout.stock_state(built), *identity])
