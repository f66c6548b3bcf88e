"""Our optimizer, the stock one, torch's and DeepSpeed's, each ready to step on the same numbers."""

from __future__ import annotations

import importlib.util
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import nn

from ms_optim import devices
from ms_optim._mindspore import wait_for_queued_ops
from ms_optim.backends import memory
from ms_optim.bench.timing import Contender, in_turns
from ms_optim.cell.optimizer import Optimizer
from ms_optim.config.registry import create

MODES = {"pynative": ms.PYNATIVE_MODE, "graph": ms.GRAPH_MODE}
RATE = 1e-3
_REQUIRED = {"Momentum": {"momentum": 0.9}}
_IN_MINDSPORE: dict[str, Mapping[str, object]] = {
    **_REQUIRED,
    "AdaFactor": {"relative_step": False},
}
_STOCK_NAMES = {"AdamW": "AdamWeightDecay"}
_TORCH_NAMES = {
    "Momentum": "SGD",
    "AdamWeightDecay": "AdamW",
    "AdaMax": "Adamax",
    "RMSProp": "RMSprop",
    "AdaFactor": "Adafactor",
}


def parameters_of(
    arrays: Sequence[np.ndarray], prefix: str = "w", dtype: str | None = None
) -> ms.ParameterTuple:
    return ms.ParameterTuple(
        ms.Parameter(ms.Tensor(array, dtype and memory.DTYPES[dtype]), name=f"{prefix}{index}")
        for index, array in enumerate(arrays)
    )


def our_optimizer(name: str, weights: Sequence[ms.Parameter], **options: object) -> Optimizer:
    arguments = {"learning_rate": RATE, **_IN_MINDSPORE.get(name, {}), **options}
    return create(name, weights, **arguments)


def stock_optimizer(name: str, weights: Sequence[ms.Parameter]) -> Callable[[], nn.Cell] | None:
    """What builds it, if MindSpore has one."""
    stock = getattr(nn, _STOCK_NAMES.get(name, name), None)
    return stock and partial(
        stock, list(weights), learning_rate=RATE, **_IN_MINDSPORE.get(name, {})
    )


def wait_for_mindspore() -> None:
    wait_for_queued_ops()
    if not devices.current().is_host:
        ms.runtime.synchronize()


class _StepInGraph(nn.Cell):
    """The gradients are the graph's own, as in a training step, where it computes them."""

    def __init__(self, update: Callable[..., object], gradients: Sequence[ms.Tensor]) -> None:
        super().__init__(auto_prefix=False)
        self.update, self.gradients = update, gradients

    def construct(self) -> object:
        return self.update(self.gradients)


def gradients_of(
    arrays: Sequence[np.ndarray], mode: str, dtype: str | None = None
) -> Sequence[ms.Tensor]:
    """As a backward pass in that mode leaves them: the graph's own, or the results of ops."""
    held = parameters_of(arrays, "g", dtype)
    if mode == "graph":
        return held
    return tuple(ms.Tensor(each) if each.dtype == ms.bfloat16 else each * 1 for each in held)


def in_mindspore(
    update: Callable[..., object], gradients: Sequence[ms.Tensor], mode: str
) -> Contender:
    """`update(gradients)` in that mode, which must be set while it is timed."""
    if mode == "graph":
        return Contender(_StepInGraph(update, gradients), wait_for_mindspore)
    return Contender(lambda: update(gradients), wait_for_mindspore)


def fastest_in_torch(
    name: str, weights: Sequence[np.ndarray], gradients: Sequence[np.ndarray], dtype: str
) -> tuple[str, Contender] | None:
    """The quickest of torch's variants, and its name. None without torch or such an optimizer."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    kind = getattr(torch.optim, _TORCH_NAMES.get(name, name), None)
    device = "cuda" if devices.current().is_cuda else "cpu"
    if kind is None or (device == "cuda" and not torch.cuda.is_available()):
        return None
    given = [torch.tensor(each, device=device, dtype=getattr(torch, dtype)) for each in gradients]

    def variant(**flags: bool) -> Contender:
        own = [torch.tensor(each, device=device, dtype=getattr(torch, dtype)) for each in weights]
        masters = [each.float() for each in own]
        wide = [each.float() for each in given]
        for master, gradient in zip(masters, wide):
            master.grad = gradient
        optimizer = kind(masters, lr=RATE, **_REQUIRED.get(name, {}), **flags)

        def step_through_masters() -> None:
            torch._foreach_copy_(wide, given)
            optimizer.step()
            torch._foreach_copy_(own, masters)

        return Contender(
            optimizer.step if masters[0] is own[0] else step_through_masters,
            torch.cuda.synchronize if device == "cuda" else lambda: None,
        )

    accepted = inspect.signature(kind).parameters
    variants = {flag: variant(**{flag: True}) for flag in ("foreach", "fused") if flag in accepted}
    variants["loop"] = variant(foreach=False) if "foreach" in accepted else variant()
    times = in_turns(variants, rounds=2)
    fastest = min(variants, key=times.milliseconds)
    return fastest, variants[fastest]


def in_deepspeed(
    name: str, weights: Sequence[np.ndarray], gradients: Sequence[np.ndarray]
) -> Contender | None:
    """Its CPUAdam, which it builds at first use. None without it, or for another optimizer."""
    is_adam = _TORCH_NAMES.get(name, name) in ("Adam", "AdamW")
    if not (is_adam and devices.current().is_host and importlib.util.find_spec("deepspeed")):
        return None
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import torch

    own = [torch.tensor(each) for each in weights]
    for weight, gradient in zip(own, gradients):
        weight.grad = torch.tensor(gradient)
    kind = importlib.import_module("deepspeed.ops.adam").DeepSpeedCPUAdam
    return Contender(kind(own, lr=RATE, adamw_mode=name != "Adam").step)
