"""A training step that applies the optimizer's loss scale."""

from __future__ import annotations

from collections import Counter
from functools import partial

import mindspore as ms
from mindspore import nn, ops

from ms_optim._mindspore import call_eagerly, own_parameters
from ms_optim.cell.optimizer import Optimizer
from ms_optim.settings import checks
from ms_optim.support.signals import signals_held
from ms_optim.training.batch_norm import keeper_for
from ms_optim.training.exchanging import exchanger_for
from ms_optim.training.outputs import loss_in
from ms_optim.training.releasing import Releaser
from ms_optim.training.stock_step import require_same_gradients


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
    Under data parallelism it reduces the gradients: once for each update, and with `shard=True`
    only to the ranks that own them. An update that the optimizer skips also leaves batch norm's
    statistics as they were.

    It passes its inputs on to the network, by position or by keyword: `step(**batch).loss`.

    Args:
        network: A Cell that returns the loss, a tuple that starts with it, a dict with the key
            `"loss"` or, in PyNative, an object with that field. With `loss_fn`, it returns the
            predictions.
        optimizer: An optimizer of this library.
        loss_fn: Takes the predictions and the second of two positional inputs.
        return_grad: Return a pair: the network's outputs, and a dict from each parameter's name to
            its gradient. Any loss scale is divided out, in at least float32.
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
        return_grad: bool = False,
        release_gradients: bool = False,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be one of ms_optim's, got {type(optimizer).__name__}")
        network = network if loss_fn is None else nn.WithLossCell(network, loss_fn)
        _register_tied_tables(optimizer, network)
        super().__init__(network, optimizer, return_grad=checks.flag("return_grad", return_grad))
        self.has_loss_fn = loss_fn is not None
        self.is_scaled = optimizer._engine.request.options["loss_scale"] != 1
        require_same_gradients(self, optimizer)
        self.__dict__["keeper"] = keeper_for(network, optimizer)
        releases = checks.flag("release_gradients", release_gradients)
        if releases and return_grad:
            raise ValueError("release_gradients frees the gradients that return_grad would return")
        self.__dict__["releaser"] = Releaser(optimizer, self.reducer_flag) if releases else None
        self.differentiate = ms.value_and_grad(self.losses, None, self.weights, has_aux=True)
        self.__dict__.update(exchanger=exchanger_for(self), is_exchanging=False)

    def __call__(self, *inputs: object, **named: object) -> object:
        if self.releaser is not None:
            self.releaser.check()
        # Before the forward pass, which would move batch norm's statistics.
        self.optimizer._engine.averaging.refuse("a step")
        with signals_held():
            # Only for this call: a graph that encloses the step must hold all of it.
            self.__dict__["is_exchanging"] = bool(self.exchanger and self.exchanger.can_step())
            try:
                return super().__call__(*inputs, **named)
            finally:
                self.__dict__["is_exchanging"] = False

    def compile_and_run(self, *inputs: object, **named: object) -> object:
        """Run the step as a graph. With an exchange, only the network's passes are one."""
        if self.is_exchanging and type(self).construct is TrainStep.construct:
            return call_eagerly(self, *inputs, **named)
        self.__dict__["is_exchanging"] = False
        return super().compile_and_run(*inputs, **named)

    def losses(
        self, inputs: tuple[object, ...], named: dict[str, object]
    ) -> tuple[ms.Tensor, dict[str, object]]:
        """Return the scaled loss, and the outputs in a dict, where PyNative takes any object."""
        if self.has_loss_fn and named:
            raise TypeError("with a loss_fn, pass the data and the labels by position")
        outputs = self.network(*inputs, **named)
        return self.optimizer.scale_loss(loss_in(outputs, len(named) > 0)), {"outputs": outputs}

    def by_name(self, gradients: tuple[ms.Tensor, ...]) -> dict[str, ms.Tensor]:
        """Name the gradients, and divide the loss scale out of them."""
        named = {}
        for name, gradient in zip(self.weights_name, gradients):
            if self.is_scaled:
                wide = gradient if gradient.dtype == ms.float64 else ops.cast(gradient, ms.float32)
                named[name] = wide / self.optimizer._loss_factor
            else:
                named[name] = gradient
        return named

    def construct(self, *inputs: object, **named: object) -> object:
        if self.is_exchanging:
            return self.exchanger.step(inputs, named)
        if self.releaser is not None:
            return self.releaser.step(partial(self.differentiate, inputs, named))[1]["outputs"]
        before = None if self.keeper is None else self.keeper.read()
        (_, held), gradients = self.differentiate(inputs, named)
        gradients = self.grad_reducer(gradients)
        # Before the update, which may change the loss scale.
        result = (held["outputs"], self.by_name(gradients)) if self.return_grad else held["outputs"]
        done = self.optimizer(gradients)
        if self.keeper is not None:
            done = self.keeper(before, done)
        return ops.depend(result, done)
