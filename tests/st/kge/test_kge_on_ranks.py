"""`kge train` on two and three ranks under `msrun`, against a single process."""

import re
import shutil
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import ms_optim.kge
from tests.kge_support import kge, write_learnable_graph
from tests.st.engine.ranks.launch import launch, on_loopback, started, status_of
from tests.st.engine.ranks.mishaps import ip, killed, on_both, two_hosts
from tests.support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "CPU", reason="the ranks train on CPUs")

# Five chunks, which no count of ranks divides, and a penalty that is large enough to show.
TRAIN = "train --dataset toy --hidden_dim 8 --batch_size 40 --neg_sample_size 8 -rc 0.001"
TRAIN += " --mode pynative --max_step 6 --log_interval 3 --batch_size_eval 50"
RESUMED = "--model ComplEx -adv --valid --eval_interval 4 --checkpoint_interval 2"
ON_TWO = {
    "ComplEx": "--model ComplEx -adv --valid --eval_interval 3 --test",
    "recipe": "--model DistMult --reciprocal --loss_genre CrossEntropy --neg_deg_sample --n3 0.01 "
    "--dropout 0.2 --optimizer LazyAdam --test --neg_sample_size_eval 20",
    "TransR": "--model TransR -rn 2 --test --no_eval_filter --neg_deg_sample_eval",
}
ON_THREE = {
    "graph": "--model TransE --mode graph --optimizer Adagrad --test",
    "idle": "--model DistMult --batch_size 16 --valid --eval_interval 1 --early_stop 1",
}
REFUSED = {
    "other flag": ("", "--lr 0.5", "--lr is None on rank 0 and 0.5 on rank 1"),
    "other data": ("", "--data_path other", "every machine needs the same data files"),
    "no data": ("--dataset toy", "--data_path nowhere", "nowhere"),
    "resume on one": ("", "--resume", "--resume is False on rank 0 and True on rank 1"),
    "nothing to resume": ("--model SimplE --resume", "", "found no checkpoint"),
    "unwritable": ("--save_emb data/toy/test.txt/run", "", "cannot save in"),
    "workers": ("--num_proc 2", "", "--num_proc does not work under msrun"),
    "all negatives": ("--neg_sample_size -1", "", "one rank would need all entities"),
    "diverging": ("--model DistMult --optimizer SGD --lr 1e30", "", "lower --lr"),
}


def make_machines(folder, count):
    for machine in range(count):
        for data in ("data", "other"):
            write_learnable_graph(folder / f"machine{machine}" / data / "toy")
        test = folder / f"machine{machine}/other/toy/test.txt"
        test.write_text("".join(test.read_text().splitlines(True)[1:]))
    return folder


def case(machines, words, **more):
    arguments = {"folder": str(machines), "words": f"{TRAIN} {words}", **more}
    return "tests.st.kge.on_ranks:command", arguments


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    return make_machines(tmp_path_factory.mktemp("machines"), 3)


