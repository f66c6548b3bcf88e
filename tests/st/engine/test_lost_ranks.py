"""Jobs that lose a rank or a link. They end, and their last save resumes."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import time
import uuid

import psutil
import pytest

from tests import support
from tests.st.engine.ranks import saving_run
from tests.st.engine.ranks.exchanges import Run
from tests.st.engine.ranks.launch import on_loopback, started, status_of

pytestmark = [
    pytest.mark.skipif(support.DEVICE != "CPU", reason="needs a GPU for each rank"),
    pytest.mark.filterwarnings("ignore:the save .* was cut off"),
]
ENDLESS, MOMENTS = 10**6, 25
ADDRESSES = ("10.203.0.1", "10.203.0.2")


def script(folder, steps=ENDLESS):
    return [saving_run.__file__, str(folder), str(steps)]


def progress(folder, ranks):
    """Each rank's process id and last saved step, once all have saved."""
    paths, deadline = [folder.with_suffix(f".{rank}") for rank in range(ranks)], time.time() + 300
    while not all(path.exists() for path in paths):
        assert time.time() < deadline, "the job never saved"
        time.sleep(0.2)
    return [tuple(map(int, path.read_text().split())) for path in paths]


def assert_each_resumes(saves):
    """`saves` are folders, from the earliest on, each with the last step known to be saved."""
    alone = Run(**saving_run.SETTINGS)
    for folder, saved in saves:
        run = saving_run.resumed(folder)
        assert run.calls in (saved, saved + saving_run.STEPS_BETWEEN_SAVES)
        found, expected = run.outcome(), alone.train(run.calls - alone.calls).outcome()
        support.assert_close(found["weights"], expected["weights"])
        support.assert_close([*found["state"].values()], [*expected["state"].values()])


def test_a_kill_at_any_moment_loses_only_the_steps_since_the_last_save(tmp_path):
    """A copy of the folder while all ranks are stopped is what a kill would leave then."""
    folder, generator, saves = tmp_path / "run", random.Random(0), []
    with started(on_loopback(3), script(folder), tmp_path) as job:
        workers = [psutil.Process(pid) for pid, _ in progress(folder, 3)]
        for number in range(MOMENTS):
            time.sleep(generator.uniform(0, 0.4))
            for each in workers:
                each.suspend()
            while any(each.status() != psutil.STATUS_STOPPED for each in workers):
                time.sleep(0.001)
            saved = max(step for _, step in progress(folder, 3))
            saves.append((shutil.copytree(folder, tmp_path / f"copy{number}"), saved))
            for each in workers:
                each.resume()
        time.sleep(generator.uniform(0, 0.4))
        os.kill(generator.choice(workers).pid, signal.SIGKILL)
        assert status_of(job, tmp_path, 120) != 0
    assert_each_resumes([*saves, (folder, max(step for _, step in progress(folder, 3)))])


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def hosts():
    """Two network namespaces, joined only to each other."""
    names = [f"ms-optim-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with contextlib.ExitStack() as made:
        try:
            for name in names:
                ip("netns", "add", name)
                made.callback(ip, "netns", "delete", name)
            peer = ("peer", "name", "wire", "netns", names[1])
            ip("-n", names[0], "link", "add", "wire", "type", "veth", *peer)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces here: {error}")
        for name, address in zip(names, ADDRESSES):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "lo", "up")
            ip("-n", name, "link", "set", "wire", "up")
        yield names


@contextlib.contextmanager
def on_both(hosts, words, logs, port):
    """Yields each host's `msrun`, with the folder of its logs."""
    options = ["--worker_num=2", "--local_worker_num=1"]
    options += [f"--master_addr={ADDRESSES[0]}", f"--master_port={port}"]
    with contextlib.ExitStack() as stack:
        jobs = []
        for node, (name, address) in enumerate(zip(hosts, ADDRESSES)):
            (own := logs / f"host{node}").mkdir(parents=True)
            inside = ("ip", "netns", "exec", name)
            job = started([*options, f"--node_rank={node}"], words, own, address, inside)
            jobs.append((stack.enter_context(job), own))
        yield jobs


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
