"""Groups: their own rules and rates, the helpers that make them, and adding one later."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn

import ms_optim
from ms_optim import group_by_depth, group_by_name, group_no_decay
from ms_optim.schedules import Schedule
from tests import support
from tests.support import assert_close, assert_same, paths, state_of, values
from tests.table import ROWS

EAGER = ("pynative", "fused")


class Network(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 4)
        self.blocks = nn.CellList(
            [nn.SequentialCell(nn.Dense(4, 4), nn.LayerNorm((4,))) for _ in range(2)]
        )
        self.head = nn.Dense(4, 2)


def by_name(optimizer, settings):
    return {each.name: float(value) for each, value in zip(optimizer.parameters, settings)}


def three_rules(backend, seed=0):
    first, second, third = support.parameters(seed=seed)
    groups = [
        {
            "params": [third],
            "rule": ms_optim.Momentum,
            "momentum": 0.8,
            "lr": 0.05,
            "weight_decay": 0,
        },
        {"params": [first]},
        {"params": [second], "rule": ms_optim.Lion, "beta2": 0.9},
        {"order_params": [first, second, third]},
    ]
    return ms_optim.AdamW(groups, 0.01, beta1=0.5, weight_decay=0.3, backend=backend)


@paths(EAGER, ("graph", "fused"), ("graph", "primitive"))
def test_each_group_follows_its_own_rule_and_that_rule_s_defaults(mode, backend):
    optimizer = three_rules(backend)
    actual = support.run(optimizer, 20)
    ms.set_context(mode=ms.PYNATIVE_MODE)
    alone = [
        ms_optim.AdamW(support.parameters(), 0.01, beta1=0.5, weight_decay=0.3),
        ms_optim.Lion(support.parameters(), 0.01, beta2=0.9, weight_decay=0.3),
        ms_optim.Momentum(support.parameters(), 0.05, 0.8),
    ]
    assert_close(actual, [support.run(each, 20)[i] for i, each in enumerate(alone)], 1e-6)
    assert [each.name for each in optimizer.moments] == ["moments.layer2.weight"]
    assert all(name in optimizer.explain() for name in ("AdamW", "Lion", "Momentum"))


@pytest.mark.full
@pytest.mark.parametrize("row", [r for r in ROWS if r.name != "LARS"], ids=lambda row: row.name)
def test_any_class_as_a_group_s_rule_trains_as_it_does_alone(row):
    group = {"params": support.parameters(), "rule": getattr(ms_optim, row.name), **row.settings}
    host = ms_optim.SGD if row.name != "SGD" else ms_optim.Lion
    assert_close(
        support.run(host([group]), 5), support.run(row.build(support.parameters()), 5), 1e-6
    )


def test_groups_with_their_own_rules_resume(tmp_path):
    unbroken, resumed = three_rules("fused"), three_rules("fused", seed=1)
    support.run(unbroken, 4)
    ms.save_checkpoint(unbroken, str(tmp_path / "run.ckpt"))
    assert ms.load_param_into_net(resumed, ms.load_checkpoint(str(tmp_path / "run.ckpt"))) == (
        [],
        [],
    )
    assert_same(support.run(resumed, 4, first=4), support.run(unbroken, 4, first=4))


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"rule": "Lion"}, "'rule' must be an optimizer class.*'Lion'"),
        ({"rule": nn.SGD}, "'rule' must be an optimizer class"),
        ({"rule": ms_optim.LBFGS}, "'rule' must be an optimizer class"),
        ({"rule": ms_optim.Momentum}, "needs momentum for Momentum"),
        ({"rule": ms_optim.Lion, "eps": 1e-8}, "unknown key 'eps'"),
        ({"lr_scale": -1}, "lr_scale of group 0 .* -1"),
        ({"lr_scal": 0.5}, "did you mean 'lr_scale'"),
        ({"lr": 0.1, "learning_rate": 0.2}, "both 'lr' and 'learning_rate'"),
    ],
)
def test_bad_groups(group, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ms_optim.AdamW([{"params": support.parameters(), **group}])


@paths(EAGER, ("graph", "fused"))
@pytest.mark.parametrize(
    "rate",
    [
        lambda: [0.4, 0.2, 0.1],
        lambda: Schedule(lambda F, step: 0.4 * 0.5**step, "halving"),
        lambda: nn.ExponentialDecayLR(0.4, 0.5, 1),
    ],
    ids=["list", "schedule", "stock"],
)
def test_lr_scale_follows_any_kind_of_rate(rate, mode, backend):
    full, scaled = support.parameter([0.0], "full"), support.parameter([0.0], "scaled")
    groups = [{"params": [full]}, {"params": [scaled], "lr_scale": 0.25}]
    step = support.stepper(ms_optim.SGD(groups, rate(), backend=backend))
    for _ in range(3):
        step([[1.0], [1.0]])
    assert_close(values([full, scaled]), [-0.7, -0.175], 1e-6)


def test_helpers_nest_and_keep_the_order_of_gradients():
    network = Network()
    params = network.trainable_params()
    groups = group_no_decay(params, also="embedding")
    groups = group_by_depth(groups, ["^embedding", *network.blocks], decay=0.5)
    groups = group_by_name(groups, {r"head\.bias": {"lr": 3.0}, r"head|1\.0\.w": {"lr_scale": 4}})
    optimizer = ms_optim.SGD(groups, learning_rate=1.0, weight_decay=0.25)
    assert [id(each) for each in optimizer.parameters] == [id(each) for each in params]
    rates = {
        "embedding.embedding_table": 0.125,
        **{f"blocks.0.{end}": 0.25 for end in ("0.weight", "0.bias", "1.gamma", "1.beta")},
        **{f"blocks.1.{end}": 0.5 for end in ("0.bias", "1.gamma", "1.beta")},
        "blocks.1.0.weight": 2.0,
        "head.weight": 4.0,
        "head.bias": 3.0,
    }
    assert by_name(optimizer, optimizer.get_lr()) == rates
    decays = {name: 0.25 * name.endswith(".weight") for name in rates}
    assert by_name(optimizer, optimizer.get_weight_decay()) == decays

    optimizer.rate_scale = 0.5
    expected = [
        weight - 0.5 * rates[each.name] * (1 + decays[each.name] * weight)
        for each, weight in zip(params, values(params))
    ]
    support.stepper(optimizer)([np.ones(each.shape) for each in params])
    assert_close(values(params), expected, 1e-6)


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_layer_keeps_its_depth(frozen):
    network = nn.SequentialCell([nn.Dense(1, 1, has_bias=False) for _ in range(3)])
    network[frozen].weight.requires_grad = False
    optimizer = ms_optim.SGD(group_by_depth(network.trainable_params(), [*network], 0.5), 1.0)
    rates = {f"{depth}.weight": 0.5 ** (3 - depth) for depth in range(3) if depth != frozen}
    assert by_name(optimizer, optimizer.get_lr()) == rates
    with pytest.raises(ValueError, match="name a frozen layer by its Cell"):
        group_by_depth(network.trainable_params(), [f"^{frozen}"], 0.5)
    with pytest.raises(ValueError, match="a Dense, holds none"):
        group_by_depth(network.trainable_params(), [nn.Dense(1, 1)], 0.5)


def test_helpers_leave_their_input_alone():
    params = Network().trainable_params()
    given = [{"params": iter(params), "lr": 0.1}]
    groups = group_no_decay(given)
    assert list(given[0]) == ["params", "lr"]
    assert [group.get("lr") for group in groups] == [0.1, 0.1, None]


@pytest.mark.parametrize(
    ("helper", "arguments", "message"),
    [
        (group_no_decay, ["embeding"], "'embeding' matches no parameter; there are 'embedding"),
        (group_no_decay, ["("], "no regular expression"),
        (group_by_name, [{"tail": {"lr": 0.1}}], "'tail' matches no parameter"),
        (group_by_name, [{"head": {}, "head.bias": {}}], "'head.bias' matches goes to earlier"),
        (group_by_name, [{"head": 0.1}], "a dict of settings"),
        (group_by_name, [{"head": {"params": []}}], "cannot hold 'params'"),
        (group_by_depth, [["blocks.0", "blocks.2"], 0.5], "'blocks.2' matches no parameter"),
        (group_by_depth, [["blocks", "blocks.1"], 0.5], r"in both layers\[0\] and layers\[1\]"),
        (group_by_depth, [[nn.ReLU()], 0.5], "a ReLU, holds none"),
        (group_by_depth, [[3], 0.5], "a Cell or a regular expression, got 3"),
        (group_by_depth, ["blocks", 0.5], "a list of Cells or patterns, got 'blocks'"),
        (group_by_depth, [[], 0.5], "at least one layer"),
        (group_by_depth, [["blocks"], 1.5], "decay must be in .* 1.5"),
    ],
)
def test_bad_helper_arguments(helper, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        helper(Network().trainable_params(), *arguments)


@paths(EAGER, ("graph", "fused"))
def test_an_added_group_trains_as_in_torch(mode, backend):
    import torch

    *early, late = support.parameters()
    ours = ms_optim.AdamW(early, 0.01, backend=backend)
    support.run(ours, 20)
    ours.add_param_group({"params": [late], "lr_scale": 3, "weight_decay": 0.5})
    actual = support.run(ours, 30, first=20)

    weights = [torch.nn.Parameter(torch.tensor(array)) for array in support.random_arrays()]
    theirs = torch.optim.AdamW(weights[:2], 0.01)
    for number in range(50):
        if number == 20:
            theirs.add_param_group({"params": weights[2:], "lr": 0.03, "weight_decay": 0.5})
        for weight, gradient in zip(weights, support.gradient_arrays(number)):
            weight.grad = torch.tensor(gradient)
        theirs.step()
    assert_close(actual, [weight.detach().numpy() for weight in weights])


def test_an_added_group_may_have_its_own_rule_and_resumes():
    def build():
        *early, late = support.parameters()
        return ms_optim.Adam(early, 0.01), {"params": [late], "rule": ms_optim.Adagrad, "lr": 0.1}

    (unbroken, group), (resumed, same) = build(), build()
    support.run(unbroken, 3)
    unbroken.add_param_group(group)
    weights = support.run(unbroken, 3, first=3)
    alone = ms_optim.Adagrad(support.parameters(), learning_rate=0.1)
    assert_same(weights[2:], support.run(alone, 3, first=3)[2:])

    resumed.add_param_group(same)
    resumed.load_state_dict(unbroken.state_dict())
    for weight, array in zip(resumed.parameters, weights):
        weight.set_data(support.tensor(array))
    assert_same(support.run(resumed, 3, first=6), support.run(unbroken, 3, first=6))


def test_a_refused_group_changes_nothing():
    *early, late = support.parameters()
    optimizer, plain = (
        ms_optim.Adam(each, state_dtype="int8") for each in (early, support.parameters()[:2])
    )
    support.run(optimizer, 2)
    support.run(plain, 2)
    for group, message in [
        ({"params": early[:1]}, "listed twice"),
        ({"params": [late], "beta1": 2}, "beta1 of group 1"),
        ({"params": [late], "lr": 0.5, "rule": ms_optim.Rprop}, "not safe to round"),
        ([late], "must be a dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.add_param_group(group)
    assert_same(support.run(optimizer, 2, first=2), support.run(plain, 2, first=2))
    assert_same(state_of(optimizer), state_of(plain))


def test_a_graph_compiled_before_a_group_was_added_fails_and_moves_nothing(
    backend, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # MindSpore leaves a dump of each graph that fails.
    ms.set_context(mode=ms.GRAPH_MODE)
    *early, late = support.parameters()
    optimizer = ms_optim.SGD(early, backend=backend)
    step, gradients = support.stepper(optimizer), support.gradient_arrays(0)[:2]
    step(gradients)
    optimizer.add_param_group({"params": [late]})
    before = values(optimizer.parameters)
    with pytest.raises((RuntimeError, ValueError)):
        step(gradients).asnumpy()
    assert_same(values(optimizer.parameters), before)
