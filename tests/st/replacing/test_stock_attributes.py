"""Walks every public attribute and method of each stock class, and compares ours with it."""

import ast
import copy
import inspect
import re

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim.replacing.classes import CLASSES
from tests import support

INSTALLED = {cls.__name__: cls for cls in CLASSES}
STOCK = {name: vars(cls)["_replaces"] for name, cls in INSTALLED.items()}
ARGUMENTS = {
    "Momentum": {"momentum": 0.9, "loss_scale": 4.0},
    "SGD": {"momentum": 0.5},
    "AdaFactor": {"relative_step": False},
    "RMSProp": {"centered": True},
}
STEPS = [ms.Tensor([1], ms.int32), ms.Tensor(2, ms.int32)]
MANUAL = (support.ROOT / "docs/moving-from-mindspore.md").read_text()


def rate(kind, scale=1.0):
    return {
        "number": lambda: 0.1 * scale,
        "list": lambda: [0.1 * scale, 0.2 * scale, 0.3 * scale],
        "tensor": lambda: ms.Tensor([0.3 * scale, 0.2 * scale, 0.1 * scale]),
        "cell": lambda: nn.ExponentialDecayLR(0.1 * scale, 0.5, 1),
    }[kind]()


# The optimizer's rate, its groups' own, and whether the decay is a Cell.
KINDS = [
    *((default, None, False) for default in ("number", "list", "tensor", "cell")),
    *((default, "none", False) for default in ("number", "list")),
    *(
        (default, own, False)
        for default in ("number", "list")
        for own in ("number", "list", "cell")
    ),
    ("number", None, True),
    ("number", "none", True),
]


def build(classes, name, default, own, decays_by_cell):
    params = [support.parameter(np.ones(s), n) for n, s in (("w", (2, 3)), ("gamma", 3), ("b", 2))]
    if own:
        first = {"params": params[1:], "weight_decay": 0.0, "grad_centralization": True}
        second = {"params": params[:1], **({} if own == "none" else {"lr": rate(own, 2.0)})}
        params = [first, second, {"order_params": params}]
    decay = nn.ExponentialDecayLR(0.01, 0.5, 1) if decays_by_cell else 0.01
    inner = "Momentum" if name == "LARS" else name
    arguments = {"learning_rate": rate(default), "weight_decay": decay, **ARGUMENTS.get(inner, {})}
    optimizer = classes[inner](params, **arguments)
    return classes[name](optimizer) if name == "LARS" else optimizer


def described(value):
    """As plain data, by what a caller can do with it."""
    if isinstance(value, ms.Tensor):
        array = np.array(value.init_data().asnumpy() if value.has_init else value.asnumpy())
        is_held = isinstance(value, ms.Parameter)
        return (
            is_held and value.name,
            array.dtype.name,
            array.shape,
            np.float32(array).round(6).tolist(),
        )
    if isinstance(value, (tuple, list, nn.CellList)):
        kinds = (ms.ParameterTuple, nn.CellList, tuple, list)
        return [isinstance(value, kind) for kind in kinds], [described(each) for each in value]
    if isinstance(value, nn.Optimizer):
        return type(value).__name__
    if isinstance(value, nn.Cell):
        results = [described(copy.deepcopy(value)(step)) for step in STEPS]
        held = getattr(value, "learning_rate", None)
        return results, described(held) if isinstance(held, ms.Parameter) else None
    if isinstance(value, dict):
        return {key: described(each) for key, each in value.items()}
    if callable(value):
        return value.name if isinstance(value, ops.Primitive) else "callable"
    return round(value, 9) if isinstance(value, float) else value


def behaviour(optimizer, names):
    gradients = tuple(support.tensor(np.full(each.shape, 2)) for each in optimizer.parameters)
    calls = {
        "get_lr": (),
        "get_weight_decay": (),
        "get_lr_parameter": (list(optimizer.parameters),),
        "flatten_gradients": (gradients,),
        "decay_weight": (gradients,),
        "scale_grad": (gradients,),
    }
    found = {}
    for name in names:
        try:
            value = getattr(optimizer, name)
            found[name] = described(value(*calls[name]) if name in calls else value)
        except (AttributeError, TypeError, ValueError) as error:
            found[name] = type(error)
    return found


