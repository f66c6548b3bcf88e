"""The steps and seconds that optimizers take to the final loss of a tuned `nn.AdamWeightDecay`.

    python benchmarks/time_to_loss.py tinyshakespeare.txt [--record runs.json]

Two networks predict the next character: a transformer, and a gated MLP with no attention. Every
run is a whole schedule, since a loss in mid-schedule says little. Each optimizer gets the same
search for its peak rate, on the first seed. It then runs shorter or longer schedules on three
seeds, until their mean validation loss has crossed the stock optimizer's, and the steps are
interpolated between the last two lengths. Seconds are those steps times the time of a whole
training step in graph mode, for which the optimizers take turns.

It takes about an hour. `--record` keeps the losses, so that it can be stopped and resumed.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

import ms_optim
from ms_optim.bench.timing import Contender, in_turns

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
from transformer import CONTEXT, Linear, Text, Transformer, batch, mean_loss, windows

STOCK = "nn.AdamWeightDecay"
OPTIMIZERS = (STOCK, "AdamW", "Muon", "NorMuon", "SOAP", "ScheduleFreeAdamW")
STEPS, SEEDS, DECAY, BETA2 = 800, (0, 1, 2), 0.1, 0.95
RATES = (0.004, 0.008, 0.016, 0.032)  # The search goes on past an end while that end is the best.
LENGTH_FACTOR, MOST_LENGTHS, VALIDATION_BATCHES = 2**0.5, 4, 32


class GatedBlock(nn.Cell):
    def __init__(self, random: np.random.Generator, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm((width,))
        self.gate, self.up = (Linear(random, width, 2 * width, ms.float32) for _ in range(2))
        self.down = Linear(random, 2 * width, width, ms.float32)

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        normal = self.norm(x)
        gate = self.gate(normal)
        return x + self.down(gate * ops.sigmoid(gate) * self.up(normal))


class GatedNetwork(nn.Cell):
    """Three SwiGLU blocks on the joined embeddings of the last 8 characters."""

    SEEN, WIDTH = 8, 128

    def __init__(self, vocabulary: int, seed: int) -> None:
        super().__init__()
        random = np.random.default_rng(seed)
        table = random.normal(0, 0.1, (vocabulary, self.WIDTH // self.SEEN))
        self.embedding = ms.Parameter(ms.Tensor(table, ms.float32))
        self.blocks = nn.SequentialCell([GatedBlock(random, self.WIDTH) for _ in range(3)])
        self.norm = nn.LayerNorm((self.WIDTH,))
        self.head = Linear(random, self.WIDTH, vocabulary, ms.float32)
        self.cross_entropy = ops.SoftmaxCrossEntropyWithLogits()

    def construct(self, tokens: ms.Tensor, targets: ms.Tensor) -> ms.Tensor:
        x = ops.gather(self.embedding, tokens, 0).reshape(-1, self.WIDTH)
        logits = self.head(self.norm(self.blocks(x)))
        return self.cross_entropy(logits, ops.one_hot(targets, logits.shape[1]).float())[0].mean()


def transformer_batch(tokens: np.ndarray, random: np.random.Generator) -> tuple[ms.Tensor, ...]:
    rows = windows(tokens, random, 32, CONTEXT + 1)
    return batch(rows[:, :-1], rows[:, 1:], np.ones((32, CONTEXT)))


def gated_batch(tokens: np.ndarray, random: np.random.Generator) -> tuple[ms.Tensor, ...]:
    rows = windows(tokens, random, 512, GatedNetwork.SEEN + 1)
    return ms.Tensor(rows[:, :-1].copy()), ms.Tensor(rows[:, -1].copy())


NETWORKS = {
    "transformer": (lambda size, seed: Transformer(size, True, seed), transformer_batch),
    "gated": (GatedNetwork, gated_batch),
}


def optimizer_for(name: str, network: nn.Cell) -> nn.Optimizer:
    settings = {"learning_rate": 1.0, "weight_decay": DECAY, "beta2": BETA2}
    if "Muon" in name:
        groups = ms_optim.group_no_decay(ms_optim.group_for_muon(network))
        return getattr(ms_optim, name)(groups, adjust_lr_fn="match_rms_adamw", **settings)
    cls = nn.AdamWeightDecay if name == STOCK else getattr(ms_optim, name)
    return cls(ms_optim.group_no_decay(network.trainable_params()), **settings)


class StepAtARate(nn.Cell):
    """Takes the rate as an input, so that one graph serves all of an optimizer's runs."""

    def __init__(self, network: nn.Cell, optimizer: nn.Optimizer) -> None:
        super().__init__(auto_prefix=False)
        self.step, self.rate = nn.TrainOneStepCell(network, optimizer), optimizer.learning_rate

    def construct(self, rate: ms.Tensor, *inputs: ms.Tensor) -> ms.Tensor:
        ops.assign(self.rate, rate)
        return self.step(*inputs)


