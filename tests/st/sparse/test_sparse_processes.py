"""Host tables that several processes share."""

import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ms_optim
from ms_optim import sparse

SCRIPT = """
import multiprocessing, os, signal, sys, time
import numpy as np
import ms_optim

def slowly(apply):
    return lambda *batch: (time.sleep(0.05), apply(*batch))

def work(table):
    table._apply = slowly(table._apply)
    for _ in range(3):
        table.update([1], table.gather([0]))

if __name__ == "__main__":
    weights = np.lib.format.open_memmap("weights.npy", "w+", np.float32, (2, 1))
    weights[0] = 2
    options = {"learning_rate": 1, "staleness": 3}
    shared = ms_optim.sparse.HostTable(weights, ms_optim.SGD, shared=True, **options)
    child = multiprocessing.get_context("spawn").Process(target=work, args=(shared,))
    child.start()
    child.join()
    print(shared.weights.tolist(), shared.step, flush=True)
    if sys.argv[1] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    work(ms_optim.sparse.HostTable(weights, ms_optim.SGD, **options))
"""


def shared_memory_in_use():
    return {path.name for path in Path("/dev/shm").glob("*") if not path.name.startswith("sem.")}


@pytest.mark.parametrize("ending", ["exit", pytest.param("killed", marks=pytest.mark.full)])
def test_a_spawned_process_shares_the_table_and_exits_flush(ending, tmp_path):
    """Neither process calls flush, and both end with updates pending."""
    (tmp_path / "run.py").write_text(SCRIPT)
    before = shared_memory_in_use()
    done = subprocess.run(
        [sys.executable, "run.py", ending],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout.splitlines()[-1:] == ["[[2.0], [-6.0]] 3"], done.stderr
    assert shared_memory_in_use() <= before
    if ending == "killed":
        assert done.returncode == -signal.SIGKILL
    else:
        assert np.load(tmp_path / "weights.npy").tolist() == [[2], [-6]]


def test_forked_processes_update_their_own_rows_at_once():
    table = sparse.HostTable(np.zeros((2, 3), "f4"), sparse.RowAdagrad, shared=True, staleness=2)
    table.update([0, 1], np.ones((2, 3)))  # The parent's thread exists before the fork.
    table.flush()

    def work(row):
        for _ in range(200):
            table.update([row], np.ones((1, 3)))

    children = [multiprocessing.get_context("fork").Process(target=work, args=(i,)) for i in (0, 1)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert table.state["accum"].tolist() == [201, 201]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_shared_memory_has_no_name_and_ends_with_the_table():
    def held():
        files = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
        return [name for name in files if "ms_optim-table" in name]

    before = held()
    table = sparse.HostTable(np.zeros((2, 3), "f4"), ms_optim.SGD, shared=True)
    assert len(held()) > len(before) and all(name.endswith("(deleted)") for name in held())
    del table
    assert len(held()) <= len(before)
