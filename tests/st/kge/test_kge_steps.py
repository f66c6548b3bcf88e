"""Training steps against torch's autograd on the plain loss, wherever the tables are kept."""

import itertools

import mindspore as ms
import numpy as np
import pytest
import torch
from torch.nn.functional import logsigmoid

from ms_optim.kge.data.sampling import BatchShape, batches
from ms_optim.kge.models.fused import fused_gradients
from ms_optim.kge.models.objective import BatchScores, LossSpec, RowGradients
from ms_optim.kge.models.scores import MODELS, ModelSpec
from ms_optim.kge.ranking.ranks import Questions
from ms_optim.kge.training.jobs import Intervals, Ranked, Runtime, Trained, TrainingJob
from ms_optim.kge.training.placement import initial_tables
from ms_optim.kge.training.trainer import Recipe, Share, Trainer
from tests.kge_support import plain_score, small_spec
from tests.support import DEVICE, assert_close, assert_same

ENTITIES, RELATIONS, RATE = 14, 4, 0.1
SHAPE = BatchShape(size=6, chunk=3, negatives=4)
TRIPLES = np.random.default_rng(0).integers((ENTITIES, RELATIONS, ENTITIES), size=(60, 3))
LOSS = LossSpec(temperature=0.7, regularization_coef=0.01, regularization_norm=3)
OTHER_LOSSES = [LossSpec(None, 0.01, 1), LossSpec(1.0, 0.01, 2), LossSpec(1.0, 0.01, 4)]
OTHER_LOSSES += [LossSpec(1.0, 0.0, 3), LossSpec(1.0, 0.01, 0)]


def fresh_tables(spec):
    return initial_tables(spec, ENTITIES, RELATIONS, RATE, np.random.default_rng(1))


def some_batches(count):
    return list(
        itertools.islice(batches(TRIPLES, ENTITIES, SHAPE, np.random.default_rng(2)), count)
    )


def contents(tables):
    return [
        np.array(each)
        for table in tables.values()
        for each in (table.weights, table.state["accum"])
    ]


