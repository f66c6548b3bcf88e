"""A training step that applies the optimizer's loss scale."""

from __future__ import annotations

from collections import Counter
from functools import partial
from typing import TypeAlias

import mindspore as ms
from mindspore import nn, ops

from ms_optim._mindspore import own_parameters
from ms_optim.cell.optimizer import Optimizer
from ms_optim.settings import checks
from ms_optim.support.signals import signals_held
from ms_optim.training.batch_norm import keeper_for
from ms_optim.training.releasing import Releaser
from ms_optim.training.stock_step import require_same_gradients

Outputs: TypeAlias = ms.Tensor | tuple[ms.Tensor, ...]


def _register_tied_tables(optimizer: Optimizer, network: nn.Cell) -> None:
    """Add embedding tables that other layers share, since they have a dense gradient too."""
    cells = (cell for _, cell in network.cells_and_names())
    uses = Counter(id(each) for cell in cells for each in own_parameters(cell).values())
    for table in optimizer._engine.request.tables.values():
        weights = table.weights
        if uses[id(weights)] > 1 and all(weights is not each for each in optimizer.parameters):
            if table.has_own_rule:
                raise ValueError(
                    f"{weights.name!r} lies on the host, so no layer can share it; "
                    "use sparse.Embedding for tied weights"
                )
            optimizer.add_param_group({"params": [weights]})


class TrainStep(nn.TrainOneStepCell):
    """`nn.TrainOneStepCell` with the optimizer's loss scale. Returns what the network does.

    Use it where the optimizer has a fixed `loss_scale`: `ms.Model(TrainStep(network, optimizer))`.
    Under data parallelism it reduces the gradients as `nn.TrainOneStepCell` does. An update that
    the optimizer skips also leaves batch norm's statistics as they were.

    Args:
        network: A Cell that returns the loss, a tuple that starts with it or, with `loss_fn`, the
            predictions.
        optimizer: An optimizer of this library.
        loss_fn: Takes the predictions and the last input.
        release_gradients: In PyNative, update parameters during the backward pass and free their
            gradients. What needs all gradients at once, such as `clip_norm`, is refused.

    Examples:
        >>> net = nn.Dense(2, 1, weight_init="zeros", bias_init="zeros")
        >>> opt = ms_optim.SGD(net.trainable_params(), 0.125, loss_scale=1024)
        >>> step = ms_optim.TrainStep(net, opt, nn.MSELoss())
        >>> [float(step(ms.Tensor([[1.0, 0.0]]), ms.Tensor([[2.0]]))) for _ in range(3)]
        [4.0, 1.0, 0.25]
    """

    def __init__(
        self,
        network: nn.Cell,
        optimizer: Optimizer,
        loss_fn: nn.Cell | None = None,
        *,
        release_gradients: bool = False,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be one of ms_optim's, got {type(optimizer).__name__}")
        network = network if loss_fn is None else nn.WithLossCell(network, loss_fn)
        _register_tied_tables(optimizer, network)
        super().__init__(network, optimizer)
        require_same_gradients(self, optimizer)
        self.__dict__["keeper"] = keeper_for(network, optimizer)
        releases = checks.flag("release_gradients", release_gradients)
        self.__dict__["releaser"] = Releaser(optimizer, self.reducer_flag) if releases else None
        self.differentiate = ms.value_and_grad(self.losses, None, self.weights, has_aux=True)

    def __call__(self, *inputs: object, **named: object) -> Outputs:
        if self.releaser is not None:
            self.releaser.check()
        # Before the forward pass, which would move batch norm's statistics.
        self.optimizer._engine.averaging.refuse("a step")
        with signals_held():
            return super().__call__(*inputs, **named)

    def losses(self, *inputs: object) -> tuple[ms.Tensor, Outputs]:
        outputs = self.network(*inputs)
        loss = outputs[0] if isinstance(outputs, (tuple, list)) else outputs
        return self.optimizer.scale_loss(loss), outputs

    def construct(self, *inputs: object) -> Outputs:
        if self.releaser is not None:
            return self.releaser.step(partial(self.differentiate, *inputs))[1]
        before = None if self.keeper is None else self.keeper.read()
        (_, outputs), gradients = self.differentiate(*inputs)
        done = self.optimizer(self.grad_reducer(gradients))
        if self.keeper is not None:
            done = self.keeper(before, done)
        return ops.depend(outputs, done)
