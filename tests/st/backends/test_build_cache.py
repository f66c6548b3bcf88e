import os
import shlex
import signal
import stat
import subprocess
import sys
import time
import warnings
from dataclasses import replace

import numpy as np
import pytest

import ms_optim
from ms_optim.backends import fallback
from ms_optim.backends.fused import cache, compilers
from tests import support

pytestmark = pytest.mark.skipif(support.DEVICE != "CPU", reason="the cache is alike for CUDA")

SOURCE = 'extern "C" int answer() { return 42; }'
BUILD_AND_CALL = f"""
import ctypes
from ms_optim.backends.fused import cache, compilers
print(ctypes.CDLL(str(cache.built({SOURCE!r}, compilers.cpu_compiler()))).answer())
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "a cache; $(touch x) 'é'"
    monkeypatch.setenv("MS_OPTIM_CACHE", str(path))
    return path


def wrapper(tmp_path, monkeypatch, before):
    """Makes CXX a script that runs `before`, unless asked its version, and then the compiler."""
    script, real = tmp_path / "my compiler", shlex.join(compilers.cpu_compiler().command)
    script.write_text(f'#!/bin/sh\n[ "$1" = --version ] || {{ {before}; }}\nexec {real} "$@"\n')
    script.chmod(0o700)
    monkeypatch.setenv("CXX", str(script))


def start():
    return subprocess.Popen(
        [sys.executable, "-c", BUILD_AND_CALL],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def test_entries_are_private_reused_and_keyed(folder):
    compiler = compilers.cpu_compiler()
    entry = cache.built(SOURCE, compiler)
    built = entry.stat()
    assert stat.S_IMODE(folder.stat().st_mode) == stat.S_IMODE(built.st_mode) == 0o700
    assert cache.built(SOURCE, compiler).stat().st_ino == built.st_ino
    cache.built(SOURCE + " ", compiler)
    for change in ({"version": "next"}, {"flags": (*compiler.flags, "-g")}, {"processor": "other"}):
        cache.built(SOURCE, replace(compiler, **change))
    assert len(list(folder.iterdir())) == 5


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.write_bytes(entry.read_bytes()[:4000]),
        lambda entry: entry.write_bytes(entry.read_bytes().replace(b"answer", b"answeR")),
        lambda entry: entry.chmod(0o777),
        lambda entry: (entry.unlink(), entry.mkdir()),
    ],
    ids=["empty", "cut", "changed", "open to others", "a folder"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    entry = cache.built(SOURCE, compilers.cpu_compiler())
    sound = entry.read_bytes()
    damage(entry)
    assert cache.built(SOURCE, compilers.cpu_compiler()).read_bytes() == sound
    assert stat.S_IMODE(entry.stat().st_mode) == 0o700


def test_an_open_folder_is_closed(folder):
    folder.mkdir()
    folder.chmod(0o777)
    assert cache.folder() == folder and stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_a_killed_builder_and_simultaneous_ones(folder, tmp_path, monkeypatch):
    started = tmp_path / "started"
    mark = shlex.quote(str(started))
    wrapper(
        tmp_path,
        monkeypatch,
        f"[ -e {mark} ] || {{ echo half >kernel.so; touch {mark}; sleep 99; }}; sleep 1",
    )
    victim, deadline = start(), time.monotonic() + 90
    while not started.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    assert started.exists() and not list(folder.glob("*.so"))
    assert [each.communicate(timeout=120)[0] for each in [start(), start(), start()]] == [
        "42\n"
    ] * 3
    assert len(list(folder.glob("*.so"))) == 1


def test_a_home_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("A file stops root too, which permissions do not.")
    monkeypatch.delenv("MS_OPTIM_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert ms_optim.SGD(support.parameters()).backend == "fused"
    assert list((tmp_path / f"ms_optim-{os.getuid()}").glob("*.so"))
    monkeypatch.setenv("MS_OPTIM_CACHE", str(tmp_path / "home/cache"))
    with pytest.warns(UserWarning, match="MS_OPTIM_CACHE"):
        assert cache.folder().parent == tmp_path


def test_names_never_reach_the_source(folder, mode):
    name = 'w"; system("x"); /*\n#error é'
    optimizer = ms_optim.SGD([support.parameter([1], name)], 0.5, backend="fused")
    support.stepper(optimizer)([[1]])
    assert optimizer.parameters[0].asnumpy().tolist() == [0.5]
    other = ms_optim.SGD(support.parameters(), 0.25, backend="fused")
    assert optimizer._engine.backend.text == other._engine.backend.text


@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        (
            lambda tmp_path, patch: (
                patch.delenv("CXX", raising=False),
                patch.setenv("PATH", str(tmp_path)),
            ),
            "apt install g",
        ),
        (
            lambda tmp_path, patch: patch.setenv("CXX", "no-such-compiler"),
            "no-such-compiler.*install g",
        ),
        (
            lambda tmp_path, patch: wrapper(tmp_path, patch, "echo out of order >&2; exit 3"),
            "out of order",
        ),
    ],
    ids=["none", "wrong", "broken"],
)
def test_without_a_compiler(setup, advice, folder, tmp_path, monkeypatch):
    expected = support.run(ms_optim.SGD(support.parameters()), 2)
    monkeypatch.setattr(fallback, "_reasons_given", set())
    setup(tmp_path, monkeypatch)
    with pytest.warns(RuntimeWarning, match=f"(?s)primitive backend.*{advice}"):
        optimizer = ms_optim.SGD(support.parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert ms_optim.Adam(support.parameters()).backend == optimizer.backend == "primitive"
    support.assert_same(support.run(optimizer, 2), expected)
    with pytest.raises(ms_optim.FusedUnavailableError, match=advice):
        ms_optim.SGD(support.parameters(), backend="fused")


def test_the_environment_sets_the_default_backend(monkeypatch):
    params = [support.parameter(np.ones(2))]
    monkeypatch.setenv("MS_OPTIM_BACKEND", "primitive")
    assert ms_optim.SGD(params).backend == "primitive"
    assert ms_optim.SGD(params, backend="fused").backend == "fused"
    monkeypatch.setenv("MS_OPTIM_BACKEND", "quick")
    with pytest.raises(ValueError, match=r"MS_OPTIM_BACKEND .* 'quick'"):
        ms_optim.SGD(params)
