"""Makes `mindspore.load_param_into_net` load an optimizer whole, by exact names, or not at all.

That function writes to the Parameters that a Cell lists, one by one, and fills those that the file
lacks from any key that ends with their name. So while it runs, an optimizer checks the file at
once, and lists receipts in the place of its state: one for each key that it takes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim._mindspore import own_parameters
from ms_optim.backends import memory
from ms_optim.checkpoints.loading import Loading
from ms_optim.checkpoints.saved import StateError
from ms_optim.state.views import SpecialParameter, StateView
from ms_optim.stock.frames import Load


class _Receipt(SpecialParameter):
    saved: ms.Tensor
    finish: Callable[[], None]

    @property
    def data(self) -> ms.Tensor:
        return self.saved

    def set_data(self, data: ms.Tensor, slice_shape: bool = False) -> _Receipt:
        self.finish()
        return self


def stand_in(
    optimizer: nn.Cell,
    state: Mapping[str, ms.Parameter],
    load: Load,
    prepare: Callable[[set[str]], Loading],
) -> nn.Cell:
    """Return what the loader sees of an optimizer. `prepare` takes the network's names."""
    if id(optimizer) in load.stand_ins:
        return load.stand_ins[id(optimizer)]
    cell, own = nn.Cell(auto_prefix=False), set(map(id, state.values()))
    listed = own_parameters(cell)
    listed.update({k: each for k, each in own_parameters(optimizer).items() if id(each) not in own})
    load.stand_ins[id(optimizer)] = cell
    others = {each.name: each for _, each in load.net.parameters_and_names()}
    weights = {n: each for n, each in others.items() if not isinstance(each, (_Receipt, StateView))}
    loading = prepare({name for name, each in weights.items() if id(each) not in own})
    for name, weight in weights.items():
        if name in load.saved:
            _check_shape(weight, load.saved[name])
        elif key := _taken_for(name, load, {*loading.used, *loading.unexpected, *weights}):
            if load.net is not optimizer:
                raise StateError(
                    f"the file lacks {name!r}, and MindSpore would fill it with {key!r}, which "
                    "ends alike; pass strict_load=True, which turns that off"
                )
            for held in [held for held, each in listed.items() if each is weight]:
                del listed[held]

    pending = [loading.finish]
    lacking = (state[key].name for key in loading.missing if key in state)
    reported = (name for name in lacking if _first_ending_with(name, load) is None)
    for name in [*(key for key in load.saved if key in loading.used), *reported]:
        if name not in others:
            listed[name] = receipt = memory.parameter_over(np.zeros((), np.float32), name)
            receipt.__class__ = _Receipt
            receipt.saved = load.saved.get(name)
            receipt.finish = lambda: pending.pop()() if pending else None
    return cell


def _check_shape(weight: ms.Parameter, saved: object) -> None:
    """Refuse a wrong shape now. MindSpore would first write the weights before this one."""
    shape = getattr(saved, "shape", weight.shape)
    is_padded = len(shape) > weight.ndim and math.prod(shape) == weight.size
    if shape != weight.shape and not is_padded and isinstance(weight, ms.common.Parameter):
        raise StateError(f"{weight.name!r} must have shape {weight.shape}, got {shape}")


def _first_ending_with(name: str, load: Load) -> str | None:
    keys = () if load.is_strict else load.saved
    return next((key for key in keys if key.endswith(name)), None)


def _taken_for(name: str, load: Load, claimed: set[str]) -> str | None:
    """The key that MindSpore would fill a missing weight from, if that is surely another's."""
    key = _first_ending_with(name, load)
    return key if key in claimed else None
