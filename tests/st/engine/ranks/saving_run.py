"""What `msrun` starts: a sharded run that resumes from a folder, and saves there as it goes.

After each save, a rank writes its process id and the step into a file of its own beside the folder.
"""

import os
import sys
from pathlib import Path

import mindspore as ms

import ms_optim
from ms_optim.engine.ranks.job import join
from ms_optim.support.files import write_atomically
from tests.st.engine.ranks.exchanges import Run

# A larger eps keeps the rounding of small gradients from growing over many steps.
SETTINGS = {"shard": True, "clip_norm": 0.5, "learning_rate": 1e-3, "eps": 1e-3}
STEPS_BETWEEN_SAVES = 2


def resumed(folder):
    run = Run(**SETTINGS)
    if Path(folder, "manifest.json").exists():
        ms_optim.load_shards(folder, run.optimizer, run.network)
    run.calls = run.optimizer.global_step.asnumpy().item()
    return run


if __name__ == "__main__":
    folder, steps = Path(sys.argv[1]), int(sys.argv[2])
    ms.set_device("CPU")
    rank = join().own
    ms.set_auto_parallel_context(parallel_mode=ms.ParallelMode.DATA_PARALLEL, gradients_mean=True)
    run = resumed(folder)
    while run.calls < steps:
        ms_optim.save_shards(folder, run.train(STEPS_BETWEEN_SAVES).optimizer, run.network)
        write_atomically(folder.with_suffix(f".{rank}"), f"{os.getpid()} {run.calls}".encode())
