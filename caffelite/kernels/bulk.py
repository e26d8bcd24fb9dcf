"""Copying and comparing blocks of memory on the team, outside any plan. Sizes are in bytes, and multiples of 4."""

import ctypes

from caffelite.ir.dtypes import F32
from caffelite.ir.sizes import ceil_div
from caffelite.jit import Bits, Index, Pointer, Task, Var, View, Words, least, vectors, when
from caffelite.jit.direct import call_together
from caffelite.jit.words import pointer_to

_TASK = 64 << 10  # bytes


def copy(source: int, destination: int, size: int) -> None:
    call_together(_copy, (), ceil_div(size, _TASK), source, destination, size)


def are_equal(a: int, b: int, size: int) -> bool:
    """Whether all bits are the same. The first difference ends the search."""
    differ = ctypes.c_int64(0)
    call_together(_compare, (), ceil_div(size, _TASK), a, b, size, ctypes.addressof(differ))
    return not differ.value


def _copy(task: Task, arguments: Pointer) -> None:
    source, destination, count = _share(task, Words(arguments))
    for lanes in vectors(0, count):
        destination.store(lanes, source.load(lanes))


def _compare(task: Task, arguments: Pointer) -> None:
    a, b, count = _share(task, Words(arguments))
    differ, zero = Words(pointer_to(Words(arguments)[3])), Bits.of(0)
    with when(differ.read().equals(0)):
        changed = Var(zero)
        for lanes in vectors(0, count):
            changed.value |= a.load(lanes).bits() ^ b.load(lanes).bits()
        with when((changed.value | (zero - changed.value)).less_than(zero).any()):  # x or -x is negative, unless x is 0
            differ.write(0, 1)


def _share(task: Task, arguments: Words) -> tuple[View, View, Index]:
    """A task's parts of both blocks, as floats, and their length."""
    start = task.number * _TASK
    count = least(arguments[2] - start, _TASK) // F32.itemsize
    a, b = (View(pointer_to(arguments[block] + start), (count,), (1,)) for block in range(2))
    return a, b, count
