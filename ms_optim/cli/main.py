"""Parses the command line, and hands it to a subcommand."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

import ms_optim

# Each is a module here, with `add_arguments(parser)` and `run(arguments) -> exit status`.
_COMMANDS = {
    "run": "run a training script with MindSpore's optimizers replaced by these",
    "schedule": "show the optimizer and the rates that an Object Detection config describes",
    "kge": "train, evaluate and query knowledge-graph embeddings",
    "bench": "time a step beside its peers on this machine",
    "doctor": "check the installation, and say how to mend it",
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="ms-optim", description="Optimizers for MindSpore.")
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
    except (ValueError, OSError, ms_optim.FusedUnavailableError) as error:
        print(f"ms-optim: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("ms-optim: interrupted", file=sys.stderr)
        return _INTERRUPTED
