"""Two and three ranks under `msrun`, against a single process. A launch serves many tests."""

import functools
import itertools
import json
import shutil

import numpy as np
import pytest

import ms_optim
from tests import support
from tests.st.engine.ranks import cases
from tests.st.engine.ranks.launch import launch
from tests.table import ROWS

pytestmark = pytest.mark.skipif(support.DEVICE != "CPU", reason="needs a GPU for each rank")

MIXED = ["bfloat16", "float16", "float32"]


def case(function, **arguments):
    words = [function, *(f"{value}" for value in arguments.values())]
    name = "-".join("".join(filter(str.isalnum, word)) for word in words)
    return {name: (function, arguments)}


def joined(*each):
    return {name: value for one in each for name, value in one.items()}


def training(name, mode, backend="fused", **options):
    return case("train", name=name, mode=mode, backend=backend, **options)


POISONED = joined(
    *(
        training("AdamW", mode, shard=shard, poisoned_step=2)
        for mode in support.MODES
        for shard in (True, False)
    )
)
AVERAGED = case("step", name="AdamW", dtypes=MIXED, ema=0.9, accumulate=2, steps=7)
# Each of these ends as it does in a single process.
ON_TWO = joined(
    *(training(name, mode) for name, mode in zip(cases.SETTINGS, itertools.cycle(support.MODES))),
    training("ASGD", "graph", broadcast=True),
    case("train_by_hand", name="AdamW", backend="fused"),
    POISONED,
    AVERAGED,
    case("step", name="AdamW", state_dtype="bfloat16", largest_message=3000),
    case("step", name="SGD", mode="graph", dtypes=MIXED, largest_message=3000),
    case("step_as_on_a_device"),
    case("grow"),
    case("step", name="NorMuon", shapes=[[12, 8], [6, 4], [12, 8]], split_rows=3, split_columns=2),
    case("clip_logits", mode="pynative", shard=True),
)
ON_THREE = joined(
    training("Lamb", "pynative", accumulate=2),
    training("Muon", "graph", "primitive"),  # Inlined, its shares would reorder the AllReduces.
    case("step", name="Lamb", shapes=[[3], [2, 2]]),  # Less than a share for each rank.
)
THE_REST = joined(
    *(
        training(name, mode, backend, accumulate=2 if name == "Lamb" else 1)
        for name in cases.SETTINGS
        for mode in support.MODES
        for backend in support.BACKENDS
    ),
    POISONED,
    training("ASGD", "graph", shard=False, broadcast=True),
    case("train_by_hand", name="Muon", backend="primitive"),
    *(case("clip_logits", mode="graph", shard=shard) for shard in (True, False)),
    *(case("step", name=row.name) for row in ROWS if row.name != "SOAP"),
    # A stack of equal shapes rounds otherwise than its parts, which eigenvectors magnify.
    *(case("step", name="SOAP", mode=mode, shapes=cases.SHAPES[:3]) for mode in support.MODES),
    *(
        case("step", name="AdamW", mode=mode, backend=backend, **options)
        for mode in support.MODES
        for backend in support.BACKENDS
        for options in (
            {"dtypes": MIXED, "ema": 0.9, "largest_message": 3000},
            {"state_dtype": "int8", "grad_centralization": mode == "graph"},
        )
    ),
)
GUARDED = joined(
    case("guarded", name="AdamW", mode="pynative", backend="fused"),
    case("guarded", name="Momentum", mode="graph", backend="primitive"),
)
MEASURED = joined(
    case("state_bytes", name="AdamW"),
    case("state_bytes", name="AdamW", dtypes=["float16"], state_dtype="int8"),
    case("state_bytes", name="Muon"),
)
SAVED = {
    "int8": {"name": "AdamW", "state_dtype": "int8", "dtypes": MIXED[::-1], "accumulate": 2},
    "muon": {"name": "Muon"},
}


@functools.cache
def _alone(described):
    function, arguments = json.loads(described)
    return getattr(cases, function)(**arguments)


def alone(function, arguments):
    return _alone(json.dumps([function, arguments]))


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    return tmp_path_factory.mktemp("saves")


