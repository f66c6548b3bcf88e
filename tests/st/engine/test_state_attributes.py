"""`opt.ax` and its like are the state itself, on every device."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from tests import support

WRITES = {
    "assign": ops.assign,
    "set_data": lambda state, value: state.set_data(value),
    "copy_": lambda state, value: state.copy_(value),
    "index": lambda state, value: state.__setitem__(slice(None), value),
}


@pytest.fixture
def optimizer(backend):
    """With no momentum lost and a rate of 1, `moments` is the sum of the gradients."""
    params = [support.parameter([0, 0, 0], "first"), support.parameter([0, 0], "second")]
    return ms_optim.Momentum(params, 1, 1, backend=backend)


def step(optimizer):
    optimizer((support.tensor([5, 5, 5]), support.tensor([1, 2])))


def test_state_that_was_fetched_earlier_follows_the_steps(optimizer):
    held = optimizer.moments[1]
    for count in (1, 2):
        step(optimizer)
        assert (held * 1).asnumpy().tolist() == held.asnumpy().tolist() == [count, 2 * count]


@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_the_next_step(write, optimizer):
    step(optimizer)
    WRITES[write](optimizer.moments[1], support.tensor([10, 20]))
    step(optimizer)
    support.assert_close(support.values(optimizer.moments), [[10, 10, 10], [11, 22]])
    assert optimizer.parameters[1].asnumpy().tolist() == [-12, -24]


def test_a_graph_reads_and_writes_state(optimizer):
    class Halve(nn.Cell):
        def __init__(self):
            super().__init__(auto_prefix=False)
            self.moment = optimizer.moments[1]

        def construct(self):
            half = self.moment / 2
            ops.assign(self.moment, half)
            return half

    ms.set_context(mode=ms.GRAPH_MODE)
    halve = Halve()
    for expected in ([0.5, 1], [0.75, 1.5]):
        step(optimizer)
        np.testing.assert_array_equal(halve().asnumpy(), expected)
