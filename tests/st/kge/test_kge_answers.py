"""`predict`, `emb_sim` and their Python forms, against brute force."""

import dataclasses
import itertools
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ms_optim.kge
from ms_optim.kge import Embeddings
from ms_optim.kge.models.scores import MODELS
from ms_optim.kge.ranking import search
from ms_optim.kge.ranking.queries import PAIR_MODES, TRIPLE_MODES
from tests.kge_support import kge, random_tables, small_spec, triple_score, write

ENTITIES, RELATIONS = 13, 4
HEADS, SOME_RELATIONS, TAILS = [5, 0, 9], [3, 1, 2], [2, 12, 7]
ENTITY_NAMES = ["007", "1e3", "NaN", "New York", "# 1", "é", *(f"e{i}" for i in range(6, ENTITIES))]
RELATION_NAMES = [f"r{i}" for i in range(RELATIONS)]
SIMILARITIES = {
    "cosine": lambda x, y: x @ y / np.sqrt((x @ x) * (y @ y)),
    "dot": lambda x, y: x @ y,
    "l1": lambda x, y: -abs(x - y).sum(),
    "l2": lambda x, y: -np.linalg.norm(x - y),
    "ext_jaccard": lambda x, y: x @ y / (x @ x + y @ y - x @ y),
}
BATCHED_COLUMN = {"batch_head": 0, "batch_left": 0, "batch_rel": 1, "batch_tail": 2}


def brute_force(score, lists, k, exec_mode):
    across = exec_mode in ("triplet_wise", "pairwise")
    rows = [(*ids, score(*ids)) for ids in (zip if across else itertools.product)(*lists)]
    blocks = [rows]
    if (column := BATCHED_COLUMN.get(exec_mode)) is not None:
        blocks = [[row for row in rows if row[column] == item] for item in lists[column]]
    return [row for block in blocks for row in sorted(block, key=lambda row: -row[-1])[:k]]


def assert_rows(found, expected):
    assert [tuple(row[:-1]) for row in found] == [row[:-1] for row in expected]
    scores = ([float(row[-1]) for row in rows] for rows in (found, expected))
    np.testing.assert_allclose(*scores, rtol=1e-5, atol=1e-5)


def scorer(spec, tables, score_func="none"):
    def score(*triple):
        value = triple_score(spec, tables, *triple)
        if score_func == "logsigmoid":
            return -np.log(1 + np.exp(-value))
        return value - spec.gamma * spec.name.startswith(("Trans", "RotatE"))

    return score


def model_of(spec, entities=ENTITIES):
    tables = random_tables(spec, entities, RELATIONS)
    return Embeddings(spec, tables, None, None, None), tables


