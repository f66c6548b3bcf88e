"""A save is whole or absent, is of one run, and replaces only an earlier save.

These go through the command, with the workers' part stood in for: every element of a table that
is trained is the run's seed, and an evaluation records what it would rank.
"""

import errno
import hashlib
import itertools
import json
import os
import resource
import shutil
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ms_optim.cli.main import main
from ms_optim.kge.training import runs
from ms_optim.support import transaction
from tests.kge_support import contents, moments_of, write

ENTITIES, RELATIONS = "toy_DistMult_entity.npy", "toy_DistMult_relation.npy"
ROTATE = "--model RotatE -de -g 6"
OUT = Path("out")


@pytest.fixture
def kge(tmp_path, monkeypatch, capsys):
    def train(graph, recipe, timetable, evaluation, runtimes, by_relation, seed, keeper, ranks):
        kge.trainings += 1
        kge.meanwhile()
        shapes = recipe.model.table_shapes(graph.entity_count, graph.relation_count)
        tables = {name: np.full(shape, seed, np.float32) for name, shape in shapes.items()}
        keeper.finish(tables)
        return list(tables.values()), {}

    def evaluate(graph, model, files, evaluation, runtimes, seed):
        kge.meanwhile()
        values = {float(value) for file in files for value in file.open().flat}
        kge.ranked = model.name, model.gamma, seed, values

    def run(words):
        status = main(["kge", *words.split()])
        kge.errors = capsys.readouterr().err
        return status

    def saving(seed, flags="", into="--save_emb out"):
        common = "--dataset toy --model DistMult --hidden_dim 4"
        return run(f"train {common} --seed {seed} {into} {flags}")

    def ranking(flags="", folder=OUT):
        return None if run(f"eval --model_path {folder} {flags}") else kge.ranked

    kge = SimpleNamespace(train=saving, eval=ranking, trainings=0, meanwhile=lambda: None)
    monkeypatch.setattr(runs, "train", train)
    monkeypatch.setattr(runs, "evaluate", evaluate)
    monkeypatch.setenv("MS_OPTIM_KGE_URL", (tmp_path / "no mirror").as_uri())
    monkeypatch.chdir(tmp_path)
    write(Path("data"), {"other.txt": "b\tr\ta\n", "ids.txt": "0\t0\t1\n"})
    write(Path("data/toy"), {"train.txt": "a\tr\tb\n"})
    return kge


def whole(seed, model="DistMult", gamma=12):
    return model, gamma, seed, {seed}


def save_as_the_release(model, seed, gamma=12.0):
    """Version 0.1.0's files. Its config had no list of files, and only the latest model."""
    is_double = model == "RotatE"
    config = {"model_name": model, "dataset": "toy", "hidden_dim": 4, "gamma": gamma, "seed": seed}
    config |= {"double_ent": is_double, "double_rel": False, "format": "built_in"}
    config["numbering"] = hashlib.sha256(b"a\nb\n\nr").hexdigest()
    maps = {"toy_entities.tsv": "0\ta\n1\tb\n", "toy_relations.tsv": "0\tr\n"}
    write(OUT, {"config.json": json.dumps(config), **maps})
    np.save(OUT / f"toy_{model}_entity.npy", np.full((2, 4 + 4 * is_double), seed, np.float32))
    np.save(OUT / f"toy_{model}_relation.npy", np.full((1, 4), seed, np.float32))


def test_each_model_in_a_folder_keeps_its_settings(kge):
    assert kge.train(1, ROTATE) == kge.train(2) == kge.train(3) == 0
    assert kge.eval("--model RotatE -de --hidden_dim 4") == whole(1, "RotatE", 6)
    assert kge.eval("--model RotatE --dataset toy/") == whole(1, "RotatE", 6)
    assert kge.eval() == whole(3)
    config = json.loads((OUT / "config.json").read_text())
    assert [each["seed"] for each in (config, *config["other_models"])] == [3, 1]


def test_a_save_of_the_release_opens_and_can_be_joined_and_replaced(kge):
    save_as_the_release("RotatE", 1, gamma=6.0)
    before = contents(OUT)
    assert kge.eval() == whole(1, "RotatE", 6)
    assert contents(OUT) == before
    assert kge.train(2) == 0
    assert kge.eval("--model RotatE") == whole(1, "RotatE", 6)
    assert kge.train(3, ROTATE) == 0
    assert kge.eval() == whole(3, "RotatE", 6)


