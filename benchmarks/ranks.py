"""Peak memory and traffic of a whole `TrainStep` on CPU ranks, in bytes a weight for each rank.

    python benchmarks/ranks.py [--ranks 2] [--tensors 16]

AdamW trains a stack of 1024 x 1024 float32 layers. Each case is a job of its own, since MindSpore
keeps memory that it has used. The peak is the growth of the resident set since before the network
was built. Traffic is what the kernel counts as sent on the rank's TCP connections.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

WIDTH, UPDATES = 1024, 3
CASES = [
    (mode, shard, accumulate)
    for mode, accumulate in (("pynative", 1), ("pynative", 4), ("graph", 1))
    for shard in (False, True)
]


def bytes_sent():
    listed = subprocess.run(["ss", "-tinpOH"], capture_output=True, text=True, check=True).stdout
    own = (line for line in listed.splitlines() if f"pid={os.getpid()}," in line)
    return sum(int(count) for line in own for count in re.findall(r"bytes_acked:(\d+)", line))


def measure(mode, shard, accumulate, tensors):
    import mindspore as ms
    import numpy as np
    from mindspore import nn

    import ms_optim
    from ms_optim.bench.measure import peak, reset_peak
    from ms_optim.engine.ranks.job import join

    ms.set_device("CPU")
    ms.set_context(mode=ms.GRAPH_MODE if mode == "graph" else ms.PYNATIVE_MODE)
    ranks = join()
    ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)

    def trainer(width):
        start = np.eye(width, dtype=np.float32)
        layers = [nn.Dense(width, width, ms.Tensor(start), has_bias=False) for _ in range(tensors)]
        network = nn.SequentialCell(layers)
        optimizer = ms_optim.AdamW(network.trainable_params(), shard=shard, accumulate=accumulate)
        step = ms_optim.TrainStep(network, optimizer, nn.MSELoss())
        batch = np.random.default_rng(ranks.own).normal(size=(2, 4, width)).astype(np.float32)
        return lambda: [step(*map(ms.Tensor, batch)).asnumpy() for _ in range(accumulate)]

    trainer(16)()  # MindSpore's own start is not the step's.
    held = reset_peak()
    update = trainer(WIDTH)
    update()
    ranks.barrier("measuring")
    sent = bytes_sent()
    for _ in range(UPDATES):
        update()
    ranks.barrier("measuring")
    figures = [peak() - held, (bytes_sent() - sent) / UPDATES]
    most = ranks.max("measuring", figures) / (tensors * WIDTH**2)
    if ranks.own == 0:
        Path("figures.json").write_text(json.dumps(most.tolist()))


def launch(case, ranks, tensors):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "mindspore.parallel.cluster.run", "--join=True"]
        command += [f"--worker_num={ranks}", f"--local_worker_num={ranks}", f"--master_port={port}"]
        command += [str(Path(__file__).resolve()), f"--case={case}", f"--tensors={tensors}"]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = {**os.environ, "PATH": path, "MS_WORKER_IP": "127.0.0.1"}
        if subprocess.run(command, cwd=folder, env=environment, capture_output=True).returncode:
            sys.exit("\n".join(log.read_text() for log in Path(folder).glob("worker_*.log")))
        return json.loads(Path(folder, "figures.json").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tensors", type=int, default=16)
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(CASES)))
    parser.add_argument("--case", type=int, help="the row that this rank measures, under msrun")
    arguments = parser.parse_args()
    if arguments.case is not None:
        return measure(*CASES[arguments.case], arguments.tensors)
    print("| Mode | shard | accumulate | Peak | Sent for an update |\n|---|---|---|---|---|")
    for row in arguments.rows:
        most, sent = launch(row, arguments.ranks, arguments.tensors)
        print("| {} | {} | {} |".format(*CASES[row]), f"{most:.1f} | {sent:.2f} |", flush=True)


if __name__ == "__main__":
    main()
