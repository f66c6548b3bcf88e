"""The flags of `ms-optim kge`, spelled as in DGL-KE."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ms_optim.kge.scores import MODELS

_LARGEST = float(np.finfo(np.float32).max)


def _checked(
    kind: Callable[[str], Any], wanted: str, holds: Callable[[Any], bool]
) -> Callable[[Any], Any]:
    def parse(text: Any) -> Any:
        try:
            value = kind(str(text))
        except ValueError:
            value = None
        if value is None or not holds(value):
            raise argparse.ArgumentTypeError(f"must be {wanted}, got {text!r}")
        if isinstance(value, float) and value > _LARGEST:
            raise argparse.ArgumentTypeError(f"must be {wanted} that fits float32, got {text!r}")
        return value

    return parse


_COUNT = _checked(int, "a positive integer", lambda n: n > 0)
_NATURAL = _checked(int, "an integer from 0", lambda n: n >= 0)
_COUNT_OR_OFF = _checked(int, "a positive integer or -1", lambda n: n > 0 or n == -1)
_DEVICE = _checked(int, "a GPU's number or -1", lambda n: n >= -1)
_POSITIVE = _checked(float, "a positive number", lambda x: x > 0)
_NON_NEGATIVE = _checked(float, "a number from 0", lambda x: x >= 0)
_FRACTION = _checked(float, "a fraction above 0 and at most 1", lambda x: 0 < x <= 1)
_TEXT = _checked(str, "some text", bool)
_MODEL = _checked(str, f"one of {', '.join(MODELS)}", MODELS.__contains__)
_SWITCH = _checked({"True": True, "False": False}.get, "true or false", lambda _: True)

# What `eval` takes from a saved config.json unless it is given: the check, and DGL-KE's default.
REMEMBERED: dict[str, tuple[Callable[[Any], Any], Any]] = {
    "model_name": (_MODEL, "TransE"),
    "dataset": (_TEXT, "FB15k"),
    "hidden_dim": (_COUNT, 256),
    "gamma": (_NON_NEGATIVE, 12.0),
    "double_ent": (_SWITCH, False),
    "double_rel": (_SWITCH, False),
    "seed": (_NATURAL, 0),
}


class _Flags:
    """A titled group, whose help shows the defaults."""

    def __init__(self, parser: argparse.ArgumentParser, title: str) -> None:
        self.group = parser.add_argument_group(title)

    def value(self, names: str, kind: Any, default: Any, text: str, **more: Any) -> None:
        shown = text if default is None else f"{text} (default: {default})"
        metavar = next(name for name in names.split() if name[1] == "-").split("_")[-1]
        more.setdefault("metavar", metavar.lstrip("-").upper())
        self.group.add_argument(*names.split(), type=kind, default=default, help=shown, **more)

    def switch(self, names: str, text: str) -> None:
        self.group.add_argument(*names.split(), action="store_true", help=text)


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_and_data(parser)

    flags = _Flags(parser, "training")
    flags.value("--max_step", _NATURAL, 80000, "steps that each worker takes")
    flags.value("--batch_size", _COUNT, 1024, "positive triples in a step")
    flags.value("--neg_sample_size", _COUNT, 128, "negatives for each positive")
    flags.value("--neg_chunk_size", _COUNT_OR_OFF, -1, "positives that share them; -1: as many")
    flags.value("--lr", _POSITIVE, 0.0001, "Adagrad's learning rate")
    flags.switch("-adv --neg_adversarial_sampling", "weigh negatives by a softmax of their scores")
    flags.value("-a --adversarial_temperature", _NON_NEGATIVE, 1.0, "factor in that softmax")
    flags.value("-rc --regularization_coef", _NON_NEGATIVE, 2e-6, "weight of the penalty")
    flags.value("-rn --regularization_norm", _NATURAL, 3, "power in the penalty; 0: no penalty")
    flags.value("-log --log_interval", _COUNT, 1000, "steps between lines that show the loss")

    flags = _add_devices(parser)
    flags.switch("--async_update", "update the entities in the background, at most a step late")
    flags.switch("--rel_part --soft_rel_part", "give each worker whole relations, which it keeps")
    flags.value("--force_sync_interval", _COUNT_OR_OFF, -1, "steps between barriers; -1: none")

    flags = _add_evaluation(parser, "--batch_size_eval")
    flags.switch("--valid", "rank the validation triples every --eval_interval steps")
    flags.value("--eval_interval", _COUNT, 10000, "steps between validations")
    flags.switch("--test", "rank the test triples at the end")
    for split in ("valid", "test"):
        text = f"--neg_sample_size_eval for --{split} alone"
        flags.value(f"--neg_sample_size_{split}", _COUNT_OR_OFF, None, text, metavar="SIZE")

    flags = _Flags(parser, "saving")
    flags.value("--save_emb", Path, None, "save the tables in this folder", metavar="FOLDER")
    flags.value("--save_path", Path, None, "save them in a new, numbered folder under this one")
    flags.switch("--no_save_emb", "do not save, in spite of those two")


def add_evaluation_flags(parser: argparse.ArgumentParser) -> None:
    _add_model_and_data(parser).value("--model_path", Path, Path("ckpts"), "the saved tables")
    parser.set_defaults(**dict.fromkeys(REMEMBERED))
    _add_devices(parser)
    _add_evaluation(parser, "--batch_size_eval --batch_size")


def _add_model_and_data(parser: argparse.ArgumentParser) -> _Flags:
    flags = _Flags(parser, "model")
    flags.value("--model_name --model", *REMEMBERED["model_name"], ", ".join(MODELS))
    flags.value("--hidden_dim", *REMEMBERED["hidden_dim"], "width of a row")
    flags.value("-g --gamma", *REMEMBERED["gamma"], "the margin, which also sets the initial range")
    flags.switch("-de --double_ent", "double the width of an entity")
    flags.switch("-dr --double_rel", "double the width of a relation")
    flags.value("--seed", *REMEMBERED["seed"], "seed of all that is random")

    flags = _Flags(parser, "data")
    flags.value("--data_path", Path, Path("data"), "the folder of data sets or of --data_files")
    flags.value(
        "--dataset", *REMEMBERED["dataset"], "a folder in it, and the start of saved files' names"
    )
    formats = "built_in, raw_udd_hrt (names), udd_hrt (ids), ntriples or openke"
    flags.value("--format", str, "built_in", formats)
    flags.value("--data_files", str, None, "[ENTITIES RELATIONS] TRAIN [VALID [TEST]]", nargs="+")
    flags.value("--delimiter", _TEXT, None, "between fields (default: the one that fits the rows)")
    return flags


def _add_devices(parser: argparse.ArgumentParser) -> _Flags:
    flags = _Flags(parser, "devices and workers")
    flags.value(
        "--mode", str, "graph", "MindSpore's mode", choices=("pynative", "graph"), metavar=None
    )
    flags.value("--gpu", _DEVICE, [-1], "GPUs, given to the workers in turn; -1: CPU", nargs="+")
    flags.switch("--mix_cpu_gpu", "keep the tables in host memory, and send rows to the GPU")
    flags.value("--num_proc", _COUNT, 1, "worker processes")
    flags.value("--num_thread", _COUNT, None, "CPU threads of each (default: its share of cores)")
    return flags


def _add_evaluation(parser: argparse.ArgumentParser, batch_size: str) -> _Flags:
    flags = _Flags(parser, "evaluation")
    flags.value(batch_size, _COUNT, 8, "triples scored at once", metavar="SIZE")
    flags.value("--eval_percent", _FRACTION, 1.0, "the fraction of the triples to rank")
    flags.value("--neg_sample_size_eval", _COUNT_OR_OFF, -1, "candidates; -1: all", metavar="SIZE")
    flags.switch("--no_eval_filter", "keep the other true triples among the candidates")
    return flags
