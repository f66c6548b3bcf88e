"""What ranks do with knowledge graphs. Each works in a folder of its own, as on its own machine."""

import contextlib
import errno
import os
from pathlib import Path
from unittest import mock

from ms_optim.checkpoints import row_shares
from ms_optim.engine.ranks.job import ranks_met
from ms_optim.kge import launching
from ms_optim.support import transaction
from tests.kge_support import kge


def command(folder, words, words_of_the_last="", full_disk_at=None):
    """The exit status and the output. One launch runs many, so MindSpore is set up already."""
    ranks, dump, dumped = ranks_met(), transaction.dump, []
    os.chdir(Path(folder) / f"machine{ranks.own}")

    def dump_until_full(content, write):
        def write_or_fail(block):
            dumped.append(len(block))
            if len(dumped) == full_disk_at:
                raise OSError(errno.ENOSPC, "No space left on device")
            write(block)

        dump(content, write_or_fail)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(launching.Runtime, "start"))
        stack.enter_context(mock.patch.object(row_shares, "PIECE_ELEMENTS", 100))
        stack.enter_context(mock.patch.object(transaction, "dump", dump_until_full))
        return kge(f"{words} {words_of_the_last if ranks.own == ranks.count - 1 else ''}")
