"""Threads, and processors without wide vectors."""

import platform
import subprocess
import sys
from dataclasses import replace

import mindspore as ms
import numpy as np
import pytest

import ms_optim
from ms_optim.backends.fused import compilers, library
from tests import support

pytestmark = pytest.mark.skipif(support.DEVICE != "CPU", reason="about the CPU kernels")

SHAPES = [(300_001,), (7,), (70, 1000)]
THREADS_AND_FORK = """
import os, signal, threading, mindspore as ms, numpy as np, ms_optim
from ms_optim.backends.fused import library
ms.device_context.cpu.op_tuning.threads_num(1)
print(library.thread_count())
os.environ["MS_OPTIM_NUM_THREADS"] = "4"
weight = ms.Parameter(np.zeros(1 << 20, np.float32), name="w")
optimizer, gradients = ms_optim.SGD([weight], 1), [ms.Tensor(np.ones(1 << 20, np.float32))]
def threads_started_by_a_step():
    before = len(os.listdir("/proc/self/task"))
    optimizer(gradients)
    return len(os.listdir("/proc/self/task")) - before
print(threads_started_by_a_step(), threads_started_by_a_step(), flush=True)
if os.fork() == 0:
    signal.alarm(60)
    print(threads_started_by_a_step() >= 3, set(weight.asnumpy().tolist()), flush=True)
    os._exit(0)
print(os.wait()[1])
"""


def outcome(**options):
    params = support.parameters(SHAPES, options.pop("dtype", ms.float32))
    optimizer = ms_optim.Lamb(params, 0.01, clip_norm=1.0, backend="fused", **options)
    return [*support.run(optimizer, 3), *support.state_of(optimizer).values()]


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    results = []
    for count in ("1", "5"):
        monkeypatch.setenv("MS_OPTIM_NUM_THREADS", count)
        results.append(outcome())
    support.assert_same(*results)


def test_thread_settings(monkeypatch):
    monkeypatch.delenv("MS_OPTIM_NUM_THREADS", raising=False)
    monkeypatch.setattr(library, "usable_cores", lambda: 6)
    for openmp, expected in (("", 6), ("3", 3), ("2,1", 2), ("64", 6)):
        monkeypatch.setenv("OMP_NUM_THREADS", openmp)
        assert library.thread_count() == expected
    monkeypatch.setenv("MS_OPTIM_NUM_THREADS", "0")
    with pytest.raises(ValueError, match=r"MS_OPTIM_NUM_THREADS .* '0'"):
        library.thread_count()


def test_threads_follow_mindspores_setting_and_survive_fork():
    done = subprocess.run(
        [sys.executable, "-c", THREADS_AND_FORK], capture_output=True, text=True, timeout=180
    )
    assert done.stdout.splitlines() == ["1", "3 0", "True {-3.0}", "0"], done.stderr


@pytest.fixture(params=["x86-64", "haswell"])
def older_processor(request, monkeypatch):
    if platform.machine() != "x86_64" or "avx2" not in compilers.cpu_compiler().processor:
        pytest.skip("needs a processor that can run both")
    native = compilers.cpu_compiler()
    older = replace(
        native, flags=(*(f for f in native.flags if "march" not in f), f"-march={request.param}")
    )
    return lambda: monkeypatch.setattr(compilers, "cpu_compiler", lambda: older)


def test_narrower_vectors_give_the_same_numbers(older_processor):
    options = {"dtype": ms.bfloat16, "state_dtype": "int8"}
    expected = outcome(**options)
    older_processor()
    support.assert_close(outcome(**options), expected, 1e-6)


def test_every_float16_converts_as_in_numpy(older_processor):
    older_processor()
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    wide = every.astype(np.float32)
    # Halfway to the next value, and either side of that.
    with np.errstate(all="ignore"):
        for change in (0, 0.499, 0.5, 0.501):
            gradient = np.nan_to_num(np.spacing(every).astype(np.float32), posinf=32) * np.float32(
                -change
            )
            weight = ms.Parameter(ms.Tensor(every.copy()), name="w")
            ms_optim.Momentum([weight], 1, 0, backend="fused")([ms.Tensor(gradient)])
            expected = (wide - (gradient + 0 * wide)).astype(np.float16)
            np.testing.assert_array_equal(weight.asnumpy(), expected)


def test_state_that_bypasses_the_cache_is_written_and_read_back():
    shapes = [(1 << 22,), (1003,)]
    large = ms_optim.ASGD(support.parameters(shapes), t0=1, backend="fused")
    support.assert_same(support.run(large, 2), support.values(large.ax))
    second, third = support.values(large.ax), support.run(large, 1, first=2)
    support.assert_same(third, support.values(large.ax))
    fourth = support.run(large, 1, first=3)
    assert not np.array_equal(second[0], third[0])
    support.assert_close(support.values(large.ax), [(a + b) / 2 for a, b in zip(third, fourth)])
