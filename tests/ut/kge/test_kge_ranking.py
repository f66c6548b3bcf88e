import numpy as np
import pytest

from ms_optim.kge.models.scores import MODELS
from ms_optim.kge.ranking import ranks as ranking
from ms_optim.kge.ranking.ranks import Questions, Ranker, summarize
from tests.kge_support import random_tables, small_spec, triple_score

ENTITIES = 23
FACTS = np.random.default_rng(0).integers((ENTITIES, 3, ENTITIES), size=(200, 3))
ASKED = FACTS[:11]
DISTMULT = small_spec("DistMult")


def plain_ranks(spec, tables, facts):
    known, ranks = set(map(tuple, facts)), []
    for h, r, t in ASKED:
        true = triple_score(spec, tables, h, r, t)
        for side in ([(h, r, e) for e in range(ENTITIES)], [(e, r, t) for e in range(ENTITIES)]):
            rivals = set(side) - known - {(h, r, t)}
            ranks.append(1 + sum(not triple_score(spec, tables, *each) < true for each in rivals))
    return np.reshape(ranks, (-1, 2))


def ranks(tables, *arguments, spec=DISTMULT, **options):
    return Ranker(spec.build(), tables, 4, **options).ranks(Questions(ASKED, *arguments))


@pytest.mark.parametrize("name", [name for name in MODELS if name != "TransE"])
def test_filtered_ranks_match_a_plain_count(name):
    spec = small_spec(name)
    tables = random_tables(spec, ENTITIES, 3)
    np.testing.assert_array_equal(ranks(tables, FACTS, spec=spec), plain_ranks(spec, tables, FACTS))


@pytest.mark.parametrize("resident", [False, True])
def test_unfiltered_ranks_in_several_blocks_and_groups(resident, mode, monkeypatch):
    monkeypatch.setattr(ranking, "_ELEMENTS_PER_BLOCK", 6 * 5)
    monkeypatch.setattr(ranking, "_SCORES_HELD", 8 * ENTITIES)
    tables = random_tables(DISTMULT, ENTITIES, 3)
    expected = plain_ranks(DISTMULT, tables, [])
    np.testing.assert_array_equal(ranks(tables, None, resident=resident), expected)


@pytest.mark.parametrize("value", [0.0, 1.0, np.nan, np.inf])
def test_ties_and_nan_rank_last(value):
    tables = [np.full_like(table, value) for table in random_tables(DISTMULT, ENTITIES, 3)]
    assert (ranks(tables, None) == ENTITIES).all()


def test_a_nan_candidate_counts_against_the_answer():
    tables = random_tables(DISTMULT, ENTITIES, 3)
    tables[0][ASKED[0, 2]] = np.nan
    found = ranks(tables, None)
    np.testing.assert_array_equal(found, plain_ranks(DISTMULT, tables, []))
    assert found.min() > 1


def test_huge_scores_do_not_tie():
    tables = random_tables(DISTMULT, ENTITIES, 3)
    scaled = [table * 1024 for table in tables]
    np.testing.assert_array_equal(ranks(scaled, FACTS), ranks(tables, FACTS))


@pytest.mark.parametrize("facts", [FACTS, None], ids=["filtered", "raw"])
def test_a_sample_that_lacks_one_entity_gains_at_most_one_place(facts):
    tables = random_tables(DISTMULT, ENTITIES, 3)
    gain = ranks(tables, facts) - ranks(tables, facts, ENTITIES - 1)
    assert set(gain.ravel()) == {0, 1}
    assert ranks(tables, facts, 3).max() == 4


def test_inverse_relations_rank_the_heads():
    spec = small_spec("RESCAL", reciprocal=True)
    tables = entities, forward, inverse = random_tables(spec, ENTITIES, 3)
    transposed = inverse.reshape(3, 6, 6).transpose(0, 2, 1).reshape(3, -1)
    for side, (found, matrices) in enumerate(
        zip(ranks(tables, FACTS, spec=spec).T, (forward, transposed))
    ):
        np.testing.assert_array_equal(
            found, plain_ranks(spec, [entities, matrices], FACTS)[:, side]
        )


@pytest.mark.parametrize("sample_size", [None, 5])
def test_by_degree_adds_the_other_answers_of_a_batch(sample_size):
    tables = random_tables(DISTMULT, ENTITIES, 3)
    added = ranks(tables, None, sample_size, 0, True) - ranks(tables, None, sample_size, 0)
    for index, (h, r, t) in enumerate(ASKED):
        mates, true = ASKED[index // 4 * 4 :][:4], triple_score(DISTMULT, tables, h, r, t)
        tails = [triple_score(DISTMULT, tables, h, r, e) for e in mates[:, 2] if e != t]
        heads = [triple_score(DISTMULT, tables, e, r, t) for e in mates[:, 0] if e != h]
        assert added[index].tolist() == [sum(x >= true for x in side) for side in (tails, heads)]
    assert added.any()


def test_no_questions_give_no_ranks():
    ranker = Ranker(DISTMULT.build(), random_tables(DISTMULT, ENTITIES, 3), 4)
    assert ranker.ranks(Questions(ASKED[:0], FACTS)).shape == (0, 2)


def test_figures():
    assert summarize(np.array([[1, 2], [10, 20]])) == pytest.approx(
        {"MRR": 0.4125, "MR": 8.25, "HITS@1": 0.25, "HITS@3": 0.5, "HITS@10": 0.75}
    )
