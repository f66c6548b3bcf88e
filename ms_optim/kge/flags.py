"""The flags of `ms-optim kge train` and `eval`, spelled as in DGL-KE."""

from __future__ import annotations

import argparse
from pathlib import Path

from ms_optim.kge.flag_kinds import (
    COUNT,
    COUNT_OR_OFF,
    DEVICE,
    DIGEST,
    FRACTION,
    NATURAL,
    NON_NEGATIVE,
    POSITIVE,
    RATE,
    SWITCH,
    TEXT,
    Check,
    Flags,
    one_of,
    optimizer_name,
    setting,
)
from ms_optim.kge.models.objective import GENRES
from ms_optim.kge.models.scores import MODELS
from ms_optim.kge.training import optimizers

MODES = ("graph", "pynative")
_RUNS = Path("ckpts")

# What is taken from a saved config.json unless it is given: the check, and DGL-KE's default.
REMEMBERED: dict[str, tuple[Check, object]] = {
    "model_name": (one_of(*MODELS), "TransE"),
    "dataset": (TEXT, "FB15k"),
    "hidden_dim": (COUNT, 256),
    "gamma": (NON_NEGATIVE, 12.0),
    "double_ent": (SWITCH, False),
    "double_rel": (SWITCH, False),
    "reciprocal": (SWITCH, False),
    "has_edge_importance": (SWITCH, False),
    "seed": (NATURAL, 0),
}


def add_training_flags(parser: argparse.ArgumentParser) -> None:
    _add_model(parser)
    _add_data(parser)

    flags = Flags(parser, "training")
    flags.value("--max_step", NATURAL, 80000, "steps that each worker takes")
    text = "positive triples in a step; rounded up to whole chunks, if the triples suffice"
    flags.value("--batch_size", COUNT, 1024, text)
    text = "wrong entities that each triple is compared with; -1: all entities"
    flags.value("--neg_sample_size", COUNT_OR_OFF, 128, text)
    text = "positives that share one draw of negatives; -1: --neg_sample_size of them"
    flags.value("--neg_chunk_size", COUNT_OR_OFF, -1, text)
    text = "use a chunk's own answers as negatives too, which samples entities by their degree"
    flags.switch("--neg_deg_sample", text)
    flags.value("--lr", POSITIVE, None, "the learning rate (default: one that suits --optimizer)")
    text = "an optimizer that can update single rows, such as Adagrad or LazyAdam"
    flags.value("--optimizer", optimizer_name, optimizers.DEFAULT, text, "NAME")
    text = "its settings other than the rate, such as beta1=0.8; others keep their defaults"
    flags.value("--optimizer_args", setting, None, text, "NAME=VALUE", nargs="+")
    flags.value("-log --log_interval", COUNT, 1000, "steps between lines that show the loss")

    flags = Flags(parser, "loss")
    flags.choice("--loss_genre", GENRES, "the loss function")
    flags.value("-m --margin", NON_NEGATIVE, 1.0, "the margin of --loss_genre Hinge")
    flags.switch("-pw --pairwise", "apply the loss to a positive's score minus a negative's")
    text = "weigh negatives by a softmax of their scores; not with --pairwise or CrossEntropy"
    flags.switch("-adv --neg_adversarial_sampling", text)
    flags.value("-a --adversarial_temperature", NON_NEGATIVE, 1.0, "the scores' factor in -adv")
    flags.value(
        "-rc --regularization_coef", NON_NEGATIVE, 2e-6, "weight of the penalty on large values"
    )
    flags.value("-rn --regularization_norm", NATURAL, 3, "power in that penalty; 0: no penalty")
    flags.value(
        "--n3", NON_NEGATIVE, 0.0, "weight of the N3 penalty, which suits CrossEntropy", "COEF"
    )
    text = "the share of elements to drop from the vector that is compared with the candidates"
    flags.value("--dropout", RATE, 0.0, text, "RATE")

    flags = _add_devices(parser)
    text = (
        "update the entities in a background thread, at most a step late; all updates are in "
        "before a validation, a test or a save"
    )
    flags.switch("--async_update", text)
    text = (
        "deal the relations out, largest first, so that the workers' triple counts balance. A "
        "worker keeps those that only it has, on its GPU if it has one, and writes them back "
        "before a validation, a checkpoint and the end. A split one stays in the shared table"
    )
    flags.switch("--rel_part --soft_rel_part", text)
    text = "steps after which the workers finish their updates and wait for each other; -1: never"
    flags.value("--force_sync_interval", COUNT_OR_OFF, -1, text)

    flags = _add_evaluation(parser, "--batch_size_eval")
    text = (
        "rank the validation triples now and then and at the end, and save and test the tables "
        "with the best MRR, which takes a second copy of them in memory"
    )
    flags.switch("--valid", text)
    flags.value("--eval_interval", COUNT, 10000, "steps between validations")
    text = "stop after N validations in a row with no better MRR"
    flags.value("--early_stop", COUNT, None, text, "N")
    flags.switch("--no_keep_best", "save and test the last tables in spite of --valid")
    flags.switch("--test", "rank the test triples at the end, after saving")
    for split in ("valid", "test"):
        text = f"--neg_sample_size_eval for --{split} alone"
        flags.value(f"--neg_sample_size_{split}", COUNT_OR_OFF, None, text, "SIZE")

    flags = Flags(parser, "saving")
    flags.value("--save_path", Path, _RUNS, "save in a new MODEL_DATASET_N under this folder")
    flags.value("--save_emb", Path, None, "save in this very folder instead", "FOLDER")
    flags.switch("--no_save_emb", "save nothing, not even after Ctrl-C")
    text = "also write a checkpoint every N steps and at the end, and not only after Ctrl-C"
    flags.value("--checkpoint_interval", COUNT, None, text, "N")
    text = (
        "go on from the checkpoint in FOLDER, with the flags that its run had, or else from the "
        "latest of this same command. A larger --max_step extends a finished run"
    )
    flags.value("--resume", Path, None, text, "FOLDER", nargs="?", const=True)


