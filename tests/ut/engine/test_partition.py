"""How tensors are shared out among ranks, and packed into messages."""

import numpy as np
import pytest

from ms_optim.engine.ranks import messages
from ms_optim.engine.ranks.partition import NOTHING, Load, partition
from ms_optim.language.nodes import BLOCK


def random_loads(seed):
    generator = np.random.default_rng(seed)
    sizes = generator.choice([0, 1, 7, 128, 300, 5000, 70_001], generator.integers(1, 12))
    kernels = generator.integers(3, size=len(sizes))
    return [
        Load(int(size), float(size * (4 + 4 * kernel)), int(kernel), is_whole=kernel == 0)
        for size, kernel in zip(sizes, kernels)
    ]


def held(loads, runs):
    lengths = np.array([[stop - start for start, stop in each] for each in runs])
    return np.array([load.cost / max(load.size, 1) for load in loads]) @ lengths


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_each_element_has_one_owner(ranks):
    for seed in range(200):
        loads = random_loads(seed)
        for load, each in zip(loads, partition(loads, ranks)):
            assert len(each) == ranks
            owned = [run for run in each if run != NOTHING]
            starts, stops = [start for start, _ in owned], [stop for _, stop in owned]
            assert [*starts, load.size] == [0, *stops]
            assert all(start % BLOCK == 0 and start < stop for start, stop in owned)
            assert len(owned) <= (1 if load.is_whole else ranks)


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
def test_an_embedding_evens_out_tensors_that_stay_whole(ranks):
    loads = [Load(size, 4.0 * size, 0, True) for size in [300_000, *[65_536] * 5]]
    loads += [Load(size, 8.0 * size, 1, False) for size in (256, 12_800_000, 256)]
    shares = held(loads, partition(loads, ranks))
    np.testing.assert_allclose(shares, shares.mean(), rtol=1e-3)


def test_a_rank_with_too_large_a_whole_tensor_gets_nothing_else():
    loads = [Load(100_000, 4e5, 0, True), Load(2560, 2e4, 1, False)]
    assert partition(loads, 3) == [
        ((0, 100_000), NOTHING, NOTHING),
        (NOTHING, (0, 1280), (1280, 2560)),
    ]


def test_added_tensors_move_no_state_and_fill_the_gaps():
    loads = [Load(5120, 5120.0, 0, True)]
    settled = partition(loads, 2)
    loads += [Load(10_240, 10_240.0, 1, False)]
    runs = partition(loads, 2, settled)
    assert runs[:1] == settled
    assert held(loads, runs).tolist() == [7680, 7680]


@pytest.mark.parametrize("largest", [3000, messages.LARGEST_MESSAGE])
def test_messages_carry_each_element_once(monkeypatch, largest):
    monkeypatch.setattr(messages, "LARGEST_MESSAGE", largest)
    for seed in range(30):
        loads = random_loads(seed)
        runs = partition(loads, 3)
        width, planned = messages.plan_messages(runs, 3)
        assert 3 * width <= largest
        assert len(planned) <= sum(load.size for load in loads) * 3 / largest + 1
        carried = [np.zeros(load.size, int) for load in loads]
        for pieces in planned:
            used = np.zeros((3, width), int)
            for piece in pieces:
                start, stop = runs[piece.tensor][piece.rank]
                assert start <= piece.start < piece.stop <= stop
                carried[piece.tensor][piece.start : piece.stop] += 1
                used[piece.rank, piece.offset + np.arange(piece.length)] += 1
            assert used.max() == 1
        assert all((each == 1).all() for each in carried)
