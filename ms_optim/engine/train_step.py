"""A training step that applies the optimizer's loss scale."""

from __future__ import annotations

import mindspore as ms
from mindspore import nn, ops

from ms_optim.engine.optimizer import Optimizer


class TrainStep(nn.TrainOneStepCell):
    """Scales the loss, differentiates it and steps. Returns the loss, unscaled.

    Use it wherever the optimizer has a `loss_scale`: `ms.Model(TrainStep(network, optimizer))`.
    Under data parallelism it reduces the gradients as `nn.TrainOneStepCell` does.

    Args:
        network: A Cell that returns the loss or, with `loss_fn`, the predictions.
        optimizer: An optimizer of this library.
        loss_fn: Takes the predictions and the last input.
    """

    def __init__(
        self, network: nn.Cell, optimizer: Optimizer, loss_fn: nn.Cell | None = None
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be one of ms_optim's, got {type(optimizer).__name__}")
        super().__init__(
            network if loss_fn is None else nn.WithLossCell(network, loss_fn), optimizer
        )
        if optimizer._ranks.count > 1 and not self.reducer_flag:
            raise ValueError(
                "a sharded optimizer needs the same gradients on every rank, but the parallel mode "
                f"is {self.parallel_mode!r}; first call ms.set_auto_parallel_context("
                "parallel_mode=ms.ParallelMode.DATA_PARALLEL, gradients_mean=True)"
            )
        self.differentiate = ms.value_and_grad(self.losses, None, self.weights, has_aux=True)

    def losses(self, *inputs: object) -> tuple[ms.Tensor, ms.Tensor]:
        loss = self.network(*inputs)
        return self.optimizer.scale_loss(loss), loss

    def construct(self, *inputs: object) -> ms.Tensor:
        (_, loss), gradients = self.differentiate(*inputs)
        return ops.depend(loss, self.optimizer(self.grad_reducer(gradients)))
