"""What the searches share."""

import ctypes
import mmap
import os

import numpy as np

ROUNDS = int(os.environ.get("CAFFELITE_FUZZ_ROUNDS", "4"))
FLOATS = -np.inf, -3e38, -1, -0.5, 0, 1e-40, 0.5, 1, 2, 3, 7, 2**31, 3e38, np.inf, np.nan


def between_guards(length, at_start=False):
    """Bytes at the end, or at the start, of the pages between two that may not be touched."""
    pages = length + -length % mmap.PAGESIZE
    raw = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    for guard in 0, mmap.PAGESIZE + pages:
        _protect(raw[guard:][: mmap.PAGESIZE], 0)
    return raw[mmap.PAGESIZE + (0 if at_start else pages - length) :][:length]


def guarded_slots(count, length):
    """Bytes in which the last page of each slot may not be touched. Pages cost nothing until they are used."""
    raw = np.frombuffer(mmap.mmap(-1, count * length, mmap.MAP_PRIVATE, prot=mmap.PROT_READ), np.uint8)
    for slot in raw.reshape(count, length):
        _protect(slot[-mmap.PAGESIZE :], 0)
        _protect(slot[: -mmap.PAGESIZE], mmap.PROT_READ | mmap.PROT_WRITE)
    return raw


def _protect(pages, access):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.size), access) == 0
