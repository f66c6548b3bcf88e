"""Parses the command line, and hands it to a subcommand."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

import ms_optim
from ms_optim.engine.ranks.job import RankError

# Each is a module here, with `add_arguments(parser)` and `run(arguments) -> exit status`.
_COMMANDS = {
    "run": "run a training script, unedited, with these optimizers in place of MindSpore's",
    "report": "turn a Monitor's log into one page of findings and charts",
    "schedule": "show the optimizer and the rates that an Object Detection config describes",
    "kge": "train, evaluate and query knowledge-graph embeddings",
    "bench": "time an optimizer step on this machine, beside torch's and MindSpore's",
    "doctor": "check the installation, and say how to fix what is missing",
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="ms-optim",
        description="Optimizers for MindSpore.",
        epilog="Start with `ms-optim doctor`. `ms-optim COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=ms_optim.__version__)
    commands = parser.add_subparsers(dest="subcommand", required=True)
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if words[:1] == [name]:
            command = importlib.import_module(f"ms_optim.cli.{name}")
            command.add_arguments(subparser)
    arguments = parser.parse_args(words)
    if arguments.subcommand == "run":  # The script's errors are its own, with their tracebacks.
        return command.run(arguments)
    try:
        return command.run(arguments)
    except (ValueError, OSError, RankError, ms_optim.FusedUnavailableError) as error:
        print(f"ms-optim: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("ms-optim: interrupted", file=sys.stderr)
        return _INTERRUPTED
