import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim.backends import memory
from ms_optim.cli.main import main
from tests import support


def problems(capsys):
    status = main(["doctor"])
    found = [line for line in capsys.readouterr().out.splitlines() if line.startswith("PROBLEM")]
    assert status == bool(found)
    return "\n".join(found)


@pytest.fixture
def without_a_card(monkeypatch):
    monkeypatch.setattr("ms_optim.cli.doctor.shutil", type("Shutil", (), {"which": lambda _: None}))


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


@pytest.mark.skipif(support.DEVICE != "CPU", reason="here the plugin loads")
def test_a_card_whose_plugin_does_not_load(capsys, monkeypatch, tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Some Card (UUID: 0)'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "Some Card, but MindSpore's GPU plugin does not load" in problems(capsys)