def test_a_gamma_that_the_release_lost_is_not_guessed(kge):
    save_as_the_release("RotatE", 0, gamma=6.0)
    save_as_the_release("DistMult", 2)
    flags = "--model RotatE -de --hidden_dim 4 --dataset toy"
    assert kge.eval(flags) is None
    assert "--gamma, which config.json does not record" in kge.errors
    assert kge.eval(f"{flags} -g 6") == whole(0, "RotatE", 6)
    (OUT / "config.json").unlink()
    assert kge.eval(flags) is None
    assert "--gamma, and there is no config.json" in kge.errors
    assert kge.eval(f"{flags} -g 6") == whole(0, "RotatE", 6)


def test_whether_a_model_has_inverse_relations_is_not_guessed(kge):
    assert kge.train(1, "--reciprocal") == kge.train(0) == 0
    assert kge.eval("--reciprocal") is None
    assert "was trained without --reciprocal" in kge.errors
    assert kge.train(0, "--reciprocal") == 0
    (OUT / "config.json").unlink()
    flags = "--model DistMult --hidden_dim 4 --dataset toy"
    assert kge.eval(flags) is None
    assert "Give --reciprocal if so" in kge.errors
    assert kge.eval(f"{flags} --reciprocal") == whole(0)


@pytest.mark.parametrize("text", ["[" * 200_000, '{"a":' * 200_000, "[]", '{"format": 1}'], ids=len)
def test_a_damaged_checkpoint_is_named_in_one_line(text, kge):
    OUT.mkdir()
    write(OUT / "toy_DistMult_checkpoint", {"checkpoint.json": text})
    assert kge.train(1, "--resume") == 1
    assert "checkpoint.json is damaged" in kge.errors
    assert kge.errors.count("\n") == 1


@pytest.mark.parametrize("header", [b"[" * 9000, b"-" * 9000 + b"1", b"{'descr': '"], ids=len)
def test_a_table_with_a_damaged_header_is_named(header, kge):
    kge.train(1)
    write(OUT, {ENTITIES: b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header})
    assert kge.eval() is None
    assert f"{ENTITIES} is damaged" in kge.errors


def test_a_kill_at_any_moment_leaves_the_old_save_or_the_new(kge):
    kge.train(1)
    names, seeds = sorted(contents(OUT)), []
    for remains in moments_of(lambda: kge.train(2), OUT):
        # Another program, which knows nothing of drafts, finds no mix either.
        assert len({np.load(path)[0, 0] for path in remains.glob("*.npy")}) <= 1
        twin = shutil.copytree(remains, f"{remains}-twin")
        ranked = kge.eval(folder=remains)
        assert ranked in (whole(1), whole(2)), kge.errors
        seeds.append(ranked[2])
        assert kge.train(3, into=f"--save_emb {twin}") == 0
        assert sorted(os.listdir(twin)) == names
    assert seeds == sorted(seeds) and set(seeds) == {1, 2}


def test_the_next_numbered_save_clears_a_killed_one(kge):
    Path("runs").mkdir()
    remains = moments_of(lambda: kge.train(1, into="--save_path runs"), Path("runs"))[0]
    assert os.listdir(remains / "DistMult_toy_0")
    assert kge.train(2, into=f"--save_path {remains}") == 0
    assert not os.listdir(remains / "DistMult_toy_0")
    assert kge.eval(folder=remains / "DistMult_toy_1") == whole(2)


def test_finishing_a_killed_save_spares_a_file_that_came_since(kge):
    kge.train(1)
    moments = moments_of(lambda: kge.train(2), OUT)
    remains = next(each for each in moments if not (each / "config.json").exists())
    write(remains, {"config.json": "mine"})
    assert kge.eval(folder=remains) is None
    assert "config.json is in the way" in kge.errors
    assert (remains / "config.json").read_text() == "mine"
    (remains / "config.json").unlink()
    assert kge.eval(folder=remains) == whole(1)


def test_a_rename_that_fails_harms_only_that_call(kge, monkeypatch):
    replace = Path.replace

    def failing(source, target):
        if next(countdown) == 0:
            raise OSError(errno.EIO, "a passing fault")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    for calls in range(11):  # Five files go, the draft is committed, and five come.
        countdown = itertools.count(1)
        assert kge.train(1) == 0
        countdown = itertools.count(-calls)
        assert kge.train(2) == 1
        assert len(contents(OUT)) == 5
        assert kge.eval() == whole(1 if calls <= 5 else 2)


def test_a_full_disk_leaves_the_earlier_save(kge):
    kge.train(1)
    before, limits = contents(OUT), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))  # Only the entities are larger.
    try:
        status = kge.train(2, "--hidden_dim 400")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, contents(OUT)) == (1, before)
    assert "cannot save in out" in kge.errors


