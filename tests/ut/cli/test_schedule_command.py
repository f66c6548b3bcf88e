"""`ms-optim schedule`."""

import errno
import os
import sys

import pytest

from ms_optim.cli.main import main
from tests.configs import PIPELINE, edited, minimal, saved


@pytest.fixture
def command(tmp_path, capsys):
    """Runs it on a config, and gives the status and the lines, with single spaces."""

    def run(content, *words):
        status = main(["schedule", str(saved(tmp_path, content)), *map(str, words)])
        printed = capsys.readouterr()
        run.raw = printed.out
        return status, [" ".join(line.split()) for line in "".join(printed).splitlines()]

    return run


def test_it_prints_the_optimizer_and_the_rates(command):
    status, lines = command(PIPELINE)
    assert status == 0
    assert lines[:13] == [
        "Momentum, as the tf1 loop builds it",
        "learning_rate piecewise(boundaries=[100, 900], values=[0.01, 0.04, 0.004], warmup=True)",
        "momentum 0.8",
        "convention tf1",
        "clip_norm 10.0",
        "ema 0.99",
        "",
        "step rate",
        "0 0.01 first update",
        "100 0.04 warm-up ends",
        "900 0.004 entry 2",
        "1,199 0.004 last update",
        "",
    ]


def test_the_curve_has_the_schedules_shape(command):
    command(PIPELINE)
    top, *_, low, bottom = [line.split("|")[1] for line in command.raw.splitlines() if "|" in line]
    # Of 64 columns, the peak spans steps 100 to 900 of 1,200.
    assert (top.index("*"), len(top)) == (5, 48)
    assert (low.strip(), len(low), bottom) == ("*" * 16, 64, "")


@pytest.mark.parametrize(
    ("rate", "line"),
    [
        ("constant_learning_rate { learning_rate: 0 }", "1,000 0"),
        ("exponential_decay_learning_rate { decay_steps: 5 burnin_steps: 2 }", "7 0.0019 decay 1"),
        ("exponential_decay_learning_rate { decay_steps: 1 decay_factor: 9 }", "1 0.018 decay 1"),
        ("cosine_decay_learning_rate { hold_base_rate_steps: 5 }", "10,005 0.002 hold ends"),
        ("cosine_decay_learning_rate { total_steps: 10000 }", "10,001 0 drops to 0"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_each_kind_of_rate(rate, line, command):
    status, lines = command(minimal(rate=rate), "--steps", 1000)
    assert status == 0
    assert line in lines


def test_the_loop_decides_what_is_honoured(command):
    content = minimal(train="gradient_clipping_by_norm: 3 freeze_variables: 'stem'")
    assert {"clip_each 3.0", "freeze_variables 'stem'"} < {*command(content, "--loop=legacy")[1]}
    _, lines = command(content, "--loop=tf2")
    assert any(line.startswith("warning:") and "freeze_variables has no" in line for line in lines)


def test_plot_writes_an_image(command, tmp_path):
    status, lines = command(PIPELINE, "--plot", tmp_path / "rate.png")
    assert (status, lines[-1]) == (0, f"wrote {tmp_path / 'rate.png'}")
    assert (tmp_path / "rate.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "title"),
    [
        (b"caf\xe9.config", r"caf\xe9.config"),
        ("学习率.config".encode(), r"\u5b66\u4e60\u7387.config"),
    ],
)
@pytest.mark.filterwarnings("error")  # Such as for a missing glyph.
def test_plot_takes_any_file_name(name, title, tmp_path, capsys):
    path = tmp_path / os.fsdecode(name)
    path.write_text(minimal(train="bias_grad_multiplier: 2"))  # Its warning names the file.
    assert main(["schedule", str(path), "--plot", f"{path}.svg"]) == 0
    drawn = (
        title
        if "no font has" in capsys.readouterr().err
        else name.decode(errors="backslashreplace")
    )
    assert f"<!-- {drawn} -->" in path.with_suffix(".config.svg").read_text()


def test_plot_never_replaces_the_config(command, tmp_path):
    (tmp_path / "rate.svg").symlink_to("pipeline.config")
    status, lines = command(PIPELINE, "--plot", tmp_path / "rate.svg")
    assert status == 1
    assert "is the config itself" in lines[-1]
    assert (tmp_path / "pipeline.config").read_text() == PIPELINE


def test_a_full_disk_spares_the_earlier_plot(command, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "disk full")

    (tmp_path / "rate.svg").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    status, lines = command(PIPELINE, "--plot", tmp_path / "rate.svg")
    assert status == 1
    assert lines[-1].endswith("rate.svg: disk full")
    assert (tmp_path / "rate.svg").read_text() == "earlier"
    assert sorted(os.listdir(tmp_path)) == ["pipeline.config", "rate.svg"]


def test_many_entries_are_listed(command):
    entries = "".join(f"schedule{{step:{n} learning_rate:{n}}}" for n in range(1, 8001))
    _, lines = command(minimal(rate=f"manual_step_learning_rate {{ {entries} }}"))
    assert "7,654 7654 entry 7654" in lines


def test_plot_says_what_to_install(command, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    status, lines = command(PIPELINE, "--plot", tmp_path / "rate.png")
    assert status == 1
    assert "pip install matplotlib" in lines[-1]


def test_errors_are_one_line_and_lose_nothing(command, tmp_path):
    for content, words, cause in [
        (edited("step: 900", "step: 9"), (), "pipeline.config, line 22: steps must increase"),
        (PIPELINE, ("--steps", 0), "--steps must be from 1"),
        (PIPELINE, ("--plot", tmp_path / "absent/rate.png"), "there is no folder"),
        (PIPELINE, ("--plot", tmp_path / "pipeline.config"), "--plot must end in one of"),
    ]:
        status, lines = command(content, *words)
        assert status == 1
        [line] = lines
        assert line.startswith("ms-optim: error: ")
        assert cause in line
        assert (tmp_path / "pipeline.config").read_text() == content
