"""Fits MindSpore's `TrainOneStepCell`, which `Model` builds, to an optimizer of this library.

That Cell knows nothing of a dynamic loss scale or of skipped updates, and `Model` offers no hook
between building it and running it. So its constructor is wrapped. With any other optimizer, the
wrapper only calls through.
"""

from __future__ import annotations

import functools

import mindspore as ms
from mindspore import nn, ops

from ms_optim._mindspore import own_parameters
from ms_optim.cell.optimizer import Optimizer
from ms_optim.devices import FLOAT_DTYPES
from ms_optim.engine.ranks.agreement import unreduced
from ms_optim.protocols import table_behind
from ms_optim.settings.loss_scale import DynamicLossScale
from ms_optim.training.batch_norm import keeper_for, statistics_of

_stock_init = nn.TrainOneStepCell.__init__


class _FittedStep(nn.TrainOneStepCell):
    """The stock step, with batch norm's statistics kept through a skipped update."""

    def __call__(self, *inputs: object, **named: object) -> object:
        own = self.optimizer.__dict__
        factor = own["_loss_factor"]
        if (
            self.sens is factor
        ):  # The network may call `scale_loss` too, which must not count twice.
            own["_loss_factor"] = self.one
        try:
            return super().__call__(*inputs, **named)
        finally:
            own["_loss_factor"] = factor

    def construct(self, *inputs: object) -> object:
        if self.keeper is None:
            return super().construct(*inputs)
        before = self.keeper.read()
        outputs = super().construct(*inputs)
        return ops.depend(outputs, self.keeper(before, outputs))


def require_same_gradients(step: nn.TrainOneStepCell, optimizer: Optimizer) -> None:
    if optimizer._engine.runs and not step.reducer_flag:
        raise unreduced()


def _show_network(optimizer: Optimizer, network: nn.Cell) -> None:
    """Tell the optimizer the order of the parameters, and those that all ranks must share too."""
    engine, listed = optimizer._engine, list(network.get_parameters())
    engine.surroundings.places = {id(each): place for place, each in enumerate(listed)}
    known = set(map(id, (*own_parameters(optimizer).values(), *statistics_of(network))))
    known |= {id(each.greatest) for each in engine.request.options["qk_clip"]}
    engine.surroundings.checked.untrained = [
        each
        for each in listed
        if id(each) not in known and each.dtype in FLOAT_DTYPES
        if not each.layerwise_parallel and table_behind(each) is None
    ]


def _give_loss_scale(step: nn.TrainOneStepCell, optimizer: Optimizer) -> None:
    """Make the dynamic scale the gradient of the loss, unless the network applies it."""
    if any(cell is optimizer for _, cell in step.network.cells_and_names()):
        return
    if type(step).construct is nn.TrainOneStepCell.construct and step.sens == 1:
        step.__dict__.update(sens=optimizer._loss_factor, sense_flag=True)
    elif type(step).construct.__module__.startswith("mindspore."):
        raise ValueError(
            f"{type(step).__name__} scales the loss in its own way, and not by the optimizer's "
            "DynamicLossScale; use ms_optim.TrainStep, or leave one of the two scales out"
        )


@functools.wraps(_stock_init)
def _init(step: nn.TrainOneStepCell, *args: object, **kwargs: object) -> None:
    _stock_init(step, *args, **kwargs)
    optimizer = step.optimizer
    if not isinstance(optimizer, Optimizer):
        return
    if type(step).construct.__module__.startswith("mindspore."):  # Others may reduce by hand.
        require_same_gradients(step, optimizer)
    _show_network(optimizer, step.network)
    keeper = keeper_for(step.network, optimizer)
    if is_dynamic := isinstance(optimizer.loss_scale, DynamicLossScale):
        _give_loss_scale(step, optimizer)
    if type(step) is nn.TrainOneStepCell and (is_dynamic or keeper is not None):
        step.__dict__.update(keeper=keeper, one=ms.Tensor(1.0, ms.float32))
        object.__setattr__(step, "__class__", _FittedStep)


nn.TrainOneStepCell.__init__ = _init
