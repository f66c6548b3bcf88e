"""Each loss against its formula in NumPy, whose gradients are central differences.

SGD at rate 1 trains, so that a step takes exactly the gradient from each table.
"""

import itertools

import numpy as np
import pytest

from ms_optim.kge import plans
from ms_optim.kge.data.sampling import batches
from ms_optim.kge.flag_kinds import from_keywords
from ms_optim.kge.flags import add_training_flags
from ms_optim.kge.training.placement import initial_tables
from ms_optim.kge.training.trainer import Share, Trainer
from tests.kge_support import plain_score

ENTITIES, RELATIONS = 7, 2
TRIPLES = np.random.default_rng(0).integers((ENTITIES, RELATIONS, ENTITIES), size=(20, 3))
IMPORTANCE = np.random.default_rng(1).uniform(0.2, 3, len(TRIPLES)).astype(np.float32)
COMMON = {"hidden_dim": 4, "gamma": 2, "batch_size": 4, "neg_sample_size": 3, "neg_chunk_size": 2}
COMMON |= {"optimizer": "SGD", "lr": 1, "regularization_coef": 0.01}
ALL = {"neg_sample_size": -1, "neg_chunk_size": -1}
ADVERSARIAL = {"neg_adversarial_sampling": True, "adversarial_temperature": 0.7}
WEIGHTED, DEGREE = {"has_edge_importance": True}, {"neg_deg_sample": True}
TUNED = {"loss_genre": "CrossEntropy", "reciprocal": True, "n3": 0.1}
LOSSES = {
    "logistic": {"loss_genre": "Logistic", **WEIGHTED},
    "bce": {"loss_genre": "BCE", **ADVERSARIAL, **ALL},
    "hinge": {"loss_genre": "Hinge", "margin": 0.3, **ADVERSARIAL, **WEIGHTED},
    "hinge_pairs": {"loss_genre": "Hinge", "margin": 0.3, "pairwise": True, **DEGREE},
    "logistic_pairs": {"loss_genre": "Logistic", "pairwise": True, **WEIGHTED},
    "degree": {**DEGREE, **ADVERSARIAL},
    "entropy_of_all": {**TUNED, **ALL, "dropout": 0.25},
    "entropy_of_some": {"loss_genre": "CrossEntropy", "n3": 0.1, **WEIGHTED},
    "entropy_by_degree": {**TUNED, **DEGREE},
}


def plain_scores(flags, tables, batch):
    """Of the positives, and of each one's negatives; also which of those are its answer."""
    spec, entities = plans.model(flags), tables["entity"]
    inverse = "inverse_" * (flags.reciprocal and batch.corrupts_heads)
    anchors, answers = batch.entities[batch.anchors], batch.entities[batch.answers]
    own = answers.reshape(len(batch.negatives), -1)
    candidates = np.hstack([own, batch.negatives]) if flags.neg_deg_sample else batch.negatives
    candidates = candidates.repeat(own.shape[1], axis=0)

    def score(index, other):
        # Dropout is tested with models whose score is linear in the candidate.
        ends = entities[anchors[index]], entities[other] * batch_kept[index]
        h, t = ends[::-1] if batch.corrupts_heads and not inverse else ends
        r, *matrix = (
            tables[inverse + name][batch.relations[index]]
            for name in ("relation", "projection")
            if name in tables
        )
        return plain_score(spec, h, r, t, *matrix)

    batch_kept = np.ones(len(anchors)) if batch.kept is None else batch.kept
    p = np.array([score(index, answer) for index, answer in enumerate(answers)])
    n = np.array([[score(index, other) for other in row] for index, row in enumerate(candidates)])
    if flags.neg_deg_sample:
        n[np.arange(len(p)), np.arange(len(p)) % own.shape[1]] *= 0
    return p, n, candidates == answers[:, None]


