"""Fine-tuning recipes: their groups and rates, and their files."""

import json
import math

import mindspore as ms
import pytest
import yaml
from mindspore import nn

import ms_optim
from ms_optim.config import read_recipe
from tests.support import parameter

GPT = [
    *("wte.weight", "h.0.attn.weight", "h.0.ln.bias", "h.1.attn.weight", "h.10.attn.weight"),
    *("ln_f.bias", "head.weight"),
]
FILE = """\
name: AdamW
lr: 2e-5  # the peak
betas: [0.9, 0.98]
schedule: linear
warmup_steps: 100
no_decay: true
groups:
  - name: head
    match: '^head\\.'
    lr_scale: 1e1
"""


def weights(names=GPT):
    return [parameter([1] if "bias" in name else [[1]], name) for name in names]


def created(params=None, name="AdamW", **recipe):
    return ms_optim.create(name, weights() if params is None else params, **recipe)


def by_name(optimizer, values):
    values = values if isinstance(values, tuple) else [values] * len(optimizer.parameters)
    return {each.name: float(value) for each, value in zip(optimizer.parameters, values)}


def rates(optimizer, step=0):
    optimizer.global_step = ms.Tensor([step], ms.int32)
    return by_name(optimizer, optimizer.get_lr())


def decays(optimizer):
    return by_name(optimizer, optimizer.get_weight_decay())


def test_a_whole_recipe():
    optimizer = created(
        lr="1e-2",
        betas=["0.8", 0.9],
        weight_decay="1e-1",
        schedule="Linear",
        warmup_ratio="10%",
        total_steps="1e2",
        no_decay=["wte"],
        layer_decay="5e-1",
        groups=[
            {"name": "the head", "match": "^head", "lr": "1e0", "betas": "(0.5, 0.6)"},
            {"match": [r"h\.1\.", "wte"], "lr_scale": "1e1", "weight_decay": 0.3},
        ],
    )
    assert [each.name for each in optimizer.parameters] == GPT
    peaks = [0.1 / 16, 0.01 / 8, 0.01 / 8, 0.1 / 4, 0.01 / 2, 0.01, 1]
    for step, factor in ((0, 0), (5, 0.5), (10, 1), (55, 0.5), (100, 0), (200, 0)):
        assert list(rates(optimizer, step).values()) == pytest.approx([factor * x for x in peaks])
    assert list(decays(optimizer).values()) == pytest.approx([0, 0.1, 0, 0.3, 0.1, 0, 0.1])
    betas = [(each["beta1"], each["beta2"]) for each in optimizer._engine.request.settings_of_each]
    assert betas == [(0.8, 0.9)] * 6 + [(0.5, 0.6)]
    assert "the head" in optimizer.explain() and r"h\.1\." in optimizer.explain()


@pytest.mark.parametrize(
    ("recipe", "step", "factor"),
    [
        ({"warmup_steps": 4}, 1, 0.25),
        ({"warmup_steps": 4}, 900, 1),
        ({"warmup_ratio": 0.07}, 7, 1),
        ({"warmup_ratio": 0.071}, 7, 7 / 8),
        ({"warmup_ratio": 0.1, "warmup_steps": 0}, 5, 0.5),
        ({"warmup_ratio": 0.0, "warmup_steps": 10}, 5, 0.5),
        ({"schedule": "cosine", "warmup_steps": 20}, 40, (1 + math.cos(math.pi / 4)) / 2),
        ({"schedule": "linear", "min_lr_ratio": 0.2}, 50, 0.6),
        ({"schedule": None, "groups": None, "no_decay": False, "ema": "None"}, 50, 1),
        ({"lr": {"name": "warmup_cosine", "peak": 1e-3, "warmup_steps": 0}}, 50, 0.5),
    ],
)
def test_the_course_of_the_default_rate(recipe, step, factor):
    optimizer = created(total_steps=100, **recipe)
    assert rates(optimizer, step)["head.weight"] == pytest.approx(1e-3 * factor)


def test_a_schedule_free_class_warms_up_by_itself():
    optimizer = created(name="ScheduleFreeAdamW", lr=0.5, warmup_ratio=0.1, total_steps=50)
    assert optimizer._engine.request.defaults["warmup_steps"] == 5
    assert rates(optimizer)["head.weight"] == 0.5


def test_lora_plus():
    names = ["q.lora_A.default.weight", "q.lora_B.default.weight", "q.mindpet_delta_lora_b"]
    names += ["wte.lora_embedding_B.default", "q.lora_base.weight"]
    optimizer = created(weights(names), lr=1, loraplus_lr_ratio="16")
    assert list(rates(optimizer).values()) == [1, 16, 16, 16, 1]


def test_layers_of_several_stacks():
    names = ["dec.0.w", "enc.10.w", "enc.2.w", "shared.w", "head.w"]
    layers = ["^(shared)", r"enc\.(\d+)", r"dec\.(\d+)"]
    optimizer = created(weights(names), lr=16, layer_decay=0.5, layers=layers)
    assert list(rates(optimizer).values()) == [8, 4, 2, 1, 16]


