"""`torch_style` against `torch.optim` itself."""

import inspect
import json
import warnings

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn
from mindspore.experimental import optim as experimental

import ms_optim
from ms_optim import torch_style
from ms_optim.backends.fused import cache
from ms_optim.torch_style import lr_scheduler
from tests import regression, support
from tests.table.torch_style import SETTINGS


def sequential(module, opt):
    parts = [
        module.LinearLR(opt, 0.2, 1.0, 4),
        module.MultiStepLR(opt, [2, 5], 0.5),
        module.CosineAnnealingLR(opt, 6),
    ]
    return module.SequentialLR(opt, parts, [4, 13])


def cyclic(module, opt):
    still = {} if module is lr_scheduler else {"cycle_momentum": False}
    return module.CyclicLR(opt, 0.01, [0.05, 0.03], 3, 4, "triangular2", **still)


SCHEDULERS = {
    "StepLR": lambda module, opt: module.StepLR(opt, 3, 0.7),
    "MultiStepLR": lambda module, opt: module.MultiStepLR(opt, [2, 12, 12], 0.7),
    "ExponentialLR": lambda module, opt: module.ExponentialLR(opt, 0.9),
    "LinearLR": lambda module, opt: module.LinearLR(opt, 0.25, 0.9, 14),
    "ConstantLR": lambda module, opt: module.ConstantLR(opt, 0.5, 13),
    "PolynomialLR": lambda module, opt: module.PolynomialLR(opt, 16, 2.0),
    "LambdaLR": lambda module, opt: module.LambdaLR(
        opt, [lambda e: [1, 0.5][e % 2], lambda e: 0.9**e]
    ),
    "MultiplicativeLR": lambda module, opt: module.MultiplicativeLR(opt, lambda e: 0.8 + e / 100),
    "CosineAnnealingLR": lambda module, opt: module.CosineAnnealingLR(opt, 14, 0.001),
    "CosineAnnealingWarmRestarts": lambda module, opt: module.CosineAnnealingWarmRestarts(
        opt, 4, 2
    ),
    "CyclicLR": cyclic,
    "SequentialLR": sequential,
    "ReduceLROnPlateau": lambda module, opt: module.ReduceLROnPlateau(
        opt, "min", 0.5, 2, cooldown=1, min_lr=0.004
    ),
}


def groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.01}]


def advance(scheduler, number):
    scheduler.step(*[max(1.0, 5.0 - number)] * ("Plateau" in type(scheduler).__name__))


def by_torch(name, make):
    weights = [torch.nn.Parameter(torch.tensor(array)) for array in support.random_arrays()]
    optimizer = getattr(torch.optim, name)(groups(weights), lr=0.02, **SETTINGS[name])
    scheduler, rates = make(torch.optim.lr_scheduler, optimizer), []
    for number in range(20):
        for weight, gradient in zip(weights, support.gradient_arrays(number)):
            weight.grad = torch.tensor(gradient)
        optimizer.step()
        advance(scheduler, number)
        rates.append([group["lr"] for group in optimizer.param_groups])
    return [each.detach().numpy() for each in weights], rates


def check_against_torch(name, make, folder, **options):
    def build():
        cls = getattr(torch_style, name)
        optimizer = cls(groups(support.parameters()), lr=0.02, **SETTINGS[name], **options)
        return optimizer, make(lr_scheduler, optimizer), support.stepper(optimizer)

    (optimizer, scheduler, step), rates = build(), []
    for number in range(20):
        if number == 10:
            saved, counters = (
                support.through_a_file(optimizer, folder),
                json.dumps(scheduler.state_dict()),
            )
            optimizer, scheduler, step = build()
            assert ms.load_param_into_net(optimizer, saved) == ([], [])
            scheduler.load_state_dict(json.loads(counters))
        step(support.gradient_arrays(number))
        advance(scheduler, number)
        rates.append([float(group["lr"]) for group in optimizer.param_groups])
        assert [float(rate) for rate in scheduler.get_last_lr()] == rates[-1]
    weights, expected = by_torch(name, make)
    support.assert_close(rates, expected, 1e-7)
    support.assert_close(support.values(optimizer.parameters), weights)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.some(4)
def test_each_class_equals_torchs_under_each_scheduler(name, tmp_path):
    for make in SCHEDULERS.values():
        check_against_torch(name, make, tmp_path)


def test_a_scheduler_reaches_a_step_on_every_path(mode, backend, tmp_path):
    check_against_torch("AdamW", SCHEDULERS["CosineAnnealingLR"], tmp_path, backend=backend)