def add_evaluation_flags(parser: argparse.ArgumentParser) -> None:
    add_saved_model(parser)
    _add_data(parser)
    _add_devices(parser)
    _add_evaluation(parser, "--batch_size_eval --batch_size")


def add_saved_model(parser: argparse.ArgumentParser) -> None:
    _add_model(parser).value("--model_path", Path, _RUNS, "the folder that training printed")


def add_name_maps(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "names")
    flags.value(
        "--entity_mfile", Path, None, "entity ids and names (default: the saved ones)", "FILE"
    )
    flags.value("--rel_mfile", Path, None, "the same for the relations", "FILE")


def _add_model(parser: argparse.ArgumentParser) -> Flags:
    flags = Flags(parser, "model")
    flags.value("--model_name --model", *REMEMBERED["model_name"], ", ".join(MODELS))
    text = "a folder in --data_path, and the start of saved files' names"
    flags.value("--dataset", *REMEMBERED["dataset"], text)
    flags.value("--hidden_dim", *REMEMBERED["hidden_dim"], "width of an embedding")
    flags.value("-g --gamma", *REMEMBERED["gamma"], "the margin, which also sets the initial range")
    flags.switch("-de --double_ent", "double the width of an entity")
    flags.switch("-dr --double_rel", "double the width of a relation")
    text = (
        "give each relation a second, inverse row, and train, rank and predict the head of "
        "(?, r, t) as the tail of (t, inverse of r, ?)"
    )
    flags.switch("--reciprocal", text)
    return flags


def _add_data(parser: argparse.ArgumentParser) -> None:
    flags = Flags(parser, "data")
    flags.value("--data_path", Path, Path("data"), "the folder of data sets or of --data_files")
    formats = (
        "built_in (DATASET/train.txt, valid.txt and test.txt), openke, or with --data_files: "
        "raw_udd_hrt (names), udd_hrt (ids) or ntriples. hrt is the order of the columns"
    )
    flags.value("--format", str, "built_in", formats)
    text = "TRAIN [VALID [TEST]] under --data_path; udd_hrt takes ENTITIES RELATIONS first"
    flags.value("--data_files", str, None, text, nargs="+")
    flags.value("--delimiter", TEXT, None, "between fields (default: the one that fits the rows)")
    text = "a fourth column in every file, above 0, multiplies a triple's cost; ranking ignores it"
    flags.switch("--has_edge_importance", text)
    flags.value("--sha256", DIGEST, None, "the checksum that a download must have", "DIGEST")
    flags.value("--seed", *REMEMBERED["seed"], "the random seed")


def _add_devices(parser: argparse.ArgumentParser) -> Flags:
    flags = Flags(parser, "devices and workers")
    flags.choice("--mode", MODES, "MindSpore's mode")
    text = (
        "GPUs, given to the workers in turn, with at least one worker for each. A lone worker "
        "keeps the tables there; -1: CPU"
    )
    flags.value("--gpu", DEVICE, [-1], text, nargs="+")
    text = (
        "keep the tables in host memory, and send rows to the GPU. In a training with --gpu, "
        "several workers or --async_update turn it on"
    )
    flags.switch("--mix_cpu_gpu", text)
    text = (
        "worker processes, which divide the triples to train on and to rank, and share the "
        "tables without locks"
    )
    flags.value("--num_proc", COUNT, 1, text)
    flags.value("--num_thread", COUNT, None, "CPU threads of each (default: its share of cores)")
    return flags


def _add_evaluation(parser: argparse.ArgumentParser, batch_size: str) -> Flags:
    flags = Flags(parser, "evaluation")
    flags.value(batch_size, COUNT, 8, "triples scored at once; more is faster", "SIZE")
    text = "the fraction of the triples to rank: different ones, drawn once, and at least one"
    flags.value("--eval_percent", FRACTION, 1.0, text)
    text = "random entities to rank each answer among; -1: all entities"
    flags.value("--neg_sample_size_eval", COUNT_OR_OFF, -1, text, "SIZE")
    text = "add the other answers in a triple's batch to its candidates; needs --no_eval_filter"
    flags.switch("--neg_deg_sample_eval", text)
    flags.switch("--no_eval_filter", "keep the candidates that make a triple of any split")
    return flags
