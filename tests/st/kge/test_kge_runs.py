"""A run from its flags to its folder: the default save, the best tables, and resuming."""

import itertools
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ms_optim.kge
from ms_optim.kge import plans
from ms_optim.kge.ranking.ranks import Ranker
from ms_optim.kge.saves import checkpoint
from ms_optim.kge.training import display, keeping
from ms_optim.kge.training.trainer import Trainer
from tests.kge_support import figures, kge, moments_of, write, write_learnable_graph
from tests.support import DEVICE

TRAIN = "train --model ComplEx --dataset toy --hidden_dim 8 --batch_size 1024 --neg_sample_size 8"
TRAIN += (
    f" --neg_chunk_size 512 --lr 0.1 --batch_size_eval 100 --gpu {0 if DEVICE == 'GPU' else -1}"
)
TRAIN += " --mode pynative"
FIRST = Path("ckpts/ComplEx_toy_0")
CHECKPOINT = FIRST / "toy_ComplEx_checkpoint"


@pytest.fixture(autouse=True)
def graph(here):
    write_learnable_graph(Path("data/toy"))


def train(flags):
    status, output, errors = kge(f"{TRAIN} {flags}")
    assert status == 0, errors
    return output


def refusal(flags):
    status, _, errors = kge(f"{TRAIN} {flags}")
    assert status in (1, 2)
    return errors


def tables(folder):
    found = {path.name: path.read_bytes() for path in Path(folder).glob("*.npy")}
    assert found
    return found


def interrupted(flags, monkeypatch):
    """Just after its first checkpoint."""
    paused = keeping.Keeper.paused

    def pause_and_stop(*arguments):
        paused(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(keeping.Keeper, "paused", pause_and_stop)
        assert kge(f"{TRAIN} {flags}")[0] == 130


def validations_give(mrrs, monkeypatch):
    remaining = iter(mrrs)
    monkeypatch.setattr(display, "summarize", lambda ranks: {"MRR": next(remaining)})


def test_a_run_is_saved_unless_it_is_told_not_to_be():
    train("--max_step 1 --no_save_emb")
    assert not Path("ckpts").exists()
    assert f"Saved in {FIRST}" in train("--max_step 1")
    assert "Saved in ckpts/ComplEx_toy_1" in train("--max_step 1")
    config = json.loads((FIRST / "config.json").read_text())
    assert (config["model_name"], config["hidden_dim"], config["double_ent"]) == ("ComplEx", 8, 0)


def test_the_default_folder_is_checked_before_the_data_is_read():
    write(Path(), {"ckpts": "a file"})
    assert "cannot save in ckpts" in refusal("--dataset missing")


def test_a_run_that_is_killed_resumes_bit_for_bit():
    flags = "--max_step 60 --checkpoint_interval 7 --dropout 0.1 -adv"
    words = [sys.executable, "-m", "ms_optim", "kge", *TRAIN.split(), *flags.split()]
    # So many steps that it cannot finish first. Its worker ends with it.
    with subprocess.Popen([*words, "--max_step=99999999"], stdout=subprocess.PIPE) as victim:
        try:
            assert any(line.startswith(b"Checkpoint of step 14") for line in victim.stdout)
        finally:
            victim.kill()
    assert not list(FIRST.glob("*.npy"))
    end = 20 + checkpoint.read(CHECKPOINT).step
    assert "Resuming at step" in train(f"{flags} --max_step {end} --resume")
    train(f"{flags} --max_step {end} --checkpoint_interval 1000 --save_emb unbroken")
    assert tables(FIRST) == tables("unbroken")


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer LazyAdam --optimizer_args beta1=0.8 --rel_part",
        "--model TransR --batch_size 16 --reciprocal --optimizer adagrad --loss_genre CrossEntropy",
    ],
)
def test_the_folder_alone_resumes_a_run(flags, monkeypatch):
    train(f"{flags} --max_step 9 --save_emb unbroken")
    interrupted(f"{flags} --max_step 9 --checkpoint_interval 5 --save_emb broken", monkeypatch)
    status, output, errors = kge("train --resume broken")
    assert status == 0, errors
    assert "Resuming at step 5" in output
    assert tables("broken") == tables("unbroken")


def test_a_kill_at_any_moment_of_a_checkpoint_leaves_the_old_one_or_the_new():
    train("--max_step 1 --checkpoint_interval 1")
    steps = []
    for remains in moments_of(lambda: train(f"--resume {FIRST} --max_step 2"), CHECKPOINT):
        found = checkpoint.read(remains)
        shared = found.arrays()["relation.step"]  # On a GPU the worker keeps the rows, and counts.
        assert found.positions[0].private_updates.get("relation", shared) == found.step
        steps.append(found.step)
    assert steps == sorted(steps) and set(steps) == {1, 2}


