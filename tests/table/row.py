from collections.abc import Callable
from dataclasses import dataclass, field

import ms_optim
from tests import support


@dataclass
class Peer:
    """A configuration, and the weights that someone else's implementation reaches with it.

    `weights(steps, shapes)` starts from `support.random_arrays(shapes)`, and takes the gradients
    of `support.gradient_arrays`. A tolerance above 1e-5 needs its `reason`.
    """

    settings: dict
    weights: Callable
    tolerance: float = 1e-5
    reason: str = ""
    shapes: tuple = support.SHAPES
    steps: int = 50
    stock_settings: dict = None  # For the class in `mindspore.nn`, whose checkpoint must load.


@dataclass
class Row:
    """`settings` must train the tests' small regression network, and include the rate."""

    name: str
    settings: dict
    peers: list = field(default_factory=list)
    bad_settings: list = field(default_factory=list)  # (name, value), each to be refused.
    make: Callable = None  # Where that is not `ms_optim.<name>(params, **settings)`.
    refuses: tuple = ()  # Options that it cannot take.

    def build(self, params, **options):
        return self.build_with(params, **{**self.settings, **options})

    def build_with(self, params, **settings):
        return (self.make or getattr(ms_optim, self.name))(params, **settings)


def stock(name, ours=None, **settings):
    """The class of that name in `mindspore.nn`, with the same settings. `ours` adds to ours."""

    def weights(steps, shapes):
        import mindspore as ms

        return support.run(getattr(ms.nn, name)(support.parameters(shapes), **settings), steps)

    return Peer({**settings, **(ours or {})}, weights, stock_settings=settings)


def on_gpu(*peers):
    """Stock classes whose CPU kernel is missing or wrong."""
    return peers if support.DEVICE == "GPU" else ()


def torch_peer(settings, name, **theirs):
    """`torch.optim.<name>(**theirs)`, for our `settings`."""

    def weights(steps, shapes):
        import torch

        build = getattr(torch.optim, name)
        return support.run_torch(lambda params: build(params, **theirs), steps, shapes)[0]

    return Peer(settings, weights)