def test_the_schedulers_are_mindspores():
    assert {*SCHEDULERS, "LRScheduler"} == set(lr_scheduler.__all__)
    for name in lr_scheduler.__all__:
        assert issubclass(getattr(lr_scheduler, name), getattr(experimental.lr_scheduler, name))


@pytest.mark.parametrize("name", ["MultiStepLR", "CosineAnnealingWarmRestarts"])
def test_a_scheduler_can_be_sent_to_an_epoch(name):
    theirs = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 1)
    ours = torch_style.SGD(support.parameters(), 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        SCHEDULERS[name](torch.optim.lr_scheduler, theirs).step(13)
    SCHEDULERS[name](lr_scheduler, ours).step(13)
    assert float(ours.lrs[0]) == pytest.approx(theirs.param_groups[0]["lr"])


def test_a_scheduler_resumes_from_last_epoch_and_steps_in_a_graph():
    def falling(epoch):  # MindSpore cannot compile a lambda that stands among arguments.
        return 1 / (epoch + 1)

    first, second = (torch_style.SGD(support.parameters(), 1) for _ in "ab")
    scheduler = lr_scheduler.LambdaLR(first, falling)

    @ms.jit
    def advance_in_a_graph():
        return scheduler.step()

    for _ in range(3):
        advance_in_a_graph()
    second.load_state_dict(first.state_dict())
    lr_scheduler.LambdaLR(second, falling, last_epoch=3)
    assert [float(first.lrs[0]), float(second.lrs[0])] == pytest.approx([1 / 4, 1 / 5])


@pytest.mark.parametrize("name", SETTINGS)
def test_arguments_and_defaults_are_torchs(name):
    ours = inspect.signature(getattr(torch_style, name).__init__).parameters
    theirs = inspect.signature(getattr(torch.optim, name).__init__).parameters
    stock = list(inspect.signature(getattr(experimental, name).__init__).parameters)
    assert all(ours[key].default == theirs[key].default for key in list(ours)[2:-1])
    assert [key for key in ours if key in stock] == stock
    optimizer = getattr(torch_style, name)(support.parameters())
    assert isinstance(optimizer, ms_optim.Optimizer) and isinstance(
        optimizer, getattr(experimental, name)
    )
    assert optimizer.param_groups[0].keys() == {"params", *optimizer.defaults}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("AdamW", {"betas": (0.5, 0.6), "weight_decay": 0.3, "eps": 0.1}),
        ("Rprop", {"etas": (0.2, 2.0)}),
    ],
)
def test_a_changed_setting_reaches_a_compiled_step(name, changes, mode, backend, monkeypatch):
    weights = [torch.nn.Parameter(torch.tensor(array)) for array in support.random_arrays()]
    theirs = getattr(torch.optim, name)(groups(weights))
    ours = getattr(torch_style, name)(groups(support.parameters()), backend=backend)
    step = support.stepper(ours)
    first = {key: ours.param_groups[0][key] for key in changes}
    # The primitive backend holds a number as a constant until it has changed three times.
    free_from = 4 if backend == "primitive" else 1
    for number in range(free_from + 2):
        if number == free_from:
            compiled = support.compiled_graphs()
            monkeypatch.setattr(cache, "built", None)
        for optimizer in (theirs, ours) if number else ():
            optimizer.param_groups[0].update(changes if number % 2 else first)
            optimizer.param_groups[1]["lr"] *= 1.5
        for weight, gradient in zip(weights, support.gradient_arrays(number)):
            weight.grad = torch.tensor(gradient)
        theirs.step()
        step(support.gradient_arrays(number))
    support.assert_close(
        support.values(ours.parameters), [each.detach().numpy() for each in weights]
    )
    assert support.compiled_graphs() <= compiled


def test_groups_and_flags_can_change():
    a, b = support.parameter([1], "gamma"), support.parameter([1], "b")
    optimizer = torch_style.SGD([a], 0.5, weight_decay=1)
    optimizer.param_groups[0]["lr"] = 0.25
    optimizer.add_param_group({"params": b, "weight_decay": 0, "name": "head"})
    optimizer.param_groups[1]["maximize"] = True
    optimizer.zero_grad()
    optimizer.step((support.tensor([1]), support.tensor([1])))
    assert support.numbers([a, b]).tolist() == [0.5, 1.5]
    assert optimizer.param_groups[1]["name"] == "head" and optimizer.defaults["lr"] == 0.5
    assert optimizer.state[b].keys() == {"accum"} and "Parameter Group 1" in repr(optimizer)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eps": 0.5, "betas": (0.5, 1.5)}, "betas must be in"),
        ({"betas": 0.9}, "betas must be two numbers"),
        ({"lr": [0.1]}, "lr must be a number"),
        ({"params": []}, "keeps its parameters"),
    ],
)
def test_a_bad_change_is_refused_whole(changes, message):
    optimizer = torch_style.AdamW(support.parameters())
    before = support.state_of(optimizer)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.param_groups[0].update(changes)
    support.assert_same(support.state_of(optimizer), before)
    assert optimizer.param_groups[0]["eps"] == 1e-8