def plain_loss(flags, tables, batch, negative_weights):
    p, n, is_answer = plain_scores(flags, tables, batch)

    def cost(signed):
        if flags.loss_genre == "Hinge":
            return np.maximum(0, flags.margin - signed)
        return np.log(1 + np.exp(-signed))

    if flags.loss_genre == "CrossEntropy":
        rivals = (np.exp(n) * ~is_answer).sum(1) * ENTITIES / batch.negatives.shape[1]
        costs = -np.log(np.exp(p) / (np.exp(p) + rivals))
    elif flags.pairwise:
        costs = cost(p[:, None] - n).mean(1)
    else:
        costs = (cost(p) + (negative_weights * cost(-n)).sum(1)) / 2
    loss = (costs * (batch.importance if flags.has_edge_importance else 1)).mean()

    entities = tables["entity"]
    relations = tables["inverse_" * (flags.reciprocal and batch.corrupts_heads) + "relation"]
    for rows in (entities[batch.entities], entities[batch.negatives], relations[batch.relations]):
        loss += flags.regularization_coef * (abs(rows) ** 3).sum()
    ends = (entities[batch.entities[each]] for each in (batch.anchors, batch.answers))
    for rows in (*ends, relations[batch.relations]):
        numbers = rows[:, :2] + 1j * rows[:, 2:] if flags.model_name == "ComplEx" else rows
        loss += flags.n3 * (abs(numbers) ** 3).sum(1).mean()
    return loss


def differences(function, table, step=1e-6):
    slopes = np.empty_like(table)
    for index, value in np.ndenumerate(table.copy()):
        table[index] = value + step
        above = function()
        table[index] = value - step
        slopes[index] = (above - function()) / (2 * step)
        table[index] = value
    return slopes


def assert_step_follows_the_formula(flags, trainer, tables, batch):
    before = {name: table.weights.astype(np.float64) for name, table in tables.items()}
    temperature = flags.adversarial_temperature * flags.neg_adversarial_sampling
    n = plain_scores(flags, before, batch)[1]
    weights = np.exp(temperature * n) / np.exp(temperature * n).sum(1, keepdims=True)

    def loss():
        return plain_loss(flags, before, batch, weights)

    assert trainer.loss(batch) == pytest.approx(loss(), rel=1e-5)
    trainer.step(batch)
    for name, table in tables.items():
        expected = differences(loss, before[name])
        np.testing.assert_allclose(before[name] - table.weights, expected, rtol=1e-4, atol=5e-6)
    return n


def assert_both_sides_follow_the_formula(**keywords):
    """Gives the negatives' scores."""
    flags = from_keywords(add_training_flags, {**COMMON, **keywords})
    recipe, generator = plans.for_graph(plans.recipe(flags), ENTITIES), np.random.default_rng(2)
    tables = initial_tables(recipe.model, ENTITIES, RELATIONS, 1, generator, recipe.optimizer)
    trainer = Trainer(recipe, tables, Share(TRIPLES))
    importance = IMPORTANCE if flags.has_edge_importance else None
    both = itertools.islice(batches(TRIPLES, ENTITIES, recipe.batch, generator, importance), 2)
    return np.array([assert_step_follows_the_formula(flags, trainer, tables, x) for x in both])


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("name", ["DistMult", "ComplEx"])
def test_the_kernel(name, loss):
    assert_both_sides_follow_the_formula(model_name=name, **LOSSES[loss])


@pytest.mark.parametrize("loss", LOSSES)
def test_the_ops(loss, mode, monkeypatch):
    monkeypatch.setenv("MS_OPTIM_BACKEND", "primitive")
    assert_both_sides_follow_the_formula(model_name="ComplEx", **LOSSES[loss])


@pytest.mark.parametrize("name", ["TransE_l1", "TransE_l2", "TransR", "RESCAL", "RotatE", "SimplE"])
def test_the_other_models(name):
    flags = {"double_ent": name in ("RotatE", "TransR"), **LOSSES["entropy_by_degree"]}
    assert_both_sides_follow_the_formula(model_name=name, **flags)


def test_simple_has_no_slope_where_it_is_clipped(mode):
    flags = {"gamma": 18, "regularization_coef": 0, "loss_genre": "Hinge"}
    sizes = abs(assert_both_sides_follow_the_formula(model_name="SimplE", **flags))
    assert sizes.min() < sizes.max() == 20
