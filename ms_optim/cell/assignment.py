"""What assigning to an attribute of a built optimizer does."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim.settings.checks import NON_NEGATIVE
from ms_optim.settings.options import OPTIONS
from ms_optim.stock.hooks import INPUTS
from ms_optim.stock.rates import SET_RATE_SCALE

if TYPE_CHECKING:
    from ms_optim.cell.optimizer import Optimizer


def assign(optimizer: Optimizer, name: str, value: object) -> bool:
    """Put an assignment into effect. Returns whether the Cell is to keep the value too."""
    request, state = optimizer._engine.request, optimizer._state
    if name in ("parameters", "_parameters"):
        _keep_parameters(optimizer, value)
    elif name in state.attributes:
        _assign_state(optimizer, name, value)
    elif name == "learning_rate":
        _assign_rate(optimizer, value)
    elif name in state.scalars:
        _assign_scalar(optimizer, name, value)
    else:
        if name in INPUTS:
            if INPUTS[name] not in request.hooks:
                optimizer._rebuild(replace(request, hooks=request.hooks | {INPUTS[name]}))
        elif name in request.defaults and optimizer._view.is_stock_setting(name):
            optimizer._change_setting(name, value)
        elif name in request.defaults or name in OPTIONS:
            optimizer._refuse_assignment(name)
        return True
    return False


def change_setting(optimizer: Optimizer, name: str, value: object) -> None:
    """Rebuild with another setting. A stock class reads it only when its step first compiles."""
    request = optimizer._engine.request
    if isinstance(value, ms.Tensor) and value.size == 1:
        value = value.asnumpy().item()
    old, new = request.defaults[name], request.declaration.arguments[name].check(name, value)
    is_same = old == new
    if isinstance(old, float) and isinstance(new, float):  # The stock attribute is a float32.
        is_same = np.float32(old) == np.float32(new)
    if not is_same:
        optimizer._rebuild(request.with_settings({name: new}))


def _keep_parameters(optimizer: Optimizer, value: object) -> None:
    given = value if isinstance(value, (tuple, list)) else ()
    if list(map(id, given)) != list(map(id, optimizer.parameters)):
        raise ValueError(
            "the state is laid out for the parameters that the optimizer was built with, so "
            "they cannot be replaced; to divide the state among ranks, pass shard=True"
        )


def _assign_state(optimizer: Optimizer, name: str, value: object) -> None:
    """A subclass may make its own, as in float32 for float16 weights. Ours takes the values."""
    if isinstance(value, list) and not value:  # It is about to be filled, and assigned again.
        optimizer.__dict__[name] = value
        return
    optimizer.__dict__.pop(name, None)
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    optimizer._state.write_attribute(name, values)


def _assign_rate(optimizer: Optimizer, value: object) -> None:
    if value is optimizer.learning_rate:
        return
    request = optimizer._engine.request
    if optimizer.is_group_lr:
        keys = (
            f"group {group.number} has " + ('"lr_scale"' if group.is_relative else '"lr"')
            for group in request.groups
            if "lr" in group.own
        )
        raise ValueError(
            f"learning_rate cannot be set, since the groups have rates of their own "
            f"({next(keys, 'see param_groups')}); {SET_RATE_SCALE}. "
            "get_lr_parameter(parameter) holds one group's"
        )
    if isinstance(value, (nn.Cell, list)):
        optimizer._change_setting("lr", value)
    elif optimizer.dynamic_lr:
        raise ValueError(
            f"learning_rate cannot be set to a number, since it is the schedule "
            f"{request.defaults['lr']!r}; {SET_RATE_SCALE}"
        )
    else:
        rate = NON_NEGATIVE.number("learning_rate", value)
        optimizer._engine.rates.set_only_rate(rate)


def _assign_scalar(optimizer: Optimizer, name: str, value: object) -> None:
    engine = optimizer._engine
    if value is getattr(optimizer, name):
        return
    is_live = name in engine.request.declaration.stock.live
    if is_live and isinstance(value, (nn.Cell, list)):
        optimizer._change_setting(name, value)
        return
    if is_live or name == "rate_scale":
        value = NON_NEGATIVE.number(name, value)
    engine.write_scalar(optimizer._state.scalars[name], value)
