"""A training step whose gradients travel by an `Exchange`, which the host drives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import mindspore as ms
from mindspore import nn, ops

from ms_optim._mindspore import requires_grad, without_gradients
from ms_optim.backends.gradients import densified
from ms_optim.cell.optimizer import Optimizer
from ms_optim.cell.thawing import follow_freezing
from ms_optim.engine.ranks.exchanges import Exchange, Gradients, ShardedExchange, WindowExchange
from ms_optim.engine.ranks.job import ranks_met

if TYPE_CHECKING:
    from ms_optim.training.train_step import TrainStep

Inputs = tuple[object, ...]
Named = dict[str, object]


def exchanger_for(step: TrainStep) -> Exchanger | None:
    """Return one if the step can do better than an AllReduce of every gradient in every call."""
    optimizer: Optimizer = step.optimizer
    engine, ranks = optimizer._engine, ranks_met().count
    gains = step.reducer_flag and ranks > 1
    gains = gains and (bool(engine.runs) or engine.request.options["accumulate"] > 1)
    needs_whole_gradients = step.return_grad or type(optimizer).construct is not Optimizer.construct
    if not gains or needs_whole_gradients or engine.tables:
        return None
    engine.settle_window()
    exchange = (
        ShardedExchange(ranks, step.mean)
        if engine.runs
        else WindowExchange(ranks, step.mean, step.grad_reducer)
    )
    exchange.after_a_load(engine)
    engine.surroundings.exchange = exchange
    return Exchanger(step)


class _GradientGraph(nn.Cell):
    """The forward and backward pass alone, as a graph."""

    def __init__(self, step: TrainStep) -> None:
        super().__init__(auto_prefix=False)
        self.network = step.network
        self._get_attr_from_cell(step)
        self.__dict__.update(
            differentiate=step.differentiate, shapes=tuple(each.shape for each in step.weights)
        )
        if step.get_inputs():
            self.set_inputs(*step.get_inputs())

    def construct(self, *inputs: object, **named: object) -> tuple[object, Gradients]:
        (_, held), gradients = self.differentiate(inputs, named)
        count = len(self.shapes)
        return held["outputs"], [
            densified(gradients[i], self.shapes[i], False) for i in range(count)
        ]


class Exchanger:
    def __init__(self, step: TrainStep) -> None:
        self._step, self._reducer = step, step.grad_reducer
        self._differentiate = ms.value_and_grad(self._losses, None, step.weights, has_aux=True)
        self._graphs: dict[object, _GradientGraph] = {}
        self._is_backward = False

    def can_step(self) -> bool:
        """Tell whether nothing has come up that needs all reduced gradients in one place."""
        step, engine = self._step, self._step.optimizer._engine
        if step.grad_reducer is not self._reducer or engine.request.hooks:
            return False
        if len(step.weights) != len(engine.weights):  # The usual step says what is wrong.
            return False
        # Only a graph gives RowTensors, whose missing rows a lazy rule must know.
        is_lazy = any(kernel.spares_rows is not False for kernel in engine.program.kernels)
        return not (is_lazy and _compiles())

    def step(self, inputs: Inputs, named: Named) -> object:
        optimizer, keeper = self._step.optimizer, self._step.keeper
        follow_freezing(optimizer)
        engine, exchange = optimizer._engine, optimizer._engine.surroundings.exchange
        # A window has the host wait for the device anyway.
        engine.agreement.before_a_step(always=engine.request.options["accumulate"] > 1)
        before = None if keeper is None else keeper.read()
        wanted = exchange.begin(engine)
        if _compiles():
            outputs, gradients = self._graph()(*inputs, **named)
        else:
            with self._handing_over(exchange, wanted if exchange.takes_early else ()):
                (_, held), gradients = self._differentiate(inputs, named)
            outputs = held["outputs"]
        gradients = list(gradients)
        with without_gradients():
            exchanged = exchange.finish(engine, gradients)
        done = ms.Tensor(False) if exchanged is None else optimizer(exchanged)
        if keeper is not None:
            keeper(before, done)
        return outputs

    def _graph(self) -> _GradientGraph:
        step = self._step
        key = step.phase, tuple(map(requires_grad, step.weights))
        if key not in self._graphs:
            self._graphs[key] = _GradientGraph(step)
            self._graphs[key].phase = step.phase
        return self._graphs[key]

    def _losses(self, inputs: Inputs, named: Named) -> tuple[ms.Tensor, Named]:
        result = self._step.losses(inputs, named)
        self._is_backward = True  # Any gradients before now were the network's own affair.
        return result

    @contextlib.contextmanager
    def _handing_over(self, exchange: Exchange, positions: Sequence[int]) -> Iterator[None]:
        weights = self._step.weights
        hooks = [weights[at].register_hook(self._hook(exchange, at)) for at in positions]
        try:
            yield
        finally:
            self._is_backward = False
            for hook in hooks:
                hook.remove()

    def _hook(self, exchange: Exchange, position: int) -> Callable[[ms.Tensor], ms.Tensor]:
        def hook(gradient: ms.Tensor) -> ms.Tensor:  # MindSpore 2.7 takes only plain functions.
            if not self._is_backward:
                return gradient
            with without_gradients():
                exchange.take(position, gradient)
                # For MindSpore to keep in its place. Version 2.7 makes no bfloat16 zeros on CPU.
                return ops.cast(ops.zeros((), ms.float32), gradient.dtype)

        return hook


def _compiles() -> bool:
    return ms.get_context("mode") == ms.GRAPH_MODE
