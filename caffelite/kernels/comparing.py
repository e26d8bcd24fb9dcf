"""Comparing two blocks of memory on the team, outside any plan."""

import ctypes

from caffelite.ir.dtypes import F32
from caffelite.ir.sizes import ceil_div
from caffelite.jit import Bits, Pointer, Task, Var, View, Words, least, vectors, when
from caffelite.jit.direct import call_together
from caffelite.jit.words import pointer_to

_TASK = 64 << 10  # bytes


def are_equal(a: int, b: int, size: int) -> bool:
    """Whether the floats in `size` bytes at both addresses have the same bits. A difference ends the search."""
    differ = ctypes.c_int64(0)
    call_together(_compare, (), ceil_div(size, _TASK), a, b, size, ctypes.addressof(differ))
    return not differ.value


def _compare(task: Task, arguments: Pointer) -> None:
    *blocks, size, flag = (Words(arguments)[number] for number in range(4))
    start = task.number * _TASK
    count = least(size - start, _TASK) // F32.itemsize
    a, b = (View(pointer_to(block + start), (count,), (1,)) for block in blocks)
    differ, zero = Words(pointer_to(flag)), Bits.of(0)
    with when(differ.read().equals(0)):
        changed = Var(zero)
        for lanes in vectors(0, count):
            changed.value |= a.load(lanes).bits() ^ b.load(lanes).bits()
        with when((changed.value | (zero - changed.value)).less_than(zero).any()):  # x or -x is negative, unless x is 0
            differ.write(0, 1)
