"""Two ranks that differ are told so, and `TrainStep`'s exchanges match a single process."""

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from tests import support
from tests.st.engine.ranks import exchanges, faults
from tests.st.engine.ranks.launch import launch

pytestmark = pytest.mark.skipif(support.DEVICE != "CPU", reason="needs a GPU for each rank")

FAULTS = [(name, shard) for name in faults.EXPECTED for shard in (True, False)]
LIKE_ONE_PROCESS = {
    "sharded": ("fit", {"shard": True, "clip_norm": 0.5, "loss_scale": "dynamic"}),
    "sharded graph": ("fit", {"shard": True, "mode": "graph", "accumulate": 2, "calls": 5}),
    "sharded sum": ("fit", {"shard": True, "loss": "sum", "name": "SGD", "learning_rate": 1e-3}),
    "whole matrices": ("fit", {"shard": True, "name": "Muon", "calls": 2}),
    "device": ("fit_as_on_a_device", {}),
    "window": ("fit", {"accumulate": 2, "clip_norm": 0.5, "loss_scale": "dynamic"}),
    "window graph": ("fit", {"accumulate": 2, "mode": "graph", "backend": "primitive"}),
    "window sum": ("fit", {"accumulate": 2, "loss": "sum", "name": "SGD", "learning_rate": 1e-3}),
    "interrupted": ("interrupted_windows", {"folder": "", "shard": False}),
    "interrupted shards": ("interrupted_windows", {"folder": "", "shard": True}),
    "awkward": ("awkward", {"mode": "pynative"}),
    "thawing": ("thawing", {}),
    "thawing shards": ("thawing", {"shard": True}),
    "lbfgs mean": ("lbfgs", {"loss": "mean"}),
    "lbfgs sum": ("lbfgs", {"loss": "sum"}),
    "broadcast": ("broadcast", {"by_hand": False, "shard": True}),
    "broadcast by hand": ("broadcast", {"by_hand": True}),
}
SLICES = {
    "clipped": {"name": "SGD", "mode": "pynative", "clip_norm": 1.0, "cautious": True},
    "lamb": {"name": "Lamb", "mode": "graph", "learning_rate": 0.1, "skip_nonfinite": True},
}
SLOW_SECONDS = 17  # Above the limit that MindSpore takes from the launch's MS_NODE_TIMEOUT.


def within(folder, arguments):
    return {**arguments, "folder": str(folder)} if "folder" in arguments else arguments


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    return tmp_path_factory.mktemp("saves")


@pytest.fixture(scope="module")
def job(tmp_path_factory, saves):
    def of(module, function, **arguments):
        return f"{module.__name__}:{function}", arguments

    folder = str(saves)
    listed = {
        "layer": of(faults, "layer"),
        **{
            f"{name}-{shard}": of(faults, "attempt", name=name, folder=folder, shard=shard)
            for name, shard in FAULTS
        },
        "no mode": of(faults, "no_mode"),
        "harmless": of(faults, "harmless", folder=folder),
        **{
            name: of(exchanges, function, **within(saves / name, arguments))
            for name, (function, arguments) in LIKE_ONE_PROCESS.items()
        },
        **{
            name: of(exchanges, "slices", folder=f"{folder}/{name}", **arguments)
            for name, arguments in SLICES.items()
        },
        "refused slices": of(exchanges, "refused_slices"),
        "other window": of(exchanges, "window_of_another_rank", folder=folder),
        **{f"sends-{s}": of(exchanges, "sends", shard=s, accumulate=4) for s in (True, False)},
        "shares": of(faults, "share_of_a_save", folder=f"{folder}/shares"),
        "slow": of(faults, "slow_rank", folder=f"{folder}/slow", seconds=SLOW_SECONDS),
        "ended": of(faults, "goes_on_alone", folder=f"{folder}/ended"),
    }
    return launch(2, listed, tmp_path_factory.mktemp("job"), limit=600)


