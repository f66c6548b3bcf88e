"""Finds the checkpoint that `--resume` means, and holds the flags to those of its run."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from ms_optim.engine.ranks.job import Ranks
from ms_optim.kge import plans
from ms_optim.kge.flag_kinds import from_keywords
from ms_optim.kge.flags import add_training_flags
from ms_optim.kge.saves import checkpoint
from ms_optim.kge.saves.checkpoint import Checkpoint
from ms_optim.kge.saves.manifest import Record

_UNRECORDED = {"given", "resume", "save_emb", "save_path", "no_save_emb", "sha256"}
# The data is compared by its digest, and the workers by their count.
_MAY_CHANGE = {
    *("max_step", "early_stop", "log_interval", "checkpoint_interval", "eval_interval"),
    *("test", "neg_sample_size_test", "batch_size_eval"),
    *("mode", "gpu", "mix_cpu_gpu", "num_proc", "num_thread", "force_sync_interval"),
    *("data_path", "data_files", "format", "delimiter"),
}
_FIRST_DEFAULT_RATE = 0.0001  # Checkpoints from when there were no default settings record it.


def recorded(flags: Namespace) -> Record:
    record = {name: value for name, value in vars(flags).items() if name not in _UNRECORDED}
    return {**record, "data_path": str(flags.data_path.absolute())}


def find(flags: Namespace, ranks: Ranks) -> Checkpoint:
    """Gives the latest that fits, and completes the flags from it. Only rank 0 looks."""
    task, described = "finding the checkpoint", ("", "")
    with ranks.together(task):
        if ranks.own == 0:
            found = _latest(flags)
            described = str(found.folder), found.description()
    folder, description = ranks.gather_objects(task, described)[0]
    found = Checkpoint.described(Path(folder), description)
    with ranks.together(task):
        _complete(flags, found)
    return found


def _latest(flags: Namespace) -> Checkpoint:
    if flags.resume is True:  # The command is the whole of the first one, defaults and all.
        place, compared = flags.save_emb or flags.save_path, vars(flags).keys()
        runs = [place] if flags.save_emb or not place.is_dir() else place.iterdir()
        names = flags.dataset, flags.model_name
        folders = [folder for run in runs for folder in checkpoint.folders_in(run, *names)]
    else:
        place, compared = flags.resume, flags.given
        folders = list(place.glob(checkpoint.folder_name("*", "*")))
        if not folders and place.match(checkpoint.folder_name("*", "*")):
            folders = [place]
    by_time = sorted(filter(os.path.isdir, folders), key=os.path.getmtime, reverse=True)
    found = list(filter(None, map(checkpoint.read, by_time)))
    if not found:
        raise FileNotFoundError(
            f"--resume found no checkpoint of this run in {place}; "
            "Ctrl-C, SIGTERM and --checkpoint_interval make them"
        )
    fitting = [each for each in found if not _differences(flags, compared, each)]
    if not fitting:
        differences = "; ".join(_differences(flags, compared, found[0]))
        raise ValueError(
            f"cannot resume from {found[0].folder}: {differences}. "
            "Give the earlier values, or drop --resume to start a new run"
        )
    return fitting[0]


def _differences(flags: Namespace, compared: Iterable[str], found: Checkpoint) -> list[str]:
    typed, then = recorded(flags), found.run.flags
    now = typed | plans.optimizer_flags(flags, str(then["optimizer"]), str(then["model_name"]))
    at_first = typed | {"lr": flags.lr or _FIRST_DEFAULT_RATE}
    return [
        f"--{name} was {then[name]}, and is {now[name]} now"
        for name in sorted(then.keys() & set(compared) - _MAY_CHANGE)
        if all(_comparable(name, x[name]) != _comparable(name, then[name]) for x in (now, at_first))
    ]


def _comparable(name: str, value: object) -> object:
    if name == "dataset":
        return Path(str(value)).name
    return sorted(value) if isinstance(value, list) else value


def _complete(flags: Namespace, found: Checkpoint) -> None:
    run_folder = found.folder.parent
    for name, expected in (("save_emb", run_folder), ("save_path", run_folder / os.pardir)):
        is_given = flags.resume is not True and name in flags.given
        if is_given and getattr(flags, name).resolve() != expected.resolve():
            raise ValueError(f"a resumed run is saved in {run_folder}, so drop --{name}")
    earlier = from_keywords(add_training_flags, found.run.flags)
    for name in found.run.flags.keys() - (flags.given - {"optimizer_args"}):
        setattr(flags, name, getattr(earlier, name))
    if flags.max_step < found.step:
        raise ValueError(
            f"{found.folder} is at step {found.step}, past --max_step {flags.max_step}; raise that"
        )
