"""Tables on two and three ranks under `msrun`, against a single process."""

import itertools
import json

import mindspore as ms
import numpy as np
import psutil
import pytest

import ms_optim
from ms_optim import sparse
from tests import support
from tests.st.engine.ranks import rank
from tests.st.engine.ranks.launch import launch, on_loopback, started, status_of
from tests.st.engine.ranks.mishaps import killed, progress
from tests.st.sparse import on_ranks

pytestmark = pytest.mark.skipif(support.DEVICE != "CPU", reason="needs a GPU for each rank")

KINDS = ("device", "host", "divided")
GUARDED = {"clip_norm": 0.5, "accumulate": 2, "poisoned_step": 2}
# It takes messages of every size. Among so many elements, Adam would magnify some one's rounding.
WIDE = {"width": 40_000, "rule": "RowAdagrad"}
# Each of these ends as it does in a single process.
ON_TWO = [
    ("train", {"kind": "device", "mode": "pynative", **GUARDED}),
    ("train", {"kind": "device", "mode": "graph", **WIDE, **GUARDED}),
    ("train", {"kind": "device", "mode": "pynative", "tied": True, "mean": False, "stock": True}),
    ("train", {"kind": "host", "mode": "pynative", "rule": "RowAdagrad"}),
    ("train", {"kind": "divided", "mode": "pynative", **GUARDED}),
    ("train", {"kind": "divided", "mode": "pynative", "statistics": True}),
    ("train_with_the_mode_set_late", {"kind": "device"}),
    ("train_by_hand", {"kind": "device", "reduces": "all", "mode_is_set": False}),
    ("train_by_hand", {"kind": "host", "reduces": "dense", "mode_is_set": False}),
    ("train_by_hand", {"kind": "divided", "reduces": "op"}),
]
ON_THREE = [
    ("train", {"kind": "device", "mode": "pynative", "clip_norm": 0.5}),
    ("train", {"kind": "divided", "mode": "graph", "clip_norm": 0.5, "poisoned_step": 2}),
    ("update_directly", {"rows": 2}),  # One rank holds no row.
]
THE_REST = [
    *(
        ("train", {"kind": kind, "mode": "graph", **options})
        for kind, options in zip(KINDS, ({"tied": True}, {"backend": "primitive"}, GUARDED))
    ),
    ("train", {"kind": "divided", "mode": "graph", "statistics": True, **WIDE}),
    ("train", {"kind": "device", "mode": "graph", "backend": "primitive", "stock": True}),
    *(
        ("train", {"kind": kind, "mode": "pynative", "rule": rule, "mean": False})
        for kind, rule in itertools.product(KINDS, ("SGD", "RowAdagrad"))
    ),
    ("train", {"kind": "divided", "mode": "graph", "second": "device", "clip_norm": 0.5}),
    ("train_with_model", {"kind": "device", "mode": "graph"}),
    ("train_with_model", {"kind": "divided", "mode": "pynative"}),
    ("train_by_hand", {"kind": "device", "reduces": "dense", "jit": True}),
    *(("train_with_the_mode_set_late", {"kind": kind}) for kind in KINDS[1:]),
    ("train_by_hand", {"kind": "host", "reduces": "all", "mode_is_set": False, "jit": True}),
]


def name_of(case):
    function, arguments = case
    return "-".join([function, *(f"{key}={value}" for key, value in arguments.items())])


def launched(ranks, compared, others, folder):
    cases = {**{name_of(case): case for case in compared}, **others}
    cases = {name: (f"{on_ranks.__name__}:{each[0]}", each[1]) for name, each in cases.items()}
    return launch(ranks, cases, folder)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """One process saves, two ranks go on, then three, and then one again."""
    folder = tmp_path_factory.mktemp("saves")
    on_ranks.resume(save=folder / "resume-1", last=1, kind="host")
    on_ranks.update_directly(save=folder / "update_directly-1", last=1)
    return folder


def going_on(saves, ranks, first, last):
    def case(name):
        load, save = (str(saves / f"{name}-{count}") for count in (ranks - 1, ranks))
        return name, {"load": load, "save": save, "first": first, "last": last}

    return {name: case(name) for name in ("resume", "update_directly")}


@pytest.fixture(scope="module")
def two(tmp_path_factory, saves):
    others = {
        **going_on(saves, 2, 1, 3),
        "apart": ("train_apart", {}),
        "memory": ("memory", {"folder": str(saves / "large-2")}),
        **{kind: ("step_by_hand", {"kind": kind}) for kind in KINDS[1:]},
        "misuse": ("misuse", {"folder": str(saves)}),
    }
    return launched(2, ON_TWO, others, tmp_path_factory.mktemp("two"))


@pytest.fixture(scope="module")
def three(tmp_path_factory, saves, two):
    others = {**going_on(saves, 3, 3, 5), "memory": ("memory", {"folder": str(saves / "large-3")})}
    return launched(3, ON_THREE, others, tmp_path_factory.mktemp("three"))


def assert_as_expected(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], 2e-5, 2e-5, err_msg=name)


def assert_as_in_one_process(job, case):
    first, *others = job.results(name_of(case))
    try:
        expected = getattr(on_ranks, case[0])(**case[1])
    finally:
        ms.reset_auto_parallel_context()
    assert np.abs(expected["rows"][:2] - on_ranks.first_weights(first["rows"].shape[1])[:2]).any()
    assert_as_expected(first, expected)
    for found in others:
        assert all(np.array_equal(found[name], first[name]) for name in first)


