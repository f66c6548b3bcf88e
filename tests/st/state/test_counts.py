"""A parameter counts its own updates, and a run that is restored by hand still resumes."""

import types

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim import schedules
from ms_optim.stock import frames
from tests import support
from tests.support import near, numbers, parameter, stepper, values

WRITES = {"set_data": lambda target, value: target.set_data(value), "assign": ops.assign}


def step_number(value):
    return ms.Tensor([value], ms.int32)


@pytest.mark.parametrize("write", WRITES)
def test_global_step_moves_schedules_and_not_t(write, mode, backend):
    adam = ms_optim.Adam([parameter([1])], 0.1, backend=backend)
    adamax = ms_optim.AdaMax(
        [parameter([1])], schedules.piecewise([100], [1, 0.1]), backend=backend
    )
    for optimizer, number in ((adam, 1000), (adamax, 200)):
        WRITES[write](optimizer.global_step, step_number(number))
        stepper(optimizer)([[1]])
        assert numbers(optimizer.parameters) == near([0.9])


@pytest.mark.parametrize("number", [0, 500])
def test_a_running_count_outlasts_a_new_global_step(number, backend):
    unbroken, optimizer = (ms_optim.Adam(support.parameters(), backend=backend) for _ in "ab")
    support.run(optimizer, 3)
    values(optimizer.moment1)  # Reading is no restoring.
    optimizer.global_step = step_number(number)
    resumed = ms_optim.Adam(optimizer.parameters, backend=backend)
    resumed.load_state_dict(optimizer.state_dict())
    assert [int(each) for each in resumed.update_counts] == [3, 3, 3]
    support.assert_same(support.run(optimizer, 2, first=3), support.run(unbroken, 5))


@pytest.mark.parametrize("name", ["Adam", "Prodigy"])
def test_counts_outlast_a_new_group_and_a_new_global_step(name):
    optimizer = getattr(ms_optim, name)(support.parameters()[:1])
    support.run(optimizer, 3)
    optimizer.add_param_group({"params": [parameter([0])]})
    values(optimizer.update_counts)
    optimizer.global_step = step_number(1000)
    assert [int(each) for each in optimizer.update_counts] == [3, 0]


def restore(optimizer, saved, write, step_first=False):
    names = sorted(saved, key=lambda name: (name == "global_step") != step_first)
    for name in names:
        targets = getattr(optimizer, name)
        for target, value in zip([targets] if name == "global_step" else targets, saved[name]):
            write(target, ms.Tensor(value))


def by_hand(optimizer, *more):
    names = ("parameters", "moment1", "moment2", *more)
    return {
        "global_step": values([optimizer.global_step]),
        **{n: values(getattr(optimizer, n)) for n in names},
    }


@pytest.mark.parametrize("step_first", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_run_restored_by_hand_resumes(write, step_first, mode, backend):
    first, second = (ms_optim.Adam(support.parameters(), backend=backend) for _ in "ab")
    support.run(first, 4)
    restore(second, by_hand(first), WRITES[write], step_first)
    assert [int(each) for each in second.update_counts] == [4, 4, 4]
    support.assert_same(support.run(second, 2, first=4), support.run(first, 2, first=4))


@pytest.mark.parametrize("write", WRITES)
def test_counts_that_differ_can_be_restored_by_hand(write):
    first, second = (ms_optim.Adam(support.parameters()) for _ in "ab")
    for number in range(4):
        a, b, c = support.gradient_arrays(number)
        stepper(first)([a, b if number > 1 else None, c])
    saved = by_hand(first, "update_counts")
    restore(second, saved, WRITES[write])
    support.assert_same(support.run(second, 1, first=4), support.run(first, 1, first=4))


@pytest.mark.parametrize("write", WRITES)
def test_a_run_can_be_taken_back_by_hand(write):
    optimizer = ms_optim.Adam(support.parameters())
    support.run(optimizer, 2)
    saved, expected = by_hand(optimizer, "update_counts"), support.run(optimizer, 3, first=2)
    restore(optimizer, saved, WRITES[write])
    support.assert_same(support.run(optimizer, 3, first=2), expected)


@pytest.mark.parametrize("write", WRITES)
def test_writing_state_in_mid_run_leaves_the_count_alone(write, mode, backend):
    optimizer = ms_optim.Adam(support.parameters(), backend=backend)
    step = stepper(optimizer)
    step(support.gradient_arrays(0))
    optimizer.global_step = step_number(1000)
    WRITES[write](optimizer.moment1[0], support.tensor(np.ones((5, 7))))
    step(support.gradient_arrays(1))
    assert numbers(optimizer.update_counts).tolist() == [2, 2, 2]


def test_a_write_anywhere_in_new_state_is_noticed(mode, backend):
    optimizer = ms_optim.Adam([parameter(np.zeros(5000))], backend=backend)
    ops.assign(optimizer.moment2[0], support.tensor(np.arange(5000) == 4999))
    ops.assign(optimizer.global_step, step_number(7))
    stepper(optimizer)([np.ones(5000)])
    assert numbers(optimizer.update_counts) == 8
    assert float(optimizer.beta1_power) == near(0.9**8)


def test_a_stock_checkpoint_resumes_at_its_own_count(tmp_path):
    stock, ours = nn.Adam(support.parameters()), ms_optim.Adam(support.parameters())
    ops.assign(stock.global_step, step_number(1000))
    support.run(stock, 3)
    assert ms.load_param_into_net(ours, support.through_a_file(stock, tmp_path)) == ([], [])
    support.assert_close(support.run(ours, 2, first=3), support.run(stock, 2, first=3), 1e-6)
    assert ours.global_step == 1005


def test_a_loader_that_cannot_be_seen_whole_still_resumes(tmp_path, monkeypatch):
    first, second = (ms_optim.Adam(support.parameters()) for _ in "ab")
    first.global_step = np.array([50])
    support.run(first, 3)
    other_names = types.SimpleNamespace(f_locals={})
    monkeypatch.setattr(frames, "_running", {"load_param_into_net": other_names}.get)
    with pytest.warns(RuntimeWarning, match="cannot see the file that MindSpore"):
        ms.load_param_into_net(second, support.through_a_file(first, tmp_path))
    support.assert_same(support.run(second, 2, first=3), support.run(first, 2, first=3))