def test_only_the_same_run_resumes(monkeypatch):
    flags = "--max_step 9 --checkpoint_interval 5"
    assert "found no checkpoint" in refusal(f"{flags} --resume")
    interrupted(flags, monkeypatch)
    assert "--lr was 0.1, and is 0.2 now" in refusal(f"{flags} --resume --lr 0.2")
    assert "past --max_step 3" in refusal(f"{flags} --resume --max_step 3")
    assert "had 1 workers" in refusal(f"{flags} --resume --num_proc 2")
    assert "Add --resume to go on" in refusal(f"{flags} --save_emb {FIRST}")
    write_learnable_graph(Path("other/toy"))
    with Path("other/toy/train.txt").open("a") as file:
        file.write("e0_0\trel0\te0_1\n")
    assert "had other triples" in refusal(f"{flags} --resume --data_path other")
    (CHECKPOINT / "entity.accum.npy").write_bytes(b"")
    assert "entity.accum.npy is missing, or has changed" in refusal(f"{flags} --resume")


@pytest.mark.parametrize(
    ("flags", "last", "kept"),
    [("", 7, 7), ("--early_stop 2", 4, 2), ("--early_stop 3 --no_keep_best", 5, 5)],
)
def test_the_best_tables_are_kept(flags, last, kept, monkeypatch):
    validations_give([0.1, 0.5, 0.3, 0.4, 0.2, 0.6, 0.6], monkeypatch)
    output = train(f"--max_step 7 --valid --eval_interval 1 {flags}")
    assert re.findall(r"MRR at step (\d)", output)[-1] == str(last)
    train(f"--max_step {kept} --save_emb plain")
    assert tables(FIRST) == tables("plain")


def test_the_best_tables_and_the_patience_outlast_a_break(monkeypatch):
    validations_give([0.1, 0.5, 0.3, 0.4], monkeypatch)
    flags = "--max_step 9 --valid --eval_interval 1 --early_stop 2 --checkpoint_interval 3"
    interrupted(flags, monkeypatch)
    assert "Stopping at step 4" in train(f"{flags} --resume")
    train("--max_step 2 --save_emb plain")
    assert tables(FIRST) == tables("plain")


def signalled(flags, monkeypatch, owner, method, call=1):
    """Ctrl-C comes twice, just before that call of the method."""
    original, calls = getattr(owner, method), itertools.count(1)

    def signalling(*arguments):
        if next(calls) == call:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(owner, method, signalling)
            status, output, errors = kge(f"{TRAIN} -log 1 {flags}")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert status == 130, errors
    return output


@pytest.mark.parametrize(
    ("owner", "method", "call", "step"),
    [
        (Trainer, "step", 3, 3),
        (Trainer, "step", 9, 9),
        (Ranker, "ranks", 2, 4),
        (keeping.Keeper, "validated", 2, 4),
    ],
    ids=["in a step", "in the last step", "in a validation", "after a validation"],
)
def test_ctrl_c_leaves_a_checkpoint_that_resumes_bit_for_bit(
    owner, method, call, step, monkeypatch
):
    flags = "--max_step 9 --valid --eval_interval 2 --optimizer LazyAdam --rel_part"
    output = signalled(flags, monkeypatch, owner, method, call)
    assert f"To go on: ms-optim kge train --resume {CHECKPOINT}" in output
    assert f"Resuming at step {step} " in train(f"{flags} --resume")
    train(f"{flags} --save_emb unbroken --checkpoint_interval 100")
    assert tables(FIRST) == tables("unbroken")
    resumed, unbroken = map(checkpoint.read, (CHECKPOINT, Path("unbroken", CHECKPOINT.name)))
    assert resumed.is_final
    assert (resumed.validations, resumed.digests) == (unbroken.validations, unbroken.digests)


def test_a_validation_that_ctrl_c_cut_off_counts_once(monkeypatch):
    validations_give([0.5, 0.3, 0.3, 0.4], monkeypatch)
    flags = "--max_step 9 --valid --eval_interval 1 --early_stop 2"
    signalled(flags, monkeypatch, keeping.Keeper, "validated", 2)
    assert "Stopping at step 3" in train(f"{flags} --resume")


def test_ctrl_c_waits_for_the_final_save(monkeypatch):
    assert f"Saved in {FIRST}" in signalled("--max_step 2", monkeypatch, keeping.Keeper, "finish")
    assert not CHECKPOINT.exists()


def test_ctrl_c_saves_nothing_if_told_not_to(monkeypatch):
    signalled("--max_step 9 --no_save_emb", monkeypatch, Trainer, "step", 3)
    assert not Path("ckpts").exists()


def test_ctrl_c_spares_the_checkpoint_of_an_earlier_run(monkeypatch):
    flags = "--max_step 9 --save_emb out"
    signalled(flags, monkeypatch, Trainer, "step", 7)
    signalled(f"{flags} --seed 1", monkeypatch, Trainer, "step", 3)
    assert "Resuming at step 7" in train(f"{flags} --resume")
    assert "Resuming at step 3" in train(f"{flags} --seed 1 --resume")


