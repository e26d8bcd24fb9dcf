"""Make a stray access or a huge allocation fail where it happens."""

import itertools
import mmap
import sys
from pathlib import Path

import pytest

from caffelite.engine import memory
from caffelite.engine.cpu import Workspace, arena
from caffelite.engine.memory import Memory
from caffelite.ir.sizes import ceil_div
from tests.hostile.guards import between_guards, guarded_slots

SLOT, SLOTS = 2**26, 1024


def allocate_between_guards(size):
    """Like `allocate`, but the next cache line after the block, and the page before it, may not be touched."""
    block = between_guards(size + -size % 64)[:size]
    return block, block.ctypes.data


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    """On Linux, small buffers get guard pages, and the process may grow by 2 GB.

    No block is larger than it was asked to be, and what should never be read before it is written holds junk.
    """
    if sys.platform != "linux":
        yield
        return
    import resource

    usual, junk = memory.allocate, itertools.cycle([0xFF, 0x7F, 0x41])

    def empty(size):
        block = Memory.zeros(size)
        block.array[:SLOT] = next(junk)
        return block

    monkeypatch.setattr(memory, "allocate", lambda size: (usual if size > SLOT else allocate_between_guards)(size))
    monkeypatch.setattr(Memory, "empty", empty)
    monkeypatch.setattr(Workspace, "take", lambda self, size: empty(size))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if limits[0] == resource.RLIM_INFINITY:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.fixture(scope="module")
def slots():
    return guarded_slots(SLOTS, SLOT) if sys.platform == "linux" else None


@pytest.fixture
def spread_arena(slots, guarded, monkeypatch):
    """Call it, and from then on each buffer inside a pass ends at a guard page, instead of at its neighbour."""

    def pack(steps, outside):
        buffers = dict.fromkeys(buffer for step in steps for buffer in step.launch.buffers if buffer not in outside)
        assert len(buffers) < SLOTS
        ends = range(SLOT - mmap.PAGESIZE, SLOTS * SLOT, SLOT)
        offsets = {buffer: end - ceil_div(buffer.size, 64) * 64 for buffer, end in zip(buffers, ends, strict=False)}
        return offsets, len(buffers) * SLOT

    def spread():
        if slots is not None:
            monkeypatch.setattr(arena, "pack", pack)
            monkeypatch.setattr(Workspace, "take", lambda self, size: Memory(slots, slots.ctypes.data))

    return spread
