"""Prints notes and results without tearing a progress bar."""

from __future__ import annotations

import sys

from tqdm import tqdm

from ms_optim.support.files import printable


def note(text: str) -> None:
    tqdm.write(f"note: {text}", file=sys.stderr)


def say(text: str) -> None:
    tqdm.write(printable(text), file=sys.stdout)
    sys.stdout.flush()
