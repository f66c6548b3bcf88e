"""`ms-optim kge`: `train`, `eval`, `predict` and `emb_sim`."""

from __future__ import annotations

import argparse
from collections.abc import Callable

from ms_optim.cli import kge_answers
from ms_optim.kge import commands, flags

_AddFlags = Callable[[argparse.ArgumentParser], None]
_ACTIONS: dict[str, tuple[str, _AddFlags, Callable[[argparse.Namespace], object]]] = {
    "train": (
        "train embeddings, and validate, test and save them",
        flags.add_training_flags,
        commands.train,
    ),
    "eval": (
        "rank the test triples with saved embeddings, whose config.json gives the model's defaults",
        flags.add_evaluation_flags,
        commands.evaluate,
    ),
    "predict": (
        "list the best triples by saved embeddings, whose config.json gives the model's defaults",
        kge_answers.add_prediction_flags,
        kge_answers.predict,
    ),
    "emb_sim": (
        "list the most similar rows of a saved table",
        kge_answers.add_similarity_flags,
        kge_answers.find_similar,
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    for name, (summary, add_flags, _) in _ACTIONS.items():
        add_flags(actions.add_parser(name, help=summary, description=summary))


def run(arguments: argparse.Namespace) -> int:
    act = _ACTIONS[arguments.action][2]
    del arguments.action, arguments.subcommand  # The rest are flags, which a save records.
    try:
        act(arguments)
    except MemoryError as error:
        raise OSError(f"out of memory: {error}") from error
    return 0
