"""Jobs that lose a rank or a link. They end, and their last save resumes."""

import shutil
import time

import psutil
import pytest

from tests import support
from tests.st.engine.ranks import saving_run
from tests.st.engine.ranks.exchanges import Run
from tests.st.engine.ranks.launch import on_loopback, started, status_of
from tests.st.engine.ranks.mishaps import ip, killed, on_both, progress, two_hosts

pytestmark = [
    pytest.mark.skipif(support.DEVICE != "CPU", reason="needs a GPU for each rank"),
    pytest.mark.filterwarnings("ignore:the save .* was cut off"),
]
ENDLESS = 10**6


def script(folder, steps=ENDLESS):
    return [saving_run.__file__, str(folder), str(steps)]


def assert_each_resumes(saves):
    """`saves` are folders, from the earliest on, each with the last step known to be saved."""
    alone = Run(**saving_run.SETTINGS)
    for folder, saved in saves:
        run = saving_run.resumed(folder)
        assert run.calls in (saved, saved + saving_run.STEPS_BETWEEN_SAVES)
        found, expected = run.outcome(), alone.train(run.calls - alone.calls).outcome()
        support.assert_close(found["weights"], expected["weights"])
        support.assert_close([*found["state"].values()], [*expected["state"].values()])


@pytest.mark.full
def test_a_kill_at_any_moment_loses_only_the_steps_since_the_last_save(tmp_path):
    folder = tmp_path / "run"
    with started(on_loopback(3), script(folder), tmp_path) as job:
        workers = [psutil.Process(pid) for pid, _ in progress(folder, 3)]
        saves = killed(workers, folder, lambda: max(step for _, step in progress(folder, 3)))
        assert status_of(job, tmp_path, 120) != 0
    assert_each_resumes(saves)


@pytest.fixture
def hosts():
    yield from two_hosts()


def test_a_cut_link_ends_the_job_on_both_hosts_and_the_last_save_resumes(hosts, tmp_path):
    folder = tmp_path / "run"
    with on_both(hosts, script(folder), tmp_path / "cut", 18731) as jobs:
        progress(folder, 2)
        ip("-n", hosts[1], "link", "set", "wire", "down")
        start = time.time()
        for rank, (job, logs) in enumerate(jobs):
            assert status_of(job, logs, 180) != 0
            print(f"host {rank} had ended after {time.time() - start:.0f} s")
            text = (logs / f"worker_{rank}.log").read_text()
            assert f"rank {rank} has waited" in text or f"rank {rank} lost the other" in text
    saved = max(step for _, step in progress(folder, 2))
    cut = shutil.copytree(folder, tmp_path / "copy")
    ip("-n", hosts[1], "link", "set", "wire", "up")
    with on_both(hosts, script(folder, saved + 6), tmp_path / "resumed", 18732) as jobs:
        assert [status_of(job, logs, 300) for job, logs in jobs] == [0, 0]
    assert_each_resumes([(cut, saved), (folder, saved + 6)])