def public_names(stock):
    own = {*dir(stock), *vars(stock), *stock._cells} - set(dir(nn.Cell()))
    held = {
        name
        for name in ("global_step", "learning_rate", "momentum", "step")
        if hasattr(stock, name)
    }
    held |= {name for name in ("beta1_power", "beta2_power") if hasattr(stock, name)}
    return sorted(name for name in own | held if not name.startswith("_"))


def listed_differences(name):
    """The names in the first two cells of the manual's table of attributes."""
    table = MANUAL.split("## Attributes that differ")[1].split("\n#")[0]
    rows = [line.split("|")[1:3] for line in table.splitlines() if line.startswith("| ")]
    return {
        attribute
        for classes, attributes in rows
        if classes.strip() == "All" or f"`{name}`" in classes
        for attribute in re.findall(r"`(\w+)", attributes)
    }


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.some(4)
@pytest.mark.parametrize("classes", [INSTALLED, vars(ms_optim)], ids=["installed", "own"])
def test_a_drop_in_has_what_the_stock_class_has(classes, name):
    differences, compared = {}, 0
    for kind in KINDS:
        try:
            stock = build(STOCK, name, *kind)
        except (TypeError, ValueError):
            continue  # The stock class refuses this kind.
        ours, names = build(classes, name, *kind), public_names(stock)
        assert isinstance(ours, STOCK[name])
        ops.assign(stock.global_step, STEPS[0]), ops.assign(ours.global_step, STEPS[0])
        expected, found = behaviour(stock, names), behaviour(ours, names)
        differences.update(
            {n: (kind, found[n], expected[n]) for n in names if found[n] != expected[n]}
        )
        compared += len(names)
    assert compared > 100
    assert {n: d for n, d in differences.items() if n not in listed_differences(name)} == {}


@pytest.mark.parametrize("name", STOCK)
def test_the_arguments_are_the_stock_ones(name):
    tree = ast.walk(ast.parse(inspect.getsource(STOCK[name])))
    init = next(each for each in tree if getattr(each, "name", "") == "__init__")
    stock = dict(inspect.signature(eval(f"lambda {ast.unparse(init.args)}: 0")).parameters)
    del stock["self"]
    ours = list(inspect.signature(getattr(ms_optim, name).__init__).parameters.values())[1:]
    for theirs, own in zip((each for each in stock.values() if each.name != "kwargs"), ours):
        assert own.name == theirs.name
        assert own.default == theirs.default or callable(theirs.default)


def flat(value):
    return value if isinstance(value, tuple) else [value]


class Logger(nn.Cell):
    def __init__(self, optimizer):
        super().__init__(auto_prefix=False)
        self.optimizer = optimizer

    def construct(self, *gradients):
        opt = self.optimizer
        before = opt.get_lr(), opt.get_weight_decay()
        opt(gradients)
        rate = opt.learning_rate[-1] if opt.is_group_lr else opt.learning_rate
        used = rate(opt.global_step - opt.global_step_increase_tensor) if opt.dynamic_lr else rate
        return before, used * 1, opt.get_lr()


@pytest.mark.parametrize(
    "kind",
    [KINDS[1], KINDS[3], KINDS[6], KINDS[7], KINDS[-1]],
    ids=lambda kind: "_".join(map(str, kind)),
)
def test_they_compile(kind, mode, backend, monkeypatch):
    monkeypatch.setenv("MS_OPTIM_BACKEND", backend)

    def logged(classes):
        optimizer = build(classes, "AdamWeightDecay", *kind)
        gradients = [support.tensor(np.ones(each.shape)) for each in optimizer.parameters]
        (rates, decays), used, next_rates = Logger(optimizer)(*gradients)
        parts = (rates, decays, used, next_rates)
        return [float(each) for part in parts for each in flat(part)]

    assert logged(vars(ms_optim)) == pytest.approx(logged(STOCK))
