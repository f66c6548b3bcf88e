"""The commands as functions, whose keywords are the flags' long names."""

from __future__ import annotations

import argparse
import os

from ms_optim.kge import commands
from ms_optim.kge.embeddings import Embeddings
from ms_optim.kge.flag_kinds import FlagValue, from_keywords
from ms_optim.kge.flags import (
    add_evaluation_flags,
    add_name_maps,
    add_saved_model,
    add_training_flags,
)
from ms_optim.kge.saved import SavedModel


def train(**flags: FlagValue) -> Embeddings:
    """Runs `ms-optim kge train`, which prints its progress and saves unless `no_save_emb=True`.

    A switch is True, several values are a list, and `optimizer_args` may be a dict.

    Example:
        model = train(model_name="ComplEx", dataset="umls", lr=0.1, max_step=2000, test=True)
        print(model.folder, model.test_figures["MRR"])
    """
    return commands.train(from_keywords(add_training_flags, flags))


def evaluate(model_path: str | os.PathLike[str], **flags: FlagValue) -> dict[str, float]:
    """Runs `ms-optim kge eval`, and gives MRR, MR, HITS@1, HITS@3 and HITS@10.

    Example:
        print(evaluate("ckpts/ComplEx_umls_0", batch_size_eval=64)["MRR"])
    """
    keywords = {"model_path": model_path, **flags}
    return commands.evaluate(from_keywords(add_evaluation_flags, keywords))


def load(model_path: str | os.PathLike[str], **flags: FlagValue) -> Embeddings:
    """Opens a run's folder.

    `model_name` and `dataset` choose among several models there, and the other model flags stand
    in for a missing `config.json`. `entity_mfile` and `rel_mfile` name other maps than the saved.

    Example:
        model = load("ckpts/ComplEx_umls_0")
        print(model.top_k("virus", "causes", k=3))
    """

    def add_flags(parser: argparse.ArgumentParser) -> None:
        add_saved_model(parser)
        add_name_maps(parser)

    parsed = from_keywords(add_flags, {"model_path": model_path, **flags})
    model = SavedModel(parsed)
    files = model.tables()
    entities, relations = (
        numbering.names() if numbering else None
        for numbering in model.names(files, parsed.entity_mfile, parsed.rel_mfile)
    )
    tables = [file.open() for file in files]
    return Embeddings(model.spec, tables, entities, relations, model.folder)
