"""What `train` does first when `msrun` has started it: meet the other ranks, and compare notes."""

from __future__ import annotations

import hashlib
import os
from argparse import Namespace

from ms_optim.backends.fused.library import thread_count
from ms_optim.engine.ranks.job import RankError, Ranks, is_under_msrun, join, unlike_the_first
from ms_optim.kge import console
from ms_optim.kge.data.graph import Graph
from ms_optim.kge.training.jobs import Runtime

_OF_A_MACHINE = {"given", "data_path", "data_files", "save_path", "save_emb", "num_thread"}
# Each flag's value that is allowed, and what to do instead of another.
_ONE_MACHINE_ONLY: dict[str, tuple[object, str]] = {
    "num_proc": (1, "each rank is one process, so raise msrun's --local_worker_num"),
    "gpu": ([-1], "the ranks train on their CPUs"),
    "async_update": (False, "the ranks keep in step"),
    "force_sync_interval": (-1, "the ranks keep in step"),
    "rel_part": (False, "the relations are divided by id"),
}


def refuse_msrun(what: str, advice: str) -> None:
    if is_under_msrun():
        raise ValueError(
            f"{what} runs in one process, and msrun would start it on every rank; {advice}"
        )


def meet(flags: Namespace) -> Ranks:
    """Set this process up as a worker is, and join the job. Only rank 0 shows progress."""
    runtime = Runtime(flags.mode, None, False, flags.num_thread or thread_count())
    os.environ.update(runtime.environment())
    runtime.start()
    flags.given = flags.given | {"num_thread"}  # It is too late for a checkpoint's.
    ranks = join()
    if ranks.own:
        console.muted.set()
    return ranks


def check_flags(flags: Namespace, ranks: Ranks) -> None:
    own = {name: str(value) for name, value in vars(flags).items() if name not in _OF_A_MACHINE}
    everyones = ranks.gather_objects("comparing flags", own | {"resume": str(bool(flags.resume))})
    for name in own:
        values = [each.get(name) for each in everyones]
        if differing := unlike_the_first(values):
            raise RankError(
                f"--{name} is {values[0]} on rank 0 and {values[differing[0]]} on rank "
                f"{differing[0]}; give every machine the same flags"
            )
    for name, (allowed, reason) in _ONE_MACHINE_ONLY.items():
        if getattr(flags, name) != allowed:
            raise ValueError(f"--{name} does not work under msrun: {reason}")
    if flags.neg_sample_size == -1:
        raise ValueError(
            "--neg_sample_size -1 does not work under msrun: one rank would need all entities"
        )


def check_graph(graph: Graph, ranks: Ranks) -> None:
    ranks.require_same(
        "comparing the data",
        (graph.digest(), hashlib.sha256(graph.test.tobytes()).hexdigest()),
        "every machine needs the same data files, with their lines in the same order",
    )
