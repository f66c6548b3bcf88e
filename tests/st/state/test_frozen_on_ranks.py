"""Sharded state with a frozen parameter, and estimates for ranks. One launch serves all."""

from pathlib import Path
from unittest import mock

import mindspore as ms
import pytest
from mindspore import nn, ops

import ms_optim
from ms_optim.engine.ranks.owners import ToOwners
from tests import support
from tests.st.engine.ranks.launch import launch

pytestmark = pytest.mark.skipif(support.DEVICE != "CPU", reason="needs a GPU for each rank")

SHAPES = [(300, 400), (500, 400), (200, 300), (400,)]
CASES = {"AdamW": "pynative", "Muon": "graph"}


def history(name, mode, shard):
    """Train with a frozen layer, resume, thaw it, resume with it frozen, and train on."""

    def built():
        params = support.parameters(SHAPES)
        params[1].requires_grad = False
        return ms_optim.create(name, params, shard=shard)

    def resumed(optimizer, folder):
        ms_optim.save_shards(folder, optimizer)
        ms_optim.load_shards(folder, successor := built())
        return successor

    ms.set_context(mode=support.MODES[mode])
    support.run(optimizer := built(), 2)
    held = sum(each.nbytes for each in optimizer._engine.backend.layout.buffers)
    needs = ms_optim.estimate(optimizer.parameters, name, shard=shard, ranks=2)
    keys = set(optimizer.state_dict())
    optimizer = resumed(optimizer, f"{name}-frozen")
    optimizer.parameters[1].requires_grad = True
    support.run(optimizer, 2, first=2)
    optimizer = resumed(optimizer, f"{name}-thawed")
    support.run(optimizer, 1, first=4)
    optimizer.parameters[1].requires_grad = True
    return support.run(optimizer, 1, first=5), keys, held, needs


def gradient_bytes(accumulate):
    """Return the most that `TrainStep` held of the gradients, and the estimate."""
    network = nn.SequentialCell([nn.Dense(512, 512, "zeros", has_bias=False) for _ in range(40)])
    options = {"shard": True, "accumulate": accumulate}
    optimizer, most, take = ms_optim.SGD(network.trainable_params(), **options), [0], ToOwners.take

    def watched(self, position, gradient):
        waiting = [*self._waiting.values(), gradient]
        take(self, position, gradient)
        sums = optimizer._engine.surroundings.exchange._sums.values()
        most.append(sum(each.nbytes for each in (*waiting, *self.shares.values(), *sums)))

    step = ms_optim.TrainStep(network, optimizer, nn.MSELoss())
    with mock.patch.object(ToOwners, "take", watched):
        for _ in range(accumulate):
            step(ops.ones((1, 512)), ops.ones((1, 512)))
    return max(most), ms_optim.estimate(network, "SGD", ranks=2, **options).gradients


@pytest.mark.full
def test_two_ranks_end_as_one_does_and_hold_what_was_estimated(tmp_path, monkeypatch):
    function = "tests.st.state.test_frozen_on_ranks:history"
    cases = {name: (function, {"name": name, "mode": CASES[name], "shard": True}) for name in CASES}
    function = function.replace("history", "gradient_bytes")
    cases.update({f"gradients{n}": (function, {"accumulate": n}) for n in (1, 2)})
    job, alone = launch(2, cases, tmp_path), tmp_path / "alone"
    for number in (1, 2):
        held, estimated = map(max, zip(*job.results(f"gradients{number}")))
        assert estimated == pytest.approx(held, 0.05)
    alone.mkdir()
    monkeypatch.chdir(alone)
    for name in CASES:
        weights, keys, *_ = history(name, "pynative", False)
        results = job.results(name)
        for theirs, their_keys, *_ in results:
            support.assert_close(theirs, weights)
            assert their_keys == keys
        needs, files = results[0][3], Path(tmp_path, f"{name}-frozen").rglob("*.zip")
        assert needs.state == pytest.approx(max(each[2] for each in results), 0.01)
        assert needs.checkpoint == pytest.approx(sum(f.stat().st_size for f in files), 0.01)
