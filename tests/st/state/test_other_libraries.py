"""Runs of torch's and of `mindspore.experimental.optim`'s classes resume with the same steps."""

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import mint
from mindspore.experimental import optim as experimental

import ms_optim
from ms_optim import torch_style
from tests import support
from tests.support import DEVICE, through_a_file
from tests.table.torch_style import SETTINGS

pytestmark = pytest.mark.filterwarnings("ignore:loading ")


def with_weights(arrays):
    return [support.parameter(array, f"layer{i}.weight") for i, array in enumerate(arrays)]


def as_numpy(state):
    slots = {
        i: {k: v.numpy().copy() for k, v in each.items()} for i, each in state["state"].items()
    }
    return {"state": slots, "param_groups": state["param_groups"]}


def torch_run(name, steps, **settings):
    weights, optimizer = support.run_torch(
        lambda p: getattr(torch.optim, name)(p, **settings), steps
    )
    return weights, optimizer.state_dict()


@pytest.mark.parametrize("name", SETTINGS)
def test_torchs_state_resumes(name):
    weights, state = torch_run(name, 7, lr=0.02, **SETTINGS[name])
    optimizer = getattr(torch_style, name)(with_weights(weights), **SETTINGS[name])
    assert optimizer.load_state_dict(as_numpy(state)) == ([], [])
    expected, _ = torch_run(name, 10, lr=0.02, **SETTINGS[name])
    support.assert_close(support.run(optimizer, 3, first=7), expected)


def flattened(state, folder):
    arrays = {
        f"state.{i}.{slot}": ms.Parameter(ms.Tensor(value.numpy()), f"state.{i}.{slot}")
        for i, slots in state["state"].items()
        for slot, value in slots.items()
    }
    ms.save_checkpoint(arrays, str(folder / "state.safetensors"), format="safetensors")
    return ms.load_checkpoint(str(folder / "state.safetensors"), format="safetensors")


@pytest.mark.parametrize("form", ["tensors", "safetensors"])
def test_our_own_classes_take_torchs_state(form, tmp_path):
    weights, state = torch_run("AdamW", 4, lr=0.02)
    optimizer = ms_optim.AdamW(with_weights(weights), 0.02 if form == "safetensors" else 1)
    optimizer.load_state_dict(state if form == "tensors" else flattened(state, tmp_path))
    support.assert_close(support.run(optimizer, 2, first=4), torch_run("AdamW", 6, lr=0.02)[0])
    assert optimizer.global_step == 6


def test_torchs_parameters_are_matched_by_name_where_it_has_them():
    _, state = torch_run("AdamW", 2)
    del state["state"][1]  # As for a parameter that never had a gradient.
    names = {i: f"layer{i}.weight" for i in range(3)}
    named = {
        **state,
        "param_groups": [{**state["param_groups"][0], "param_names": [*names.values()]}],
    }
    for saved, rename in ((state, names), (named, None)):
        optimizer = ms_optim.AdamW(support.parameters()[::-1])
        optimizer.load_state_dict(saved, rename=rename)
        np.testing.assert_array_equal(optimizer.exp_avg[2].asnumpy(), state["state"][0]["exp_avg"])
        assert [int(each) for each in optimizer.update_counts] == [2, 0, 2]


@pytest.mark.parametrize(
    ("build", "name", "message"),
    [
        (lambda: ms_optim.AdamW(support.parameters()[:2]), "AdamW", "had 3 parameters"),
        (lambda: ms_optim.Lion(support.parameters()), "AdamW", "no place for 'state.0.exp_avg_sq'"),
        (lambda: ms_optim.RMSProp(support.parameters()), "RMSprop", "lacks 'mean_square"),
    ],
)
def test_state_that_means_something_else_is_refused(build, name, message):
    with pytest.raises(ValueError, match=message):
        build().load_state_dict(torch_run(name, 2)[1])


@pytest.mark.skipif(DEVICE != "CPU", reason="the stock classes lack kernels elsewhere")
@pytest.mark.parametrize("name", SETTINGS)
def test_an_experimental_run_resumes(name, tmp_path):
    settings = {k: v for k, v in SETTINGS[name].items() if (name, k) != ("Adam", "amsgrad")}
    stock = getattr(experimental, name)(support.parameters(), lr=0.02, **settings)
    support.run(stock, 7)
    ours = getattr(torch_style, name)(support.parameters(seed=1), lr=0.02, **settings)
    assert ms.load_param_into_net(ours, through_a_file(stock, tmp_path))[0] == []
    support.assert_close(support.run(ours, 2, first=7), support.run(stock, 2, first=7), 2e-5)


@pytest.mark.parametrize(
    ("name", "fields", "start"),
    [
        ("Adam", {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}, "state_step"),
        ("AdamW", {"exp_avg": "exp_avg", "exp_avg_sq": "exp_avg_sq"}, "state_step"),
        ("SGD", {"momentum_buf": "momentum_buffer"}, "step_t"),
    ],
)
def test_a_mint_run_resumes(name, fields, start, tmp_path):
    """Its kernels need Ascend, so torch's values go into its Parameters, and it counts on."""
    settings = {"lr": 0.02, **({"momentum": 0.9, "dampening": 0.5} if name == "SGD" else {})}
    weights, state = torch_run(name, 3, **settings)
    stock = getattr(mint.optim, name)(with_weights(weights), **settings)
    for theirs, torchs in fields.items():
        for index, each in enumerate(getattr(stock, theirs)):
            each.set_data(ms.Tensor(state["state"][index][torchs].numpy()))
    getattr(stock, start).set_data(ms.Tensor(getattr(stock, start).asnumpy() + 3))
    ours = getattr(torch_style, name)(support.parameters(seed=1), **settings)
    ms.load_param_into_net(ours, through_a_file(stock, tmp_path))
    support.assert_close(support.run(ours, 2, first=3), torch_run(name, 5, **settings)[0])


def test_moments_with_no_count_are_refused():
    state = {f"adam_{each}.w": np.ones(1, np.float32) for each in "mv"}
    state["global_step"] = np.zeros(1, np.int32)
    ms_optim.AdamWeightDecay([support.parameter([1])]).load_state_dict(state)
    with pytest.raises(ValueError, match=r"'adam_m\.w', but does not say after how many updates"):
        ms_optim.AdamW([support.parameter([1])]).load_state_dict(state)
