"""Spike guards in real steps: what they drop, name and save."""

import numpy as np
import pytest

import ms_optim
from tests import support

GUARDS = {"skip_spikes": True, "zclip": True}


def gradients(number):
    """Those of step 70 are a spike, mostly in the last tensor."""
    arrays = support.gradient_arrays(number)
    return [
        each * factor for each, factor in zip(arrays, (20, 1, 30) if number == 70 else (1,) * 3)
    ]


def train(optimizer, numbers):
    step = support.stepper(optimizer)
    return [number for number in numbers if not step(gradients(number))]


@pytest.mark.some(1)
def test_a_spike_is_dropped_and_named_after_a_resume_too(mode, backend, tmp_path):
    whole, resumed = (ms_optim.Adam(support.parameters(), backend=backend, **GUARDS) for _ in "12")
    assert train(whole, range(66)) == []
    support.load("load_param_into_net", resumed, support.through_a_file(whole, tmp_path))
    for optimizer in (whole, resumed):
        assert train(optimizer, range(66, 71)) == [70]
        assert optimizer.culprits() == ["layer2.weight", "layer0.weight"]
        assert "1 skipped, 1 of them for a spike" in optimizer.explain()
        assert "whose square came from 'layer2.weight' (" in optimizer.explain()
        assert train(optimizer, range(71, 74)) == [] and optimizer.culprits() == []
    support.assert_same(support.state_of(resumed), support.state_of(whole))


def test_a_run_resumes_with_guards_that_it_lacked_and_without_them():
    plain, guarded = (ms_optim.Adam(support.parameters(), **each) for each in ({}, GUARDS))
    train(plain, range(2))
    assert guarded.load_state_dict(plain.state_dict()) == ([], [])
    train(guarded, range(2, 4))
    assert plain.load_state_dict(guarded.state_dict()) == ([], []) and plain.global_step == 4


def test_a_limit_that_drops_everything_ends_the_run():
    optimizer = ms_optim.SGD([support.parameter([0])], skip_norm=1.0)
    with pytest.raises(FloatingPointError, match=r"norm of 2, .* 'w' \(100%\); raise skip_norm"):
        for _ in range(150):
            optimizer([support.tensor([2])])
            optimizer.global_step.asnumpy()  # The check does not wait for a GPU.


def test_the_fixed_limit_may_be_a_schedule():
    optimizer = ms_optim.SGD([support.parameter([0])], skip_norm=[9.0, 1.0])
    assert [bool(optimizer([support.tensor([2])])) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("name", "value"), [("skip_spikes", 3.0), ("skip_norm", 0), ("zclip", "on"), ("statistics", 2)]
)
def test_bad_values_are_refused(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        ms_optim.SGD(support.parameters(), **{name: value})


def test_explain_has_names_totals_skips_and_the_scale():
    first, *rest = support.parameters()
    groups = [{"params": [first], "name": "stem"}, {"params": rest}]
    optimizer = ms_optim.Adam(groups, loss_scale=ms_optim.DynamicLossScale(2048))
    optimizer([each * np.inf if each is first else each for each in optimizer.parameters])
    headline, _, stem, other, total, members, last = optimizer.explain().splitlines()
    assert members == "Group 0 (stem) has layer0.weight."
    assert headline == "Adam after 0 updates; 1 skipped; dynamic loss scale 1,024"
    assert stem.startswith("0 stem") and other.startswith("1  ")
    assert total.split() == ["total", "3", "79", str(79 * 8 + 3 * 4)]
    assert last.endswith("inf or NaN in the gradient of 'layer0.weight'.")
    with pytest.raises(TypeError, match="name of group 0"):
        ms_optim.Adam([{"params": rest, "name": 3}])
