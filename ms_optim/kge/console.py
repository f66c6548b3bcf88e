"""Prints notes and results without tearing a progress bar."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

from tqdm import tqdm

from ms_optim.support.files import printable

muted = threading.Event()  # Set on all ranks of a job but the first, which prints for them.


def note(text: str) -> None:
    if not muted.is_set():
        with outliving_its_reader(sys.stderr):
            tqdm.write(f"note: {text}", file=sys.stderr)


def say(text: str) -> None:
    if not muted.is_set():
        with outliving_its_reader(sys.stdout):
            tqdm.write(printable(text), file=sys.stdout)
            sys.stdout.flush()


@contextlib.contextmanager
def outliving_its_reader(stream: TextIO) -> Iterator[None]:
    """Drop what is written once nobody reads it: Ctrl-C ends `tee` before a run is saved."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):  # A closed pipe, or a closed terminal.
            raise
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
