"""Fine-tunes a language model on a text file, fully or with LoRA, and survives a kill.

python examples/fine_tune.py any.txt --output run --lora 8
"""

from __future__ import annotations

import argparse
import json
import zlib
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn

import ms_optim

RECIPES = Path(__file__).with_name("recipes")
VALIDATION_SHARE = 0.1


class Corpus:
    """A text's tokens. Each batch follows from its number, so a resumed run sees the same ones."""

    def __init__(self, tokens: list[int], arguments: argparse.Namespace) -> None:
        self.rows, self.length, self.seed = arguments.batch, arguments.tokens, arguments.seed
        held_out = int(len(tokens) * VALIDATION_SHARE)
        if held_out < self.length:
            raise ValueError(
                f"{arguments.text} has {len(tokens):,} tokens, and --tokens {self.length} needs "
                f"{round(self.length / VALIDATION_SHARE):,}"
            )
        self.training, self.validation = np.split(np.array(tokens, np.int32), [-held_out])

    def training_batch(self, number: int) -> np.ndarray:
        return self._windows(self.training, [self.seed, number])

    def validation_batch(self, number: int) -> np.ndarray:
        return self._windows(self.validation, [number])

    def _windows(self, tokens: np.ndarray, seed: list[int]) -> np.ndarray:
        starts = np.random.default_rng(seed).integers(len(tokens) - self.length + 1, size=self.rows)
        return tokens[starts[:, None] + np.arange(self.length)]


def as_inputs(batch: np.ndarray) -> dict[str, ms.Tensor]:
    """The model shifts the labels itself."""
    return dict.fromkeys(("input_ids", "labels"), ms.Tensor(batch))


def load_model(name: str, lora_rank: int | None) -> nn.Cell:
    from mindone.peft import LoraConfig, get_peft_model
    from mindone.transformers import AutoModelForCausalLM

    if ms.get_context("device_target") == "CPU":  # MindSpore has no kernel for it there.
        ms.mint.addmm = lambda bias, x, weight: x @ weight + bias
    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="eager", dtype=ms.float32
    )
    if lora_rank is None:
        return model
    config = LoraConfig(task_type="CAUSAL_LM", r=lora_rank, lora_alpha=2 * lora_rank)
    return get_peft_model(model, config)


def validation_loss(model: nn.Cell, corpus: Corpus, batches: int) -> float:
    model.set_train(False)
    inputs = (as_inputs(corpus.validation_batch(number)) for number in range(batches))
    return float(np.mean([float(model(**each).loss) for each in inputs]))


def claim_folder(arguments: argparse.Namespace, text: str, recipe: dict[str, object]) -> None:
    """Note which run the output folder is for, and refuse to go on with another's checkpoint."""
    names = ("model", "lora", "steps", "batch", "tokens", "seed", "no_dropout")
    run = {name: getattr(arguments, name) for name in names}
    run.update(text=zlib.crc32(text.encode()), recipe=recipe)
    note = arguments.output / "run.json"
    if has_checkpoint(arguments.output):
        earlier = json.loads(note.read_text())
        if other := [name for name in run if run[name] != earlier.get(name)]:
            raise ValueError(
                f"{arguments.output} holds a run that differs in {', '.join(other)}; "
                "give another --output"
            )
    else:
        arguments.output.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(run, indent=2))


def has_checkpoint(output: Path) -> bool:
    return (output / "checkpoint" / "manifest.json").exists()


def train(
    model: nn.Cell,
    optimizer: ms_optim.Optimizer,
    corpus: Corpus,
    calls: int,
    arguments: argparse.Namespace,
) -> None:
    """Each update takes `calls` batches."""
    checkpoint, done = arguments.output / "checkpoint", 0
    if has_checkpoint(arguments.output):
        ms_optim.load_shards(checkpoint, optimizer)
        done = int(optimizer.global_step) + int(getattr(optimizer, "skipped_steps", 0))
        print(f"resumed after update {done}", flush=True)
    else:
        print(
            f"validation loss {validation_loss(model, corpus, arguments.validation):.4f}",
            flush=True,
        )

    step = ms_optim.TrainStep(model, optimizer).set_train(not arguments.no_dropout)
    for update in range(done + 1, arguments.steps + 1):
        numbers = range((update - 1) * calls, update * calls)
        losses = [float(step(**as_inputs(corpus.training_batch(n))).loss) for n in numbers]
        if update % arguments.save_every == 0 or update == arguments.steps:
            # The trained weights and their state. A kill in here leaves the last save whole.
            ms_optim.save_shards(checkpoint, optimizer)
        print(f"update {update}: loss {np.mean(losses):.5f}", flush=True)
    print(f"validation loss {validation_loss(model, corpus, arguments.validation):.4f}", flush=True)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", type=Path, help="a UTF-8 text file; its last tenth is for validation")
    add("--output", type=Path, required=True, help="a folder to save to, and to resume from")
    add("--model", default="distilbert/distilgpt2", help="a name on huggingface.co, or a folder")
    add("--lora", type=count, metavar="RANK", help="train only adapters of this rank")
    add("--recipe", type=Path, help="a YAML file; by default one of examples/recipes")
    add("--steps", type=count, default=100, help="updates")
    add("--batch", type=count, default=4, help="sequences in a batch")
    add("--tokens", type=count, default=64, help="tokens in a sequence")
    add("--validation", type=count, default=8, help="batches to validate on")
    add("--save-every", type=count, default=20, help="updates")
    add("--no-dropout", action="store_true", help="then a resumed run ends with the same bits")
    add("--seed", type=int, default=0)
    return parser


def main(words: list[str] | None = None) -> None:
    parser = build_parser()
    arguments = parser.parse_args(words)
    if arguments.tokens < 2 or arguments.seed < 0:
        parser.error("--tokens must be at least 2, and --seed at least 0")
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
        usual = RECIPES / ("full.yaml" if arguments.lora is None else "lora.yaml")
        recipe = {"total_steps": arguments.steps}
        recipe.update(ms_optim.config.read_recipe(arguments.recipe or usual))
        claim_folder(arguments, text, recipe)

        from transformers import AutoTokenizer  # Late, so that a wrong argument is named at once.

        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        if arguments.tokens > tokenizer.model_max_length:
            raise ValueError(
                f"--tokens must be at most {tokenizer.model_max_length} for this model"
            )
        corpus = Corpus(tokenizer(text, verbose=False)["input_ids"], arguments)
        ms.set_seed(arguments.seed)
        model = load_model(arguments.model, arguments.lora)
        print(ms_optim.estimate(model, **recipe), flush=True)
        optimizer = ms_optim.create(params=model, **recipe)
    except UnicodeDecodeError as error:
        parser.error(f"{arguments.text} is not UTF-8: {error}")
    except (OSError, TypeError, ValueError) as error:
        parser.error(str(error))

    train(model, optimizer, corpus, int(recipe.get("accumulate", 1)), arguments)
    model.save_pretrained(arguments.output / "model")
    tokenizer.save_pretrained(arguments.output / "model")


if __name__ == "__main__":
    main()
