"""Kills ranks, and lays links between hosts that can be cut."""

import contextlib
import random
import shutil
import subprocess
import time
import uuid

import psutil
import pytest

from tests.st.engine.ranks.launch import started

ADDRESSES = ("10.203.0.1", "10.203.0.2")


def progress(folder, ranks):
    """Each rank's process id and last saved step, once all have saved."""
    paths, deadline = [folder.with_suffix(f".{rank}") for rank in range(ranks)], time.time() + 300
    while not all(path.exists() for path in paths):
        assert time.time() < deadline, "the job never saved"
        time.sleep(0.2)
    return [tuple(map(int, path.read_text().split())) for path in paths]


def killed(workers, folder, last_saved, moments=25):
    """Kill a worker. Return what that left, after what earlier kills would have, with the steps.

    A copy of the folder while all ranks are stopped is what a kill would leave then.
    """
    generator, saves = random.Random(0), []
    for number in range(moments):
        time.sleep(generator.uniform(0, 0.4))
        for each in workers:
            each.suspend()
        while any(each.status() != psutil.STATUS_STOPPED for each in workers):
            time.sleep(0.001)
        saves.append((shutil.copytree(folder, f"{folder}-copy{number}"), last_saved()))
        for each in workers:
            each.resume()
    time.sleep(generator.uniform(0, 0.4))
    generator.choice(workers).kill()
    _, alive = psutil.wait_procs(workers, 120)
    assert not alive
    return [*saves, (folder, last_saved())]


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


def two_hosts():
    """For a fixture: two network namespaces, joined only to each other."""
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
