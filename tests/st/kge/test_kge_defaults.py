"""Each optimizer and each model trains without a rate or a setting being given."""

import json
from pathlib import Path

import pytest

import ms_optim
from ms_optim.kge.models.scores import MODELS
from ms_optim.kge.training.optimizers import DEFAULTS
from tests.kge_support import figures, kge, write_learnable_graph

SHAPES = {"RotatE": "-de", "TransR": "--hidden_dim 32", "RESCAL": "--hidden_dim 32"}
TRAINED = 0.4  # Untrained tables have a test MRR of 0.06.


@pytest.fixture
def mrr_on_umls(data_folder):
    base = f"train --data_path {data_folder}/kg --dataset umls --hidden_dim 100 --batch_size 128"
    base += " --neg_sample_size 16 --max_step 2000 --test --batch_size_eval 128 --no_save_emb"
    return lambda flags: figures(f"{base} {flags}")["MRR"]


@pytest.mark.long
@pytest.mark.parametrize("flags", ["", "--optimizer Adagrad --lr 0.1"])
def test_distmult_trains(flags, mrr_on_umls):
    assert mrr_on_umls(f"--model DistMult {flags}") >= TRAINED


@pytest.mark.long
@pytest.mark.some(3)
@pytest.mark.parametrize("optimizer", DEFAULTS)
def test_each_optimizer_trains(optimizer, mrr_on_umls):
    assert mrr_on_umls(f"--model DistMult --optimizer {optimizer}") >= TRAINED


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["RowAdagrad", "Adam", "SGD"])
@pytest.mark.parametrize("model", [name for name in MODELS if name != "TransE_l2"])
def test_each_model_trains(model, optimizer, mrr_on_umls):
    flags = f"--model {model} {SHAPES.get(model, '')} --optimizer {optimizer}"
    assert mrr_on_umls(flags) >= TRAINED


def toy(flags):
    write_learnable_graph(Path("data/toy"))
    return kge(f"train --dataset toy --model DistMult --max_step 0 --save_emb out {flags}")


@pytest.mark.parametrize("optimizer", [name for name in ms_optim.names() if name not in DEFAULTS])
def test_an_optimizer_without_defaults_is_refused(optimizer, here):
    status, _, errors = toy(f"--optimizer {optimizer}")
    assert status == 1
    assert f"--optimizer {optimizer}: " in errors


def test_a_given_setting_replaces_only_its_own_default(here):
    assert toy("--optimizer Adagrad --optimizer_args eps=0.5")[0] == 0
    config = json.loads(Path("out/config.json").read_text())
    assert config["lr"] == 0.1
    assert config["optimizer_args"] == ["accum=0", "eps=0.5", "eps_in_root=False"]


@pytest.mark.parametrize(
    ("flags", "recorded"),
    [
        ("RMSProp --optimizer_args convention=tf2", "convention='tf2'"),
        ("Rprop --optimizer_args step_sizes=0.001,0.1", "step_sizes=(0.001, 0.1)"),
    ],
)
def test_a_word_or_a_pair_is_a_setting_that_resumes(flags, recorded, here):
    assert toy(f"--optimizer {flags} --checkpoint_interval 1")[0] == 0
    assert kge("train --resume out --max_step 1")[0] == 0
    assert json.loads(Path("out/config.json").read_text())["optimizer_args"] == [recorded]
