"""Each layout of torch's state resumes torch's run, and what means something else is refused."""

import mindspore as ms
import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import ms_optim
from ms_optim import sparse, torch_style
from tests import support
from tests.table.torch_style import SETTINGS


class Run:
    """A torch model whose weights start at 1, and its optimizer."""

    def __init__(self, cls, names, groups=None, shape=(1,), dtype=torch.float32, **settings):
        self.weights = {name: torch.nn.Parameter(torch.ones(shape, dtype=dtype)) for name in names}
        self.model = torch.nn.Module()
        for name, weight in self.weights.items():
            *path, last = name.split(".")
            owner = self.model
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, torch.nn.Module())
                owner = getattr(owner, part)
            owner.register_parameter(last, weight)
        groups = [
            {**each, "params": [self.weights[name] for name in each["params"]]}
            for each in groups or [{"params": names}]
        ]
        self.optimizer = getattr(torch.optim, cls)(groups, **settings)

    def step(self, *gradients):
        for weight, gradient in zip(self.weights.values(), gradients):
            weight.grad = torch.full_like(weight, gradient)
        self.optimizer.step()
        return self

    def state(self, layout="numbers"):
        if layout == "numbers":
            return self.optimizer.state_dict()
        options = StateDictOptions(flatten_optimizer_state_dict=layout == "flat")
        return get_optimizer_state_dict(self.model, self.optimizer, options=options)

    def ours(self, *names, dtype=ms.float32):
        return [
            support.parameter(self.weights[name].detach().float().numpy(), name, dtype)
            for name in names or self.weights
        ]

    def numbers(self):
        return [weight.item() for weight in self.weights.values()]


def resumed(optimizer, state, *gradients, **how):
    assert optimizer.load_state_dict(state, **how) == ([], [])
    support.stepper(optimizer)([[each] for each in gradients])
    return support.numbers(optimizer.parameters)


@pytest.mark.parametrize("layout", ["names", "flat"])
def test_state_with_names_is_matched_by_name(layout, mode, backend):
    run = Run("SGD", "ab", lr=0.1, momentum=0.9).step(1, -2)
    optimizer = torch_style.SGD(run.ours("b", "a"), backend=backend)
    assert resumed(optimizer, run.state(layout), 0, 0) == support.near([1.38, 0.81])


@pytest.mark.parametrize("layout", ["names", "flat"])
@pytest.mark.parametrize("name", SETTINGS)
def test_every_setting_and_flag_of_each_group_loads(name, layout):
    groups = [{"params": ["0.weight"], "lr": 0.3}, {"params": ["1.0.bias"], "maximize": True}]
    run = Run(name, ["0.weight", "1.0.bias"], groups, lr=0.1, **SETTINGS[name]).step(1, -2)
    optimizer = getattr(torch_style, name)([{"params": each} for each in run.ours()[::-1]])
    found = resumed(optimizer, run.state(layout), 0.5, 3)
    assert found[::-1] == support.near(run.step(3, 0.5).numbers())


def test_the_flattened_state_brings_the_rate(mode, backend):
    run = Run("AdamW", "w", lr=0.1, weight_decay=0).step(1)
    optimizer = torch_style.AdamW(run.ours(), weight_decay=0, backend=backend)
    assert resumed(optimizer, run.state("flat"), 1) == support.near([0.8])


@pytest.mark.parametrize("layout", ["names", "flat"])
def test_names_that_differ_are_translated_renamed_or_refused(layout):
    run = Run("SGD", ["norm.bias", "norm.weight", "old"], lr=0.1, momentum=0.9).step(1, 2, 3)
    names = {"old": "new", "norm.weight": "norm.gamma", "norm.bias": "norm.beta"}
    weights = [support.parameter([1], name) for name in names.values()]
    optimizer = ms_optim.SGD(weights)
    with pytest.raises(ValueError, match=r"lacks 'accum\.new'.*no place for 'state\.old"):
        optimizer.load_state_dict(run.state(layout))
    with pytest.raises(ValueError, match="rename names what the saved state lacks: 'odl'"):
        optimizer.load_state_dict(run.state(layout), rename={"odl": "new"})
    found = resumed(optimizer, run.state(layout), 0, 0, 0, rename={"old": "new"})
    assert found == support.near([0.73, 0.82, 0.91])


