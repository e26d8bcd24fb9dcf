"""How many cores this process can keep busy. Only Linux tells of shared cores and of quotas."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from caffelite.ir.sizes import ceil_div

_ROOT = Path("/")


def usable_cores() -> int:
    """The physical cores that it may run on, within its quota.

    A core's hardware threads share its FMA units and caches, and threads beyond a quota would spin it away.
    """
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return _usable_cores(_ROOT, frozenset(cpus))


@cache
def _usable_cores(root: Path, cpus: frozenset[int]) -> int:
    cores = {_siblings(root, cpu) for cpu in cpus}
    return min([len(cores), *_quotas(root)])


def _siblings(root: Path, cpu: int) -> str:
    """The list of the CPUs that are the same core as this one."""
    return _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _quotas(root: Path) -> Iterator[int]:
    """The cores' worth of time that the process's control group allows, and each group above it.

    A container may have its own group mounted as the top one. The folders of the others are then missing.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in group, *group.parents:
            with suppress(ValueError):  # without a limit, the files are missing or the quota is "max" or -1
                quota, period = (int(word) for name in files for word in _read(mount / folder / name).split())
                if quota > 0:
                    yield ceil_div(quota, period)


def _read(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""
