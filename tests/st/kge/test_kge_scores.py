"""Each score function against its plain formula. ci/kge_test.sh picks a mode with -k."""

import mindspore as ms
import numpy as np
import pytest

from ms_optim.kge.models.objective import BatchScores
from ms_optim.kge.models.scores import MODELS, ModelSpec
from tests.kge_support import random_tables, small_spec, triple_score

CHUNKS, POSITIVES, NEGATIVES = 2, 3, 4


@pytest.mark.parametrize("side", ["tails", "heads"])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "TransE"])
def test_positives_and_negatives_score_as_the_formula(name, side, mode):
    spec, generator = small_spec(name), np.random.default_rng(1)
    tables = entities, *by_relation = random_tables(spec, 20, 5)
    heads, relations, tails = generator.integers((20, 5, 20), size=(CHUNKS * POSITIVES, 3)).T
    negatives = generator.integers(20, size=(CHUNKS, NEGATIVES))
    ends = (tails, heads) if side == "heads" else (heads, tails)
    inputs = [*(each.astype(np.int32) for each in ends), entities, entities[negatives]]
    inputs += [table[relations] for table in by_relation]

    positive, negative = BatchScores(spec.build(), side == "heads")(*map(ms.Tensor, inputs))

    triples = list(zip(heads, relations, tails))
    expected = [triple_score(spec, tables, *triple) for triple in triples]
    np.testing.assert_allclose(positive.asnumpy(), expected, rtol=1e-5, atol=1e-5)
    expected = [
        triple_score(spec, tables, *((other, r, t) if side == "heads" else (h, r, other)))
        for index, (h, r, t) in enumerate(triples)
        for other in negatives[index // POSITIVES]
    ]
    assert negative.shape == (CHUNKS, POSITIVES, NEGATIVES)
    np.testing.assert_allclose(negative.asnumpy().ravel(), expected, rtol=1e-5, atol=1e-5)


def test_plain_transe_is_the_l2_form():
    assert MODELS["TransE"] is MODELS["TransE_l2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("RotatE", 8, 1.0), "RotatE needs -de"),
        (("RotatE", 8, 1.0, True, True), "no -dr"),
        (("DistMult", 8, 1.0, True), "give -de with -dr"),
        (("ComplEx", 7, 1.0), "even --hidden_dim, got 7"),
    ],
)
def test_widths_that_do_not_fit_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ModelSpec(*arguments)
