"""A stock name has the stock meaning, `rate_scale` scales all groups, and the step has guards."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim import schedules, torch_style
from ms_optim.replacing.classes import CLASSES
from tests import support
from tests.support import near, numbers, parameter, stepper, tensor

INSTALLED = {cls.__name__: cls for cls in CLASSES}
faces = pytest.mark.parametrize("classes", [INSTALLED, vars(ms_optim)], ids=["installed", "own"])


def zeros(names):
    return [parameter([0], name) for name in names]


@faces
def test_one_rate_cannot_be_assigned_to_groups_that_have_their_own(classes, mode, backend):
    optimizer = classes["Adam"]([{"params": zeros("w"), "lr": 0.1}], backend=backend)
    with pytest.raises(ValueError, match=r'groups have rates .*group 0 has "lr".*rate_scale'):
        optimizer.learning_rate = 0.05
    optimizer.rate_scale = 0.5
    stepper(optimizer)([[1]])
    assert numbers(optimizer.parameters) == near([-0.05])


def test_a_warm_up_by_hand_reaches_groups_with_lr_scale(mode, backend):
    def build(rate):
        groups = ms_optim.group_by_depth(zeros(["head", "first"]), ["first"], decay=0.5)
        return ms_optim.SGD(groups, rate, backend=backend)

    with pytest.raises(ValueError, match="lr_scale"):
        build(0.0).learning_rate = 0.1
    step = stepper(optimizer := build(1.0))
    for rate in (0.1, 0.2, 0.3):
        optimizer.rate_scale = rate
        step([[1], [1]])
    assert numbers(optimizer.parameters) == near([-0.6, -0.3])


@pytest.mark.parametrize("rate", [schedules.linear(1, 0, 2), [1, 0.5, 0]], ids=["schedule", "list"])
def test_a_number_cannot_be_assigned_to_a_schedule(rate, mode, backend):
    optimizer = ms_optim.SGD(zeros("w"), rate, backend=backend)
    step = stepper(optimizer)
    step([[1]]), step([[1]])
    with pytest.raises(ValueError, match=r"it is the schedule (linear|list).*rate_scale"):
        optimizer.learning_rate = 0.1
    assert optimizer.get_lr() == 0 and numbers(optimizer.parameters) == -1.5


@faces
def test_a_groups_rate_is_set_alone(classes, mode, backend):
    a, b = zeros("ab")
    optimizer = classes["SGD"]([{"params": [a]}, {"params": [b], "lr": 2.0}], 1.0, backend=backend)
    step = stepper(optimizer)
    ops.assign(optimizer.get_lr_parameter(a), tensor(0.5))
    step([[1], [1]])
    assert numbers([a, b]).tolist() == [-0.5, -2]
    ops.assign(optimizer.learning_rate[1], tensor(1))
    step([[1], [1]])
    assert numbers([a, b]).tolist() == [-1, -3]


def halve_in_place(optimizer):
    optimizer.rate_scale *= 0.5


HALVINGS = {
    "attribute": lambda optimizer: setattr(optimizer, "rate_scale", 0.5),
    "assign": lambda optimizer: ops.assign(optimizer.rate_scale, tensor(0.5)),
    "set_data": lambda optimizer: optimizer.rate_scale.set_data(ms.Tensor(0.5)),
    "in_place": halve_in_place,
}


@pytest.mark.parametrize("halve", HALVINGS.values(), ids=HALVINGS)
@pytest.mark.parametrize("last", [16.0, [16.0]], ids=["numbers", "list"])
def test_rate_scale_scales_every_group_and_is_saved(last, halve, mode, backend):
    def build():
        a, b, c = zeros("abc")
        groups = [{"params": [a]}, {"params": [b], "lr": 8}, {"params": [c], "lr": last}]
        return ms_optim.SGD(groups, 2, backend=backend)

    optimizer, resumed = build(), build()
    step = stepper(optimizer)
    step([[1]] * 3)
    halve(optimizer)
    step([[1]] * 3)
    assert numbers(optimizer.parameters).tolist() == [-3, -12, -24]
    resumed.load_state_dict(optimizer.state_dict())
    assert numbers(resumed.get_lr()).tolist() == [1, 4, 8]
    assert resumed.explain().splitlines()[3].split() == [
        "1",
        "SGD",
        backend,
        "1",
        "1",
        "4",
        "0",
        "8",
    ]


@pytest.mark.parametrize("wrong", [-1, np.nan, "half", [0.5]])
def test_rate_scale_takes_one_number_of_0_or_more(wrong):
    optimizer = torch_style.SGD(zeros("w"), lr=1.0)
    with pytest.raises((TypeError, ValueError), match="rate_scale must be"):
        optimizer.rate_scale = wrong
    assert optimizer.rate_scale == 1


class AsMindformers(nn.Cell):
    """Its training wrappers log the rate like this, inside the graph."""

    def __init__(self, optimizer):
        super().__init__(auto_prefix=False)
        self.optimizer, self.learning_rate = optimizer, optimizer.learning_rate

    def construct(self, gradient):
        rate = self.learning_rate
        if self.optimizer.dynamic_lr:
            rate = self.learning_rate[-1] if self.optimizer.is_group_lr else self.learning_rate
            rate = rate(self.optimizer.global_step).reshape(())
        return ops.depend(rate * 1, self.optimizer((gradient,)))


@pytest.mark.parametrize("in_group", [False, True], ids=["flat", "group"])
@pytest.mark.parametrize("name", ["AdamW", "Lion", "Adam"])
def test_a_graph_can_call_the_schedule_of_any_class(name, in_group, mode):
    rate, params = schedules.linear(1, 0, 4), zeros("w")
    given = ([{"params": params, "lr": rate}],) if in_group else (params, rate)
    step = AsMindformers(getattr(ms_optim, name)(*given))
    assert [float(step(tensor([1]))) for _ in range(3)] == [1, 0.75, 0.5]


def test_settings_have_the_stock_types():
    optimizer = ms_optim.Adam(zeros("w"), beta1=0.5, weight_decay=0.25)
    assert isinstance(optimizer.beta1, ms.Tensor) and float(optimizer.beta1) == 0.5
    assert isinstance(optimizer.weight_decay, ms.Tensor) and optimizer.get_weight_decay() == 0.25
    assert not hasattr(optimizer, "lr") and ms_optim.AdamW(zeros("w")).beta1 == 0.9


def restart(optimizer, held):
    for each in (*optimizer.moment1, *optimizer.moment2):
        ops.assign(each, ops.zeros_like(each))
    for each in held or (optimizer.beta1_power, optimizer.beta2_power):
        ops.assign(each, ops.ones_like(each))


@pytest.mark.parametrize("is_held", [False, True], ids=["read late", "read early"])
@pytest.mark.parametrize("name", ["Adam", "LazyAdam"])
@faces
def test_resetting_adams_powers_restarts_its_count(classes, name, is_held, mode, backend):
    optimizer = classes[name](zeros("w"), 0.1, backend=backend)
    step, held = stepper(optimizer), is_held and (optimizer.beta1_power, optimizer.beta2_power)
    for _ in range(10):
        step([[1]])
    restart(optimizer, held)
    step([[1]])
    assert numbers(optimizer.parameters) == near([-1.1], 2e-5)
    assert numbers(optimizer.update_counts) == 1 and float(optimizer.beta1_power) == near(0.9)


def test_a_reset_of_the_powers_outlasts_a_checkpoint():
    first, second = (ms_optim.Adam(zeros("w"), 0.1) for _ in "ab")
    support.run(first, 10)
    restart(first, None)
    second.load_state_dict(first.state_dict())
    stepper(second)([[1]])
    assert numbers(second.parameters) == near([-0.1])


@pytest.mark.parametrize(
    ("build", "name"),
    [(ms_optim.AdaFactor, "step"), (torch_style.NAdam, "step_t"), (ms_optim.AdaMax, "beta1_power")],
)
def test_the_other_stock_counters_set_the_count_too(build, name, mode, backend):
    optimizer = build(zeros("w"), backend=backend)
    step, first = stepper(optimizer), tensor(getattr(optimizer, name).asnumpy())
    for _ in range(3):
        step([[1]])
    ops.assign(getattr(optimizer, name), first.astype(getattr(optimizer, name).dtype))
    step([[1]])
    assert numbers(optimizer.update_counts) == 1


@pytest.mark.parametrize("wrapper", [ms_optim.TrainStep, nn.TrainOneStepCell])
@pytest.mark.parametrize("is_compiled", [True, False], ids=["after a step", "first"])
def test_a_step_inside_averaged_is_refused(is_compiled, wrapper, mode, backend):
    network = nn.Dense(1, 1, "ones", has_bias=False)
    optimizer = ms_optim.SGD(network.trainable_params(), 1.0, ema=0.5, backend=backend)
    step, x = wrapper(network, optimizer), tensor([[1]])
    if is_compiled:
        step(x)
    before = support.state_of(optimizer)
    with optimizer.averaged(), pytest.raises(RuntimeError, match=r"inside averaged\(\)"):
        step(x).asnumpy()
    support.assert_same(support.state_of(optimizer), before)
    step(x)
    assert network.weight.asnumpy() == -is_compiled and optimizer.global_step == 1 + is_compiled