def test_a_count_in_the_group_is_the_count(mode, backend):
    run = Run("AdamW", "w", lr=0.1, weight_decay=0)
    for _ in range(100):
        run.step(1)
    state, optimizer = run.state(), torch_style.AdamW(run.ours(), backend=backend)
    del state["state"][0]["step"]
    with pytest.raises(ValueError, match="does not say after how many updates"):
        optimizer.load_state_dict(state)
    optimizer.load_state_dict({**state, "global_step": 7})
    assert int(optimizer.update_counts[0]) == 7
    state["param_groups"][0]["step"] = 100
    assert run.numbers() - resumed(optimizer, state, 1) == support.near([0.1])
    assert optimizer.global_step == 101


def test_a_torch_style_class_takes_a_saved_flag(mode, backend):
    run = Run("SGD", "w", lr=0.1, momentum=0.9, nesterov=True).step(1)
    optimizer = torch_style.SGD(run.ours(), backend=backend)
    assert resumed(optimizer, run.state(), 1) == support.near([0.539])
    assert optimizer.param_groups[0]["nesterov"] is True


def test_a_flag_is_not_taken_from_state_that_does_not_fit():
    run = Run("SGD", "w", shape=(2,), lr=0.1, momentum=0.9, nesterov=True).step(1)
    optimizer = torch_style.SGD([support.parameter([1])], lr=0.5)
    with pytest.raises(ValueError, match="must have shape"):
        optimizer.load_state_dict(run.state())
    optimizer.step([support.tensor([1])])
    assert support.numbers(optimizer.parameters) == [0.5]
    assert optimizer.param_groups[0]["nesterov"] is False


@pytest.mark.parametrize(
    ("name", "settings", "cls", "flag"),
    [
        ("SGD", {"momentum": 0.9, "nesterov": True}, ms_optim.SGD, "nesterov=True"),
        ("AdamW", {"maximize": True}, ms_optim.AdamW, "maximize=True"),
        ("AdamW", {}, ms_optim.Adam, "decoupled_weight_decay=True"),
        ("Adam", {}, torch_style.AdamW, "decoupled_weight_decay=False"),
        ("Muon", {"adjust_lr_fn": "match_rms_adamw"}, ms_optim.Muon, "adjust_lr_fn="),
    ],
)
def test_a_flag_that_cannot_be_taken_is_named(name, settings, cls, flag):
    run = Run(name, "w", shape=(2, 2), **settings).step(1)
    optimizer = cls(run.ours())
    with pytest.raises(ValueError, match=flag):
        optimizer.load_state_dict(run.state())
    with pytest.warns(UserWarning, match=flag):
        optimizer.load_state_dict(run.state(), strict=False)
    assert int(optimizer.update_counts[0]) == 1


@pytest.mark.bfloat16
def test_bfloat16_state_loads(mode, backend):
    settings = {"lr": 0.125, "betas": (0.5, 0.75), "weight_decay": 0}
    run = Run("AdamW", "w", dtype=torch.bfloat16, **settings).step(1)
    optimizer = torch_style.AdamW(run.ours(dtype=ms.bfloat16), backend=backend)
    assert resumed(optimizer, run.state(), 1) == [0.75]


def test_settings_that_are_tensors_load(mode, backend):
    betas = (torch.tensor(0.5), torch.tensor(0.75))
    run = Run("AdamW", "w", lr=torch.tensor(0.1), betas=betas, weight_decay=0).step(1)
    optimizer = torch_style.AdamW(run.ours(), backend=backend)
    assert resumed(optimizer, run.state(), 1) == support.near([0.8])
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)


def with_helper(run, **settings):
    groups = ms_optim.group_by_name(run.ours(), {"b": {"weight_decay": 0.0}})
    return ms_optim.SGD(groups, 0.1, 0.9, **settings)


def test_positions_follow_the_list_that_a_helper_was_given(mode, backend):
    run = Run("SGD", "abc", lr=0.1, momentum=0.9).step(1, 2, 3)
    found = resumed(with_helper(run, backend=backend), run.state(), 0, 0, 0)
    assert found == support.near([0.81, 0.62, 0.43])


