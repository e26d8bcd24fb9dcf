"""Kernels that are called like functions: on the team, or alone for work that must leave the team to the net."""

import ctypes
from collections.abc import Callable, Hashable
from functools import cache, lru_cache

from caffelite.jit.compiler import function_address
from caffelite.jit.ir import trace
from caffelite.jit.launch import Launch
from caffelite.jit.routine import Routine, SizedRoutine
from caffelite.jit.scalars import Int
from caffelite.jit.target import Target, current_target
from caffelite.jit.views import Address


def call_alone(kernel: Callable[..., None], fixed: tuple[Hashable, ...], *words: int) -> None:
    """Run `kernel(*fixed, *words)` without the GIL. It is specialised on `fixed`, and gets each word as an Int."""
    _compiled(kernel, fixed, len(words), current_target())(*words)


def call_together(kernel: Callable[..., None], fixed: tuple[Hashable, ...], tasks: int, *words: int) -> None:
    """Run `kernel(task, *fixed, pointer)` for each task, on the team. The pointer leads to the words."""
    passed = (ctypes.c_int64 * len(words))(*words)
    _routine(kernel, fixed, tasks, current_target()).run([ctypes.addressof(passed)])


@lru_cache(256)
def _routine(kernel: Callable[..., None], fixed: tuple[Hashable, ...], tasks: int, target: Target) -> SizedRoutine:
    return Routine([Launch(kernel, tasks, (*fixed, Address(None, 0)))], lambda buffer: (0, 0), target).at()


@cache
def _compiled(
    kernel: Callable[..., None], fixed: tuple[Hashable, ...], count: int, target: Target
) -> Callable[..., None]:
    words = [Int(f"%word{number}") for number in range(count)]

    def assembly(name: str, target: Target) -> str:
        return trace(name, list(map(str, words)), lambda: kernel(*fixed, *words), target)

    address = function_address(f"{kernel.__module__}.{kernel.__name__}{fixed!r}", kernel.__module__, assembly, target)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(address)