@pytest.fixture(scope="module")
def two(tmp_path_factory, machines):
    cases = {name: case(machines, f"{x} --save_emb {name}") for name, x in ON_TWO.items()}
    cases |= {name: case(machines, x, words_of_the_last=y) for name, (x, y, _) in REFUSED.items()}
    cases["resumed"] = case(machines, f"{RESUMED} --max_step 4 --save_emb resumed")
    full = "--model DistMult --max_step 2 --save_emb"
    cases["full for a checkpoint"] = case(
        machines, f"{full} full1 --checkpoint_interval 1", full_disk_at=3
    )
    cases["full at the end"] = case(machines, f"{full} full2", full_disk_at=3)
    return launch(2, cases, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def three(tmp_path_factory, machines, two):
    cases = {name: case(machines, f"{x} --save_emb {name}") for name, x in ON_THREE.items()}
    cases["resumed"] = case(machines, f"{RESUMED} --max_step 8 --resume resumed")
    return launch(3, cases, tmp_path_factory.mktemp("three"))


def alone(words):
    write_learnable_graph(Path("data/toy"))
    status, output, errors = kge(f"{TRAIN} {words}")
    assert status == 0, errors
    return output


def assert_same_tables(found, expected, tolerance=2e-5):
    names = sorted(path.name for path in Path(expected).glob("*.npy"))
    assert names and names == sorted(path.name for path in Path(found).glob("*.npy"))
    for name in names:
        tables = (np.load(Path(folder) / name) for folder in (found, expected))
        np.testing.assert_allclose(*tables, tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("job", "name"), [*(("two", name) for name in ON_TWO), *(("three", name) for name in ON_THREE)]
)
def test_ranks_train_rank_and_save_as_one_process(job, name, machines, here, request):
    (status, output, errors), *others = request.getfixturevalue(job).results(name)
    assert status == 0, errors
    expected = alone(f"{(ON_TWO | ON_THREE)[name]} --save_emb {name}")
    number = re.compile(r"\d+\.\d+")
    assert number.sub("", output) == number.sub("", expected)
    figures = ([float(x) for x in number.findall(each)] for each in (output, expected))
    np.testing.assert_allclose(*figures, atol=2e-4)
    assert_same_tables(machines / "machine0" / name, name)
    assert ms_optim.kge.load(machines / "machine0" / name).entity_names
    assert all(each == (0, "", "") for each in others)
    assert not (machines / "machine1" / name).exists()
    assert ("work for only 2 of the 3 ranks" in errors) == (name == "idle")


def test_a_run_goes_on_from_any_number_of_ranks(three, machines, here):
    assert "Resuming at step 4" in three.results("resumed")[0][1]
    shutil.copytree(machines / "machine0/resumed", "resumed")
    assert "Resuming at step 8" in alone(f"{RESUMED} --max_step 12 --resume resumed")
    alone(f"{RESUMED} --max_step 12 --save_emb unbroken")
    assert_same_tables("resumed", "unbroken")
    assert_same_tables(*(f"{run}/toy_ComplEx_checkpoint" for run in ("resumed", "unbroken")))


@pytest.mark.parametrize("name", REFUSED)
def test_a_wrong_set_up_is_an_error_on_every_rank(two, name):
    for status, _, errors in two.results(name):
        assert status == 1
        assert REFUSED[name][2] in errors


def test_a_full_disk_costs_a_checkpoint_or_fails_on_every_rank(two):
    (status, output, errors), other = two.results("full for a checkpoint")
    assert (status, other[0]) == (0, 0)
    assert "could not write the checkpoint of step 1" in errors
    assert "Checkpoint of step 2" in output
    for status, _, errors in two.results("full at the end"):
        assert status == 1
        assert "No space left" in errors


def test_the_other_commands_refuse_msrun(monkeypatch):
    monkeypatch.setenv("MS_ROLE", "MS_WORKER")
    status, _, errors = kge("eval")
    assert status == 1
    assert "run it without msrun" in errors
    with pytest.raises(ValueError, match="python -m ms_optim kge train"):
        ms_optim.kge.train()


ENDLESS = "--model ComplEx --checkpoint_interval 1"


def launched(words):
    data = f"--data_path {Path('data').absolute()}"
    return f"python -m ms_optim kge {TRAIN} {ENDLESS} {data} {words}".split()


def last_checkpoint(logs):
    """Its step, by the log of rank 0, once there is one."""
    log, deadline = logs / "worker_0.log", time.time() + 300
    while True:
        text = log.read_text(errors="replace") if log.exists() else ""
        if steps := re.findall(r"Checkpoint of step (\d+) ", text):
            return int(steps[-1])
        assert time.time() < deadline, text
        time.sleep(0.2)


def assert_resumes(folder, saved):
    last = f"{ENDLESS} --max_step {saved + 2}"
    output = alone(f"{last} --resume {folder}")
    assert int(re.search(r"Resuming at step (\d+)", output)[1]) in (saved, saved + 1)
    alone(f"{last} --checkpoint_interval 9999 --save_emb unbroken")
    assert_same_tables(folder, "unbroken", 1e-4)


@pytest.mark.full
def test_a_kill_at_any_moment_loses_only_the_steps_since_the_last_checkpoint(here, tmp_path):
    write_learnable_graph(Path("data/toy"))
    with started(on_loopback(3), launched("--max_step 9999 --save_emb run"), tmp_path) as job:
        last_checkpoint(tmp_path)
        children = psutil.Process(job.pid).children()
        workers = [each for each in children if each.environ().get("MS_ROLE") == "MS_WORKER"]
        workers = [each for each in workers if "tail" not in each.name()]
        saves = killed(workers, tmp_path / "run", lambda: last_checkpoint(tmp_path), moments=15)
        assert status_of(job, tmp_path, 120) != 0
    for folder, saved in saves:
        assert_resumes(folder, saved)


@pytest.fixture
def hosts():
    yield from two_hosts()


@pytest.mark.slow
def test_a_cut_link_ends_the_job_on_both_hosts_and_they_resume(hosts, here, tmp_path):
    """Each host works in a folder of its own, and only the first has the run."""
    write_learnable_graph(Path("data/toy"))
    with on_both(hosts, launched("--max_step 9999"), tmp_path / "cut", 18731) as jobs:
        last_checkpoint(first := jobs[0][1])
        ip("-n", hosts[1], "link", "set", "wire", "down")
        start = time.time()
        for rank, (job, logs) in enumerate(jobs):
            assert status_of(job, logs, 180) != 0
            print(f"host {rank} had ended after {time.time() - start:.0f} s")
            text = (logs / f"worker_{rank}.log").read_text()
            assert f"rank {rank} has waited" in text or f"rank {rank} lost the other" in text
    ip("-n", hosts[1], "link", "set", "wire", "up")
    steps = f"--max_step {last_checkpoint(first) + 3}"
    again = launched(f"{steps} --resume --save_path {first / 'ckpts'}")
    with on_both(hosts, again, tmp_path / "resumed", 18732) as jobs:
        assert [status_of(job, logs, 300) for job, logs in jobs] == [0, 0]
    assert not list(tmp_path.glob("*/host1/ckpts"))
    alone(f"{ENDLESS} {steps} --save_emb unbroken")
    assert_same_tables(first / "ckpts/ComplEx_toy_0", "unbroken", 1e-4)
