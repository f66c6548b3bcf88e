"""What the benchmark counts and checks. No test here depends on a time."""

import json
import math
from functools import partial
from types import SimpleNamespace

import mindspore as ms
import pytest

import ms_optim
from ms_optim.bench import contenders, limit, measure, timing, workloads
from ms_optim.cli.main import main
from tests import support


@pytest.mark.parametrize(
    ("name", "tensors", "elements"), [("resnet50", 161, 25_557_032), ("bert", 199, 109_482_240)]
)
def test_workloads_have_the_published_sizes(name, tensors, elements):
    shapes = workloads.WORKLOADS[name]
    assert (len(shapes), sum(map(math.prod, shapes))) == (tensors, elements)


@pytest.mark.parametrize(
    ("name", "dtype", "settings", "expected"),
    [
        ("SGD", ms.float32, {}, 12),
        ("SGD", ms.float32, {"momentum": 0.9}, 20),
        ("ASGD", ms.float32, {}, 16),
        ("ASGD", ms.float32, {"t0": 0}, 20),
        ("AdamW", ms.float32, {}, 28),
        ("AdamW", ms.float16, {}, 30),
        ("Lamb", ms.float32, {}, 28),
    ],
)
def test_bytes_that_a_step_must_move(name, dtype, settings, expected):
    optimizer = getattr(ms_optim, name)(support.parameters(dtype=dtype), 0.1, **settings)
    support.run(optimizer, 3)
    assert limit.bytes_per_element(limit.streams_of(optimizer)) == expected


def test_adafactor_is_built_with_the_rate_that_all_contenders_get():
    optimizer = contenders.our_optimizer("AdaFactor", support.parameters())
    assert float(optimizer.get_lr()) == pytest.approx(contenders.RATE)


def test_a_ratio_is_taken_within_each_round():
    # The machine slows to half its speed in the middle of the second round.
    times = timing.Times({"ours": [3, 3, 6], "peer": [6, 12, 12]})
    assert (times.ratio("peer", "ours"), times.milliseconds("peer")) == (2, 12_000)


def test_a_following_step_is_timed_without_the_one_before(monkeypatch):
    clock = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(clock)))
    first, timed = (timing.Contender(partial(clock.append, seconds)) for seconds in (100, 2))
    assert timing.Following(first, timed).seconds_per_step(2) == 2
    assert clock == [100, 2, 100, 2]


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setitem(workloads.WORKLOADS, "small", [(64,), (8, 8)])
    return ["bench", "--workloads", "small", "--optimizers", "AdamW", "--rounds", "1"]


def test_the_command_writes_a_table_json_and_a_chart(tiny, tmp_path, capsys):
    files = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]
    assert main([*tiny, "--dtypes", "float32", *files]) == 0
    assert capsys.readouterr().out.count("right") == 2
    eager, graph = json.loads((tmp_path / "a.json").read_text())["results"]
    assert (eager["mode"], eager["backend"], eager["state_bytes"]) == ("pynative", "fused", 1032)
    assert eager["empty_graph"] is None and min(graph["empty_graph"], graph["stock"]) > 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_wrong_weights_fail_the_command(tiny, monkeypatch, capsys):
    replay = measure._replay_error
    monkeypatch.setattr(measure, "_replay_error", lambda *given: replay(*given[:-1], given[-1] - 1))
    assert main([*tiny, "--dtypes", "float16", "--modes", "pynative", "--peers"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flag", "name", "cause"),
    [
        ("--plot", "a.txt", "must end in"),
        ("--json", "", "is a folder"),
        ("--json", "a/b", "no folder"),
    ],
)
def test_a_file_that_cannot_be_written_is_refused_first(tiny, tmp_path, capsys, flag, name, cause):
    assert main([*tiny, flag, str(tmp_path / name)]) == 1
    printed = capsys.readouterr()
    assert cause in printed.err and not printed.out


def test_without_a_compiler_it_says_what_to_install(tiny, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(tiny) == 1
    assert "install g++" in capsys.readouterr().err
