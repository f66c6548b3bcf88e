"""The commands as functions, whose keywords are the flags' long names."""

from __future__ import annotations

import argparse
import os

from ms_optim.kge import commands
from ms_optim.kge.flag_kinds import FlagValue, from_keywords
from ms_optim.kge.flags import (
    add_evaluation_flags,
    add_name_maps,
    add_saved_model,
    add_training_flags,
)
from ms_optim.kge.ranking.embeddings import Embeddings
from ms_optim.kge.saved import SavedModel


def train(**flags: FlagValue) -> Embeddings:
    """Runs `ms-optim kge train`, which prints its progress and saves unless `no_save_emb=True`.

    Args:
        **flags: The command's flags, by their long names. A switch is True, several values are a
            list, and `optimizer_args` may be a dict.

    Examples:
        >>> from ms_optim import kge
        >>> np.savetxt("pets.txt", ["cat chases mouse", "dog chases cat"], "%s")
        >>> data = dict(data_path=".", format="raw_udd_hrt", data_files=["pets.txt"])
        >>> model = kge.train(model_name="ComplEx", dataset="pets", max_step=50, **data)
        3 entities, 1 relations; 2 train, 0 valid and 0 test triples
        Saved in ckpts/ComplEx_pets_0
        >>> model.top_k("dog", "chases", k=1)[0].tail
        'cat'
    """
    return commands.train(from_keywords(add_training_flags, flags))


def evaluate(model_path: str | os.PathLike[str], **flags: FlagValue) -> dict[str, float]:
    """Runs `ms-optim kge eval`, and gives MRR, MR, HITS@1, HITS@3 and HITS@10.

    Args:
        model_path: One run's folder.
        **flags: The command's other flags, as for `train`.

    Examples:
        >>> from ms_optim import kge
        >>> np.savetxt("pets.txt", ["cat chases mouse", "dog chases cat"], "%s")
        >>> data = dict(data_path=".", format="raw_udd_hrt", data_files=["pets.txt"] * 3)
        >>> model = kge.train(model_name="ComplEx", dataset="pets", max_step=50, **data)
        3 entities, 1 relations; 2 train, 2 valid and 2 test triples
        Saved in ckpts/ComplEx_pets_0
        >>> figures = kge.evaluate(model.folder, **data)  # doctest: +ELLIPSIS
        3 entities, ...
        >>> figures["MRR"]
        1.0
    """
    keywords = {"model_path": model_path, **flags}
    return commands.evaluate(from_keywords(add_evaluation_flags, keywords))


def load(model_path: str | os.PathLike[str], **flags: FlagValue) -> Embeddings:
    """Opens a run's folder.

    Args:
        model_path: The folder, from `train` or from DGL-KE.
        **flags: `model_name` and `dataset` choose among several models there, and the other model
            flags stand in for a missing `config.json`. `entity_mfile` and `rel_mfile` name other
            maps than the saved ones.

    Examples:
        >>> from ms_optim import kge
        >>> np.save("toy_DistMult_entity.npy", [[1, 0], [2, 1], [0, 3]])
        >>> np.save("toy_DistMult_relation.npy", [[1, 1]])
        >>> model = kge.load(".", model_name="DistMult", dataset="toy", hidden_dim=2)
        >>> model.top_k(heads=0, relations=0, k=1)
        [Triple(head=0, relation=0, tail=1, score=2.0)]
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
