"""A kernel never runs past a buffer, whatever happened to it after the optimizer was built."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from ms_optim import sparse
from tests import support

REPLACEMENTS = {
    "smaller": np.ones(2, np.float32),
    "larger": np.ones(2**17, np.float32),
    "narrower": np.ones(2**16, np.float16),
}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MindSpore leaves a dump of each graph that fails.


def refusal(capfd, step, *inputs):
    """The error's text. On GPU, MindSpore puts a kernel's message in its log."""
    with pytest.raises((ValueError, RuntimeError)) as raised:
        step(*inputs).asnumpy()
    return str(raised.value) + capfd.readouterr().err


@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_a_replaced_weight_is_refused(replacement, mode, capfd):
    other, weight = support.parameter([0], "other"), support.parameter(np.zeros(2**16), "wide")
    step = support.stepper(ms_optim.SGD([other, weight], 1, backend="fused"))
    gradients = support.tensor([1]), support.tensor(np.ones(2**16))
    step(gradients).asnumpy()
    weight.assign_value(ms.Tensor(REPLACEMENTS[replacement]) * 1)
    assert "parameter 'wide' was" in refusal(capfd, step, gradients)
    assert other.asnumpy() == -1 and set(weight.asnumpy()) == {1}


def test_a_replaced_rate_is_refused(mode, capfd):
    optimizer = ms_optim.SGD([support.parameter([0])], 1, backend="fused")
    step = support.stepper(optimizer)
    step([[1]]).asnumpy()
    optimizer.learning_rate.assign_value(ms.Tensor(1, ms.float16) * 1)
    assert "'learning_rate'" in refusal(capfd, step, [[1]])
    assert optimizer.parameters[0].asnumpy() == -1


def test_a_replaced_table_is_refused(mode, capfd):
    embedding = sparse.Embedding(1000, 4)
    optimizer = ms_optim.LazyAdam(embedding.trainable_params(), backend="fused")
    step, ids = nn.TrainOneStepCell(embedding, optimizer), ms.Tensor([1])
    step(ids).asnumpy()
    embedding.embedding_table.assign_value(support.tensor(np.ones((2, 4))))
    assert "embedding_table" in refusal(capfd, step, ids)
    assert set(embedding.embedding_table.asnumpy().ravel()) == {1}


@pytest.mark.parametrize("parallel_mode", ["semi_auto_parallel", "auto_parallel"])
def test_modes_that_slice_weights_are_refused(parallel_mode, backend):
    ms.set_auto_parallel_context(parallel_mode=parallel_mode)
    try:
        with pytest.raises(ValueError, match=f"{parallel_mode}' slices weights"):
            ms_optim.SGD(support.parameters(), backend=backend)
    finally:
        ms.reset_auto_parallel_context()