def test_the_layer_carries_unequal_values(job):
    for own, found in enumerate(job.results("layer")):
        assert found["objects"] == ["", "x" * 2000]
        assert [each.tolist() for each in found["unequal"]] == [[], [[1, 1]]]
        assert [each.tolist() for each in found["numbers"]] == [2, [1, 0]]
        received = [each.ravel().tolist() for each in found["all to all"]]
        assert received == [[10 * source + own] * (source + own) for source in (0, 1)]
        assert found["broadcast"].tolist() == [1, 1, 1]


def test_unlike_collectives_give_our_error(job):
    first, second = (found["unlike"] for found in job.results("layer"))
    assert first.startswith("RankError: rank 0 lost the other ranks")
    assert second.startswith("RankError: the ranks differ: rank 0 is in another collective")


@pytest.mark.parametrize(("name", "shard"), FAULTS)
def test_every_rank_is_told_how_the_ranks_differ(job, name, shard):
    first, second = job.results(f"{name}-{shard}")
    assert first.startswith("RankError: ")
    assert faults.EXPECTED[name] in first
    assert faults.EXPECTED[name] in second


def test_a_sharded_step_needs_a_parallel_mode(job):
    for found in job.results("no mode"):
        assert ["the parallel mode is 'stand_alone'" in each for each in found] == [True] * 3


def test_ranks_may_differ_in_what_does_not_matter(job):
    assert job.results("harmless") == [2, 2]


@pytest.mark.parametrize("name", LIKE_ONE_PROCESS)
def test_two_ranks_match_a_single_process(job, name, tmp_path):
    function, arguments = LIKE_ONE_PROCESS[name]
    first, second = job.results(name)
    try:
        expected = getattr(exchanges, function)(**within(tmp_path, arguments))
    finally:
        ms.reset_auto_parallel_context()
    support.assert_same(first["weights"], second["weights"])
    support.assert_close(first["weights"], expected["weights"])
    assert first["state"].keys() == expected["state"].keys()
    support.assert_close(
        [first["state"][k] for k in expected["state"]], [*expected["state"].values()]
    )


@pytest.mark.parametrize("name", SLICES)
def test_slices_train_as_the_whole_tensor(job, name, tmp_path):
    first, second = job.results(name)
    try:
        expected = exchanges.slices(tmp_path, **SLICES[name])
    finally:
        ms.reset_auto_parallel_context()
    support.assert_same([first["weights"][0]], [second["weights"][0]])
    joined = np.concatenate([first["weights"][1], second["weights"][1]])
    support.assert_close([first["weights"][0], joined], expected["weights"])
    support.assert_close([first["numbers"], second["numbers"]], [expected["numbers"]] * 2)
    assert expected["numbers"][1] == 1


def test_slices_load_only_on_as_many_ranks(job, saves):
    job.results("clipped")
    with pytest.raises(ValueError, match="saved as the slices of 2 ranks"):
        ms_optim.load_shards(saves / "clipped", ms_optim.SGD(support.parameters()))


def test_what_needs_whole_tensors_refuses_slices(job):
    for found in job.results("refused slices"):
        for name, error in found.items():
            assert error.startswith("ValueError: "), name
            assert "layerwise_parallel" in error, name


def test_a_rank_does_not_take_anothers_open_window(job):
    first, second = job.results("other window")
    assert first == "nothing failed"
    assert "only the gradients of rank 0 of 2" in second


@pytest.mark.parametrize("shard", [True, False])
def test_gradients_are_sent_once_for_each_update(job, shard):
    assert job.results(f"sends-{shard}") == [[0, 0, 0, 1]] * 2


def test_each_rank_writes_its_share_of_a_save(job):
    first, second = job.results("shares")[0]
    assert first == pytest.approx(second, rel=0.02)


def test_a_save_outlasts_a_slow_disk(job):
    for saved, resumed in job.results("slow"):
        support.assert_same(resumed["weights"], saved["weights"])
        support.assert_same(resumed["state"], saved["state"])
    assert "rank 1 has waited 10 s" in (job.folder / "worker_1.log").read_text()


def test_a_rank_that_has_ended_leaves_none_waiting(job):
    assert "but rank 1 is ending its script" in job.results("ended")[0]
    assert job.status == 0
