import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim.backends import memory
from ms_optim.cli import gpu_checks
from ms_optim.cli.main import main
from tests import support

TRY_THE_GPU = gpu_checks._TRY_THE_GPU


def problems(capsys):
    status = main(["doctor"])
    found = [line for line in capsys.readouterr().out.splitlines() if line.startswith("PROBLEM")]
    assert status == bool(found)
    return "\n".join(found)


@pytest.fixture
def without_a_card(monkeypatch):
    monkeypatch.setattr(
        "ms_optim.cli.gpu_checks.shutil", type("Shutil", (), {"which": lambda _: None})
    )


def test_a_sound_installation(capsys, without_a_card):
    assert problems(capsys) == ""


@pytest.mark.parametrize(
    ("version", "is_too_old"), [("2.7.0", True), ("2.7.1", False), ("2.11.0rc1", False)]
)
def test_mindspores_version(version, is_too_old, capsys, monkeypatch, without_a_card):
    monkeypatch.setattr(ms, "__version__", version)
    assert ("too old" in problems(capsys)) == is_too_old


def test_numpy_2_and_no_compiler(capsys, monkeypatch, without_a_card):
    monkeypatch.setattr(np, "__version__", "2.1.0")
    monkeypatch.setenv("CXX", "no-such-compiler")
    found = problems(capsys)
    assert "pip install 'numpy<2'" in found and "'no-such-compiler' is no program; install" in found


def test_an_optimizer_names_numpy_2_as_the_cause(monkeypatch):
    monkeypatch.setattr(np, "__version__", "2.1.0")
    memory.numpy_dtype.cache_clear()
    with pytest.raises(RuntimeError, match=r"NumPy 2\.1\.0; run: pip install 'numpy<2'"):
        ms_optim.AdamW(support.parameters())


def write_program(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)


@pytest.fixture
def put_in_cards(monkeypatch, tmp_path):
    """Takes each card's compute capability, or None for a driver that is too old to tell it."""

    def put_in(*capabilities):
        known = "exit 2" if None in capabilities else f"printf '%s\\n' {' '.join(capabilities)}"
        cards = "echo 'Some Card, 470.82'; " * len(capabilities)
        write_program(
            tmp_path / "nvidia-smi", f'case "$1" in *compute_cap) {known} ;; *) {cards};; esac'
        )

    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("LD_PRELOAD", raising=False)
    monkeypatch.setattr(gpu_checks, "_TRY_THE_GPU", "pass")
    return put_in


@pytest.mark.skipif(support.DEVICE != "CPU", reason="here the plugin loads")
def test_a_card_whose_plugin_does_not_load(capsys, monkeypatch, put_in_cards):
    monkeypatch.setattr(gpu_checks, "_TRY_THE_GPU", TRY_THE_GPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    put_in_cards("8.0")
    assert "Some Card, driver 470.82, but MindSpore cannot use it" in problems(capsys)


@pytest.mark.parametrize(
    ("capability", "release", "libraries", "advice"),
    [
        ("3.7", "11.6", (), "compute capability is 3.7"),
        ("8.0", None, (), "bin/nvcc does not run"),
        ("8.0", "12.4", (), "is CUDA 12.4"),
        ("8.0", "11.6", ("libnone.so.8",), "libnone.so.8 does not load"),
        (None, "11.6", (), "its last words"),
    ],
)
def test_what_the_plugin_lacks(
    capability, release, libraries, advice, monkeypatch, tmp_path, put_in_cards
):
    put_in_cards(capability)
    monkeypatch.setattr(gpu_checks, "_TRY_THE_GPU", "exit('its last words')")
    monkeypatch.setattr(gpu_checks, "_LINKED", libraries)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    if release:
        write_program(tmp_path / "bin/nvcc", f"echo 'Cuda compilation tools, release {release}, V'")
    with pytest.raises(RuntimeError, match=advice):
        gpu_checks.gpu()


@pytest.mark.parametrize(("capability", "advice"), [("9.0", "CUDA_CACHE_MAXSIZE"), ("8.9", "busy")])
def test_a_first_op_that_does_not_end(capability, advice, monkeypatch, put_in_cards):
    put_in_cards(capability)
    monkeypatch.setattr(gpu_checks, "_TRY_THE_GPU", "import signal; signal.pause()")
    monkeypatch.setattr(gpu_checks, "_FIRST_OP_SECONDS", 0.1)
    with pytest.raises(RuntimeError, match=advice):
        gpu_checks.gpu()


@pytest.mark.parametrize(
    ("capabilities", "preloaded", "warns"),
    [
        (["8.0"], "", False),
        (["6.0", "6.1"], "", False),
        (["6.0", "7.0"], "", True),
        ([None, None], "", True),
        (["8.0", "8.0"], "/opt/libnccl.so.2", False),
    ],
)
def test_the_wheels_nccl(capabilities, preloaded, warns, capsys, monkeypatch, put_in_cards):
    put_in_cards(*capabilities)
    monkeypatch.setenv("LD_PRELOAD", preloaded)
    assert main(["doctor"]) == 0
    assert ("WARNING  NCCL" in capsys.readouterr().out) == warns