@pytest.mark.parametrize("name", [name for name in MODELS if name != "TransE"])
def test_each_model_on_each_side(name, mode):
    spec = small_spec(name)
    model, tables = model_of(spec)
    expected = brute_force(scorer(spec, tables), [[5], SOME_RELATIONS, range(ENTITIES)], 4, "all")
    assert_rows(model.top_k(5, SOME_RELATIONS, k=4), expected)
    score = scorer(spec, tables, "logsigmoid")
    expected = brute_force(score, [range(ENTITIES), SOME_RELATIONS, [7]], 4, "all")
    assert_rows(model.top_k(None, SOME_RELATIONS, 7, k=4, score_func="logsigmoid"), expected)
    expected = [scorer(spec, tables)(h, 2, t) for h, t in zip(HEADS, TAILS)]
    np.testing.assert_allclose(model.score(HEADS, 2, TAILS), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("k", [2, 500])
@pytest.mark.parametrize("exec_mode", TRIPLE_MODES)
def test_each_way_to_combine_lists_in_small_blocks(exec_mode, k, monkeypatch):
    monkeypatch.setattr(search, "_ELEMENTS_PER_BLOCK", 30)
    spec = small_spec("ComplEx")
    model, tables = model_of(spec)
    lists = [5, 0, 9], [3, 1], [2, 12, 7, 6, 10, 11, 0]
    if exec_mode == "triplet_wise":
        lists = [5, 0, 9, 1, 3, 8, 4], [3, 1, 2, 0, 0, 1, 3], lists[2]
    expected = brute_force(scorer(spec, tables), lists, k, exec_mode)
    assert_rows(model.top_k(*lists, k, exec_mode=exec_mode), expected)


def test_inverse_relations_answer_for_heads():
    spec = small_spec("TransR", reciprocal=True)
    model, tables = model_of(spec)
    forward, inverse = scorer(spec, tables[:3]), scorer(spec, [tables[0], *tables[3:]])
    everyone = range(ENTITIES)
    assert_rows(model.top_k(5, 1, k=3), brute_force(forward, [[5], [1], everyone], 3, "all"))
    expected = brute_force(lambda h, r, t: inverse(t, r, h), [everyone, [1], [5]], 3, "all")
    assert_rows(model.top_k(None, 1, 5, k=3), expected)


def test_equal_scores_keep_their_order_and_nan_comes_last(monkeypatch):
    monkeypatch.setattr(search, "_ELEMENTS_PER_BLOCK", 30)
    model, _ = model_of(small_spec("DistMult"))
    model.entities[1:] = 1
    model.entities[0] = np.nan
    assert [row.tail for row in model.top_k(1, 0, k=3)] == [1, 2, 3]
    assert [row.tail for row in model.top_k(1, 0, k=99)] == [*range(1, ENTITIES), 0]


@pytest.mark.parametrize("sim_func", SIMILARITIES)
def test_each_similarity(sim_func, mode):
    model, (entities, _) = model_of(small_spec("DistMult"))

    def similarity(left, right):
        return SIMILARITIES[sim_func](entities[left], entities[right])

    for exec_mode in PAIR_MODES:
        found = model.most_similar(HEADS, TAILS, 2, exec_mode=exec_mode, sim_func=sim_func)
        assert_rows(found, brute_force(similarity, [HEADS, TAILS], 2, exec_mode))


@pytest.mark.long
def test_memory_does_not_grow_with_the_candidates(monkeypatch):
    monkeypatch.setattr(search, "_ELEMENTS_PER_BLOCK", 1 << 17)
    peaks = []
    for entities in (200, 200, 800):  # The first only warms up; the last has 16 times the triples.
        model, _ = model_of(small_spec("DistMult"), entities)
        tracemalloc.start()
        model.top_k()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"heads": ENTITIES}, ValueError, "entity ids go from 0 to 12, got 13"),
        ({"relations": -1}, ValueError, "relation ids go from 0 to 3, got -1"),
        ({"heads": "a"}, ValueError, "no entity 'a': these tables have ids only"),
        ({"heads": [1.0]}, TypeError, "a name or an integer id, got 1.0"),
        ({"heads": b"a"}, TypeError, "must be a str"),
        ({"heads": []}, ValueError, "at least one entity"),
        ({"k": 0}, ValueError, "k must be"),
        ({"exec_mode": "triplet_wise"}, ValueError, "equally long, got lengths 13, 4, 13"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        model_of(small_spec("DistMult"))[0].top_k(**arguments)


def lines(items):
    return "\n".join(map(str, items))  # The last has no line end.


def save_as_the_release(name):
    """Also writes the lists, by id and by name."""
    spec = small_spec(name)
    tables = random_tables(spec, ENTITIES, RELATIONS)
    config = {**dataclasses.asdict(spec), "model_name": name, "dataset": "toy", "numbering": "0"}
    del config["name"], config["reciprocal"]
    maps = {"toy_entities.tsv": ENTITY_NAMES, "toy_relations.tsv": RELATION_NAMES}
    maps = {file: lines(f"{i}\t{x}" for i, x in enumerate(names)) for file, names in maps.items()}
    write(Path("run"), {"config.json": json.dumps(config), **maps})
    for ending, table in zip(("_entity", "_relation", "projection"), tables):
        np.save(f"run/toy_{name}{ending}.npy", table)
    for file, ids in {"h": HEADS, "r": SOME_RELATIONS, "t": TAILS}.items():
        names = RELATION_NAMES if file == "r" else ENTITY_NAMES
        write(Path(), {file: lines(ids), f"{file}.names": lines(names[i] for i in ids)})
    return spec, tables


def results(words, header):
    status, _, errors = kge(words)
    assert status == 0, errors
    first, *rows = (line.split("\t") for line in Path("result.tsv").read_text().splitlines())
    assert first == header.split()
    return rows


def shown(rows, *names):
    return [(*(str(each[i]) for each, i in zip(names, row)), row[-1]) for row in rows]


@pytest.mark.parametrize(
    ("name", "layout", "exec_mode"),
    [
        ("TransR", "h_r_t", "triplet_wise"),
        ("RotatE", "h_r_*", "batch_head"),
        ("TransE_l1", "h_*_t", "all"),
        ("TransE", "*_r_t", "batch_tail"),
        ("ComplEx", "h_*_*", "all"),
        ("ComplEx", "*_r_*", "batch_rel"),
        ("RESCAL", "*_*_t", "all"),
    ],
)
def test_predict_on_a_save_of_the_release(name, layout, exec_mode, here):
    spec, tables = save_as_the_release(name)
    letters, ids = layout.split("_"), (range(ENTITIES), range(RELATIONS), range(ENTITIES))
    given = zip(letters, ids, (HEADS, SOME_RELATIONS, TAILS))
    lists = [every if letter == "*" else some for letter, every, some in given]
    files = [letter for letter in letters if letter != "*"]
    words = f"predict --model_path run --format {layout} --topK 5 --exec_mode {exec_mode}"

    found = results(f"{words} --data_files {' '.join(files)}", "head rel tail score")
    assert_rows(found, shown(brute_force(scorer(spec, tables), lists, 5, exec_mode), *ids))

    words += " --raw_data --score_func logsigmoid --data_files "
    found = results(words + " ".join(f"{x}.names" for x in files), "head rel tail score")
    expected = brute_force(scorer(spec, tables, "logsigmoid"), lists, 5, exec_mode)
    assert_rows(found, shown(expected, ENTITY_NAMES, RELATION_NAMES, ENTITY_NAMES))


def test_emb_sim_and_load_on_a_save_of_the_release(here):
    _, (entities, _) = save_as_the_release("DistMult")
    everyone, header = range(ENTITIES), "left right score"
    words = "emb_sim --emb_file run/toy_DistMult_entity.npy --topK 3"

    def expected(lists, exec_mode, sim_func, names):
        def similarity(left, right):
            return SIMILARITIES[sim_func](entities[left], entities[right])

        return shown(brute_force(similarity, lists, 3, exec_mode), names, names)

    by_name = expected([HEADS, everyone], "batch_left", "cosine", ENTITY_NAMES)
    flags = "--format l_* --data_files h.names --raw_data --exec_mode batch_left"
    assert_rows(results(f"{words} {flags}", header), by_name)
    model, names = ms_optim.kge.load("run"), [ENTITY_NAMES[i] for i in HEADS]
    assert_rows(model.most_similar(names, k=3, exec_mode="batch_left"), by_name)

    found = results(f"{words} --format * --sim_func dot", header)
    assert_rows(found, expected([everyone, everyone], "all", "dot", everyone))

    others = [f"other {i}" for i in everyone]
    write(Path(), {"map": lines(f"{i}\t{x}" for i, x in enumerate(others)), "one": "other 4"})
    flags = "--format *_r --data_files one --raw_data --mfile map --sim_func l1"
    assert_rows(results(f"{words} {flags}", header), expected([everyone, [4]], "all", "l1", others))


def test_bcast_is_an_older_spelling(here):
    save_as_the_release("DistMult")
    words, header = "predict --model_path run --data_files h r t", "head rel tail score"
    found = results(f"{words} --bcast rel", header)
    assert found == results(f"{words} --exec_mode batch_rel", header)
    assert len(found) == 27


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data_files h r", "--format h_r_t needs 3 --data_files, got 2"),
        ("--data_files h t t", "t, line 2: relation id '12' is not an integer from 0 to 3"),
        ("--data_files h.names r t", "For names, add --raw_data"),
        ("--data_files h r t --raw_data", "h, line 1: entity '5' is not in"),
        ("--data_files h r t --entity_mfile h", "only with --raw_data"),
        ("--data_files h r t --raw_data --rel_mfile run/toy_entities.tsv", "has 13 names"),
        ("--data_files h r t --output h", "one of the inputs"),
        ("--data_files h r t --output run/config.json", "or a part of their save"),
        ("--data_files h r t --output nowhere/x", "there is no folder nowhere"),
        ("--data_files h r t --model_path .", "one run's folder, such as run"),
        ("--format h_*_t --data_files h t --exec_mode triplet_wise", "equally long"),
    ],
)
def test_a_bad_query_spares_the_earlier_results(flags, message, here):
    save_as_the_release("DistMult")
    write(Path(), {"result.tsv": "earlier"})
    status, _, errors = kge(f"predict --model_path run {flags}")
    assert status == 1
    assert message in errors
    assert Path("result.tsv").read_text() == "earlier"
