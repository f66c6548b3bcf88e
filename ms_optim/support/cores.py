"""How many cores this process can keep busy."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PROCESS = Path("/proc/self")


def usable_cores() -> int:
    """Those that it may run on, or fewer if a container's CPU quota pays for fewer."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    quotas = filter(None, map(_quota, _control_groups()))
    return min([len(os.sched_getaffinity(0)), *quotas])


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # Each version of cgroups has its own files, and a sandbox may hide them all.
        return ""


def _unescaped(path: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path))


def _control_groups() -> Iterator[Path]:
    """The folders of this process's CPU groups and of those above them, whose quotas bind too."""
    groups = {}  # By the type of their file system.
    for controllers, group in re.findall(r"^\d+:(.*?):(.*)", _text(_PROCESS / "cgroup"), re.M):
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(group)
    mounts = re.findall(r"^(?:\S+ ){3}(\S+) (\S+) .* - (\S+)", _text(_PROCESS / "mountinfo"), re.M)
    for root, mount, kind in mounts:
        # A container may have only its own part of the tree, mounted from `root`.
        if kind in groups and groups[kind].is_relative_to(_unescaped(root)):
            within = groups[kind].relative_to(_unescaped(root))
            yield from (_unescaped(mount) / each for each in (within, *within.parents))


def _quota(group: Path) -> int | None:
    """The group's CPU time in cores, rounded up; None if it has no limit."""
    files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # Version 2's, then version 1's.
    words = [word for name in files for word in _text(group / name).split()]
    if len(words) != 2 or not words[0].isdecimal():  # Without a limit it is "max" or -1.
        return None
    return math.ceil(int(words[0]) / int(words[1]))
