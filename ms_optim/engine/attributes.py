"""Reading and setting an optimizer's attributes: its state, its settings and the stock ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim.backends import memory, transfer
from ms_optim.engine import hooks
from ms_optim.engine.assembly import Assembled
from ms_optim.engine.built import Built
from ms_optim.engine.stock import ABSENT, StockView
from ms_optim.settings.checks import NON_NEGATIVE
from ms_optim.settings.options import OPTIONS
from ms_optim.settings.request import Request

_NEEDS = {
    "grad_norm": "clip_norm (inf will do) or skip_nonfinite",
    "skipped_steps": "skip_nonfinite or a DynamicLossScale",
}


class Attributes(hooks.Hooks):
    _request: Request
    _assembled: Assembled
    _view: StockView
    _built: Built

    def _rebuild(self, request: Request) -> None:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__.get("_assembled")
        if own is None or name.startswith("__"):
            return super().__getattr__(name)
        if name == "_engine_step":  # Read in each call from Python, and when a graph compiles.
            own.before_a_step()
            return own.step
        if name in own.attributes:
            windows = [window.handed_out() for window in own.attributes[name]]
            return windows[0] if windows[0].entry.is_alone else ms.ParameterTuple(windows)
        if name == "learning_rate":
            own.rates.show()
            return self._view.learning_rate
        if name in own.built.scalars:
            return own.built.scalars[name]
        if name in ("_built", "backend"):
            return own.built if name == "_built" else own.built.backend.name
        if name in self._request.defaults and not self._as_stock and name != "weight_decay":
            return self._request.defaults[name]
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name in _NEEDS:
                raise AttributeError(f"{name} is kept only with {_NEEDS[name]}") from None
            found = self._view.of_stock_class(name) if self._as_stock else ABSENT
            found = self._view.get(name) if found is ABSENT else found
            found = self._request.defaults.get(name, ABSENT) if found is ABSENT else found
            if found is ABSENT:
                raise
            return found

    def __setattr__(self, name: str, value: object) -> None:
        if "_started_with" not in self.__dict__:
            super().__setattr__(name, value)
        elif name in ("parameters", "_parameters"):
            self._keep_parameters(value)
        elif name in self._assembled.attributes:
            self._set_state(name, value)
        elif name == "learning_rate" or name in self._built.scalars:
            self._set_scalar(name, value)
        elif not self._as_stock and (name in self._request.defaults or name in OPTIONS):
            raise AttributeError(
                f"{name} is fixed once the optimizer is built; pass a schedule, or "
                "build another optimizer and load this one's state_dict()"
            )
        else:
            if name in hooks.INPUTS and hooks.INPUTS[name] not in self._hooks:
                self._rebuild(
                    replace(self._request, hooks=self._request.hooks | {hooks.INPUTS[name]})
                )
            elif (
                name in self._request.defaults.keys() - hooks.INPUTS
                and self._view.is_stock_setting(name)
            ):
                self._set_setting(name, value)
            super().__setattr__(name, value)

    def _keep_parameters(self, value: object) -> None:
        given = value if isinstance(value, (tuple, list)) else ()
        if list(map(id, given)) != list(map(id, self.parameters)):
            raise ValueError(
                "the state is laid out for the parameters that the optimizer was built with, so "
                "they cannot be replaced; to divide the state among ranks, pass shard=True"
            )

    def _set_state(self, name: str, value: object) -> None:
        """A subclass may make its own, as in float32 for float16 weights. Ours takes the values."""
        if isinstance(value, list) and not value:  # It is about to be filled, and assigned again.
            self.__dict__[name] = value
            return
        self.__dict__.pop(name, None)
        windows = self._assembled.attributes[name]
        values: Sequence[ms.Tensor] = value if isinstance(value, (tuple, list)) else [value]
        if len(values) != len(windows):
            raise ValueError(f"{name} has {len(windows)} entries, got {len(values)}")
        for window, each in zip(windows, values):
            each = each.init_data() if each.has_init else each
            if not np.array_equal(memory.to_numpy(each), window.asnumpy()):
                window.assign_value(each)

    def _set_scalar(self, name: str, value: object) -> None:
        held = getattr(self, name)
        if value is held:
            return
        is_setting = name == "learning_rate" or name in self._request.declaration.stock.live
        is_schedule = isinstance(value, (nn.Cell, list)) or not isinstance(held, ms.Parameter)
        if is_setting and is_schedule and self._as_stock:
            self._set_setting("lr" if name == "learning_rate" else name, value)
            return
        value = NON_NEGATIVE.number(name, value) if is_setting else value
        transfer.write(held, memory.to_numpy(value))

    def _set_setting(self, name: str, value: object) -> None:
        """A stock optimizer reads it when its step first compiles, so it may be set till then."""
        request = self._request
        if isinstance(value, ms.Tensor) and value.size == 1:
            value = value.asnumpy().item()
        checked, old = (
            request.declaration.arguments[name].check(name, value),
            request.defaults[name],
        )
        is_same = (
            isinstance(old, float)
            and isinstance(checked, float)
            and np.float32(old) == np.float32(checked)
        )
        if name == "lr" and self.is_group_lr:
            raise ValueError("each group has its own rate; assign to get_lr_parameter(parameter)")
        if not is_same and checked != old:
            self._rebuild(request.with_settings({name: checked}))
