"""The limits that follow the norm, against their definitions."""

import numpy as np
import pytest

import ms_optim
from tests.support import parameter
from tests.ut.compiler.machine import WEIGHT, Machine


def moves(norms, **options):
    """How far SGD at a rate of 1 moves for each norm: 0 if it is dropped, less if it is clipped."""
    machine, found = Machine(ms_optim.SGD, [parameter([0])], learning_rate=1, **options), []
    for norm in norms:
        machine.memory[0, WEIGHT] = np.zeros(1)
        machine.by_definition([[-norm]])
        found.append(machine.weights[0].item())
    return np.array(found)


def noisy(count, seed=0):
    return np.random.default_rng(seed).lognormal(0, 0.1, count)


def dropped(norms, **options):
    return np.flatnonzero(moves(norms, skip_spikes=True, **options) != norms).tolist()


def test_the_moving_limit_is_six_deviations_above_the_last_128():
    norms = noisy(420)
    norms[::21] *= np.geomspace(1.2, 30, 20)
    windows = {at: norms[max(at - 128, 0) : at] for at in range(64, len(norms))}
    wanted = [at for at, w in windows.items() if norms[at] > w.mean() + 6 * w.std(ddof=1)]
    assert 3 < len(wanted) < 16 and dropped(norms) == wanted


@pytest.mark.parametrize(("factor", "most"), [(3, 4), (1000, 9)])
def test_a_lasting_rise_is_accepted(factor, most):
    norms = noisy(170) * np.repeat([1, factor], [130, 40])
    found = dropped(norms)
    assert 0 < len(found) <= most and found == list(range(130, 130 + len(found)))


def test_neither_a_huge_spike_nor_a_nan_hides_the_next_one():
    norms = noisy(100)
    norms[[70, 80, 90]] = 1e30, np.nan, 100
    assert dropped(norms) == [70, 80, 90]


def test_only_a_rise_counts_and_after_equal_norms_any_does():
    assert dropped(np.array([0.1] * 140 + [0.1001, 1e-9])) == [140]


@pytest.mark.parametrize("option", ["skip_spikes", "zclip"])
def test_a_start_without_gradients_does_not_stall_the_run(option):
    norms = np.concatenate([np.zeros(70), noisy(10)])
    np.testing.assert_array_equal(moves(norms, **{option: True}), norms)


def test_a_huge_norm_in_the_warm_up_is_forgotten():
    norms = noisy(300)
    norms[[3, 280]] = 1e30, 3
    assert dropped(norms) == [280]


@pytest.mark.parametrize("clip_norm", [None, 1.1])
def test_zclip_follows_its_paper(clip_norm):
    norms = noisy(90)
    norms[[10, 40, 41, 70]] = 1.5, 9, 3, 50
    mean, variance, wanted = norms[:25].mean(), norms[:25].var(), list(norms[:25])
    for norm in norms[25:]:
        score = (norm - mean) / (variance**0.5 + 1e-6)
        wanted.append(mean + 2.5**2 * variance**0.5 / score if score > 2.5 else norm)
        mean = 0.97 * mean + 0.03 * wanted[-1]
        variance = 0.97 * variance + 0.03 * (wanted[-1] - mean) ** 2
    found = moves([*norms[:50], np.inf, *norms[50:]], zclip=True, clip_norm=clip_norm)
    np.testing.assert_allclose(np.delete(found, 50), np.minimum(wanted, clip_norm or np.inf), 1e-9)


def test_a_spike_leaves_the_loss_scale_alone():
    options = {"skip_norm": 3.0, "loss_scale": ms_optim.DynamicLossScale(8)}
    machine = Machine(ms_optim.SGD, [parameter([0])], **options)
    for gradient in (24, 25):
        machine.by_definition([[gradient]])
    names = ("global_step", "skipped_steps", "skipped_spikes", "current_loss_scale")
    assert [machine[name] for name in names] == [1, 1, 1, 8]
