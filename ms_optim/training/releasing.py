"""Updates parameters during the backward pass, so that few gradients exist at once."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import mindspore as ms
from mindspore import ops

from ms_optim import devices
from ms_optim.backends.fused.compilers import FusedUnavailableError
from ms_optim.backends.fused.launcher import launcher
from ms_optim.cell.optimizer import Optimizer
from ms_optim.compiler.turns import LAST_TURN, TURNS, needs_all_gradients

_Result = TypeVar("_Result")


def _obstacle(optimizer: Optimizer, reduces: bool) -> str | None:
    engine, request = optimizer._engine, optimizer._engine.request
    at_once = "needs all gradients before it can update any weight"
    obstacles = {
        "a graph has no hooks that run during its backward pass; use PYNATIVE_MODE": (
            ms.get_context("mode") == ms.GRAPH_MODE
        ),
        f"clip_norm {at_once}; clip_value does not": request.options["clip_norm"] is not None,
        f"skip_nonfinite, which a DynamicLossScale or a spike guard implies, {at_once}": (
            request.options["skip_nonfinite"]
        ),
        f"{request.declaration.name} {at_once}": needs_all_gradients(engine.program),
        f"the reduction over ranks {at_once}": reduces or engine.ranks.count > 1,
        "qk_clip resets its logits in each call of the optimizer": bool(request.scalings),
        f"an optimizer with a sparse embedding {at_once}": bool(engine.tables),
        f"a subclass with a step or hooks of its own {at_once}": (
            bool(request.hooks) or type(optimizer).construct is not Optimizer.construct
        ),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


class Releaser:
    def __init__(self, optimizer: Optimizer, reduces: bool) -> None:
        self._optimizer, self._reduces = optimizer, reduces
        self.check()
        try:
            self._launcher = launcher()
        except FusedUnavailableError as error:
            raise ValueError(f"leave release_gradients out here: {error}") from error
        if not self._launcher.reads_tensors:
            raise ValueError(
                f"leave release_gradients out here: with MindSpore {ms.__version__}, ms_optim "
                "cannot tell when the backward pass has finished with a weight"
            )
        if any(kernel.calls_matrix for kernel in optimizer._engine.program.kernels):
            warnings.warn(
                f"with release_gradients=True, a step repeats its work on whole matrices for each "
                f"of about {TURNS} batches of gradients; leave it out if time matters more",
                stacklevel=3,
            )
        if LAST_TURN.name not in optimizer._engine.scalars:
            optimizer._rebuild(replace(optimizer._engine.request, in_turns=True))
        self._weights = tuple(optimizer.parameters)
        self._bucket = sum(each.nbytes for each in self._weights) / TURNS
        self._flags = [ms.Tensor(number, ms.int32) for number in (0, 1)]
        self._waiting: dict[int, ms.Tensor] = {}
        self._seen: set[int] = set()
        self._released: set[int] = set()

    def check(self) -> None:
        if reason := _obstacle(self._optimizer, self._reduces):
            raise ValueError(f"leave release_gradients out here: {reason}")

    def step(self, differentiate: Callable[[], tuple[_Result, Sequence[ms.Tensor]]]) -> _Result:
        """Run the backward pass with updates in it, and return the differentiated value."""
        self._waiting, self._seen, self._released = {}, set(), set()
        hooks = [
            weight.register_hook(self._hook(index))
            for index, weight in enumerate(self._weights)
            if weight.requires_grad
        ]
        is_last = self._optimizer._engine.scalars[LAST_TURN.name]
        try:
            ops.assign(is_last, self._flags[0])
            result, gradients = differentiate()
        finally:
            ops.assign(is_last, self._flags[1])
            for hook in hooks:
                hook.remove()
        self._waiting.update(
            (i, each) for i, each in enumerate(gradients) if i not in self._released
        )
        self._update()
        return result

    def _hook(self, index: int) -> Callable[[ms.Tensor], ms.Tensor]:
        def hook(gradient: ms.Tensor) -> ms.Tensor:  # MindSpore 2.7 takes only plain functions.
            return self._take(index, gradient)

        return hook

    def _take(self, index: int, gradient: ms.Tensor) -> ms.Tensor:
        """Queue a gradient for its update, and give MindSpore a scalar to keep in its place."""
        if index in self._seen:
            raise RuntimeError(
                f"{self._weights[index].name!r} got two gradients in one backward pass, as under "
                "recompute(); leave release_gradients out"
            )
        self._seen.add(index)
        if self._may_be_read_later(self._weights[index]):
            return gradient  # It is updated with the last, when the backward pass has ended.
        self._waiting[index] = gradient
        self._released.add(index)
        if sum(each.nbytes for each in self._waiting.values()) >= self._bucket:
            self._update()
        return ops.zeros((), gradient.dtype)

    def _may_be_read_later(self, weight: ms.Parameter) -> bool:
        """Tell whether the backward pass may still hold a weight, as through `stop_gradient`."""
        devices.current().wait_to_launch(weight)  # Queued ops hold it too.
        return self._launcher.with_gil.IsShared(weight)

    def _update(self) -> None:
        waiting, self._waiting = self._waiting, {}
        self._optimizer(tuple(map(waiting.get, range(len(self._weights)))))
