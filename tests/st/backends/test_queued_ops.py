"""A direct launch keeps its place among the ops that MindSpore has yet to run."""

import numpy as np
import pytest
from mindspore import ops

import ms_optim
from tests import support

STEPS, QUEUE = 10, 30


@pytest.fixture
def optimizer():
    return ms_optim.SGD([support.parameter(np.zeros(64))], 1, backend="fused")


def at_the_end_of_a_queue(value):
    result = support.tensor(np.full(64, value))
    for _ in range(QUEUE):
        result = ops.neg(result)
    return result


def test_the_gradient_ends_a_long_queue(optimizer):
    for number in range(STEPS):
        optimizer((at_the_end_of_a_queue(number),))
    assert set(optimizer.parameters[0].asnumpy()) == {-sum(range(STEPS))}


def test_a_queued_op_has_yet_to_read_the_weight(optimizer):
    [weight], gradient, seen = optimizer.parameters, support.tensor(np.ones(64)), []
    for _ in range(STEPS):
        seen.append(at_the_end_of_a_queue(1) * weight)
        optimizer((gradient,))
    assert [set(each.asnumpy()) for each in seen] == [{-number} for number in range(STEPS)]


def test_a_queued_op_has_yet_to_write_the_weight(optimizer):
    [weight], gradient, seen = optimizer.parameters, support.tensor(np.ones(64)), []
    for number in range(STEPS):
        ops.assign(weight, at_the_end_of_a_queue(number))
        optimizer((gradient,))
        seen.append(weight * 1)
    assert [set(each.asnumpy()) for each in seen] == [{number - 1} for number in range(STEPS)]
