"""mindcv, mindyolo, mindone and mindformers, unedited, under `ms-optim run` and without.

MS_OPTIM_TOOLKITS names the folder that they are installed in; ci/test.sh makes one.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import pytest
import torch

import ms_optim
from tests import support

FOLDER = os.environ.get("MS_OPTIM_TOOLKITS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="MS_OPTIM_TOOLKITS names no folder")


def results(toolkit, mode, folder, *others, installed=False, **variables):
    script = Path(__file__).parent / f"toolkits/train_{toolkit}.py"
    python = [sys.executable, *["-m", "ms_optim", "run"] * installed]
    path = os.pathsep.join([str(support.ROOT), os.environ.get("PYTHONPATH", ""), FOLDER])
    done = subprocess.run(
        [*python, script, support.DEVICE, str(support.MODES[mode]), folder, *others],
        env={**os.environ, "PYTHONPATH": path, **variables},
        cwd=folder.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "results.json").read_text())


@pytest.mark.long
@pytest.mark.parametrize(
    ("toolkit", "mode_name"),
    [
        pytest.param(toolkit, mode, marks=() if mode == quick else pytest.mark.full)
        for toolkit, quick in {
            "mindcv": "pynative",
            "mindyolo": "graph",
            "mindone": "graph",
            "mindone_trainer": "pynative",
            "mindformers": "graph",
        }.items()
        for mode in support.MODES
    ],
)
def test_a_toolkit_trains_logs_and_resumes_as_on_stock(toolkit, mode_name, tmp_path):
    """The later run also resumes the earlier one. Which is ours depends on the case."""
    ours_first = mode_name == "pynative" and toolkit in ("mindcv", "mindone_trainer", "mindformers")
    earlier = results(toolkit, mode_name, tmp_path / "a", installed=ours_first)
    later = results(toolkit, mode_name, tmp_path / "b", tmp_path / "a", installed=not ours_first)
    for case, (first, resumed) in earlier.items():
        assert first["weights"] != resumed["weights"] and len(first["rates"]) == 4
        for found, expected in zip(later[case], (first, resumed, resumed), strict=True):
            ours, stock = (expected, found) if ours_first else (found, expected)
            assert ours["class"].startswith("ms_optim") is (case != "its_own")
            assert not stock["class"].startswith("ms_optim")
            support.assert_close(found["weights"], expected["weights"], 2e-5)
            support.assert_close(found["rates"], expected["rates"], 1e-6)


@pytest.mark.long
@pytest.mark.some(1)
@pytest.mark.parametrize("mode_name", support.MODES)
@pytest.mark.parametrize("part", range(9))
def test_our_classes_train_under_mindformers_step(part, mode_name, tmp_path):
    others = ["ms_optim.AdamW", "LARS", "AdamW:schedule", "Lion:list", "SGD:groups"]
    names = [*ms_optim.names(), *others][part::9]
    found = results("ours_in_mindformers", mode_name, tmp_path / "runs", NAMES=" ".join(names))
    assert list(found) == names
    cosine = [0.025 * (1 + math.cos(math.pi * step / 6)) for step in range(6)]
    for name, (first, resumed) in found.items():
        assert first["rates"] + resumed["rates"] == pytest.approx([0, 0.025, *cosine], rel=1e-3)
        assert first["weights"] != resumed["weights"], name
        assert all(np.isfinite(each).all() for each in resumed["weights"]), name


SWAPS = {
    "mindcv.optim.adamw.AdamW": (ms_optim.AdamW, {"weight_decay": 0.1}),
    "mindcv.optim.lion.Lion": (ms_optim.Lion, {}),
    "mindcv.optim.nadam.NAdam": (ms_optim.NAdam, {}),
    "mindone.transformers.mindspore_adapter.adamw.AdamWeightDecay": (ms_optim.AdamWeightDecay, {}),
}


@pytest.mark.parametrize("rate", [0.01, [0.01, 0.02] * 4], ids=["constant", "list"])
@pytest.mark.parametrize("name", SWAPS)
def test_a_run_of_a_toolkits_own_optimizer_resumes(name, rate, toolkit_class, tmp_path):
    cls, settings = SWAPS[name]
    theirs = toolkit_class(name)(support.parameters(), rate, **settings)
    support.run(theirs, 4)
    ours = cls(support.parameters(seed=1), rate, **settings)
    assert ms.load_param_into_net(ours, support.through_a_file(theirs, tmp_path))[0] == []
    support.assert_close(support.run(ours, 2, first=4), support.run(theirs, 2, first=4), 2e-5)


def test_mindones_mint_adamw_resumes(toolkit_class, tmp_path):
    """Its kernel needs Ascend, so torch's values go into its Parameters."""

    def torch_run(steps):
        return support.run_torch(lambda params: torch.optim.AdamW(params, 0.01, eps=1e-6), steps)

    theirs = toolkit_class("mindone.trainers.adamw_mint.AdamW")(support.parameters(), 0.01)
    weights, peer = torch_run(3)
    for index, state in enumerate(peer.state.values()):
        theirs.parameters[index].set_data(ms.Tensor(weights[index]))
        for slot in ("exp_avg", "exp_avg_sq"):
            getattr(theirs, slot)[index].set_data(ms.Tensor(state[slot].numpy()))
    theirs.global_step.set_data(ms.Tensor([3], ms.int32))
    ours = ms_optim.AdamW(support.parameters(seed=1), eps=1e-6)
    ms.load_param_into_net(ours, support.through_a_file(theirs, tmp_path))
    support.assert_close(support.run(ours, 2, first=3), torch_run(5)[0])


@pytest.mark.parametrize(
    ("name", "cls"),
    [("mindcv.optim.adamw.AdamW", ms_optim.Lamb), ("mindcv.optim.adan.Adan", ms_optim.Adam)],
)
def test_state_that_is_not_taken_is_an_error(name, cls, toolkit_class, tmp_path):
    theirs = toolkit_class(name)(support.parameters())
    support.run(theirs, 2)
    with pytest.raises(ValueError, match="cannot take"):
        ms.load_param_into_net(
            cls(support.parameters(), 0.1), support.through_a_file(theirs, tmp_path)
        )


@pytest.mark.long
@pytest.mark.skipif(support.DEVICE != "CPU", reason="it runs no step")
def test_group_for_muon_sorts_the_toolkits_own_networks():
    script = Path(__file__).parent / "toolkits/group_real_networks.py"
    path = os.pathsep.join([str(support.ROOT), os.environ.get("PYTHONPATH", ""), FOLDER])
    done = subprocess.run(
        [sys.executable, script], env={**os.environ, "PYTHONPATH": path}, capture_output=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert {name: each.get("AdamW: output layer") for name, each in found.items()} == {
        "resnet18": ["classifier.weight"],
        "mobilenet_v2_035_224": ["classifier.1.weight"],
        "vit": ["head.weight"],
        "googlenet": ["aux1.fc2.weight", "aux2.fc2.weight", "classifier.weight"],
        "gpt2": None,
        "llama": ["lm_head.weight"],
        "bert": ["classifier.weight"],
    }
    assert found["gpt2"]["AdamW: table, tied to a product"] == ["transformer.wte.embedding_table"]
    assert len(found["mobilenet_v2_035_224"]["AdamW: depthwise kernel"]) == 17
    hidden = [len(each["Muon: hidden matrix"]) for each in found.values()]
    assert hidden == [20, 35, 9, 61, 8, 14, 13]
