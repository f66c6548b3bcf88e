"""The arguments and habits that the drop-ins for `mindspore.nn` have in common."""

from abc import ABCMeta

from mindspore import nn

from ms_optim.settings.declaration import Imports, Stock, StockCounter, StockState
from ms_optim.settings.options import LossScale
from ms_optim.settings.options import OptionsButLossScale as Options

__all__ = ["Imports", "LossScale", "Options", "Stock", "StockCounter", "StockState"]


def beta_power(name: str, shape: tuple[int, ...] = ()) -> StockCounter:
    return StockCounter(f"{name}_power", f"{name}_power", shape, beta=name)


def adams_moments(*families: str, **more: str) -> Imports:
    """The prefixes of `m` and `v` in torch's, `mindspore.nn.Adam`'s and toolkits' checkpoints."""
    pairs = [("exp_avg", "exp_avg_sq"), *((f"{each}_m", f"{each}_v") for each in families)]
    names = {prefix: state for pair in pairs for prefix, state in zip(pair, "mv")}
    return Imports({f"{prefix}.": state for prefix, state in {**names, **more}.items()})


class StandsIn(ABCMeta, type(nn.Cell)):  # type: ignore[misc]
    """Of a class that takes the name of `_replaces`: `isinstance` answers as it did for that."""

    def __instancecheck__(cls, instance: object) -> bool:
        return issubclass(type(instance), cls)

    def __subclasscheck__(cls, subclass: type) -> bool:
        bases = cls, vars(cls).get("_replaces", cls)
        return any(type.__subclasscheck__(base, subclass) for base in bases)
