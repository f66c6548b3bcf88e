"""Saved tables answer under the names that were trained, whoever saved them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ms_optim.kge
from tests.kge_support import kge, write

pytestmark = pytest.mark.usefixtures("here")

TRAIN = "train --model DistMult --dataset toy --hidden_dim 4 --max_step 0 --data_path ."
BEST_TAIL = "predict --format h_r_* --topK 1 --data_files h r --model_path"
MAPS = "--raw_data --entity_mfile entities.tsv --rel_mfile relations.tsv"
DGL_KE = {"dataset": "toy", "gamma": 5.0, "double_ent": False, "double_rel": False}


def succeeds(words):
    status, _, errors = kge(words)
    assert status == 0, errors


def refusal(words):
    status, _, errors = kge(words)
    assert status == 1
    return errors


def results(words):
    succeeds(words)
    with open("result.tsv", newline="") as file:
        return list(csv.reader(file, delimiter="\t"))[1:]


def save_as_dgl_ke(**keys):
    write(Path("run"), {"config.json": json.dumps(DGL_KE | keys)} if keys else {})
    np.save("run/toy_TransE_l2_entity.npy", [[0, 0], [3, 4], [6, 8]])
    np.save("run/toy_TransE_l2_relation.npy", [[3, 4]])


def test_the_config_of_dgl_kes_releases():
    save_as_dgl_ke(model="TransE_l2", emb_size=2)
    write(Path(), {"h": "0", "r": "0"})
    [(*triple, score)] = results(f"{BEST_TAIL} run --score_func logsigmoid")
    assert (triple, float(score)) == (["0", "0", "1"], pytest.approx(-0.006715, abs=1e-6))


def test_maps_with_the_name_first():
    save_as_dgl_ke(model_name="TransE_l2", hidden_dim=2)
    maps = {"entities.tsv": "ant\t0\nbee\t1\ncat\t2\n", "relations.tsv": "likes\t0\n"}
    write(Path(), {"h": "ant", "r": "likes", **maps})
    assert results(f"{BEST_TAIL} run {MAPS}")[0][:3] == ["ant", "likes", "bee"]


def test_python_guesses_no_gamma():
    save_as_dgl_ke()
    flags = {"model_name": "TransE_l2", "dataset": "toy", "hidden_dim": 2}
    model = ms_optim.kge.load("run", **flags)
    assert model.score(0, 0, 2).tolist() == [-5]
    with pytest.raises(ValueError, match="logsigmoid depends on --gamma"):
        model.score(0, 0, 2, score_func="logsigmoid")
    score = ms_optim.kge.load("run", gamma=5, **flags).score(0, 0, 2, score_func="logsigmoid")
    np.testing.assert_allclose(score, np.log(0.5), rtol=1e-6)


def test_a_map_from_another_run_is_refused():
    lines = ["ant\tlikes\tbee\n", "cat\teats\tant\n"]
    for folder, text in (("first", lines), ("second", lines[::-1])):
        write(Path(), {"triples": "".join(text), "h": "ant", "r": "likes"})
        succeeds(f"{TRAIN} --format raw_udd_hrt --data_files triples --save_emb {folder}")
    assert results(f"{BEST_TAIL} first {MAPS}") == results(f"{BEST_TAIL} first --raw_data")

    conflict = "entities.tsv gives 'ant' the id 0, which was 1"
    assert conflict in refusal(f"{BEST_TAIL} second {MAPS}")
    similar = "emb_sim --emb_file second/toy_DistMult_entity.npy --format * --raw_data"
    assert conflict in refusal(f"{similar} --mfile entities.tsv")
    with pytest.raises(ValueError, match=conflict):
        ms_optim.kge.load("second", entity_mfile="entities.tsv")

    foreign = "entities.tsv does not have the names that were saved"
    shutil.copy("entities.tsv", "second/toy_entities.tsv")
    assert foreign in refusal(f"{BEST_TAIL} second --raw_data")
    Path("second/toy_entities.tsv").unlink()
    assert foreign in refusal(f"{BEST_TAIL} second {MAPS}")


def test_a_saved_map_may_get_other_line_ends():
    write(Path(), {"triples": "ant likes bee"})
    succeeds(f"{TRAIN} --format raw_udd_hrt --data_files triples --save_emb run")
    write(Path("run"), {"toy_entities.tsv": "0\tant\r\n1\tbee\r\n"})
    assert ms_optim.kge.load("run").entity_names == ["ant", "bee"]


def save_with_names(names):
    listed = "".join(f"{name}\t{index}\n" for index, name in enumerate(names))
    files = {"entity2id.txt": f"{len(names)}\n{listed}", "relation2id.txt": "1\nr\t0\n"}
    write(Path("toy"), {**files, "train2id.txt": "1\n0 1 0\n"})
    succeeds(f"{TRAIN} --format openke --save_emb run")


def test_a_save_opens_with_exactly_the_names_that_were_trained():
    names = ["caf\xe9", "cafe\u0301", "a b", "a\xa0b", "a b\u200b", '"a b"', "a\tb", "Zoe\u0308"]
    save_with_names(names)
    model = ms_optim.kge.load("run")
    assert model.entity_names == names
    expected = (model.entities[1] * model.relations[0] * model.entities).sum(1)
    np.testing.assert_allclose(model.score(names[1], "r", names), expected, rtol=1e-5)
    write(Path(), {"h": "\n".join([*names[:6], "Zo\xeb"]), "r": "r"})
    rows = results(f"{BEST_TAIL} run --raw_data --exec_mode batch_head")
    assert [row[0] for row in rows] == [*names[:6], names[-1]]


def test_ntriples_that_differ_only_in_unicode_form():
    subjects = ["urn:caf\xe9", "urn:cafe\u0301"]
    write(Path(), {"a.nt": "".join(f"<{name}> <urn:r> <urn:b> .\n" for name in subjects)})
    succeeds(f"{TRAIN} --format ntriples --data_files a.nt --save_emb run")
    assert ms_optim.kge.load("run").entity_names == [subjects[0], "urn:b", subjects[1]]


def test_no_name_becomes_a_formula():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "'=1"]
    texts = ["a,=1+1", "b; =1", '"=1"', "x-ray"]
    save_with_names(formulas + texts)
    words = "emb_sim --emb_file run/toy_DistMult_entity.npy --format * --raw_data --sim_func l1"
    rows = results(f"{words} --exec_mode batch_left --topK 2")
    assert [row[0] for row in rows[::2]] == [f"'{name}" for name in formulas] + texts
    assert all(float(row[2]) < 0 for row in rows[1::2])
    assert '"a,=1+1"\t"a,=1+1"' in Path("result.tsv").read_text()
    assert ms_optim.kge.load("run").entity_names == formulas + texts