@pytest.fixture(scope="module")
def two(tmp_path_factory, saves):
    listed = {
        **ON_TWO,
        **GUARDED,
        **MEASURED,
        **{f"save-{k}": ("save", {"folder": str(saves / k), **v}) for k, v in SAVED.items()},
        "refusals": ("refusals", {"folder": str(saves)}),
        "failures": ("failed_save_and_load", {"folder": str(saves / "failures")}),
    }
    return launch(2, listed, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def three(tmp_path_factory, saves, two):
    """It ends when a rank is killed, saving over a copy of what two ranks saved."""
    two.results("save-muon")
    shutil.copytree(saves / "muon", saves / "cut")
    listed = {
        **ON_THREE,
        **MEASURED,
        **{f"resume-{k}": ("resume", {"folder": str(saves / k), **v}) for k, v in SAVED.items()},
        "resume-ckpt": (
            "resume",
            {"folder": str(saves / "int8"), "route": "ckpt", **SAVED["int8"]},
        ),
        "killed": ("killed_while_saving", {"folder": str(saves / "cut"), **SAVED["muon"]}),
    }
    return launch(3, listed, tmp_path_factory.mktemp("three"))


@pytest.fixture(scope="module")
def the_rest(tmp_path_factory, request):
    """Only the cases that this run has chosen."""
    chosen = (each for each in request.session.items if "the_rest" in each.fixturenames)
    listed = {name: THE_REST[name] for name in (each.callspec.params["name"] for each in chosen)}
    return launch(3, listed, tmp_path_factory.mktemp("rest"), limit=3000)


def assert_outcome(actual, expected, compare=support.assert_same):
    compare(actual["weights"], expected["weights"])
    assert actual["state"].keys() == expected["state"].keys()
    compare([actual["state"][key] for key in expected["state"]], [*expected["state"].values()])


def assert_as_alone(job, name, listed):
    first, *others = job.results(name)
    for other in others:
        assert_outcome(other, first)
        assert other.get("norm") == first.get("norm")
    expected = alone(*listed[name])
    assert_outcome(first, expected, support.assert_close)
    assert first.get("norm", 0) == pytest.approx(expected.get("norm", 0), rel=1e-5)


def test_a_job_ends_well(two):
    assert two.status == 0


@pytest.mark.parametrize("name", ON_TWO)
def test_two_ranks_match_a_single_process(two, name):
    assert_as_alone(two, name, ON_TWO)


@pytest.mark.parametrize("name", GUARDED)
def test_ranks_agree_on_statistics_and_spikes(two, name):
    first, second = two.results(name)
    assert_outcome(first, second)
    for found in (first, second):
        np.testing.assert_allclose(found["statistics"], alone(*GUARDED[name])["statistics"], 1e-4)
        assert found["skips"] == [(6, "nonfinite"), (67, "spike")]
        assert found["culprits"] == ["layer3.weight"]


@pytest.mark.parametrize("name", ON_THREE)
def test_three_ranks_match_a_single_process(three, name):
    assert_as_alone(three, name, ON_THREE)


@pytest.mark.full
@pytest.mark.parametrize("name", THE_REST)
def test_every_optimizer_mode_and_backend_matches_a_single_process(the_rest, name):
    assert_as_alone(the_rest, name, THE_REST)


@pytest.mark.parametrize("name", POISONED)
def test_an_inf_on_one_rank_skips_the_step_on_all(two, name):
    for result in two.results(name):
        state = result["state"]
        assert state["skipped_steps"] == 1
        assert state["global_step"] == cases.STEPS - 1
        assert state["current_loss_scale"] == 512
        assert all(np.isfinite(weight).all() for weight in result["weights"])


def test_every_rank_gets_the_whole_average(two):
    [(name, described)] = AVERAGED.items()
    for result in two.results(name):
        support.assert_same(result["averaged"], alone(*described)["averaged"])
        support.assert_same(result["afterwards"], result["weights"])
        assert not np.array_equal(result["averaged"][0], result["weights"][0])


@pytest.mark.parametrize("name", MEASURED)
def test_each_rank_holds_its_share_of_the_bytes(two, three, name):
    whole = alone(*MEASURED[name])
    for job in (two, three):
        print(f"{whole:,} bytes alone; {job.ranks} ranks: {job.results(name)}")
        assert job.results(name) == pytest.approx([whole / job.ranks] * job.ranks, rel=0.1)


@pytest.mark.parametrize("saved", SAVED)
def test_two_ranks_resume_as_three_and_as_one(two, three, saves, saved):
    results = [*three.results(f"resume-{saved}"), cases.resume(saves / saved, **SAVED[saved])]
    if saved == "int8":
        results += three.results("resume-ckpt")
    for result in results:
        assert result["left"] == ([], [])
        assert_outcome(result["loaded"], two.results(f"save-{saved}")[0])
        assert_outcome(result, alone("signals_held", SAVED[saved]), support.assert_close)


def test_a_missing_shard_is_named(two, saves, tmp_path):
    two.results("save-muon")
    [path] = shutil.copytree(saves / "muon", tmp_path / "copy").glob("*/rank-1-of-2.zip")
    path.unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks the shard .*rank-1-of-2\.zip;"):
        ms_optim.load_shards(tmp_path / "copy", cases.build("Muon"))


def test_a_killed_rank_ends_the_job_and_spares_the_last_checkpoint(two, three, saves):
    assert three.status != 0
    assert list((saves / "cut").glob("*/rank-2-of-3.zip"))
    with pytest.warns(RuntimeWarning, match="was cut off"):
        loaded = cases.resume(saves / "cut", **SAVED["muon"])["loaded"]
    assert_outcome(loaded, two.results("save-muon")[0])


def test_a_save_that_fails_on_one_rank_fails_on_all(two):
    first, last = two.results("failures")
    assert "failed on rank 1" in first["save"]
    assert "No space left" in last["save"]
    for result in (first, last):
        assert_outcome(result["recovered"], result["good"])


def test_a_load_that_fails_on_one_rank_changes_none(two):
    first, last = two.results("failures")
    assert "failed on rank 1" in first["load"]
    assert "rank-1-of-2.zip is damaged" in last["load"]
    for result in (first, last):
        assert_outcome(result["after"], result["before"])


def test_one_rank_cannot_save_or_read_sharded_state(two):
    for found in two.results("refusals"):
        for route in ("cell", "parameters", "enclosing", "attribute"):
            assert "is sharded among 2 ranks" in found[route], route
        assert not found["written"]


def test_ranks_that_disagree_are_told_so(two):
    for rank, found in enumerate(two.results("refusals")):
        assert "must build the same optimizer" in found["unlike"]
        assert "after the same step, but rank 0 differs from rank 1" in found["out of step"]
        assert "the parallel mode is 'stand_alone'" in found["unreduced"]
        assert "the parallel mode is 'semi_auto_parallel'" in found["split weights"]
        assert f"bytes are rank {rank}'s" in found["explained"]
