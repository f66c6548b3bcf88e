"""`ms-optim run`: a script, with MindSpore's optimizers replaced."""

from __future__ import annotations

import argparse
import atexit
import logging
import os
import runpy
import sys
from pathlib import Path

from ms_optim.cell.optimizer import OBSERVERS
from ms_optim.cli.monitoring import monitor_all
from ms_optim.replacing import names
from ms_optim.replacing.classes import LOGGED, LOGGER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: ms-optim run train.py --epochs 10"
    parser.add_argument("-m", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "--monitor",
        type=Path,
        metavar="FOLDER",
        help="log each step's statistics there, for TensorBoard and `ms-optim report`",
    )
    parser.add_argument("script", nargs=argparse.PARSER, help="the script, and then its arguments")


def run(arguments: argparse.Namespace) -> int:
    script = arguments.script[0]
    if not arguments.m and not os.path.exists(script):
        sys.exit(f"ms-optim: error: there is no script {script!r}; for a module, add -m")
    LOGGER.addHandler(logging.StreamHandler())
    LOGGER.setLevel(logging.INFO)
    LOGGER.propagate = False  # Or a script that logs would show each line twice.
    if arguments.monitor is not None:
        try:
            monitor_all(arguments.monitor)
        except (OSError, ValueError) as error:
            sys.exit(f"ms-optim: error: --monitor: {error}")
    names.install()
    atexit.register(_say_if_idle, os.getpid())
    OBSERVERS.append(lambda optimizer: atexit.unregister(_say_if_idle))
    sys.argv = arguments.script
    sys.path[0] = os.getcwd() if arguments.m else os.path.dirname(os.path.realpath(script))
    if arguments.m:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")
    return 0


def _say_if_idle(process: int) -> None:
    if os.getpid() == process and not LOGGED:
        LOGGER.info("ms_optim: replaced nothing; the script built no optimizer")
