"""QK-clip."""

import copy

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim import QKClip
from tests import support
from tests.support import assert_close, paths, values


class Projections(nn.Cell):
    def __init__(self, shapes, clip, dtype=ms.float32):
        super().__init__()
        self.held = ms.ParameterTuple(support.parameters(shapes, dtype))
        self.clip = clip(*self.held)
        self.set_train()


def factors(network, logits, make=ms_optim.SGD, **options):
    """Return what an update with no gradient multiplies each weight by."""
    before, optimizer = values(network.held), make(network.held, qk_clip=network, **options)
    network.clip(support.tensor(logits))
    support.stepper(optimizer)([np.zeros(each.shape) for each in before])
    return [new / old for new, old in zip(values(network.held), before)]


def rows(numbers, columns=3):
    return np.repeat(numbers, columns).reshape(-1, columns)


def test_the_factors_are_pytorch_optimizers(mode, backend):
    """Its 4.1.1 `MuonClip` scales a head's query rows by 1, 0.5 and 1 for these logits."""
    network = Projections([(6, 3), (6,), (6, 3), (4,)], lambda q, b, k, _: QKClip([q, b], k, 3))
    heads = np.repeat([1, 0.5, 1], 2)
    found = factors(network, [50, 400, -3], ms_optim.Muon, weight_decay=0.0, backend=backend)
    assert_close(found, [rows(heads), heads, rows(heads), np.ones(4)])


def test_grouped_queries_in_a_fused_transposed_projection():
    def clip(qkv):
        split = {"query_rows": range(4), "key_rows": [4, 5], "transposed": True}
        return QKClip(qkv, qkv, 4, key_heads=2, threshold=10, alpha=0.75, **split)

    logits = np.zeros((2, 4, 3, 3))
    logits[0, 2, 1, 1], logits[1, 3, 2, 0], logits[0, 0] = 20, 160, -np.inf
    [found] = factors(Projections([(3, 8)], clip), logits)
    assert_close([found.T], [rows([1, 1, 1 / 8, 1 / 8, 1, 1 / 2, 1, 1])])


def test_latent_attention_and_a_logit_that_overflowed():
    def clip(query, key_and_value):
        return QKClip(
            query, key_and_value, 2, query_rows=[0, 2], rotary_rows=[1, 3], key_rows=[0, 2]
        )

    found = factors(Projections([(4, 3)] * 2, clip), [np.inf, 400])
    assert_close(found, [rows([1, 1, 0.5, 0.25]), rows([1, 1, 0.5, 1])])


def test_a_master_is_scaled_with_its_weight():
    network = Projections([(2, 3)] * 2, lambda q, k: QKClip(q, k, 1), ms.float16)
    optimizer, start = ms_optim.SGD(network.held, 1.0, qk_clip=network), values(network.held)
    network.clip(support.tensor([900]))
    support.stepper(optimizer)([np.full((2, 3), 2**-14)] * 2)
    expected = [(each.astype(np.float64) - 2**-14) / 3 for each in start]
    assert_close(values(optimizer.master_weights), expected, 1e-6)


@paths(("graph", "fused"), ("pynative", "primitive"))
def test_a_window_has_its_greatest_logit_and_a_skipped_one_none(mode, backend):
    network = Projections([(2, 3)] * 2, lambda q, k: QKClip(q, k, 1))
    options = {"accumulate": 2, "skip_nonfinite": True, "backend": backend}
    step = support.stepper(ms_optim.SGD(network.held, qk_clip=network, **options))
    start, found = values(network.held)[0], []
    for logit, gradient in [(400, 0), (200, 0), (900, np.nan), (0, 0), (0, 0), (0, 0)]:
        network.clip(support.tensor([logit]))
        step([np.full((2, 3), gradient)] * 2)
        found.append(np.mean(values(network.held)[0] / start))
    assert found == pytest.approx([1, 0.5, 0.5, 0.5, 0.5, 0.5])


class Attention(nn.Cell):
    """Its loss rewards ever greater logits."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Dense(8, 8), nn.Dense(8, 8)
        for each, array in zip(self.trainable_params(), support.random_arrays([(8, 8), (8,)] * 2)):
            each.set_data(support.tensor(array / 4))
        self.clip = QKClip(self.query, self.key, heads=2, threshold=20)

    def logits(self, x):
        q, k = self.query(x).reshape(1, -1, 2, 4), self.key(x).reshape(1, -1, 2, 4)
        return ops.matmul(q.transpose(0, 2, 1, 3), k.transpose(0, 2, 3, 1))

    def construct(self, x):
        return -self.clip(self.logits(x)).mean()


def test_it_holds_the_logits_of_a_training_step_and_of_its_copy(mode):
    [x] = map(support.tensor, support.random_arrays([(5, 8)]))

    def greatest(is_clipped):
        network = Attention()
        optimizer = ms_optim.AdamW(network.trainable_params(), 0.05, qk_clip=[network] * is_clipped)
        network, optimizer = copy.deepcopy((network, optimizer))
        step = ms_optim.TrainStep(network, optimizer).set_train()
        for _ in range(40):
            step(x)
        return network.logits(x).asnumpy().max((0, 2, 3))

    clipped = greatest(True)
    assert greatest(False).min() > 80 and clipped.min() > 20 and clipped.max() < 30


def test_mistakes_are_named():
    network = Attention()
    params, query = network.trainable_params(), network.query
    for call, message in [
        (lambda: ms_optim.SGD(params, qk_clip=query), "calls a QKClip layer"),
        (lambda: ms_optim.SGD(params, qk_clip=100.0), "must be the network"),
        (lambda: ms_optim.SGD(params[1:], qk_clip=network), "params must hold it"),
        (lambda: ms_optim.SGD(params, qk_clip=QKClip(query, query, 2)), "twice"),
        (lambda: ms_optim.SGD(params, qk_clip=network)([0 * x for x in params]), "set_train"),
        (lambda: QKClip(query, query, 3), "3 heads cannot share the 8 rows"),
        (lambda: QKClip(query, query, 4, key_heads=3), "must divide"),
        (lambda: QKClip(query, query, 2, key_rows=[7, 8]), "from 0 to 7"),
        (lambda: QKClip(network, query, 2), "one matrix"),
        (lambda: network.clip.set_train()(support.tensor(np.ones((2, 5, 5)))), r"\(batch, 2, "),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()
