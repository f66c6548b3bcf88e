import os

import pytest

from ms_optim.support import cores

V1 = "4:cpuset:/other\n3:cpu,cpuacct:/pod/box\n0::/", "cgroup"
V2 = "0::/pod/box", "cgroup2"


def v1(quota):
    return {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000}


def v2(quota):
    return {"cpu.max": f"{quota} 100000"}


@pytest.fixture
def process(monkeypatch, tmp_path):
    monkeypatch.setattr(cores, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(192), raising=False)
    return tmp_path


@pytest.mark.parametrize(
    ("version", "root", "limits", "expected"),
    [
        pytest.param(V2, "/", {"pod/box": v2(400_000)}, 4, id="version 2"),
        pytest.param(V1, "/", {"pod/box": v1(400_000)}, 4, id="version 1"),
        pytest.param(V2, "/", {"pod/box": v2("max")}, 192, id="version 2 without a limit"),
        pytest.param(V1, "/", {"pod/box": v1(-1)}, 192, id="version 1 without a limit"),
        pytest.param(V2, "/", {"pod": v2(300_000), "pod/box": v2(800_000)}, 3, id="a parent's"),
        pytest.param(V1, "/", {"pod": v1(300_000), "pod/box": v1(-1)}, 3, id="only a parent's"),
        pytest.param(V1, "/", {"other": v1(100_000)}, 192, id="another group's"),
        pytest.param(V1, "/pod/box", {".": v1(200_000)}, 2, id="a mount of its own group"),
        pytest.param(V1, "/pod", {"box": v1(200_000)}, 2, id="a mount of its parent"),
        pytest.param(V1, "/other", {".": v1(200_000)}, 192, id="a mount of another group"),
        pytest.param(("0::/", "cgroup2"), "/", {".": v2(250_000)}, 3, id="a namespace"),
        pytest.param(V2, "/", {"pod/box": v2(1000)}, 1, id="less than a core"),
        pytest.param(V2, "/", {"pod/box": v2(10**8)}, 192, id="more than there are"),
    ],
)
def test_a_quota_limits_the_cores(version, root, limits, expected, process):
    groups, kind = version
    (process / "cgroup").write_text(f"{groups}\n")
    (process / "mountinfo").write_text(
        "22 1 8:1 / / rw,relatime - ext4 /dev/sda1 rw\n"
        f"37 22 0:33 {root} {process}/control\\040groups rw shared:9 - {kind} cgroup rw\n"
    )
    for group, files in limits.items():
        (process / "control groups" / group).mkdir(parents=True)
        for name, content in files.items():
            (process / "control groups" / group / name).write_text(f"{content}\n")
    assert cores.usable_cores() == expected


def test_without_control_groups_all_cores_count(process):
    assert cores.usable_cores() == 192
