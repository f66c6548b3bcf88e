"""Under data parallelism, pools the ranks' gradient rows before a table is updated.

Each rank posts its tickets in slots of its own. So a gradient that was summed or averaged over the
ranks still says by what to multiply this rank's rows, and the other slots show that it was.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ms_optim.engine.ranks.job import RankError, Ranks, parallel_mode, ranks_met
from ms_optim.engine.ranks.replicas import replicas_of, takes_the_mean
from ms_optim.engine.ranks.rounds import Rounds
from ms_optim.protocols import Parameter
from ms_optim.sparse.divided import by_owner
from ms_optim.sparse.host import HostTable
from ms_optim.sparse.mailbox import Batch, Mailbox
from ms_optim.sparse.rows.rule import RowRule
from ms_optim.sparse.tickets import has_other_ranks

_SET_THE_MODE = (
    "first call ms.set_auto_parallel_context("
    "parallel_mode=ms.ParallelMode.DATA_PARALLEL, gradients_mean=True)"
)


def check_mode() -> None:
    mode = parallel_mode()
    if mode not in ("stand_alone", "data_parallel", "hybrid_parallel"):
        raise RankError(
            f"a sparse embedding cannot train in the parallel mode {mode!r}, which would split it "
            "itself; use ParallelMode.DATA_PARALLEL, with a DividedTable if it is too large"
        )


@dataclass(frozen=True)
class Pool:
    """Gives a rank the rows that it is to apply: all ranks', or of a divided table its own ones."""

    mailbox: Mailbox
    trained: Sequence[Parameter]  # The handle, and what trains with it.
    rule: RowRule | None  # With None, repeated ids are never summed.
    is_divided: bool = False
    host_table: HostTable | None = None

    def ranks(self) -> Ranks | None:
        """Return the ranks that pool their rows today, or None if this one trains alone."""
        if ranks_met().count == 1:
            return None
        check_mode()
        if (ranks := replicas_of(self.trained)).count > 1:
            return ranks
        if self.is_divided:
            raise RankError(
                "a DividedTable takes the gradients of all ranks, but the parallel mode is "
                f"'stand_alone'; {_SET_THE_MODE}"
            )
        return None

    def check_copies(self, ranks: Ranks) -> None:
        """Refuse host tables with unlike rules, or in one file, which every rank would update."""
        task, table = "comparing host tables", self.host_table
        if table is None:
            return
        ranks.require_same(task, table._facts, "all ranks must build a HostTable alike")
        files = [tuple(each) for each in ranks.gather_objects(task, table._file) if each]
        if len(set(files)) < len(files):
            raise RankError(
                "several ranks map a HostTable to one file, and each would apply all updates to "
                "it; give each rank a file of its own, or use a DividedTable"
            )

    def collect_alone(self, tickets: np.ndarray) -> list[Batch]:
        ranks = ranks_met()
        if ranks.count > 1 and has_other_ranks(tickets, ranks):
            raise RankError(
                "a sparse embedding's gradient was reduced over ranks, but its rows are exchanged "
                f"only under data parallelism of all ranks; {_SET_THE_MODE}"
            )
        return self.mailbox.collect(tickets)

    def claim(self, tickets: np.ndarray, ranks: Ranks) -> Claim:
        letters = self.mailbox.claim(tickets)
        ids, rows = self.mailbox.joined([each.batch for each in letters if not each.is_reduced])
        ids, rows = self.rule.condensed(ids, rows) if self.rule else (ids, rows)
        common = [each.batch for each in letters if each.is_reduced]
        return Claim(ids.astype(np.int64), rows, common, has_other_ranks(tickets, ranks))

    def pooled(self, claim: Claim, ranks: Ranks, to_owners: bool) -> Rounds[tuple[Batch, bool]]:
        """Give all ranks' rows, or only those of which this is the owner, and whether any exist."""
        ids, rows, facts = claim.ids, claim.rows, np.array([claim.was_reduced, claim.ids.size > 0])
        if to_owners:
            received = yield [(facts, ids[each], rows[each]) for each in by_owner(ids, ranks)]
        else:
            received = yield (facts, ids, rows)
        was_reduced, has_rows = np.any([each[0] for each in received], axis=0)
        ids, rows = (np.concatenate([each[k] for each in received]) for k in (1, 2))
        if not was_reduced and takes_the_mean(self.trained):
            rows *= np.float32(1 / ranks.count)
        return self.mailbox.joined([(ids, rows), *claim.common]), bool(has_rows)


@dataclass(frozen=True)
class Claim:
    """What one gradient stands for on this rank."""

    ids: np.ndarray
    rows: np.ndarray
    common: list[Batch]  # Of a tied table's dense gradient, which all ranks have already.
    was_reduced: bool
