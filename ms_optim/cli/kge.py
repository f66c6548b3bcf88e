"""`ms-optim kge`: `train`, `eval`, `predict` and `emb_sim`."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import NamedTuple

from ms_optim.cli import kge_answers
from ms_optim.kge import commands, flags, launching


class _Action(NamedTuple):
    summary: str
    add_flags: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], object]
    advice: str


_FROM_CONFIG = "The model's flags come from the folder's config.json unless you give them."
ACTIONS = {
    "train": _Action(
        "train embeddings, and validate, test and save them",
        flags.add_training_flags,
        commands.train_as_launched,
        """With lines of head, relation and tail in data/NAME/train.txt and test.txt:
  ms-optim kge train --model ComplEx --dataset NAME -adv --max_step 2000 --test
Then give the folder that it prints to eval or predict, as --model_path.""",
    ),
    "eval": _Action(
        "rank the test triples with saved embeddings",
        flags.add_evaluation_flags,
        commands.evaluate,
        f"""Give the data flags of the training, if it had any but --dataset:
  ms-optim kge eval --model_path ckpts/ComplEx_NAME_0
{_FROM_CONFIG}""",
    ),
    "predict": _Action(
        "list the likeliest triples by saved embeddings",
        kge_answers.add_prediction_flags,
        kge_answers.predict,
        f"""To write to result.tsv the best tails for the names in heads.txt and relations.txt:
  ms-optim kge predict --model_path ckpts/ComplEx_NAME_0 --raw_data \\
      --format 'h_r_*' --data_files heads.txt relations.txt
{_FROM_CONFIG}""",
    ),
    "emb_sim": _Action(
        "list the most similar entities or relations of a saved table",
        kge_answers.add_similarity_flags,
        kge_answers.find_similar,
        """To write to result.tsv the closest entities to each name in names.txt:
  ms-optim kge emb_sim --emb_file ckpts/ComplEx_NAME_0/NAME_ComplEx_entity.npy --raw_data \\
      --format 'l_*' --data_files names.txt --exec_mode batch_left""",
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Start with `ms-optim kge train --help`, which shows an example."
    actions = parser.add_subparsers(dest="action", required=True)
    for name, action in ACTIONS.items():
        subparser = actions.add_parser(
            name,
            help=action.summary,
            usage="%(prog)s [--help] [FLAG ...]",  # The whole list would bury an error's cause.
            description=f"{action.summary.capitalize()}.\n\n{action.advice}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        action.add_flags(subparser)


def run(arguments: argparse.Namespace) -> int:
    action = ACTIONS[arguments.action]
    if arguments.action != "train":
        launching.refuse_msrun(f"kge {arguments.action}", "run it without msrun")
    del arguments.action, arguments.subcommand  # The rest are flags, which a save records.
    try:
        action.run(arguments)
    except MemoryError as error:
        raise OSError(f"out of memory: {error}") from error
    return 0
