"""The arguments and habits that the drop-ins for `mindspore.nn` have in common."""

from typing import Annotated

from ms_optim.settings.checks import only_false
from ms_optim.settings.declaration import Stock, StockState
from ms_optim.settings.options import LossScale
from ms_optim.settings.options import OptionsButLossScale as Options

NoLocking = Annotated[bool, only_false("a step takes no lock; call it from one thread at a time")]
NoLazy = Annotated[bool, only_false("use ms_optim.sparse for row updates")]
NoOffload = Annotated[bool, only_false("state_dtype and shard save device memory instead")]

__all__ = ["LossScale", "NoLazy", "NoLocking", "NoOffload", "Options", "Stock", "StockState"]


def beta_power(name: str, shape: tuple[int, ...] = ()) -> StockState:
    key = f"{name}_power"
    return StockState(key, key, lambda now: now(name) ** now("global_step"), shape)
