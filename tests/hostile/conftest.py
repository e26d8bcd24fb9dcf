"""Make a stray access or a huge allocation fail where it happens."""

import ctypes
import mmap
import sys
from pathlib import Path

import numpy as np
import pytest

from caffelite.engine import memory


def allocate_between_guards(size):
    """Like `allocate`, but the next cache line after the block, and the page before it, may not be touched."""
    length = 4 * size + -4 * size % 64
    pages = length + -length % mmap.PAGESIZE
    raw = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    for guard in 0, mmap.PAGESIZE + pages:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
    block = raw[mmap.PAGESIZE + pages - length :][: 4 * size].view(np.float32)
    return block, block.ctypes.data


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    """On Linux, small buffers get guard pages, and the process may grow by 2 GB."""
    if sys.platform != "linux":
        yield
        return
    import resource

    usual = memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda size: (usual if size > 2**24 else allocate_between_guards)(size))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if limits[0] == resource.RLIM_INFINITY:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)
