"""Times steps of this checkout and of another, which take turns in one run.

    git worktree add /tmp/earlier COMMIT && python benchmarks/against_checkout.py /tmp/earlier

Each checkout runs in a process of its own. A ratio is the median of the rounds' ratios.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

CASES = {
    "AdamW, resnet50": ("AdamW", "resnet50", {}),
    "AdamW, small": ("AdamW", "small", {}),
    "Adam, resnet50": ("Adam", "resnet50", {}),
    "Adam, small": ("Adam", "small", {}),
    "Momentum, small": ("Momentum", "small", {"momentum": 0.9}),
    "ASGD, small": ("ASGD", "small", {}),
    "Lamb with clip_norm, small": ("Lamb", "small", {"clip_norm": 1.0}),
    "torch_style.NAdam, small": ("torch_style.NAdam", "small", {}),
    "LazyAdam, table": ("LazyAdam", "table", {}),
    "LazyAdam with clip_norm, table": ("LazyAdam", "table", {"clip_norm": 1.0}),
}
SECONDS_IN_A_TURN = 0.1


def build_step(case, mode, backend):
    import operator

    import mindspore as ms
    import numpy as np

    import ms_optim
    from ms_optim._mindspore import wait_for_queued_ops
    from ms_optim.bench.workloads import WORKLOADS

    class Step(ms.nn.Cell):
        def __init__(self, optimizer, gradients):
            super().__init__(auto_prefix=False)
            self.optimizer, self.gradients = optimizer, ms.ParameterTuple(gradients)

        def construct(self):
            return self.optimizer(self.gradients)

    ms.set_device("CPU")
    ms.set_context(mode=ms.GRAPH_MODE if mode == "graph" else ms.PYNATIVE_MODE)
    name, workload, options = CASES[case]
    build, random = operator.attrgetter(name)(ms_optim), np.random.default_rng(0)
    if workload == "table":
        table = ms_optim.sparse.Embedding(100_000, 32)
        optimizer = build(table.trainable_params(), 1e-3, backend=backend, **options)
        step = ms.nn.TrainOneStepCell(table, optimizer)
        ids = ms.Tensor(random.integers(100_000, size=1024, dtype=np.int32))
        return lambda: step(ids).asnumpy()
    weights, gradients = (
        [
            ms.Parameter(random.random(s, np.float32), f"{kind}{n}")
            for n, s in enumerate(WORKLOADS[workload])
        ]
        for kind in "wg"
    )
    optimizer = build(weights, 1e-3, backend=backend, **options)
    if mode == "graph":
        step = Step(optimizer, gradients)
        return lambda: step().asnumpy()
    plain = tuple(each * 1 for each in gradients)
    return lambda: (optimizer(plain), wait_for_queued_ops())


def serve(case, mode, backend):
    """For each line that arrives, take a turn and print the median seconds of its steps."""
    step = build_step(case, mode, backend)
    for _ in sys.stdin:
        times, end = [], time.perf_counter() + SECONDS_IN_A_TURN
        while len(times) < 3 or time.perf_counter() < end:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)


def compare(checkouts, arguments, rounds):
    command = [sys.executable, __file__, "--serve", *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    workers = [
        subprocess.Popen(
            command, env={**os.environ, "PYTHONPATH": str(each), "GLOG_v": "3"}, **pipes
        )
        for each in checkouts
    ]

    def turn(worker):
        time.sleep(SECONDS_IN_A_TURN / 2)  # The other's threads spin for a while after its turn.
        worker.stdin.write("\n")
        return float(worker.stdout.readline())

    times = [[turn(worker) for worker in workers] for _ in range(1 + rounds)][1:]
    for worker in workers:
        worker.communicate()
    medians = [statistics.median(each) * 1e3 for each in zip(*times)]
    return *medians, statistics.median(ours / theirs for ours, theirs in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--modes", nargs="+", default=["pynative", "graph"])
    parser.add_argument("--backends", nargs="+", default=["fused", "primitive"])
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    checkouts = Path(__file__).resolve().parents[1], given.checkout.resolve()
    print(
        "| Step | Mode | Backend | This, ms | Other, ms | This ÷ other |\n|---|---|---|---|---|---|"
    )
    for backend, case, mode in itertools.product(given.backends, given.cases, given.modes):
        ours, theirs, ratio = compare(checkouts, (case, mode, backend), given.rounds)
        print(
            f"| {case} | {mode} | {backend} | {ours:.3f} | {theirs:.3f} | {ratio:.2f} |", flush=True
        )


if __name__ == "__main__":
    serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main()
