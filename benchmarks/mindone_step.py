"""Times the whole step of distilgpt2 in mindone's Trainer, and measures the process's peak memory.

    python benchmarks/mindone_step.py

It needs what ci/toolkits.txt lists, and downloads the model. The three sides are the Trainer's own
optimizer, the same script under `ms-optim run`, and our class with its state in 8 bits. One process
for each stays alive, and they take steps in turns, so that all meet the same noise.
"""

import argparse
import contextlib
import dataclasses
import resource
import statistics
import subprocess
import sys
import tempfile
import time

from mindcv_step import timed

SIDES = {
    "mindone's optimizer": ([], "float32"),
    "ms-optim run": (["-m", "ms_optim", "run"], "float32"),
    "ours, int8 state": ([], "int8"),
}
WARM_UP = 1  # Steps that are not timed.


def serve(arguments):
    """Takes a step for each line of its input: whole ones, and then as many of the optimizer's."""
    import mindspore as ms
    import numpy as np
    from mindone.transformers import AutoModelForCausalLM
    from mindone.transformers.mindspore_adapter import MindSporeArguments
    from mindone.transformers.trainer import Trainer
    from mindone.transformers.training_args import TrainingArguments
    from transformers import TrainerCallback

    @dataclasses.dataclass
    class Settings(MindSporeArguments, TrainingArguments):
        pass

    class InTurns(TrainerCallback):
        def on_step_begin(self, *_, **others):
            sys.stdin.readline()
            self.start = time.perf_counter()

        def on_step_end(self, *_, optimizer, **others):
            optimizer.parameters[-1].asnumpy()
            print(f"took {1000 * (time.perf_counter() - self.start)}", flush=True)

    class Halfway(TrainerCallback):
        """Leaves the second half of the schedule for the optimizer's steps alone."""

        def on_step_end(self, args, state, control, **others):
            control.should_training_stop = state.global_step == steps

    def collate(rows):
        return dict.fromkeys(("input_ids", "labels"), np.stack([row["labels"] for row in rows]))

    if ms.get_context("device_target") == "CPU":  # It has no kernel there.
        ms.mint.addmm = lambda bias, x, weight: x @ weight + bias
    model = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="eager")
    steps, optimizer = WARM_UP + arguments.rounds, None
    shape = steps * arguments.batch, arguments.tokens
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=shape)
    if arguments.serve != "float32":
        import ms_optim

        weights = model.trainable_params()
        optimizer = ms_optim.AdamWeightDecay(weights, 5e-5, eps=1e-8, state_dtype=arguments.serve)
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(
            output_dir=folder,
            device_target=ms.get_context("device_target"),
            per_device_train_batch_size=arguments.batch,
            max_steps=2 * steps,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = [{"labels": row} for row in tokens]
        parts = {"callbacks": [turns := InTurns(), Halfway()], "optimizers": (optimizer, None)}
        trainer = Trainer(model, settings, collate, data, **parts)
        trainer.train()
    print(f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6}", flush=True)
    gradients = tuple(each * 1e-3 for each in trainer.optimizer.parameters)
    for _ in range(steps):
        turns.on_step_begin()
        trainer.optimizer(gradients)
        turns.on_step_end(optimizer=trainer.optimizer)


def in_turns(servers, rounds):
    """Each server's times."""
    times = [list(map(timed, servers)) for _ in range(WARM_UP + rounds)]
    return list(zip(*times[WARM_UP:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="in each sequence")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve(arguments)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(
                subprocess.Popen([sys.executable, *start, *sys.argv, "--serve", state], **pipes)
            )
            for start, state in SIDES.values()
        ]
        wholes = in_turns(servers, arguments.rounds)
        peaks = [
            next(float(line.split()[1]) for line in each.stdout if line.startswith("peak "))
            for each in servers
        ]
        alone = in_turns(servers, arguments.rounds)
    print("side                 step ms  (fastest, slowest)  optimizer alone ms  peak MB")
    for name, times, own, peak in zip(SIDES, wholes, alone, peaks):
        spread = f"{statistics.median(times):7.0f} {min(times):9.0f} {max(times):8.0f}"
        print(f"{name:20} {spread} {statistics.median(own):20.0f} {peak:8.0f}")


if __name__ == "__main__":
    main()
