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
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(raw.ctypes.data + guard), mmap.PAGESIZE, 0) == 0
    return raw[mmap.PAGESIZE + (0 if at_start else pages - length) :][:length]