def test_a_networks_frozen_layers_keep_their_place():
    network = nn.SequentialCell([nn.Dense(1, 1, has_bias=False) for _ in range(3)])
    network[1].weight.requires_grad = False
    assert rates(created(network, lr=8, layer_decay=0.5)) == {"0.weight": 1, "2.weight": 4}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"groups": [{"match": "LayerNorm"}]}, "'LayerNorm' matches no parameter; there are 'wte"),
        ({"no_decay": ["bias", "norm"]}, "'norm' matches no parameter"),
        ({"groups": [{"match": "*.bias"}]}, r"leave the first \* out"),
        ({"groups": [{"match": 1.1}]}, "put it in quotes"),
        ({"groups": [{"match": "("}]}, "no regular expression"),
        ({"groups": [{"name": "head", "lr": 1}]}, r"groups\[0\] needs 'match'"),
        ({"groups": {"match": "head"}}, "groups must be a list"),
        ({"groups": [{"match": "h"}, {"match": "h"}]}, "came earlier too"),
        ({"groups": [{"match": "h"}, {"match": "head"}]}, "goes to earlier patterns"),
        ({"groups": [{"match": "head", "lr_scal": 1}]}, r"\(head\) has the unknown key 'lr_scal'"),
        ({"groups": [{"match": "bias", "weight_decay": 1}], "no_decay": True}, "would do nothing"),
        ({"loraplus_lr_ratio": 16}, "add the adapters first"),
        ({"layers": ["h"]}, "layers needs layer_decay"),
        ({"layer_decay": 1.5}, "layer_decay must be in"),
        ({"params": ["a.0.w", "b.0.w"], "layer_decay": 0.9}, "no single stack.*but these"),
        ({"params": ["head.w", "h.0.w"], "layer_decay": 0.9}, "cannot tell whether 'head.w'"),
        ({"params": ["h.0.w", "embed.w"], "layer_decay": 0.9}, "cannot tell whether 'embed.w'"),
        ({"schedule": "linear"}, "linear schedule needs total_steps"),
        ({"warmup_ratio": 0.1}, "warmup_ratio needs total_steps"),
        ({"schedule": "liner"}, "did you mean 'linear'"),
        ({"schedule": {"name": "linear"}}, "any other schedule is the value of lr"),
        ({"warmup_ratio": 10, "total_steps": 9}, r"warmup_ratio must be in \[0, 1\]"),
        ({"warmup_steps": 0.1}, "a share is warmup_ratio"),
        ({"warmup_steps": 1, "warmup_ratio": 0.1, "total_steps": 9}, "keep one"),
        ({"warmup_steps": 9, "total_steps": 9, "schedule": "linear"}, "leaves none of the 9"),
        ({"min_lr_ratio": 0.1}, "needs schedule"),
        ({"warmup_steps": 5, "lr": [1, 2]}, "needs lr, its peak"),
        ({"warmup": 0.1}, "did you mean 'warmup_"),
        ({"LR": 0.1}, "did you mean 'lr'"),
        ({"weight-decay": 0.1}, "did you mean 'weight_decay'"),
        ({"betas": 0.9}, r"betas must be a list, \[beta1, beta2\]"),
        ({"betas": [0.9, 0.9], "beta2": 0.5}, "'betas' sets 'beta2'"),
        ({"name": "SGD", "betas": [0.9, 0.9]}, "SGD has no pair of betas"),
    ],
)
def test_a_bad_recipe_is_named(recipe, message):
    with pytest.raises((TypeError, ValueError), match=message):
        created(**{**recipe, "params": weights(recipe.get("params", GPT))})


def written(folder, text, encoding="utf-8"):
    (folder / "recipe.yaml").write_bytes(text.encode(encoding))
    return folder / "recipe.yaml"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (FILE, "utf-8"),
        (FILE.replace("\n", "\r\n"), "utf-8-sig"),
        (FILE, "utf-16"),
        (json.dumps(yaml.safe_load(FILE), indent="\t"), "utf-8"),
        (FILE.replace("the peak", "größte"), "cp1252"),
        (FILE.replace("  ", "\xa0\xa0"), "utf-8"),
        (FILE.replace("100", "0100").replace("[0.9, 0.98]", "(0.9, 0.98)"), "utf-8"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, text, encoding):
    optimizer = created(total_steps=200, **read_recipe(written(tmp_path, text, encoding)))
    assert list(rates(optimizer, 50).values()) == pytest.approx([1e-5] * 6 + [1e-4])
    assert optimizer._engine.request.defaults["beta2"] == 0.98


def test_a_dict_from_pyyaml_means_the_same():
    optimizer = created(total_steps=200, **yaml.safe_load(FILE))
    assert list(rates(optimizer, 50).values()) == pytest.approx([1e-5] * 6 + [1e-4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (FILE + "lr: 1\n", "recipe.yaml, line 11: 'lr' is given twice"),
        (FILE + "    match: wte\n", "line 11: 'match' is given twice"),
        (FILE.replace("'", '"'), "line 9: .*single quotes"),
        (FILE.replace("'^head\\.'", "*.bias"), "line 9: .*single quotes"),
        (FILE.replace("  - ", "\t- "), "line 8: .*spaces in place of tabs"),
        (FILE.replace("schedule: ", "schedule:"), "line 4: .*a space after the colon"),
        ("optimizer:\n  name: SGD", r"at its top level.*\['optimizer'\]"),
        ("", "must name the optimizer"),
        ("name: \x01", "is not text"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_recipe(written(tmp_path, text))
