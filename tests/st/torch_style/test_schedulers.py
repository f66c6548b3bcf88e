"""The torch-style schedulers against torch's: long runs, resumed runs, and runs in a graph."""

import copy
import json
import math
import random

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn, ops
from mindspore.experimental import optim as experimental

from ms_optim import torch_style
from ms_optim.state.numbers import as_float
from ms_optim.torch_style import lr_scheduler
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore:.*scheduler.step")
THEIRS = torch.optim.lr_scheduler


def sequential(module, opt, n, **resuming):
    parts = [
        module.LinearLR(opt, 0.01, 1.0, n // 10),
        module.MultiplicativeLR(opt, lambda epoch: 1 - 1 / n),
        module.CosineAnnealingLR(opt, n // 2, 1e-5),
    ]
    return module.SequentialLR(opt, parts, [n // 10, n // 2], **resuming)


# Each takes the module, the optimizer and the length of the run.
SCHEDULERS = {
    "StepLR": lambda m, o, n, **k: m.StepLR(o, 3, 1 - 9 / n, **k),
    "MultiStepLR": lambda m, o, n, **k: m.MultiStepLR(o, [0, n // 3, n // 3, n - 2], 0.7, **k),
    "ExponentialLR": lambda m, o, n, **k: m.ExponentialLR(o, 1 - 3 / n, **k),
    "LinearLR": lambda m, o, n, **k: m.LinearLR(o, 0.01, 0.9, n - 5, **k),
    "ConstantLR": lambda m, o, n, **k: m.ConstantLR(o, 0.3, n // 2, **k),
    "PolynomialLR": lambda m, o, n, **k: m.PolynomialLR(o, n - 5, 2.0, **k),
    "CosineAnnealingLR": lambda m, o, n, **k: m.CosineAnnealingLR(o, n * 2 // 5, 1e-5, **k),
    "MultiplicativeLR": lambda m, o, n, **k: m.MultiplicativeLR(o, lambda e: 1 - e % 3 / n, **k),
    "LambdaLR": lambda m, o, n, **k: m.LambdaLR(o, lambda e: 1 / math.sqrt(e + 2), **k),
    "CosineAnnealingWarmRestarts": lambda m, o, n, **k: m.CosineAnnealingWarmRestarts(
        o, n // 20, 2, 1e-5, **k
    ),
    "CyclicLR": lambda m, o, n, **k: m.CyclicLR(
        o, 1e-4, 0.3, n // 7, n // 5, "exp_range", 1 - 1 / n, cycle_momentum=False, **k
    ),
    "SequentialLR": sequential,
    "ReduceLROnPlateau": lambda m, o, n: m.ReduceLROnPlateau(o, "min", 0.7, n // 20, cooldown=2),
}
each_scheduler = pytest.mark.parametrize("name", SCHEDULERS)


def optimizer_of(module, rates=(0.1, 0.003), cls="SGD", **settings):
    if module is THEIRS:
        weights, package = [torch.nn.Parameter(torch.ones(1)) for _ in rates], torch.optim
    else:
        weights, package = [support.parameter([1], f"w{n}") for n in range(len(rates))], torch_style
    groups = [{"params": [weight], "lr": rate} for weight, rate in zip(weights, rates)]
    return getattr(package, cls)(groups, **settings)


def build(module, name, n=40, **settings):
    return SCHEDULERS[name](module, optimizer_of(module, **settings), n)


def rates_of(scheduler):
    return [as_float(group["lr"]) for group in scheduler.optimizer.param_groups]


def arguments(scheduler, epoch):
    return [max(1.0, 5.0 - epoch)] * ("Plateau" in type(scheduler).__name__)


def run(scheduler, start, stop, *chained):
    """The rates before each step."""
    rates = []
    for epoch in range(start, stop):
        rates.append(rates_of(scheduler))
        for each in (scheduler, *chained):
            each.step(*arguments(each, epoch))
    return rates


def assert_rates(actual, expected):
    """To float32's rounding, which is all that a group's Parameter holds."""
    np.testing.assert_allclose(actual, np.reshape(expected, np.shape(actual)), rtol=2**-23, atol=0)


@pytest.mark.parametrize(
    ("n", "rates"), [(300, [0.1, 0.003]), pytest.param(100_000, [0.1], marks=pytest.mark.slow)]
)
@each_scheduler
def test_a_run_equals_torchs_before_and_after_a_resume(name, n, rates):
    stop = random.randrange(1, n)
    print(f"resumed at {stop}")
    first, second = (build(lr_scheduler, name, n, rates=rates) for _ in "ab")
    before = run(first, 0, stop)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    after = run(second, stop, n)
    assert after[:300] == run(first, stop, min(stop + 300, n))
    assert_rates(before + after, run(build(THEIRS, name, n, rates=rates), 0, n))


def test_a_long_cosine_ends_at_its_floor(mode, backend):
    optimizer = optimizer_of(lr_scheduler, [0.1], backend=backend)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 100_000, 1e-5)
    scheduler.step(99_990)
    step = support.stepper(optimizer)
    for _ in range(10):
        step([[1]])
        scheduler.step()
        assert rates_of(scheduler) == support.near([1e-5], 1e-7)
    assert support.numbers(optimizer.parameters) == support.near([1 - 1e-4], 1e-6)


def test_the_count_goes_beyond_float32(tmp_path):
    first, second = (lr_scheduler.StepLR(optimizer_of(lr_scheduler), 2**24 + 3, 0.5) for _ in "ab")
    first.step(2**24)
    first.step()
    ms.save_checkpoint(first.optimizer, str(tmp_path / "a.ckpt"), append_dict=first.state_dict())
    second.load_state_dict(ms.load_checkpoint(str(tmp_path / "a.ckpt")))
    assert_rates(run(second, 0, 3), [[0.1, 0.003], [0.1, 0.003], [0.05, 0.0015]])
    assert int(second.last_epoch) == 2**24 + 4


@pytest.mark.parametrize("name", [name for name in SCHEDULERS if "Plateau" not in name])
def test_last_epoch_goes_on_as_the_unbroken_run(name):
    expected, first = run(build(THEIRS, name), 0, 26), build(lr_scheduler, name)
    optimizer = optimizer_of(lr_scheduler, (1, 1))
    for epoch in range(1, 23):
        first.step()
        optimizer.load_state_dict(first.optimizer.state_dict())
        resumed = SCHEDULERS[name](lr_scheduler, optimizer, 40, last_epoch=epoch - 1)
        np.testing.assert_allclose(run(resumed, 0, 3), expected[epoch : epoch + 3], rtol=2**-22)


@pytest.mark.parametrize(("rate", "expected"), [(1, 0.25), (0.5, 0.25), (0.25, 0.25), (0.3, 0.3)])
def test_last_epoch_keeps_only_a_rate_that_is_not_the_schedules(rate, expected):
    optimizer = optimizer_of(lr_scheduler, [rate])
    with pytest.raises(KeyError, match="needs 'initial_lr'"):
        lr_scheduler.ExponentialLR(optimizer, 0.5, last_epoch=1)
    optimizer.param_groups[0]["initial_lr"] = 1
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5, last_epoch=1)
    assert_rates(run(scheduler, 0, 2), [expected, expected / 2])


def test_last_epoch_resumes_a_cycle_that_starts_at_0():
    first = lr_scheduler.CyclicLR(optimizer_of(lr_scheduler), 0, 1, 4)
    run(first, 0, 3)
    optimizer = optimizer_of(lr_scheduler)
    optimizer.load_state_dict(first.optimizer.state_dict())
    assert run(lr_scheduler.CyclicLR(optimizer, 0, 1, 4, last_epoch=2), 3, 9) == run(first, 3, 9)


@each_scheduler
def test_a_chain_with_a_rate_set_by_hand_equals_torchs(name):
    def rates(module):
        first = build(module, name)
        second = module.ExponentialLR(first.optimizer, 0.97)
        before = run(first, 0, 7, second)
        first.optimizer.param_groups[0]["lr"] = 0.0625
        return before + run(first, 7, 40, second)

    assert_rates(rates(lr_scheduler), rates(THEIRS))


@pytest.mark.parametrize("source", [lr_scheduler, THEIRS], ids=["ours", "torch"])
@pytest.mark.parametrize(
    "order", ["build optimizer own", "optimizer build own", "build own optimizer"]
)
@each_scheduler
def test_state_loads_in_any_order(name, order, source):
    first, optimizer = build(source, name), optimizer_of(lr_scheduler)
    run(first, 0, 9)
    first.optimizer.param_groups[0]["lr"] = 0.0625
    for action in order.split():
        if action == "build":
            second = SCHEDULERS[name](lr_scheduler, optimizer, 40)
        elif action == "optimizer":
            optimizer.load_state_dict(first.optimizer.state_dict())
        else:
            second.load_state_dict(first.state_dict())
    np.testing.assert_allclose(run(second, 9, 40), run(first, 9, 40), rtol=2**-22)


def test_torchs_state_brings_its_settings_and_must_be_of_the_class():
    theirs = THEIRS.StepLR(optimizer_of(THEIRS), 2, 0.5)
    run(theirs, 0, 3)
    ours = lr_scheduler.StepLR(optimizer_of(lr_scheduler), 30)
    ours.load_state_dict(theirs.state_dict())
    assert_rates(run(ours, 3, 9), run(theirs, 3, 9))
    other = lr_scheduler.ExponentialLR(optimizer_of(lr_scheduler), 0.5)
    with pytest.raises(ValueError, match=r"another torch scheduler than ExponentialLR.*step_size"):
        other.load_state_dict(theirs.state_dict())
    with pytest.raises(ValueError, match=r"had milestones=\[8, 40\]"):
        build(lr_scheduler, "SequentialLR").load_state_dict(
            build(THEIRS, "SequentialLR", 80).state_dict()
        )


BASES = {"base_lrs.0": 0.10000000149011612, "base_lrs.1": 0.003000000026077032}
# After 9 steps, without the "scheduler." before each key.
RELEASED = {
    "CosineAnnealingLR": {**BASES, "last_epoch": 9.0},
    "CosineAnnealingWarmRestarts": {
        **BASES,
        **{"T_0": 2.0, "T_i": 8.0, "T_cur": 3.0, "last_epoch": 9.0},
    },
    "ReduceLROnPlateau": {"last_epoch": 9.0, "best": 1.0, "cooldown_counter": 1.0, "wait": 0.0},
    "SequentialLR": {
        **{f"{part}.{key}": base for part in range(3) for key, base in BASES.items()},
        **{"last_epoch": 9.0, "0.last_epoch": 3.0, "1.last_epoch": 5.0, "2.last_epoch": -1.0},
    },
}


@pytest.mark.parametrize("name", RELEASED)
def test_the_last_releases_state_loads(name):
    theirs, ours = build(THEIRS, name), build(lr_scheduler, name)
    run(theirs, 0, 9)
    ours.optimizer.load_state_dict(theirs.optimizer.state_dict())
    ours.load_state_dict({f"scheduler.{key}": value for key, value in RELEASED[name].items()})
    np.testing.assert_allclose(run(ours, 9, 40), run(theirs, 9, 40), rtol=2**-22)


def test_state_that_does_not_fit_changes_nothing():
    scheduler, other = build(lr_scheduler, "StepLR"), build(lr_scheduler, "StepLR", rates=[1])
    run(other, 0, 5)
    before = scheduler.state_dict()
    with pytest.raises(ValueError, match=r"lacks 'scheduler\.base_lrs\.1'"):
        scheduler.load_state_dict(other.state_dict())
    assert scheduler.state_dict() == before


def warm_up_of_no_steps(m, opt):
    return m.SequentialLR(
        opt, [m.LinearLR(opt, 0.1, total_iters=0), m.CosineAnnealingLR(opt, 4)], [0]
    )


def nested(m, opt):
    parts = [m.LinearLR(opt, 0.25, total_iters=3), m.ConstantLR(opt, 1.0, 1)]
    return m.SequentialLR(opt, [m.SequentialLR(opt, parts, [3]), m.ExponentialLR(opt, 0.5)], [4])


def nested_later(m, opt):
    inner = m.SequentialLR(opt, [m.ConstantLR(opt, 0.25), m.ExponentialLR(opt, 0.5)], [1])
    return m.SequentialLR(opt, [m.ConstantLR(opt, 0.0), inner], [2])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (warm_up_of_no_steps, [1, 0.853553, 0.5, 0.146447]),
        (nested, [0.25, 0.5, 0.75, 1, 1, 0.5]),
        (nested_later, [0, 0, 0.25, 1, 0.5]),
        (lambda m, opt: m.LinearLR(opt, 0.1, total_iters=0), [1, 1]),
        (lambda m, opt: m.ConstantLR(opt, 0.0, 2), [0, 0, 1, 1]),
    ],
)
def test_the_first_rates_are_right(make, expected):
    scheduler = make(lr_scheduler, optimizer_of(lr_scheduler, [1]))
    assert np.ravel(run(scheduler, 0, len(expected))) == support.near(expected, 1e-6)


def with_added_group(scheduler):
    run(scheduler, 0, 1)
    is_torchs = isinstance(scheduler.optimizer, torch.optim.Optimizer)
    weight = torch.nn.Parameter(torch.ones(1)) if is_torchs else support.parameter([1], "added")
    scheduler.optimizer.add_param_group({"params": [weight], "lr": 1.0})
    return scheduler


@each_scheduler
def test_a_group_that_is_added_later_is_scheduled(name):
    ours = run(with_added_group(build(lr_scheduler, name)), 1, 40)
    if name == "MultiplicativeLR":
        assert_rates(ours[-1][2], math.prod(1 - epoch % 3 / 40 for epoch in range(2, 40)))
    elif name.startswith(("Lambda", "Cosine", "Cyclic", "Sequential")):
        # torch raises here. By step 20 the group is where it would be had it always been there.
        assert_rates(ours[19:], run(build(THEIRS, name, rates=(0.1, 0.003, 1)), 0, 40)[20:])
    else:
        assert_rates(ours, run(with_added_group(build(THEIRS, name)), 1, 40))


def test_an_added_group_is_refused_where_the_others_differ():
    functions = [lambda epoch: 1, lambda epoch: 0.5]
    scheduler = with_added_group(lr_scheduler.LambdaLR(optimizer_of(lr_scheduler), functions))
    with pytest.raises(ValueError, match=r"append its value to scheduler\.lr_lambdas"):
        scheduler.step()
    scheduler.lr_lambdas.append(lambda epoch: 0.25)
    scheduler.step()
    assert_rates(rates_of(scheduler), [0.1, 0.0015, 0.25])


@pytest.mark.parametrize("wrong", [-0.5, math.nan])
def test_a_rate_out_of_range_is_refused(wrong):
    scheduler = lr_scheduler.LambdaLR(optimizer_of(lr_scheduler), lambda epoch: [1, wrong][epoch])
    with pytest.raises(ValueError, match="lr for group 0 must be"):
        scheduler.step()
    assert_rates(rates_of(scheduler), [0.1, 0.003])


@pytest.mark.parametrize(("cls", "key"), [("SGD", "momentum"), ("Adam", "betas")])
def test_the_momentum_cycles_as_torchs(cls, key):
    def momenta(module):
        optimizer = optimizer_of(module, cls=cls)
        scheduler = module.CyclicLR(optimizer, 0.1, 0.5, 3, 2, "triangular2", cycle_momentum=True)
        return [(scheduler.step(), optimizer.param_groups[1][key])[1] for _ in range(12)]

    np.testing.assert_allclose(momenta(lr_scheduler), momenta(THEIRS), rtol=1e-12)


class Stepping(nn.Cell):
    def __init__(self, scheduler):
        super().__init__(auto_prefix=False)
        self.scheduler = scheduler

    def construct(self, *measure):
        self.scheduler.step(*measure)
        return self.scheduler.get_last_lr()


def in_a_graph(scheduler):
    """As a compiled Cell in graph mode, and under `jit` in PyNative."""
    cell = Stepping(scheduler)

    def step(*measure):
        return cell(*measure)

    return cell if ms.get_context("mode") == ms.GRAPH_MODE else ms.jit(step)


@each_scheduler
def test_a_scheduler_steps_in_a_graph_as_in_python(name, mode):
    scheduler, rates = build(lr_scheduler, name), []
    step = in_a_graph(scheduler)
    for epoch in range(30):
        rates.append(list(map(float, step(*map(ms.Tensor, arguments(scheduler, epoch))))))
    assert rates == run(build(lr_scheduler, name), 0, 31)[1:]
    assert scheduler.state_dict()["scheduler.last_epoch"] == 30


def test_one_graph_holds_the_update_and_a_chain(mode, backend):
    class Training(nn.Cell):
        def __init__(self, optimizer):
            super().__init__(auto_prefix=False)
            self.optimizer = optimizer
            self.first, self.second = (lr_scheduler.ExponentialLR(optimizer, 0.5) for _ in "ab")

        def construct(self, gradient):
            self.optimizer((gradient,))
            self.first.step()
            self.second.step()
            return self.optimizer((gradient,))

    training = Training(optimizer_of(lr_scheduler, [1], backend=backend))
    for _ in range(2):
        training(support.tensor([1]))
    assert support.numbers(training.optimizer.parameters) == [1 - 1 - 0.25 - 0.25 - 0.0625]


def test_a_graph_from_before_an_added_group_is_refused(mode):
    scheduler = build(lr_scheduler, "StepLR")
    step = in_a_graph(scheduler)
    float(step()[0])
    with_added_group(scheduler)
    with pytest.raises(RuntimeError, match="compiled before add_param_group"):
        float(step()[0])


class Halving(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [base * 0.5**self.last_epoch for base in self.base_lrs]


class Floored(lr_scheduler.ExponentialLR):
    def get_lr(self):
        return [rate if rate > 0.2 else rate * 0 + 0.2 for rate in super().get_lr()]


def halving_with_ops(epoch):
    return ops.pow(ms.Tensor(0.5), epoch)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (Halving, [0.5, 0.25, 0.125]),
        (lambda opt: Floored(opt, 0.5), [0.5, 0.25, 0.2]),
        (lambda opt: lr_scheduler.LambdaLR(opt, halving_with_ops), [0.5, 0.25, 0.125]),
    ],
)
def test_the_users_own_code_steps_in_python_and_in_a_graph(make, expected, mode):
    assert_rates(run(make(optimizer_of(lr_scheduler, [1])), 0, 4)[1:], expected)
    step = in_a_graph(make(optimizer_of(lr_scheduler, [1])))
    assert_rates([float(step()[0]) for _ in expected], expected)


def test_a_function_that_would_wait_for_its_graph_is_refused(mode):
    optimizer = optimizer_of(lr_scheduler)
    step = in_a_graph(lr_scheduler.LambdaLR(optimizer, lambda e: float(halving_with_ops(e))))
    with pytest.raises(RuntimeError, match="write it with `math`"):
        float(step()[0])


def test_the_last_rates_do_not_change_with_later_steps(mode):
    scheduler = lr_scheduler.ExponentialLR(optimizer_of(lr_scheduler, [1]), 0.5)
    history = [(scheduler.step(), scheduler.get_last_lr())[1] for _ in range(2)]
    assert [float(rate) for [rate] in history] == [0.5, 0.25]


def test_mindspores_own_optimizer_is_scheduled_too():
    optimizer = experimental.SGD([support.parameter([1])], 0.1)
    ours = SCHEDULERS["SequentialLR"](lr_scheduler, optimizer, 40)
    assert_rates(run(ours, 0, 40), run(build(THEIRS, "SequentialLR", rates=[0.1]), 0, 40))


def test_a_copy_schedules_its_own_optimizer():
    scheduler = build(lr_scheduler, "ExponentialLR")
    run(scheduler, 0, 3)
    twin = copy.deepcopy(scheduler)
    assert run(twin, 3, 9) == run(scheduler, 3, 9)
