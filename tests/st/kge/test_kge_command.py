"""`ms-optim kge`, from the command line to the figures, and how it ends when something fails."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from ms_optim.kge.saves import checkpoint
from tests.kge_support import contents, figures, kge, parsed, write_learnable_graph
from tests.support import ROOT

RECIPE = "--hidden_dim 32 --batch_size 128 --neg_sample_size 16 --lr 0.1 -adv"
SAVED = ["config.json", "toy_DistMult_entity.npy", "toy_DistMult_relation.npy"]
SAVED += ["toy_entities.tsv", "toy_relations.tsv"]


@pytest.fixture(scope="module", autouse=True)
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kge")
    write_learnable_graph(folder / "data/toy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MS_OPTIM_KGE_URL", (folder / "no mirror").as_uri())
        patch.chdir(folder)
        yield


TRAIN = f"train --model DistMult --dataset toy {RECIPE} --max_step 400 --seed 3"


@pytest.fixture(scope="module")
def trained(workplace):
    status, output, errors = kge(f"{TRAIN} --valid --eval_interval 200 --test --save_emb saved")
    assert status == 0, errors
    return output, errors


def test_training_learns_validates_and_saves(trained):
    output, errors = trained
    assert list(parsed(output)) == ["MRR", "MR", "HITS@1", "HITS@3", "HITS@10"]
    assert parsed(output)["MRR"] > 0.9
    assert re.findall(r"Valid average MRR at step (\d+)", output) == ["200", "400"]
    assert "400/400" in errors
    assert sorted(contents("saved")) == SAVED
    assert np.load("saved/toy_DistMult_entity.npy").shape == (60, 32)


@pytest.mark.long
def test_eval_gives_the_same_figures_with_only_the_folder(trained):
    assert figures("eval --model_path saved --batch_size 16 --num_proc 2") == parsed(trained[0])


@pytest.mark.long
def test_the_seed_repeats_a_run_and_no_eval_filter_keeps_true_rivals(trained):
    unfiltered = figures(f"{TRAIN} --test --no_eval_filter --save_path runs --mode pynative")
    assert 0.3 < unfiltered["MRR"] < 0.5  # Five answers are right, so the best is 0.457 or so.
    again, first = contents("runs/DistMult_toy_0"), contents("saved")
    assert [name for name in SAVED if again[name] != first[name]] == ["config.json"]


@pytest.mark.full
def test_another_seed_and_a_sample_of_the_triples(trained):
    sampled = figures(f"{TRAIN} --seed 4 --max_step 5 --test --eval_percent 0.1 --save_emb other")
    assert sampled["MR"] * 20 == pytest.approx(round(sampled["MR"] * 20), abs=1e-6)
    assert figures("eval --model_path other --eval_percent 0.1") == sampled
    assert figures("eval --model_path other --eval_percent 0.1 --seed 3") != sampled


def test_two_asynchronous_workers_with_their_own_relations():
    flags = "--num_proc 2 --async_update --rel_part --force_sync_interval 50 --max_step 250"
    status, output, errors = kge(f"{TRAIN} {flags} --valid --eval_interval 250 --test")
    assert status == 0, errors
    assert re.findall(r"owns (\d) relations", output) == ["3", "3"]
    assert float(re.search(r"Valid average MRR at step 250: (.+)", output)[1]) > 0.9
    assert parsed(output)["MRR"] > 0.9


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{TRAIN} --lr 0", "--lr: must be a positive number, got '0'"),
        (f"{TRAIN} --lr 1e39", "--lr: must be a positive number that fits float32"),
        (f"{TRAIN} --eval_percent 10", "must be a fraction"),
        (f"{TRAIN} --model ConvE", "must be one of TransE"),
        (f"{TRAIN} --gpu 0 -1", "must stand alone"),
        (f"{TRAIN} --dataset tou", "did you mean 'toy'"),
        (f"{TRAIN} --format raw_udd_hht", "got 'raw_udd_hht'"),
        (f"{TRAIN} --format udd_hrt --data_files a", "ENTITIES RELATIONS TRAIN"),
        (f"{TRAIN} --data_files a", "--data_files needs --format"),
        (f"{TRAIN} --format raw_udd_hrt --data_files toy/train.txt --test", "no test triples"),
        (f"{TRAIN} --save_emb saved/config.json/x", "cannot save in"),
        ("eval --model_path nowhere", "nowhere is not a folder"),
        ("eval --model_path saved --hidden_dim 8", "(60, 32), and (60, 8) is needed"),
        ("eval --model_path saved --dataset toy --model ComplEx", "holds toy_DistMult_entity"),
        (
            "eval --model_path saved --format raw_udd_hrt"
            " --data_files toy/valid.txt toy/train.txt toy/test.txt",
            "trained with other ids",
        ),
    ],
)
def test_bad_arguments(words, message, trained):
    status, _, errors = kge(words)
    assert status in (1, 2)
    assert message in errors


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (SAVED[1], lambda whole: whole[:300], "toy_DistMult_entity.npy is damaged"),
        (SAVED[0], lambda whole: whole[:30], "config.json is not JSON"),
        (
            SAVED[0],
            lambda whole: json.dumps({**json.loads(whole), "hidden_dim": "wide"}).encode(),
            "config.json: hidden_dim must be a positive integer, got 'wide'",
        ),
    ],
)
def test_a_damaged_save(name, content, message, trained):
    path = shutil.copytree("saved", Path("damaged"), dirs_exist_ok=True) / name
    path.write_bytes(content(path.read_bytes()))
    status, _, errors = kge("eval --model_path damaged")
    assert status == 1
    assert message in errors


@pytest.mark.long
def test_tables_that_overflow_in_the_last_step_are_not_saved():
    status, _, errors = kge(f"{TRAIN} --lr 3e38 --max_step 1 --save_emb overflow")
    assert status == 1
    assert "table is not finite after training; lower --lr" in errors
    assert not Path("overflow").exists()


@pytest.mark.long
def test_a_gpu_that_is_not_there():
    status, _, errors = kge(f"{TRAIN} --gpu 63")
    assert status == 1
    assert "MindSpore cannot run on --gpu 63" in errors


def living_members(group):
    """Each process of the group, with its command line."""
    members = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, its_group = (folder / "stat").read_text().rpartition(")")[2].split()[:3]
            if int(its_group) == group and state != "Z":
                members[int(folder.name)] = (folder / "cmdline").read_text()
    return members


def kill_a_worker(command):
    workers = [pid for pid, line in living_members(command).items() if "spawn_main" in line]
    os.kill(max(workers), signal.SIGKILL)


def started(words):
    # A shell that runs the tests in the background makes them ignore Ctrl-C, and nohup a hang-up.
    start = "import signal, runpy; signal.signal(2, signal.default_int_handler); "
    start += "signal.signal(1, signal.SIG_DFL); runpy.run_module('ms_optim', run_name='__main__')"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", start, "kge", *words.split()]
    return subprocess.Popen(command, start_new_session=True, **pipes)


FAULTS = [
    pytest.param(
        kill_a_worker, 1, r"worker \d \(process \d+\) was killed by signal 9", id="worker"
    ),
    pytest.param(lambda pid: os.killpg(pid, signal.SIGINT), 130, "interrupted\n$", id="ctrl-c"),
    pytest.param(lambda pid: os.killpg(pid, signal.SIGTERM), -15, "", id="sigterm"),
    pytest.param(
        lambda pid: os.kill(pid, signal.SIGKILL), -9, "", id="parent", marks=pytest.mark.full
    ),
]


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("fault", "status", "message"), FAULTS)
def test_a_fault_leaves_nothing_behind_and_spares_the_earlier_save(fault, status, message, trained):
    before = contents("saved")
    flags = "--num_proc 2 --async_update --force_sync_interval 1 -log 5 --max_step 99999999"
    with started(f"{TRAIN} {flags} --save_emb saved") as command:
        try:
            assert any(line.startswith("Step") for line in command.stdout)
            maps = [Path(f"/proc/{pid}/maps").read_text() for pid in living_members(command.pid)]
            fault(command.pid)
            _, errors = command.communicate(timeout=60)
            deadline = time.monotonic() + 60
            while living_members(command.pid) and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not living_members(command.pid)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(command.pid, signal.SIGKILL)
    assert command.returncode == status
    assert re.search(message, errors)
    assert "Traceback" not in errors
    # Shared memory that has no name cannot outlive its processes.
    assert not re.findall(r"/dev/shm/\S+$", "".join(maps), re.MULTILINE)
    if status in (130, -15):
        assert checkpoint.read(Path("saved/toy_DistMult_checkpoint")).step >= 5
        shutil.rmtree("saved/toy_DistMult_checkpoint")
    assert contents("saved") == before


@pytest.mark.long
@pytest.mark.parametrize(
    ("ending", "workers"),
    [(signal.SIGTERM, 2), pytest.param(signal.SIGHUP, 1, marks=pytest.mark.full)],
)
def test_a_signal_leaves_a_checkpoint_though_nobody_reads_the_output(ending, workers):
    words = f"{TRAIN} --num_proc {workers} --valid --eval_interval 150 --save_emb {ending.name}"
    with started(f"{words} -log 1 --max_step 99999999") as command:
        try:
            assert any(line.startswith("Step 200/") for line in command.stdout)
            command.stdout.close()
            command.stderr.close()
            command.send_signal(ending)
            assert command.wait(60) == -ending
        finally:
            command.kill()
    step = checkpoint.read(Path(ending.name, "toy_DistMult_checkpoint")).step
    status, output, errors = kge(f"{words} --max_step {step + 200} --test --resume")
    assert status == 0, errors
    assert step >= 200 and f"Resuming at step {step} " in output
    assert parsed(output)["MRR"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "least"),
    [
        ("--dataset umls --model DistMult", 0.65),
        ("--dataset umls --model DistMult --num_proc 2 --async_update --rel_part", 0.65),
        ("--dataset umls --model ComplEx", 0.88),
        ("--dataset umls --model TransR --hidden_dim 32", 0.5),
    ],
)
def test_public_graphs(flags, least, data_folder):
    base = f"train --data_path {data_folder}/kg {RECIPE} --hidden_dim 100 --max_step 2000 --test"
    assert figures(f"{base} {flags}")["MRR"] >= least


@pytest.mark.slow
@pytest.mark.parametrize(("dataset", "least"), [("codex-s", 0.45), ("wn18rr", 0.44)])
def test_the_manuals_tuned_commands(dataset, least, data_folder):
    manual = (ROOT / "docs/knowledge-graphs.md").read_text()
    common = re.search(r"kge (train --model ComplEx --reciprocal .*?)```", manual, re.DOTALL)[1]
    own = re.search(f"`(--dataset {dataset} .*?)`", manual)[1]
    words = common.replace("\\", "")
    assert figures(f"{words} {own} --data_path {data_folder}/kg")["MRR"] >= least


@pytest.mark.parametrize("arguments", ["", "graph", "eager cpu", "graph tpu", "graph cpu more"])
def test_the_script_prints_its_usage(arguments):
    script = ROOT / "ci/kge_test.sh"
    result = subprocess.run(["bash", script, *arguments.split()], capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("Usage:")