def test_the_groups_of_the_main_classes_are_refused_by_name():
    with pytest.raises(KeyError, match="no 'order_params', which group_no_decay"):
        torch_style.AdamW(ms_optim.group_no_decay(support.parameters()))


@pytest.mark.parametrize("name", SETTINGS)
def test_a_keyword_of_the_main_class_is_refused_or_reaches_the_rule(name):
    cls, refused = getattr(torch_style, name), []
    for key, argument in cls._declaration.arguments.items():
        keyword = "learning_rate" if key == "lr" else key
        if keyword in inspect.signature(cls.__init__).parameters:
            continue
        usual = cls._fixed.get(key, argument.default)
        other = not usual if isinstance(usual, bool) else "tf1" if key == "convention" else 0.25
        try:
            optimizer = cls(support.parameters(), **{keyword: other})
        except TypeError as error:
            assert f"{keyword!r}; torch's classes take it as" in str(error)
            refused.append(keyword)
        else:
            assert optimizer._engine.request.groups[0].settings[key] == other
    assert "learning_rate" in refused


@pytest.mark.parametrize("key", ["learning_rate", "clip_norm"])
def test_a_keyword_that_would_do_nothing_in_a_group_is_refused(key):
    with pytest.raises(KeyError, match=key):
        torch_style.SGD([{"params": support.parameters(), key: 0.5}])
    group = torch_style.SGD([{"params": support.parameters(), "note": 1}]).param_groups[0]
    with pytest.raises(KeyError, match=key):
        group[key] = 0.5


@support.loaders()
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"amsgrad": True, "maximize": True}),
        ("RMSprop", {"centered": True}),
    ],
)
def test_a_checkpoint_brings_its_flags_with_its_numbers(name, settings, loader, mode, tmp_path):
    cls = getattr(torch_style, name)
    first, second = cls(support.parameters(), 0.1, **settings), cls(support.parameters())
    support.run(first, 2)
    support.load(loader, second, support.through_a_file(first, tmp_path))
    support.assert_same(support.run(second, 2, first=2), support.run(first, 2, first=2))
    assert settings.items() <= second.param_groups[0].items()


def test_shards_bring_their_flags_too(tmp_path):
    first = torch_style.SGD(support.parameters(), 0.1, momentum=0.9, nesterov=True)
    second = torch_style.SGD(support.parameters())
    support.run(first, 2)
    ms_optim.save_shards(tmp_path, first)
    assert ms_optim.load_shards(tmp_path, second) == ([], [])
    support.assert_same(support.run(second, 2, first=2), support.run(first, 2, first=2))


def test_a_setting_under_two_names_has_one_value():
    with pytest.raises(ValueError, match="gives beta1 twice"):
        torch_style.Adam([{"params": support.parameters(), "beta1": 0.5, "betas": (0.6, 0.9)}])
    group = torch_style.Adam(support.parameters()).param_groups[0]
    group["beta1"] = 0.5
    assert group["betas"] == (0.5, 0.999)


def test_a_rule_for_one_group_is_refused_where_it_would_not_be_followed():
    with pytest.raises(KeyError, match="groups have no 'rule'"):
        torch_style.AdamW([{"params": support.parameters(), "rule": ms_optim.Lion}])
    advice = r"cannot be torch_style\.RMSprop; use the main class, ms_optim\.RMSProp"
    with pytest.raises(TypeError, match=advice):
        ms_optim.AdamW([{"params": support.parameters(), "rule": torch_style.RMSprop}])
    with pytest.raises(TypeError, match=advice):
        ms_optim.sparse.HostTable(np.ones((2, 2), np.float32), torch_style.RMSprop)


def test_model_trains_with_it(mode):
    def fitted(build):
        network = regression.network()
        halve = ms.train.LearningRateScheduler(lambda rate, _: rate * 0.9)
        model = ms.Model(network, nn.MSELoss(), build(network.trainable_params(), 0.05))
        model.train(2, regression.batches(), callbacks=halve)
        return support.values(network.trainable_params())

    support.assert_close(fitted(torch_style.AdamW), fitted(ms_optim.AdamW))
