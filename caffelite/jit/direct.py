"""Kernels that run alone on the calling thread, for background work that must leave the team to the net."""

import ctypes
from collections.abc import Callable, Hashable
from functools import cache

from caffelite.jit.compiler import function_address
from caffelite.jit.ir import trace
from caffelite.jit.scalars import Int
from caffelite.jit.target import Target, current_target


def call_alone(kernel: Callable[..., None], fixed: tuple[Hashable, ...], *words: int) -> None:
    """Run `kernel(*fixed, *words)` without the GIL. It is specialised on `fixed`, and gets each word as an Int."""
    _compiled(kernel, fixed, len(words), current_target())(*words)


@cache
def _compiled(
    kernel: Callable[..., None], fixed: tuple[Hashable, ...], count: int, target: Target
) -> Callable[..., None]:
    words = [Int(f"%word{number}") for number in range(count)]

    def assembly(name: str, target: Target) -> str:
        return trace(name, list(map(str, words)), lambda: kernel(*fixed, *words), target)

    address = function_address(f"{kernel.__module__}.{kernel.__name__}{fixed!r}", kernel.__module__, assembly, target)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * count)(address)