class Trainer:
    def __init__(self, kind: str, name: str, text: Text) -> None:
        (self.build, self.draw), self.text = NETWORKS[kind], text
        self.network = self.build(text.vocabulary, 0)
        self.optimizer = optimizer_for(name, self.network)
        self.step = StepAtARate(self.network, self.optimizer)
        self.first = {each.name: each.asnumpy().copy() for each in self.optimizer.get_parameters()}
        self.has_no_schedule = name == "ScheduleFreeAdamW"

    def final_loss(self, peak: float, steps: int, seed: int) -> float:
        """The rate warms up for a twentieth of the run, and then follows a cosine to zero."""
        weights = self.build(self.text.vocabulary, seed).trainable_params()
        first = {**self.first, **{each.name: each.asnumpy() for each in weights}}
        saved = {name: ms.Parameter(ms.Tensor(first[name]), name) for name in first}
        ms.load_param_into_net(self.step, saved)
        rates = ms_optim.schedules.warmup_cosine(peak, steps // 20, steps)(range(steps))
        random, fixed = np.random.default_rng(seed), np.random.default_rng(0)
        for rate in np.maximum.accumulate(rates) if self.has_no_schedule else rates:
            self.step(ms.Tensor(rate, ms.float32), *self.draw(self.text.training, random)).asnumpy()
        validation = [self.draw(self.text.validation, fixed) for _ in range(VALIDATION_BATCHES)]
        with self.optimizer.averaged() if self.has_no_schedule else contextlib.nullcontext():
            loss = mean_loss(self.network, validation)
        return loss if math.isfinite(loss) else math.inf

    def contender(self) -> Contender:
        inputs = self.draw(self.text.training, np.random.default_rng(0))
        rate = ms.Tensor(1e-4, ms.float32)
        return Contender(lambda: [self.step(rate, *inputs).asnumpy() for _ in range(10)])


Loss = Callable[[float, int, int], float]  # Given the peak rate, the steps and the seed.


def best_rate(loss: Loss, steps: int) -> float:
    rates = list(RATES)
    while True:
        best = min(rates, key=lambda rate: loss(rate, steps, SEEDS[0]))
        if best not in (min(rates), max(rates)) or len(rates) == 2 * len(RATES):
            return best
        rates.append(best / 2 if best == min(rates) else best * 2)


def steps_to(target: float, mean: Callable[[int], float], steps: int) -> float:
    """Return the length of the schedule that ends at `target`, or inf if none that was run does."""
    factor = 1 / LENGTH_FACTOR if mean(steps) <= target else LENGTH_FACTOR
    for count in range(MOST_LENGTHS if factor < 1 else 1):
        this, following = (round(steps * factor**each) for each in (count, count + 1))
        if (mean(this) <= target) != (mean(following) <= target):
            share = (target - mean(this)) / (mean(following) - mean(this))
            return this * (following / this) ** share
    return following if factor < 1 else math.inf


def compare(kind: str, text: Text, steps: int, record: Path | None, rounds: int) -> None:
    trainers = {name: Trainer(kind, name, text) for name in OPTIMIZERS}
    known = json.loads(record.read_text()) if record and record.exists() else {}
    rows, target = {}, math.nan
    for name, trainer in trainers.items():

        def loss(*run: float, name: str = name, trainer: Trainer = trainer) -> float:
            key = " ".join(map(str, (text.checksum, kind, name, *run)))
            if key not in known:
                known[key] = trainer.final_loss(*run)
                print(f"{key}: {known[key]:.4f}", file=sys.stderr, flush=True)
                if record:
                    record.write_text(json.dumps(known, indent=0))
            return known[key]

        rate = best_rate(loss, steps)

        def mean(length: int, rate: float = rate, loss: Loss = loss) -> float:
            return float(np.mean([loss(rate, length, seed) for seed in SEEDS]))

        target = mean(steps) if name == STOCK else target
        spread = np.ptp([loss(rate, steps, seed) for seed in SEEDS])
        needed = steps if name == STOCK else steps_to(target, mean, steps)
        rows[name] = f"{rate:g} | {mean(steps):.3f} | {spread:.3f}", needed
    times = in_turns({name: each.contender() for name, each in trainers.items()}, rounds)
    print(f"\n{kind}, {steps} steps\n")
    print("| Optimizer | Peak rate | Loss | Its range | Steps | ms a step | Seconds | Of stock's |")
    print("|---" * 8 + "|")
    for name, (cells, needed) in rows.items():
        each, share = times.milliseconds(name) / 10, times.ratio(name, STOCK) * needed / steps
        figures = f"{needed:.0f} | {each:.1f} | {needed * each / 1e3:.1f} | {share:.2f}"
        print(f"| `{name}` | {cells} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="any text file")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--steps", type=int, default=STEPS, help="of the stock optimizer's run")
    parser.add_argument("--rounds", type=int, default=15, help="of timing")
    parser.add_argument("--record", type=Path, help="a JSON file of the runs so far")
    arguments = parser.parse_args()
    if arguments.steps < 20 or arguments.rounds < 1:
        parser.error("--steps must be at least 20, and --rounds at least 1")
    try:
        text = Text(arguments.text)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    ms.set_context(mode=ms.GRAPH_MODE)
    for kind in arguments.networks:
        compare(kind, text, arguments.steps, arguments.record, arguments.rounds)


if __name__ == "__main__":
    main()
