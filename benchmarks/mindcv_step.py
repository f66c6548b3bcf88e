"""Times the whole training step of mindcv's ResNet-18, with `ms-optim run` and without.

    ONEDNN_MAX_CPU_ISA=AVX2 python benchmarks/mindcv_step.py

It needs mindcv. The step is built by mindcv's own factories, as its train.py does. One process for
each side stays alive, and they take steps in turns, so that both meet the same noise.
Without the variable, MindSpore 2.9 and 2.10 convolve 100 times more slowly on an AVX-512 processor.
"""

import argparse
import statistics
import subprocess
import sys
import time

MODES = {"graph": 0, "pynative": 1}
REST_SECONDS = 0.2  # The other side's threads spin for a while after its step.


def serve(mode, optimizer_name, batch, size):
    """Takes a step for each line of its input, and prints the milliseconds."""
    import mindspore as ms
    import numpy as np
    from mindcv import create_loss, create_model
    from mindcv.optim import create_optimizer
    from mindcv.scheduler import create_scheduler
    from mindcv.utils import create_trainer

    ms.set_context(mode=MODES[mode])
    network = create_model("resnet18")
    rates = create_scheduler(1000, "cosine_decay", 0.01, num_epochs=10)
    optimizer = create_optimizer(network, optimizer_name, rates, weight_decay=1e-4)
    trainer = create_trainer(network, create_loss("CE"), optimizer, None, "O0", None, "fixed")
    step = trainer.train_network.set_train()
    images = ms.Tensor(np.random.default_rng(0).normal(size=(batch, 3, size, size)), ms.float32)
    labels = ms.Tensor(np.arange(batch), ms.int32)
    for _ in sys.stdin:
        start = time.perf_counter()
        step(images, labels).asnumpy()
        optimizer.parameters[-1].asnumpy()
        print(f"took {1000 * (time.perf_counter() - start)}", flush=True)


def timed(server):
    time.sleep(REST_SECONDS)
    print(file=server.stdin, flush=True)
    return next(float(line.split()[1]) for line in server.stdout if line.startswith("took "))


def compare(case, rounds):
    """The first step and the median of the others, of the stock side and of ours."""
    words = [__file__, "--serve", *map(str, case)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, *words], **pipes) as stock,
        subprocess.Popen([sys.executable, "-m", "ms_optim", "run", *words], **pipes) as ours,
    ):
        times = [(timed(stock), timed(ours)) for _ in range(rounds + 2)]
    return times[0], [statistics.median(side) for side in zip(*times[2:])]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--optimizers", nargs="+", default=["momentum"])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224, help="of an image's side")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--serve", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        mode, name, batch, size = arguments.serve
        return serve(mode, name, int(batch), int(size))
    print("optimizer  mode      stock ms  ms-optim run ms  ratio  first steps, s")
    for name in arguments.optimizers:
        for mode in arguments.modes:
            first, (stock, ours) = compare(
                (mode, name, arguments.batch, arguments.size), arguments.rounds
            )
            firsts = " / ".join(f"{each / 1000:.1f}" for each in first)
            print(
                f"{name:10} {mode:9} {stock:8.0f} {ours:16.0f} {stock / ours:6.2f}  {firsts}",
                flush=True,
            )


if __name__ == "__main__":
    main()
