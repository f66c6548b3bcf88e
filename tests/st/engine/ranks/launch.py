"""Runs cases on several ranks under `msrun`, on this machine's loopback and in bounded time."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT

LOOPBACK = "127.0.0.1"


@dataclass
class Job:
    folder: Path
    ranks: int
    status: int

    def results(self, case):
        """What the case returned on each rank."""
        paths = [self.folder / f"{case}.{rank}.pickle" for rank in range(self.ranks)]
        if not all(path.exists() for path in paths):
            pytest.fail(f"not all ranks finished {case}:\n{_logs(self.folder)}", pytrace=False)
        return [pickle.loads(path.read_bytes()) for path in paths]


def launch(ranks, cases, folder, limit=900):
    """`cases` maps a name to a function of `cases.py`, or "module:function", and its keywords."""
    (folder / "cases.json").write_text(json.dumps(cases))
    script = [str(Path(__file__).with_name("rank.py")), str(folder)]
    return Job(folder, ranks, msrun(ranks, script, folder, limit))


def msrun(ranks, words, folder, limit=300):
    """The exit status. Each rank's log is in `folder`."""
    with started(on_loopback(ranks), words, folder) as job:
        return status_of(job, folder, limit)


def on_loopback(ranks):
    counts = [f"--worker_num={ranks}", f"--local_worker_num={ranks}"]
    return [*counts, f"--master_addr={LOOPBACK}", f"--master_port={_free_port()}"]


@contextlib.contextmanager
def started(options, words, folder, address=LOOPBACK, prefix=()):
    """Yields an `msrun` that runs in the background, and ends what is left of it afterwards."""
    programs = Path(sys.executable).parent  # msrun starts whichever `python` comes first.
    environment = {
        **os.environ,
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
        "MS_WORKER_IP": address,
        "MS_NODE_TIMEOUT": "15",  # How long the scheduler outlives a dead rank.
    }
    command = [*prefix, sys.executable, "-m", "mindspore.parallel.cluster.run", *options]
    command += [f"--log_dir={folder}", "--join=True", *words]
    with (folder / "msrun.out").open("w") as output:
        job = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        yield job
    finally:
        if job.poll() is None:  # Its workers are in sessions of their own.
            parent = psutil.Process(job.pid)
            for process in [*parent.children(recursive=True), parent]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            job.wait()


def status_of(job, folder, limit):
    try:
        return job.wait(limit)
    except subprocess.TimeoutExpired:
        pytest.fail(f"the job hung for {limit} s:\n{_logs(folder)}", pytrace=False)


def _free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


def _logs(folder):
    paths = sorted(folder.glob("worker_*.log")) or [folder / "msrun.out"]
    return "\n".join(f"--- {path}\n{path.read_text(errors='replace')[-2000:]}" for path in paths)