def test_an_interrupt_between_renames_waits_for_the_rest(kge, monkeypatch):
    def interrupted(source, target):
        signal.raise_signal(signal.SIGINT)
        return replace(source, target)

    kge.train(1)
    replace, before = Path.replace, signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(Path, "replace", interrupted)
    try:
        assert kge.train(2) == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(contents(OUT)) == 5
    assert kge.eval() == whole(2)


def test_a_draft_in_use_is_waited_for_and_not_cleared(tmp_path):
    waiting, seen = threading.Event(), []

    def second_run():
        with transaction.exclusive(tmp_path, lambda text: waiting.set()):
            seen.append(contents(tmp_path))

    with transaction.exclusive(tmp_path, print), transaction.draft(tmp_path) as draft:
        (thread := threading.Thread(target=second_run)).start()
        assert waiting.wait(30)
        assert draft.exists()
        transaction.write_together(tmp_path, {"a": b"first"})
    thread.join()
    assert seen == [{"a": b"first"}]


def test_a_table_of_another_run_is_refused(kge):
    assert kge.train(1) == kge.train(2, into="--save_emb second") == 0
    shutil.copy(Path("second", ENTITIES), OUT)
    assert kge.eval() is None
    assert f"{ENTITIES} is not the table that was saved" in kge.errors
    config = json.loads((OUT / "config.json").read_text())
    del config["files"][ENTITIES]
    write(OUT, {"config.json": json.dumps(config)})
    assert kge.eval() == ("DistMult", 12, 1, {1, 2})


def test_a_save_while_an_evaluation_starts_is_noticed(kge):
    def save_again():
        kge.meanwhile = lambda: None
        kge.train(2)

    kge.train(1)
    kge.meanwhile = save_again
    assert kge.eval() is None
    assert "was saved again" in kge.errors


DGL_KE_CONFIG = json.dumps({"model_name": "DistMult", "dataset": "toy"})


@pytest.mark.parametrize("after_a_save", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("config.json", text) for text in ('{"theme": "dark"}', "not JSON", DGL_KE_CONFIG)),
        ("toy_entities.tsv", "my notes"),
        (RELATIONS, "my table"),
    ],
)
def test_a_file_of_the_users_is_refused_before_the_training(name, content, after_a_save, kge):
    if after_a_save:
        kge.train(1)
    write(OUT, {name: content})
    before = contents(OUT)
    assert (kge.train(2), kge.trainings) == (1, after_a_save)
    assert f"cannot save in out: {name} is not from" in kge.errors
    assert contents(OUT) == before


def test_other_files_and_links_are_left_alone(kge):
    write(OUT, {"entities.tsv": "mine"})
    write(OUT / ".saving-notes", {"a": "mine"})
    (OUT / "config.json").symlink_to("nowhere")
    assert kge.train(1) == 1
    (OUT / "config.json").unlink()
    assert kge.train(1) == 0
    assert (OUT / "entities.tsv").read_text() == (OUT / ".saving-notes/a").read_text() == "mine"


def test_an_input_file_is_never_replaced(kge):
    write(Path("data"), {"toy_relations.tsv": "a\tr\tb\n"})
    flags = "--format raw_udd_hrt --data_files toy_relations.tsv"
    assert kge.train(1, flags, into="--save_emb data") == 1
    assert Path("data/toy_relations.tsv").read_text() == "a\tr\tb\n"


def test_a_file_that_comes_during_the_training_costs_neither(kge):
    kge.meanwhile = lambda: write(OUT, {"config.json": "mine"})
    assert kge.train(1) == 0
    assert "This run gets a folder of its own" in kge.errors
    assert kge.eval(folder=OUT / "DistMult_toy_0") == whole(1)
    assert (OUT / "config.json").read_text() == "mine"


def test_the_maps_in_a_folder_fit_all_of_its_tables(kge):
    renumbered = "--format raw_udd_hrt --data_files other.txt"
    kge.train(1, ROTATE)
    assert kge.train(2, renumbered) == 1
    assert "which the RotatE tables there need" in kge.errors
    assert kge.train(2, f"{ROTATE} {renumbered}") == 0
    assert (OUT / "toy_entities.tsv").read_text() == "0\tb\n1\ta\n"
    ids = "--format udd_hrt --data_files {0}entities.tsv {0}relations.tsv ids.txt"
    assert kge.train(3, ids.format("")) == 1
    assert "names an earlier run's ids" in kge.errors
    assert kge.train(3, ids.format("../out/toy_")) == 0