@pytest.mark.parametrize("case", ON_TWO, ids=name_of)
def test_two_ranks_train_as_one_process(two, case):
    assert_as_in_one_process(two, case)


@pytest.mark.parametrize("case", ON_THREE, ids=name_of)
def test_three_ranks_train_as_one_process(three, case):
    assert_as_in_one_process(three, case)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_other_paths(ranks, tmp_path):
    job = launched(ranks, THE_REST, {}, tmp_path)
    for case in THE_REST:
        assert_as_in_one_process(job, case)


def test_ranks_that_reduce_nothing_train_apart(two):
    assert two.results("apart") == [[-1, 0, 0], [0, -1, 0]]


@pytest.mark.parametrize("kind", KINDS[1:])
def test_row_gradients_are_those_of_all_ranks(two, kind):
    assert two.results(kind) == [support.near([-0.5, -1, 0])] * 2


def test_a_table_goes_on_from_any_number_of_ranks(three, saves):
    assert_as_expected(three.results("update_directly")[2], on_ranks.update_directly(last=5))
    found = on_ranks.update_directly(load=saves / "update_directly-3", first=5, last=6)
    assert_as_expected(found, on_ranks.update_directly(last=6))


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_run_goes_on_from_any_number_of_ranks_with_its_open_window(three, saves, kind):
    found = on_ranks.resume(load=saves / "resume-3", first=5, last=6, kind=kind)
    assert_as_expected(found, on_ranks.resume(last=6))


@pytest.mark.parametrize("job", ["two", "three"])
def test_a_rank_holds_its_share_of_a_divided_table(job, request):
    job = request.getfixturevalue(job)
    print(found := job.results("memory"))
    for each in found:
        assert each["held"] == pytest.approx(1 / job.ranks, abs=0.08)
        assert each["saving and loading"] < 0.2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the save .* was cut off")
def test_a_kill_at_any_moment_loses_only_the_steps_since_the_last_save(tmp_path):
    folder = tmp_path / "run"
    cases = {"endless": (f"{on_ranks.__name__}:save_for_ever", {"folder": str(folder)})}
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    with started(on_loopback(3), [rank.__file__, str(tmp_path)], tmp_path) as job:
        workers = [psutil.Process(pid) for pid, _ in progress(folder, 3)]
        saves = killed(workers, folder, lambda: max(step for _, step in progress(folder, 3)))
        assert status_of(job, tmp_path, 120) != 0
    unbroken, resumed = (on_ranks.built("divided", second="device") for _ in range(2))
    step = ms_optim.TrainStep(*unbroken)
    for copy, saved in saves:
        ms_optim.load_shards(copy, resumed[1], resumed[0])
        found = on_ranks.outcome(*resumed)
        assert found["steps"].item() in (saved, saved + 1)
        for number in range(unbroken[1].global_step.asnumpy().item(), found["steps"].item()):
            step(*on_ranks.batch(number))
        assert_as_expected(found, on_ranks.outcome(*unbroken))


def test_misuse_fails_on_all_ranks_and_changes_nothing(two):
    for found in two.results("misuse"):
        assert found["is whole"]
        assert "ids must be from 0 to 40" in found["bad id"]
        assert "ids must be from 0 to 40" in found["bad id in a graph"]
        assert "updating a table of 41 by 4, but rank 1 is looking up rows" in found["other call"]
        assert "must build a DividedTable alike" in found["other shape"]
        assert "must build a DividedTable alike" in found["other rate"]
        assert "must build a HostTable alike" in found["host rate"]
        assert "map a HostTable to one file" in found["one file"]
        assert "rank-1-of-2.zip is damaged" in found["damaged"]
        for name in ("read", "save a Cell", "save a list"):
            assert "is divided among 2 ranks" in found[name]
        assert found["no ids in a graph"] in ([], on_ranks.first_weights(4)[:1].tolist())
        assert "differ in the weights of" in found["other weights"]
        assert found["copy"] == "nothing failed"
        assert "the parallel mode is 'stand_alone'" in found["no mode"]
        assert "was reduced over ranks" in found["reduced by hand"]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (np.zeros((3, 2)), {}, r"shape must be \(rows, width\), got ndarray"),
        ((0, 2), {}, "the number of rows"),
        ((3, 2), {"staleness": 1}, "takes no 'staleness'"),
        ((3, 2), {"first_rows": lambda ids: np.ones(2)}, r"here of shape \(3, 2\), got \(2,\)"),
    ],
)
def test_a_divided_table_refuses_bad_arguments(shape, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse.DividedTable(shape, ms_optim.SGD, **options)


def test_a_divided_table_refuses_another_tables_save(tmp_path):
    sparse.DividedTable((3, 2), ms_optim.Adagrad).save(tmp_path)
    with pytest.raises(ValueError, match=r"must have shape \(4, 2\), got \(3, 2\)"):
        sparse.DividedTable((4, 2), ms_optim.Adagrad).load(tmp_path)
    with pytest.raises(ValueError, match="accum"):
        sparse.DividedTable((3, 2), ms_optim.LazyAdam).load(tmp_path)