def test_positions_follow_the_groups_where_torch_had_the_same():
    groups = with_helper(Run("SGD", "abc"))._engine.request.groups
    same = [{"params": [each.name for each in group.parameters]} for group in groups]
    run = Run("SGD", "abc", same, lr=0.1, momentum=0.9).step(1, 2, 3)
    assert resumed(with_helper(run), run.state(), 0, 0, 0) == support.near([0.81, 0.62, 0.43])


@pytest.mark.parametrize(
    ("names", "groups"),
    [
        ("abc", [{"params": "a"}, {"params": "b"}, {"params": "c"}]),
        ("ab", [{"params": "b", "weight_decay": 0.0}, {"params": "a"}]),
    ],
)
def test_positions_in_other_groups_are_refused(names, groups):
    run = Run("SGD", names, groups, lr=0.1, momentum=0.9, weight_decay=0.5).step(1, 2, 3)
    with pytest.raises(ValueError, match="positions cannot match"):
        with_helper(run, weight_decay=0.5).load_state_dict(run.state())


@pytest.mark.parametrize("layout", ["numbers", "names", "renamed"])
@pytest.mark.parametrize(
    ("name", "settings", "build"),
    [
        ("SparseAdam", {}, ms_optim.LazyAdam),
        ("Adagrad", {}, torch_style.Adagrad),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sparse_tables_state_loads(name, settings, build, layout, mode, backend):
    model = torch.nn.ModuleDict({"table": torch.nn.Embedding(3, 2, sparse=True)})
    torch.nn.init.ones_(model.table.weight)
    params = model.named_parameters() if layout == "names" else model.parameters()
    theirs = getattr(torch.optim, name)(list(params), lr=0.1, **settings)

    def train(ids):
        theirs.zero_grad()
        model.table(torch.tensor(ids)).sum().backward()
        theirs.step()
        return model.table.weight.detach().numpy().copy()

    class Network(ms.nn.Cell):
        def __init__(self, rows):
            super().__init__()
            self.table = sparse.Embedding(3, 2, embedding_table=ms.Tensor(rows))

        def construct(self, ids):
            return self.table(ids).sum()

    network = Network(train([0, 0, 0, 1]))
    optimizer = build(network.trainable_params(), backend=backend)
    rename = {0: "table.embedding_table"} if layout == "renamed" else None
    assert optimizer.load_state_dict(theirs.state_dict(), rename=rename) == ([], [])
    ms_optim.TrainStep(network, optimizer)(ms.Tensor(np.array([0, 2], np.int32)))
    support.assert_close(support.values([network.table.embedding_table]), [train([0, 2])])


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("name", "settings", "cls"),
    [
        ("SGD", {"momentum": 0.9}, ms_optim.Muon),
        ("SGD", {}, ms_optim.AdamW),
        ("Muon", {}, torch_style.SGD),
        ("RMSprop", {"momentum": 0.9}, torch_style.SGD),
        ("AdamW", {}, torch_style.RAdam),
        ("AdamW", {}, ms_optim.NAdam),
        ("AdamW", {}, ms_optim.AdamWeightDecay),
        ("RAdam", {}, torch_style.Adam),
        ("NAdam", {}, ms_optim.AdamW),
    ],
)
def test_another_classs_state_is_refused(name, settings, cls, strict):
    run = Run(name, "w", shape=(2, 2), **settings).step(1)
    with pytest.raises(ValueError, match=f"saved by torch's [a-zA-Z ]*{name}"):
        cls(run.ours()).load_state_dict(run.state(), strict=strict)


def test_muons_state_loads_into_muon():
    run = Run("Muon", "w", shape=(2, 2)).step(1)
    optimizer = ms_optim.Muon(run.ours())
    assert optimizer.load_state_dict(run.state()) == ([], [])
    assert support.numbers(optimizer.momentum_buffer) == support.near([0.05] * 4)


def test_a_slot_that_no_class_of_ours_has_is_surplus():
    run = Run("AdamW", "w").step(1)
    state = run.state()
    state["state"][0]["exp_avg_slow"] = torch.ones(1)
    with pytest.raises(ValueError, match=r"no place for 'state\.0\.exp_avg_slow'"):
        ms_optim.AdamW(run.ours()).load_state_dict(state)
