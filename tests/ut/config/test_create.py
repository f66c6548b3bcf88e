"""`create` and `names`."""

import inspect
import json

import pytest

import ms_optim
from ms_optim import schedules
from tests import support
from tests.table import ROWS


def test_names_are_the_public_optimizers():
    public = [
        name
        for name, each in vars(ms_optim).items()
        if inspect.isclass(each) and issubclass(each, ms_optim.Optimizer)
        if hasattr(each, "_declaration") and "params" in inspect.signature(each.__init__).parameters
    ]
    assert ms_optim.names() == sorted(public, key=str.lower)
    assert {"AdamW", "RMSProp", "SGD"} <= set(public)


def spelled(value):
    return repr(value) if type(value) in (int, float) else value


@pytest.mark.full
@pytest.mark.parametrize("row", [row for row in ROWS if not row.make], ids=lambda row: row.name)
def test_every_optimizer_takes_its_numbers_as_strings(row):
    options = {name: spelled(value) for name, value in row.settings.items()}
    created = ms_optim.create(row.name.lower(), support.parameters(), **options)
    support.assert_same(support.run(created, 3), support.run(row.build(support.parameters()), 3))


@pytest.mark.parametrize("name", ["AdamWeightDecay", "adamweightdecay", "adam_weight-decay"])
def test_spellings_of_a_name(name):
    assert type(ms_optim.create(name, iter(support.parameters()))) is ms_optim.AdamWeightDecay


def test_a_whole_recipe_from_json():
    recipe = json.loads("""{
        "name": "adamw", "eps": "1e-6", "accumulate": "2", "clip_norm": " 1E+0 ",
        "beta1": ["0.8", ".9", ".9"], "loss_scale": {"name": "DynamicLossScale", "initial": "4"},
        "learning_rate": {"name": "join", "boundaries": ["2"], "schedules": [
            "1e-2", {"name": "warmup_cosine", "peak": "1e-1", "warmup_steps": 1,
                     "total_steps": "1e1"}]}
    }""")
    first, *rest = support.parameters()
    groups = [{"params": [first], "rule": "sgd", "lr": "5e-2"}, {"params": rest}]
    created = ms_optim.create(params=groups, **recipe)

    first, *rest = support.parameters()
    written = ms_optim.AdamW(
        [{"params": [first], "rule": ms_optim.SGD, "lr": 0.05}, {"params": rest}],
        schedules.join([0.01, schedules.warmup_cosine(0.1, 1, 10)], [2]),
        beta1=[0.8, 0.9, 0.9],
        eps=1e-6,
        accumulate=2,
        clip_norm=1,
        loss_scale=ms_optim.DynamicLossScale(initial=4),
    )
    support.assert_same(support.run(created, 12), support.run(written, 12))


def test_a_pattern_of_digits_stays_a_pattern():
    created = ms_optim.create(
        "lamb", support.parameters(), learning_rate=1, exclude_from_weight_decay="0"
    )
    assert created.exclude_from_weight_decay == ("0",)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("AdamWW", {}, ValueError, "no optimizer 'AdamWW'; did you mean 'AdamW'"),
        ("rmsprob", {}, ValueError, "did you mean 'RMSProp'"),
        (None, {}, TypeError, "must be a str, got None"),
        ("sgd", {"learning_rate": "0,1"}, TypeError, "must be a number, got '0,1'"),
        ("sgd", {"learning_rate": "-1e-3"}, ValueError, "got -0.001"),
        ("sgd", {"accumulate": "2.5"}, TypeError, "must be an integer, got 2.5"),
        ("sgd", {"lr": "1e-3", "learning_rate": 1}, ValueError, "one setting, so keep one"),
        ("sgd", {"learning_rate": {"peak": 1}}, ValueError, "learning_rate needs the key 'name'"),
        ("sgd", {"momentum": {"name": "linaer"}}, ValueError, "did you mean 'linear'"),
        ("sgd", {"momentum": {"name": "constant", "valu": 1}}, TypeError, "did you mean 'value'"),
        ("sgd", {"momentum": {"name": "constant"}}, TypeError, "momentum: .*'value'"),
    ],
)
def test_bad_recipes(name, options, error, message):
    with pytest.raises(error, match=message):
        ms_optim.create(name, support.parameters(), **options)
