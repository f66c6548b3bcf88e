"""Cautious and corrected weight decay."""

import numpy as np
import pytest

import ms_optim
from tests import support
from tests.support import assert_close, parameter

DECOUPLED = ["AdamW", "AdamWeightDecay", "Lion", "Muon", "CAME", "Adan", "SOAP", "AdEMAMix"]


def one_step(name, groups=lambda weight: [weight], **settings):
    """Return the weight before and after the second step, which is SOAP's first."""
    [weight] = support.parameters([(6, 5)])
    step = support.stepper(getattr(ms_optim, name)(groups(weight), 0.1, **settings))
    start, *gradients = support.random_arrays([(6, 5)] * 3)
    for gradient in gradients:
        weight.set_data(support.tensor(start))
        step([gradient])
    return start, weight.asnumpy()


@pytest.mark.some(4)
@pytest.mark.parametrize("name", DECOUPLED)
def test_cautious_decay_spares_the_weights_that_grow(name):
    (start, plain), (_, decayed) = (one_step(name, weight_decay=each) for each in (0.0, 2.0))
    grows = (start - plain) * start < 0
    assert 0 < grows.mean() < 1
    found = one_step(name, weight_decay=2.0, cautious_decay=True)[1]
    assert_close([found], [np.where(grows, plain, decayed)])


def test_cautious_decay_compares_signs_and_follows_the_cautious_mask(mode, backend):
    weight = parameter([1e-25, 1e-25, 1.0])
    options = {"weight_decay": 0.5, "cautious": True, "cautious_decay": True, "backend": backend}

    def rule(F, p, g, lr=1.0, weight_decay=0.0):
        return p * (1 - lr * weight_decay) - lr * F.where(p < 1, 1e-26 * F.sign(g), -1)

    support.stepper(ms_optim.from_rule(rule)([weight], **options))([np.array([1.0, -1.0, 1.0])])
    np.testing.assert_allclose(weight.asnumpy(), [0.35e-25, 1.15e-25, 0.5], rtol=1e-5)


@pytest.mark.some(3)
@pytest.mark.parametrize("name", [*DECOUPLED, "Lamb", "ScheduleFreeAdamW"])
def test_corrected_decay_follows_the_rate_over_its_peak_in_a_scaled_group(name):
    def groups(weight):
        return [{"params": [weight], "lr_scale": 0.5}]

    corrected = one_step(name, groups, weight_decay=2.0, corrected_decay=0.4)[1]
    assert_close([corrected], [one_step(name, groups, weight_decay=0.5)[1]])


def test_a_group_with_its_own_rate_needs_its_own_peak():
    groups = [{"params": support.parameters(), "lr": 0.5}]
    with pytest.raises(ValueError, match="needs its own 'corrected_decay'"):
        ms_optim.AdamW(groups, 0.1, corrected_decay=0.1)


@pytest.mark.parametrize("keyword", [{"cautious_decay": True}, {"corrected_decay": 0.1}])
@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSProp", "Rprop"])
def test_decay_that_is_not_decoupled_is_refused(name, keyword):
    with pytest.raises(ValueError, match=f"{next(iter(keyword))} needs"):
        getattr(ms_optim, name)(support.parameters(), **keyword)


def test_decay_that_state_takes_in_cannot_be_masked():
    with pytest.raises(ValueError, match="cautious_decay"):
        ms_optim.ScheduleFreeAdamW(support.parameters(), cautious_decay=True)
