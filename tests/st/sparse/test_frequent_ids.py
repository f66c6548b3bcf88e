"""An id that a batch names many times. On a GPU, no warp may walk all its repeats."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim import devices, sparse
from ms_optim.backends import cuda
from ms_optim.sparse.rows.grouping import MOST_LISTED, Grouping
from tests import support

REPEATS = [1, MOST_LISTED, MOST_LISTED + 1, 0, 300, 2]  # Of each row.
WIDTH = 133  # A warp's turn, and a tail.
IDS = np.random.default_rng(0).permutation(np.repeat(range(len(REPEATS)), REPEATS))
[GRADIENTS] = support.random_arrays([(IDS.size, WIDTH)])
ZEROS = np.zeros((len(REPEATS), WIDTH), np.float32)


def by_row(values):
    return np.array([values[row == IDS].sum(0, np.float64) for row in range(len(REPEATS))])


@support.gpu_only
def test_the_longest_chain_that_a_warp_walks():
    grouping = Grouping(WIDTH)
    grouping.group(IDS, GRADIENTS, devices.current().stream())
    cuda.synchronize()
    totals_at, buckets_at, _, _, _, entries_at, bits, _ = grouping.groups
    heads = cuda.download(buckets_at, (1 << bits, 3), np.int32)[:, 0] - 1
    following = cuda.download(entries_at, (IDS.size, 6), np.int32)[:, -1]

    def hops(position):
        return 0 if position < 0 else 1 + hops(following[position])

    chains = {IDS[head]: hops(head) for head in heads if head >= 0}
    assert chains == {0: 1, 1: 16, 2: 16, 4: 16, 5: 2}
    _, with_a_warp_each, _ = cuda.download(totals_at, (3,), np.int32)
    assert with_a_warp_each == IDS.size - sum(chains.values())


def test_a_table_counts_every_repeat_and_its_squares():
    table = sparse.DeviceTable(ZEROS, sparse.RowAdagrad, learning_rate=1.0, backend="fused")
    squares = by_row(np.square(GRADIENTS, dtype=np.float64).mean(1))
    weights = np.zeros(ZEROS.shape)
    for step in (1, 2):
        table.update(IDS, GRADIENTS)
        weights -= by_row(GRADIENTS) / (np.sqrt(step * squares) + 1e-10)[:, None]
        state = table.state_dict()
        support.assert_close([state["weights"], state["accum"]], [weights, step * squares], 1e-6)


def test_so_does_the_norm_of_an_accumulated_embedding():
    embedding = sparse.Embedding(*ZEROS.shape, embedding_table="zeros")
    weights = embedding.trainable_params()
    optimizer = ms_optim.SGD(weights, 1, clip_norm=2.0, accumulate=2, backend="fused")
    differentiate = ms.ops.GradOperation(get_by_list=True, sens_param=True)
    gradients_of = differentiate(embedding, optimizer.parameters)
    for half in np.array_split(np.arange(IDS.size), 2):
        optimizer(gradients_of(ms.Tensor(IDS[half]), support.tensor(GRADIENTS[half])))
    mean = by_row(GRADIENTS) / 2
    assert optimizer.grad_norm.asnumpy() == pytest.approx(np.linalg.norm(mean), 1e-6)
    expected = -2 * mean / np.linalg.norm(mean)
    support.assert_close([embedding.embedding_table.asnumpy()], [expected], 1e-6)