@pytest.mark.parametrize("optimizer", ["RowAdagrad", "Adagrad"])
def test_a_run_resumes_with_the_defaults_that_it_had(optimizer, monkeypatch):
    words = f"{TRAIN.replace('--lr 0.1', '')} --optimizer {optimizer}"
    with monkeypatch.context() as patch:
        patch.setattr(plans, "defaults_of", lambda *names: (0.0001, {}))
        assert kge(f"{words} --max_step 4 --save_emb unbroken")[0] == 0
        assert kge(f"{words} --max_step 2 --checkpoint_interval 2")[0] == 0
    status, _, errors = kge(f"{words} --max_step 4 --resume")
    assert status == 0, errors
    assert tables(FIRST) == tables("unbroken")


@pytest.mark.parametrize(("fraction", "count"), [(0.99, 99), (0.29, 29)])
def test_eval_percent_ranks_different_triples(fraction, count, monkeypatch):
    asked, ranks = [], Ranker.ranks

    def recording(ranker, questions, advance):
        asked.extend(map(tuple, questions.triples))
        return ranks(ranker, questions, advance)

    monkeypatch.setattr(Ranker, "ranks", recording)
    train(f"--max_step 0 --test --eval_percent {fraction}")
    assert len(asked) == len(set(asked)) == count


def test_weights_reach_the_loss_and_eval_needs_no_flag_for_them():
    for weight in (1, 3):
        rows = {
            x.name: x.read_text().replace("\n", f"\t{weight}\n") for x in Path("data/toy").iterdir()
        }
        write(Path(f"weighs{weight}"), rows)
    files = "--format raw_udd_hrt --data_files train.txt valid.txt test.txt"
    flags = f"--max_step 1 -log 1 -rc 0 --has_edge_importance {files}"
    outputs = [train(f"{flags} --data_path weighs{weight}") for weight in (1, 3)]
    light, heavy = (float(re.search(r"loss (\S+)", output)[1]) for output in outputs)
    assert heavy == pytest.approx(3 * light, rel=1e-3)
    evaluate = f"eval --model_path {FIRST} {files} --batch_size 100 --data_path"
    assert figures(f"{evaluate} weighs1") == figures(f"{evaluate} weighs3")


def test_python_trains_loads_and_evaluates():
    trained = ms_optim.kge.train(
        model_name="DistMult",
        dataset="toy",
        hidden_dim=32,
        gamma=0,
        batch_size=200,
        loss_genre="CrossEntropy",
        neg_sample_size=-1,
        reciprocal=True,
        optimizer="LazyAdam",
        optimizer_args={"beta1": 0.8},
        lr=0.1,
        max_step=80,
        test=True,
    )
    assert trained.test_figures["MRR"] > 0.9
    assert ms_optim.kge.evaluate(trained.folder) == trained.test_figures
    loaded = ms_optim.kge.load(trained.folder)
    np.testing.assert_array_equal(loaded.entities, trained.entities)
    head, relation, tail = Path("data/toy/train.txt").read_text().split()[:3]
    assert head in [row.head for row in loaded.top_k(None, relation, tail, k=5)]
    with pytest.raises(TypeError, match="no argument 'hiden_dim'; did you mean 'hidden_dim'"):
        ms_optim.kge.train(hiden_dim=8)
    with pytest.raises(ValueError, match="--lr: must be a positive number"):
        ms_optim.kge.train(lr=-1)


def test_python_takes_a_flags_second_long_name():
    with pytest.raises(ValueError, match="RotatE needs -de"):
        ms_optim.kge.train(model="RotatE", dataset="toy", soft_rel_part=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-pw", "--pairwise needs --loss_genre Hinge or Logistic"),
        ("-pw --loss_genre Hinge -adv", "-adv cannot weigh the negatives of --pairwise"),
        ("--neg_sample_size -1", "drop --neg_deg_sample and --neg_chunk_size"),
        ("--test --neg_deg_sample_eval", "needs --no_eval_filter"),
        ("--early_stop 2", "need --valid"),
        ("--no_save_emb --checkpoint_interval 1", "drop --no_save_emb"),
        ("--save_emb a --save_path b", "not both"),
        ("--has_edge_importance", "every triple of every file needs a weight"),
        ("--optimizer Adagrd", "did you mean 'Adagrad'"),
        ("--optimizer Muon", "--optimizer Muon: "),
        ("--optimizer_args learning_rate=1", "the rate is --lr"),
        ("--optimizer_args beta=1", "beta"),
    ],
)
def test_flags_that_do_not_fit(flags, message):
    assert message in refusal(f"--max_step 1 {flags}")
    assert not Path("ckpts").exists()