def torch_step(spec, loss_spec, arrays, batch):
    """Updates `arrays`, the `contents` of the tables, and gives the loss."""
    tables = [(torch.from_numpy(a), torch.from_numpy(b)) for a, b in zip(arrays[::2], arrays[1::2])]
    lookups = [(tables[0], batch.entities), (tables[0], batch.negatives.ravel())]
    lookups += [(table, batch.relations) for table in tables[1:]]
    rows = [weights[ids].double().requires_grad_() for (weights, _), ids in lookups]
    entities, negatives, relations, *projections = rows

    def score(index, other):
        anchor = entities[batch.anchors[index]]
        h, t = (other, anchor) if batch.corrupts_heads else (anchor, other)
        return plain_score(spec, h, relations[index], t, *(each[index] for each in projections))

    shared = negatives.reshape(*batch.negatives.shape, -1)
    p = torch.stack([score(i, entities[answer]) for i, answer in enumerate(batch.answers)])
    n = torch.stack([score(i, row) for i in range(len(p)) for row in shared[i // SHAPE.chunk]])
    n = n.reshape(len(p), -1)
    c = 1 / n.shape[1]
    if loss_spec.temperature is not None:
        c = torch.softmax(loss_spec.temperature * n.detach(), 1)
    loss = -(logsigmoid(p).mean() + (c * logsigmoid(-n)).sum(1).mean()) / 2
    if loss_spec.regularization_norm:
        sizes = sum((x.abs() ** loss_spec.regularization_norm).sum() for x in rows[:3])
        loss = loss + loss_spec.regularization_coef * sizes
    loss.backward()
    for ((weights, state), ids), each in zip(lookups, rows):
        for row, gradient in zip(ids, each.grad):
            state[row] += gradient.square().mean()
        for row, gradient in zip(ids, each.grad):
            weights[row] -= RATE * gradient / (state[row].sqrt() + 1e-10)
    return loss.item()


def assert_steps_match_torch(spec, loss_spec, owned=None, **placement):
    tables = fresh_tables(spec)
    expected = contents(tables)
    trainer = Trainer(
        Recipe(spec, loss_spec, SHAPE, RATE), tables, Share(TRIPLES, owned), **placement
    )
    first, *rest = some_batches(4)
    loss = trainer.loss(first)
    losses = []
    for batch in (first, *rest):
        trainer.step(batch)
        losses.append(torch_step(spec, loss_spec, expected, batch))
    trainer.publish()
    assert loss == pytest.approx(losses[0], rel=1e-5)
    assert_close(contents(tables), expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=() if quick else pytest.mark.full)
        for name in MODELS
        if name != "TransE"
        for mode, quick in (("pynative", True), ("graph", name in ("DistMult", "TransR")))
    ],
    indirect=["mode"],
)
def test_steps_of_ops_match_torch(name, mode, monkeypatch):
    monkeypatch.setenv("MS_OPTIM_BACKEND", "primitive")
    assert_steps_match_torch(small_spec(name), LOSS)


@pytest.mark.parametrize("loss_spec", [LOSS, *OTHER_LOSSES], ids=str)
@pytest.mark.parametrize("name", ["DistMult", "ComplEx"])
def test_each_loss_matches_torch(name, loss_spec, backend, monkeypatch):
    monkeypatch.setenv("MS_OPTIM_BACKEND", backend)
    assert_steps_match_torch(small_spec(name), loss_spec)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("owned", [[0, 1, 2, 3], [1, 3], []], ids=["all", "some", "none"])
def test_private_relations_learn_the_same(owned, on_device):
    assert_steps_match_torch(small_spec("TransR"), LOSS, np.array(owned, int), on_device=on_device)


def test_tables_wholly_on_the_device_learn_the_same(mode):
    assert_steps_match_torch(small_spec("DistMult"), LOSS, on_device=True, alone=True)


@pytest.mark.parametrize("on_device", [False, True])
def test_owned_relations_stay_private_until_published(on_device):
    spec = small_spec("TransR")
    tables = fresh_tables(spec)
    before = {name: table.weights.copy() for name, table in tables.items()}

    def changed(name):
        return (tables[name].weights != before[name]).any(axis=1).tolist()

    share = Share(TRIPLES, np.array([1, 3]))
    trainer = Trainer(Recipe(spec, LOSS, SHAPE, RATE), tables, share, on_device)
    for batch in some_batches(4):
        trainer.step(batch)
    assert changed("relation") == changed("projection") == [True, False, True, False]
    trainer.publish()
    assert changed("relation") == changed("projection") == [True] * 4


def test_only_entities_are_updated_asynchronously_and_publishing_waits_for_them():
    spec, results = small_spec("DistMult"), []
    for asynchronous in (False, True):
        tables = fresh_tables(spec)
        trainer = Trainer(Recipe(spec, LOSS, SHAPE, RATE, asynchronous), tables, Share(TRIPLES))
        assert [table.staleness for table in tables.values()] == [2 * asynchronous, 0]
        trainer.step(*some_batches(1))
        trainer.publish()
        results.append([tables["entity"].gather(np.arange(ENTITIES))])
    assert_same(*results)


def test_initial_ranges():
    spec = ModelSpec("TransR", 50, 8.0)
    for name, table in fresh_tables(spec).items():
        limit = 1 if name == "projection" else 0.2
        assert -limit <= table.weights.min() < -0.9 * limit
        assert 0.9 * limit < table.weights.max() <= limit


@pytest.mark.skipif(DEVICE != "CPU", reason="the kernel is for CPU")
@pytest.mark.parametrize("scale", [0.3, 8.0], ids=["mild", "saturated"])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 2), (3, 37, 5, 22), (2, 5, 70, 118), (2, 160, 150, 130)]
)
def test_the_kernel_matches_ops_at_ragged_sizes_with_any_threads(sizes, scale, monkeypatch):
    chunks, positives, negatives, width = sizes
    count, generator = chunks * positives, np.random.default_rng(0)
    inputs = list(generator.integers(count + 3, size=(2, count), dtype=np.int32))
    for shape in ((count + 3, width), (chunks, negatives, width), (count, width)):
        inputs.append(generator.normal(scale=scale, size=shape).astype(np.float32))
    inputs, loss = list(map(ms.Tensor, inputs)), LossSpec(0.7, 1e-6, 3)
    results = []
    for threads in "12":
        monkeypatch.setenv("MS_OPTIM_NUM_THREADS", threads)
        kernel = fused_gradients("ComplEx", loss, True, "fused")
        results.append([each.asnumpy() for each in kernel(*inputs)])
    assert_same(*results)
    scores = BatchScores(ModelSpec("ComplEx", width, 1.0).build(), True)
    for ours, expected in zip(results[0], RowGradients(scores, loss)(*inputs)):
        # A score in the thousands is good to 1e-3, and so is its weight.
        tolerance = (1e-5 if scale < 1 else 2e-3) * abs(ours).max()
        np.testing.assert_allclose(
            ours, expected.asnumpy(), rtol=0, atol=tolerance, equal_nan=False
        )


class RecordingLink:
    def __init__(self, table):
        self.table, self.events = table, []

    def barrier(self):
        self.events.append(f"barrier after {self.table.step}")

    def report(self, event):
        if isinstance(event, (Ranked, Trained)):
            self.events.append(getattr(event, "split", "trained"))


def job(gamma=3.0):
    recipe = Recipe(ModelSpec("DistMult", 6, gamma), LOSS, SHAPE, RATE)
    timetable = Intervals(max_step=7, log_interval=100, eval_interval=5, sync_interval=3)
    questions, runtime = Questions(TRIPLES[:2], TRIPLES), Runtime("pynative", None, False, 1)
    seed = np.random.SeedSequence(0)
    return TrainingJob(runtime, recipe, timetable, Share(TRIPLES), seed, 2, questions, questions)


def test_barriers_come_at_each_interval_and_around_validation():
    tables = fresh_tables(job().recipe.model)
    link = RecordingLink(tables["relation"])
    job().train(tables, link)
    assert ", ".join(link.events) == (
        "barrier after 0, barrier after 3, barrier after 5, Valid, barrier after 5, "
        "barrier after 6, barrier after 7, Valid, barrier after 7, trained, barrier after 7, Test"
    )


def test_a_run_that_diverges_fails_before_it_can_be_saved():
    diverging = job(gamma=1e30)
    tables = fresh_tables(diverging.recipe.model)
    link = RecordingLink(tables["relation"])
    with pytest.raises(ValueError, match="the loss is nan at step 7"):
        diverging.train(tables, link)
    assert "trained" not in link.events
