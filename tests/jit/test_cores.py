"""The default number of threads, on mock copies of /proc and /sys."""

import os

import pytest

from caffelite.jit import cores
from caffelite.jit.target import thread_count

GROUPS, V2, V1 = "proc/self/cgroup", "sys/fs/cgroup", "sys/fs/cgroup/cpu"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


def siblings(*lists):
    return {f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(lists)}


TWO_WAY = siblings(*["0,4", "1,5", "2,6", "3,7"] * 2)
MACHINES = {
    "no files": ({}, 8),
    "two threads to a core": (TWO_WAY, 4),
    "large and small cores": (siblings("0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"), 6),
    "v2, no limit": ({GROUPS: "0::/", f"{V2}/cpu.max": "max 100000"}, 8),
    "v2, rounded up": ({GROUPS: "0::/", f"{V2}/cpu.max": "250000 100000"}, 3),
    "v2, part of a core": ({GROUPS: "0::/", f"{V2}/cpu.max": "5000 100000"}, 1),
    "v2, more than the cores": ({GROUPS: "0::/", f"{V2}/cpu.max": "600000 100000"} | TWO_WAY, 4),
    "v2, its own group": ({GROUPS: "0::/a/b:c", f"{V2}/a/cpu.max": "5000 1000", f"{V2}/a/b:c/cpu.max": "2000 1000"}, 2),
    "v2, a group above": ({GROUPS: "0::/a/b", f"{V2}/a/cpu.max": "3000 1000", f"{V2}/a/b/cpu.max": "max 1000"}, 3),
    "v2, another group": ({GROUPS: "0::/a", f"{V2}/b/cpu.max": "1000 1000"}, 8),
    "v1, no limit": ({GROUPS: "1:cpu:/\n0::/"} | v1(V1, -1), 8),
    "v1, a group above": ({GROUPS: "4:cpu,cpuacct:/a/b"} | v1(f"{V1}/a", 200000) | v1(f"{V1}/a/b", -1), 2),
    "v1, mounted as the top": ({GROUPS: "4:cpuacct,cpu:/docker/f00d"} | v1(V1, 300000), 3),
    "v1, another controller's group": ({GROUPS: "3:cpuset:/a\n1:cpu:/"} | v1(f"{V1}/a", 100000), 8),
}


@pytest.fixture
def threads_on(tmp_path, monkeypatch):
    def count(files, cpus=range(8)):
        monkeypatch.delenv("CAFFELITE_THREADS", raising=False)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus, raising=False)
        monkeypatch.setattr(cores, "_ROOT", tmp_path)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return thread_count()

    return count


@pytest.mark.parametrize(("files", "threads"), MACHINES.values(), ids=MACHINES)
def test_threads_are_the_physical_cores_within_every_quota(files, threads, threads_on):
    assert threads_on(files) == threads


def test_a_core_counts_once_if_any_of_its_threads_is_allowed(threads_on):
    assert threads_on(TWO_WAY, cpus={0, 4, 5}) == 2
