"""Where ours would do no better, an installed name builds the stock class."""

import logging

import mindspore as ms
import pytest
from mindspore import mint, nn
from mindspore.experimental import optim as experimental

import ms_optim
from ms_optim import devices
from ms_optim.replacing.classes import CLASSES, TORCH_STYLE_CLASSES
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore:ms_optim is using its slower")
INSTALLED = {cls.__qualname__: cls for cls in (*CLASSES, *TORCH_STYLE_CLASSES)}
REQUIRED = {"Momentum": (0.1, 0.9), "SGD": (0.1,), "Lamb": (0.1,)}
STOCK_ADAM = nn.Adam


def halving(base):
    """A script's subclass."""

    class Halving(base):
        def __init__(self, params, **more):
            super().__init__(params, 0.1, **more)
            self.factor = 0.5

        def construct(self, gradients):
            return super().construct(tuple([each * self.factor + 1 for each in gradients]))

    return Halving


@pytest.fixture
def no_compiler(monkeypatch, installed):
    monkeypatch.setenv("CXX", "/nowhere/g++")


@pytest.fixture
def slicing(installed):
    ms.set_auto_parallel_context(parallel_mode="semi_auto_parallel")
    yield
    ms.reset_auto_parallel_context()


@pytest.fixture
def ascend(monkeypatch, installed):
    monkeypatch.setattr(devices, "current", lambda: devices.ASCEND)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [("no_compiler", "is no program"), ("slicing", "slices weights"), ("ascend", "for Ascend")],
)
def test_the_stock_class_is_built_and_one_line_says_why(setting, reason, request, caplog):
    request.getfixturevalue(setting)
    with caplog.at_level(logging.WARNING, "ms_optim"):
        built = [nn.Adam(support.parameters(), learning_rate=0.1, use_lazy=False) for _ in "ab"]
    assert all(type(each) is STOCK_ADAM and isinstance(each, nn.Adam) for each in built)
    [line] = (each.message for each in caplog.records if each.name == "ms_optim")
    assert line.startswith("ms_optim: left mindspore.nn.Adam as it is: ") and reason in line


def test_each_name_gives_the_class_that_it_had(ascend):
    for cls in INSTALLED.values():
        if cls.__name__ == "LARS":
            built = cls(nn.Momentum(support.parameters(), 0.1, 0.9))
        elif cls.__name__ == "FusedAdamW":  # Its constructor needs a card.
            continue
        else:
            built = cls(iter(support.parameters()), *REQUIRED.get(cls.__name__, ()))
        assert type(built) is cls._replaces and isinstance(built, cls)
        assert len(built.parameters) == len(support.SHAPES)


OURS = {
    "option": lambda params: nn.Adam(params, clip_norm=1.0),
    "own argument": lambda params: nn.Adam(params, eps_after_correction=True),
    "loss scale": lambda params: nn.AdamWeightDecay(params, loss_scale=2),
    "schedule": lambda params: nn.Adam(params, ms_optim.schedules.linear(0.1, 0, 9)),
    "dynamic scale": lambda params: nn.Adam(params, loss_scale=ms_optim.DynamicLossScale()),
    "group's setting": lambda params: nn.Adam([{"params": iter(params), "beta1": 0.5}]),
    "group's scale": lambda params: nn.Adam([{"params": params, "lr_scale": 0.5}]),
    "torch's group": lambda params: experimental.Adam([{"params": params, "ema": 0.5}]),
    "table": lambda params: nn.Adam(ms_optim.sparse.Embedding(4, 2).trainable_params()),
    "wrapped": lambda params: nn.LARS(nn.Momentum(params, 0.1, 0.9, clip_norm=1.0)),
    "subclass": lambda params: halving(nn.Adam)(params, ema=0.5),
    "no stock kernel": lambda params: mint.optim.SGD(params, 0.1),
}


def test_what_only_ours_takes_builds_ours(no_compiler):
    for case, build in OURS.items():
        assert isinstance(build(support.parameters()), ms_optim.Optimizer), case


def test_the_stock_keys_of_a_group_do_not(no_compiler):
    first, *rest = params = support.parameters()
    groups = [{"params": [first], "lr": 0.1, "weight_decay": 0.1}, {"params": rest}]
    assert type(nn.Adam([*groups, {"order_params": params}])) is STOCK_ADAM
    groups[1].update(betas=(0.5, 0.6), maximize=True)
    assert not isinstance(experimental.Adam(groups), ms_optim.Optimizer)


def test_naming_a_backend_in_the_environment_builds_ours(no_compiler, monkeypatch):
    monkeypatch.setenv("MS_OPTIM_BACKEND", "primitive")
    assert nn.Adam(support.parameters()).backend == "primitive"


def test_a_subclass_runs_as_one_of_the_stock_class_does(mode, no_compiler):
    subclass = halving(nn.Adam)
    built, plain = subclass(support.parameters()), halving(STOCK_ADAM)(support.parameters())
    assert isinstance(built, subclass) and not isinstance(built, ms_optim.Optimizer)
    support.assert_same(support.run(built, 3), support.run(plain, 3))
    assert subclass(support.parameters(), ema=0.5).backend == "primitive"
