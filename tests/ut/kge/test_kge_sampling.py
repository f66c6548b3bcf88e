import copy
import itertools
from collections import Counter

import numpy as np
import pytest

from ms_optim.kge.data.sampling import BatchShape, Dropout, SamplerState, batches
from ms_optim.kge.training import runs
from ms_optim.kge.training.runs import share_out


def triples_with(counts):
    relations = np.repeat(np.arange(len(counts)), counts)
    heads = np.arange(len(relations))
    return np.stack([heads, relations, heads[::-1] // 2], axis=1)


def take(triples, shape, count):
    return list(itertools.islice(batches(triples, 50, shape, np.random.default_rng(0)), count))


def positives(batch):
    ends = batch.entities[batch.anchors], batch.entities[batch.answers]
    heads, tails = ends[::-1] if batch.corrupts_heads else ends
    return list(zip(heads, batch.relations, tails))


def test_sides_alternate_and_each_sees_every_triple_once_an_epoch():
    triples = triples_with([12, 8])
    taken = take(triples, BatchShape(8, 4, 5), 12)
    assert [batch.corrupts_heads for batch in taken] == [False, True] * 6
    assert [batch.negatives.shape for batch in taken[:6:2]] == [(2, 5), (2, 5), (1, 5)]
    epochs = [
        [triple for batch in taken[first : first + 6 : 2] for triple in positives(batch)]
        for first in (0, 1, 6, 7)
    ]
    assert all(sorted(epoch) == list(map(tuple, triples)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4
    for batch in taken:
        assert (np.diff(batch.entities) > 0).all()
        assert positives(batch)[:4] == sorted(positives(batch)[:4])


def test_a_last_batch_of_broken_chunks_is_dropped():
    taken = take(triples_with([21]), BatchShape(8, 4, 4), 12)
    assert {len(batch.relations) for batch in taken} == {8}


def test_the_order_of_the_triples_does_not_matter():
    triples, shape = triples_with([12, 8]), BatchShape(8, 4, 4)
    assert positives(*take(triples, shape, 1)) == positives(*take(triples[::-1], shape, 1))


def test_a_stream_goes_on_from_any_place():
    triples, shape, place = (
        triples_with([12, 8]),
        BatchShape(8, 4, 5, Dropout(0.5, 3)),
        SamplerState(),
    )
    stream = batches(triples, 50, shape, np.random.default_rng(0), place=place)
    places, taken = zip(*[(copy.deepcopy(place), next(stream)) for _ in range(16)])
    for start in range(1, 12):
        resumed = batches(triples, 50, shape, np.random.default_rng(9), place=places[start])
        for batch in taken[start:]:
            np.testing.assert_equal(vars(next(resumed)), vars(batch))


def test_dropout_keeps_the_mean():
    (batch,) = take(triples_with([4]), BatchShape(4, 4, 1, Dropout(0.2, 5000)), 1)
    assert set(batch.kept.ravel()) == {0, 1.25}
    assert batch.kept.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("by_relation", [False, True])
def test_a_weight_stays_with_its_triple(by_relation):
    triples, generator = triples_with([12, 8]), np.random.default_rng(0)
    for share in share_out(triples, 2, by_relation, generator, triples[:, 0] + 0.5):
        batch = next(batches(share.triples, 50, BatchShape(8, 4, 5), generator, share.importance))
        assert batch.importance.tolist() == [head + 0.5 for head, _, _ in positives(batch)]


def test_negatives_come_from_all_entities():
    (batch,) = take(triples_with([4]), BatchShape(4, 4, 2000), 1)
    assert set(batch.negatives.ravel()) == set(range(50))


@pytest.mark.parametrize(
    ("size", "chunk", "triples", "expected"),
    [
        (100, 16, 999, (112, 16)),
        (8, 16, 999, (8, 8)),
        (128, 16, 40, (32, 16)),
        (128, 16, 3, (3, 3)),
    ],
)
def test_a_batch_is_whole_chunks(size, chunk, triples, expected):
    assert BatchShape(size, chunk, 16).fitted_to(triples) == BatchShape(*expected, 16)


@pytest.mark.parametrize(
    ("counts", "expected", "owned"),
    [
        ([5, 3, 2], [{0: 5}, {1: 3, 2: 2}], [[0], [1, 2]]),
        ([8, 2], [{0: 6}, {0: 2, 1: 2}], [[], [1]]),
        ([3, 3, 0, 3, 3], [{0: 3, 3: 3}, {1: 3, 4: 3}], [[0, 3], [1, 4]]),
    ],
)
def test_relation_partition(counts, expected, owned):
    shares = share_out(triples_with(counts), 2, True, np.random.default_rng(0))
    assert [Counter(share.triples[:, 1]) for share in shares] == expected
    assert [share.owned_relations.tolist() for share in shares] == owned


@pytest.mark.parametrize("divide", [runs.divide_at_random, runs.divide_by_relation])
def test_parts_hold_every_triple_once_and_balance(divide):
    generator = np.random.default_rng(0)
    for _ in range(50):
        triples = triples_with(generator.geometric(0.03, size=generator.integers(1, 12)))
        count = generator.integers(1, 6)
        parts = divide(triples, count, generator)
        assert sorted(np.concatenate(parts).tolist()) == triples.tolist()
        assert max(map(len, parts)) <= len(triples) // count + 1


def test_more_workers_than_triples():
    with pytest.raises(ValueError, match="2 training triples are too few for --num_proc 3"):
        share_out(triples_with([2]), 3, False, np.random.default_rng(0))
