"""Every way to save or copy keeps a table, and the rows of an open accumulation window."""

import copy
import pickle

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from ms_optim import sparse
from tests import support
from tests.support import near, through_a_file

KEY = "accumulated_rows.handle"


def build(host=False, accumulate=2, **options):
    zeros = np.zeros((3, 1), np.float32)
    embedding = (
        sparse.HostEmbedding(sparse.HostTable(zeros, ms_optim.SGD, learning_rate=1))
        if host
        else sparse.Embedding(3, 1, embedding_table=zeros)
    )
    optimizer = ms_optim.SGD(embedding.trainable_params(), 1, accumulate=accumulate, **options)
    return nn.TrainOneStepCell(embedding, optimizer)


def rows_after(step, *ids):
    for each in ids:
        step(ms.Tensor([each]))
    return step.network.embedding_table.asnumpy().ravel().tolist()


def by_file(first, second, folder):
    assert ms.load_param_into_net(second, through_a_file(first, folder)) == ([], [])


def by_file_of_the_optimizer(first, second, folder):
    saved = through_a_file(first.optimizer, folder)
    assert ms.load_param_into_net(second.optimizer, saved) == ([], [])


def by_list(first, second, folder):
    saved = through_a_file(list(first.get_parameters()), folder)
    assert ms.load_param_into_net(second, saved) == ([], [])


def by_safetensors(first, second, folder):
    path = str(folder / "run.safetensors")
    ms.save_checkpoint(first, path, format="safetensors")
    ms.load_param_into_net(second, ms.load_checkpoint(path, format="safetensors"))


def by_state_dicts(first, second, folder):
    second.network.load_state_dict(first.network.state_dict())
    assert second.optimizer.load_state_dict(first.optimizer.state_dict()) == ([], [])


def by_state_dict_of_the_step(first, second, folder):
    second.load_state_dict(first.state_dict())


def by_shards(first, second, folder):
    ms_optim.save_shards(folder, first.optimizer)
    assert ms_optim.load_shards(folder, second.optimizer) == ([], [])


WAYS = [by_file, by_file_of_the_optimizer, by_list, by_safetensors, by_state_dicts, by_shards]


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("carry", [*WAYS, by_state_dict_of_the_step])
def test_a_table_and_its_open_window_are_saved(carry, host, mode, backend, tmp_path):
    first, second = build(host, backend=backend), build(host, backend=backend)
    assert rows_after(first, 2, 2, 0) == [0, 0, -1]
    carry(first, second, tmp_path)
    assert rows_after(second, 1) == rows_after(first, 1) == [-0.5, -0.5, -1]


@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize("copier", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_has_the_open_window(copier, host, mode, backend):
    first = build(host, backend=backend)
    first.network(ms.Tensor([0]))
    rows_after(first, 0)
    twin = nn.TrainOneStepCell(*copier((first.network, first.optimizer)))
    assert rows_after(twin, 1) == [-0.5, -0.5, 0]
    assert rows_after(first, 2) == [-0.5, 0, -0.5]


def test_loading_replaces_the_open_window(mode, backend):
    step = build(accumulate=3, clip_norm=10, backend=backend)
    closed = step.optimizer.state_dict()
    rows_after(step, 0, 0)
    opened = step.optimizer.state_dict()
    step.optimizer.load_state_dict(closed)
    assert rows_after(step, 1, 1, 1, 2) == near([0, -1, 0])
    step.optimizer.load_state_dict(opened)
    assert step.optimizer.flush()
    assert rows_after(step) == near([-1, -1, 0])


def test_a_window_keeps_its_factors_and_repeats(backend):
    def half(optimizer, embedding):
        [tickets] = ms.grad(embedding, None, optimizer.parameters)(ms.Tensor([1, 1, 0, 2]))
        optimizer([tickets * 0.5])

    layers = [sparse.Embedding(3, 2, embedding_table=1, padding_idx=0) for _ in "ab"]
    first, second = (
        sparse.RowAdagrad(each.trainable_params(), accumulate=2, backend=backend) for each in layers
    )
    half(first, layers[0])
    second.load_state_dict(first.state_dict())
    half(first, layers[0])
    half(second, layers[1])
    support.assert_same(*(support.values([each.embedding_table]) for each in layers))
    assert second.accum[0].asnumpy().tolist() == [0, 0.25, 0.125]


def test_a_file_without_the_rows_loads_and_drops_the_window():
    step = build()
    rows_after(step, 0)
    saved = {key: each for key, each in step.optimizer.state_dict().items() if key != KEY}
    with pytest.warns(UserWarning, match="open window is dropped"):
        step.optimizer.load_state_dict(saved)
    assert rows_after(step, 1, 1) == [0, -1, 0]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([[-1, 0], [3, 1]], "ids from 0 to 2"),
        ([[-1, 0], [0.5, 1]], "ids from 0 to 2"),
        ([[-1, 0, 0]], r"shape \(n, 2\)"),
    ],
)
def test_rows_that_do_not_fit_load_nothing(lines, message):
    step = build()
    saved = {**step.optimizer.state_dict(), KEY: np.array(lines, np.float64)}
    rows_after(step, 0)
    with pytest.raises(ValueError, match=message):
        step.optimizer.load_state_dict(saved)
    assert rows_after(step, 1) == [-0.5, -0.5, 0]
