"""Make a stray access or a huge allocation fail where it happens."""

import mmap
import sys
from pathlib import Path

import pytest

from caffelite.engine import memory
from tests.hostile.guards import between_guards


def allocate_between_guards(size):
    """Like `allocate`, but the next cache line after the block, and the page before it, may not be touched."""
    block = between_guards(size + -size % 64)[:size]
    return block, block.ctypes.data


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    """On Linux, small buffers get guard pages, and the process may grow by 2 GB."""
    if sys.platform != "linux":
        yield
        return
    import resource

    usual = memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda size: (usual if size > 2**26 else allocate_between_guards)(size))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if limits[0] == resource.RLIM_INFINITY:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)
